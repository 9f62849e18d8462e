"""One worker process, from its start to its exit."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from .. import conf, registry
from ..operations import announcing
from ..operations.claim import Claim
from ..operations.store import Store
from . import housekeeping, statistics, ticking
from .chores import Chores
from .connections import ThreadConnections
from .dispatcher import Dispatcher
from .event_loop import EventLoop
from .jobs import Job
from .lanes import Lane
from .log import logger
from .options import Exit, WorkerOptions
from .outage import Outage
from .pool import Pool
from .settler import Settler
from .threads import ThreadPool
from .timekeeper import Timekeeper
from .wakeup import Wakeup
from .watchdog import Watchdog

# How long the last acks may take, once the grace period is over.
LAST_ACKS = 5.0


@dataclass(eq=False)
class _Announcement:
    """Logs and signals run on a thread of their own, so a slow receiver costs no lease."""

    claims: Sequence[Claim]

    def run(self, now: float) -> None:
        announcing.announce(self.claims)


def stores_named(names: Sequence[str]) -> list[Store]:
    return [Store.of(queue) for queue in registry.served() if queue.name in names]


class Worker:
    def __init__(self, options: WorkerOptions, *, is_supervised: bool = False) -> None:
        self._is_supervised = is_supervised
        self.options = options
        self.left_threads_behind = False
        self._exit: Exit | None = None
        self._deadline = 0.0
        self._wakeup = wakeup = Wakeup()
        self._announcer = ThreadPool[_Announcement](1, lambda _: wakeup.ring(), wakeup.ring)
        self._settler = settler = Settler(self._announce, wakeup.ring)
        threads = ThreadPool[Job](options.threads, settler.finish, wakeup.ring)
        loop = EventLoop(options.coroutines, settler.finish, wakeup.ring)
        self._pools: list[Pool[Job]] = [threads, loop]
        stores = stores_named(options.queues)
        self._lanes = [Lane(store, threads, loop) for store in stores if store.queue.handlers]
        self._heartbeat = heartbeat = housekeeping.Heartbeat(stores)
        self._watchdog = Watchdog(self._pools, settler.leases, lambda: self.stop(Exit.REPLACE_ME))
        self._dispatcher = Dispatcher(
            self._lanes,
            heartbeat.name,
            settler,
            wakeup,
            self._watchdog,
            self._announce,
            options.max_messages,
        )
        chores = {"send a heartbeat": heartbeat.beat, **housekeeping.chores(stores)}
        chores |= statistics.chores(self._lanes)
        self._chores = Chores(chores | (ticking.chores(stores) if options.cron else {}))
        self._timekeeper = Timekeeper(stores[0].using, enabled=options.follow_database_clock)

    def stop(self, exit: Exit = Exit.DONE) -> None:
        """Give back what has not started and finish what has. Safe in a signal handler."""
        if self._exit is None:
            self._deadline = time.monotonic() + self.options.grace
        if self._exit is None or self._exit is Exit.REPLACE_ME:
            self._exit = exit
        self._wakeup.ring()

    def stop_now(self) -> None:
        self._exit, self._deadline = Exit.UNFINISHED, time.monotonic()
        self._wakeup.ring()

    def run(self) -> Exit:
        connections = ThreadConnections()
        try:
            self._start()
            self._serve(connections)
            stored = self._wind_down()
            self._chores.close(finish=self.options.burst and self._exit is Exit.DONE)
            self._heartbeat.close()
        finally:
            self._watchdog.close()
            for pool in self._pools:
                pool.close()
                self.left_threads_behind |= pool.is_stuck
            self._announcer.close()
            self._wakeup.close()
            self._timekeeper.close()
        logger.info("Worker %s stopped.", self._heartbeat.name)
        return self._exit if stored and self._exit is not None else Exit.UNFINISHED

    def _announce(self, claims: list[Claim]) -> None:
        self._announcer.submit([_Announcement(claims)])

    def _start(self) -> None:
        self._timekeeper.keep_time()
        self._chores.start()
        self._settler.start(self._lanes)
        queues = [lane.store.queue for lane in self._lanes]
        self._watchdog.start(queues, is_supervised=self._is_supervised)
        if not self.options.burst:
            self._wakeup.watch(self._lanes)
        self._wakeup.listen()
        logger.info(
            "Worker %s started on %s.", self._heartbeat.name, ", ".join(self.options.queues)
        )

    def _serve(self, connections: ThreadConnections) -> None:
        outage = Outage("claim messages")
        while self._exit is None:
            try:
                self._wakeup.listen()
                self._timekeeper.keep_time()
                pause = self._take_a_round()
                outage.ended()
            except Exception as error:
                pause = outage.failed(error)
            connections.after_queries()
            self._wakeup.wait(min(pause, 1.0))

    def _take_a_round(self) -> float:
        unannounced = sum(len(news.claims) for news in self._announcer.waiting.copy())
        if unannounced > conf.options().MAX_BATCH_SIZE:
            return 1.0  # the receivers have to catch up first
        quiet = self._is_quiet()
        if quiet and self._dispatcher.allowance == 0:
            self.stop(Exit.REPLACE_ME)
        # Only a look that follows the last ack can tell that nothing is due.
        last_look = quiet and self.options.burst
        if not self._dispatcher.dispatch(everywhere=last_look) and last_look:
            self.stop()
        return self._dispatcher.sleep_time()

    def _is_quiet(self) -> bool:
        return not len(self._settler.leases) and self._announcer.is_empty

    def _wind_down(self) -> bool:
        """False if some endings could not be stored. Those messages will be delivered again."""
        if self._exit is not Exit.DONE or not self._is_quiet():
            logger.info("Worker %s is stopping.", self._heartbeat.name)
        for pool in self._pools:
            for job in pool.take_back():
                self._settler.finish(job.give_back())
        while time.monotonic() < self._deadline and self._has_work_to_wait_for():
            self._wakeup.wait(0.05)
        for pool in self._pools:
            may_be_victim = pool.shares_a_thread and _hung(pool) > 1
            for job in pool.running.copy():
                if job.timed_out is None:
                    logger.warning("Not waiting for the handler of %r.", job.claims)
                self._settler.finish(job.abandoned(may_be_victim=may_be_victim))
                pool.abandon(job)
                self.left_threads_behind = True
        ends = time.monotonic() + LAST_ACKS
        stored = self._settler.close(lambda: time.monotonic() < ends)
        while not self._announcer.is_empty and time.monotonic() < max(ends, self._deadline):
            self._wakeup.wait(0.05)
        if not stored:
            logger.error("Could not store the last acks. Those messages will be delivered again.")
        return stored

    def _has_work_to_wait_for(self) -> bool:
        return len(self._settler.leases) > sum(map(_hung, self._pools))


def _hung(pool: Pool[Job]) -> int:
    return sum(job.timed_out is not None for job in pool.running.copy())
