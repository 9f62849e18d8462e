"""One worker process, from its start to its exit."""

import threading
import time
from collections.abc import Sequence
from functools import partial

from django.db import connections

from ..core import middleware, registry
from ..lifecycle import failure_log
from ..storage.store import Store
from ..storage.timekeeper import Timekeeper
from .announcer import Announcer
from .backoff import ErrorBackoff
from .completer import Completer
from .connections.deadlines import Deadlines
from .connections.keepalive import KeepAlive
from .connections.upkeep import ThreadConnections
from .dispatcher import Dispatcher
from .jobs import Job
from .log import logger
from .options import Exit, WorkerOptions
from .periodic import housekeeping, locks, schedules, statistics
from .periodic.metrics import LiveMetrics
from .periodic.runner import PeriodicRunner, PeriodicTask
from .poller import QueuePoller, share_tables
from .pools.base import Pool
from .pools.event_loop import EventLoop
from .pools.threads import ThreadPool
from .supervision import subprocesses
from .supervision.health import Health
from .supervision.watchdog import Watchdog
from .wakeup import Wakeup

# How long the last acks may take, once the grace period is over.
LAST_ACKS = 5.0
# How long a claim that is under way may keep a stopping worker waiting.
LAST_CLAIM = 0.5


def stores_named(names: Sequence[str]) -> list[Store]:
    return [Store.of(queue) for queue in registry.served() if queue.name in names]


class Worker:
    def __init__(self, options: WorkerOptions, *, is_supervised: bool = False) -> None:
        self._is_supervised = is_supervised
        self.options = options
        self.left_threads_behind = False
        self._exit: Exit | None = None
        self._deadline = 0.0
        self._is_drained = False
        self._failure: BaseException | None = None
        self.thread = threading.Thread(target=self._serve, name="delayqueue-claims", daemon=True)
        self.turned_at = time.monotonic()
        stores = stores_named(options.queues)
        replace_me = partial(self.stop, Exit.REPLACE_ME)
        shortest_lease = min(store.spec.worker_lease_ms for store in stores)
        self._deadlines = deadlines = Deadlines(
            {s.using for s in stores}, shortest_lease, replace_me
        )
        self._keepalive = KeepAlive()
        self._wakeup = wakeup = Wakeup(deadlines)
        self._announcer = announcer = Announcer(wakeup.ring, deadlines)
        self._completer = completer = Completer(announcer.emit, wakeup.ring, deadlines)
        threads = ThreadPool[Job](options.threads, completer.add, wakeup.ring, deadlines)
        loop = EventLoop(options.coroutines, completer.add, wakeup.ring, deadlines)
        self._pools: list[Pool[Job]] = [threads, loop]
        self._pollers = [
            QueuePoller(store, threads, loop, self._keepalive)
            for store in stores
            if store.queue.handlers
        ]
        share_tables(self._pollers)
        self._health = health = Health(
            self._pollers, self, completer, deadlines, options.liveness_file
        )
        self._heartbeat = heartbeat = housekeeping.Heartbeat(stores)
        self._watchdog = Watchdog(self._pools, completer.jobs, replace_me)
        self._dispatcher = Dispatcher(
            self._pollers,
            heartbeat.name,
            completer,
            wakeup,
            self._watchdog,
            announcer.emit,
            options.max_messages,
        )
        tasks: dict[str, PeriodicTask] = {
            "send a heartbeat": lambda: heartbeat.beat(health.stalls()),
            "log repeated failures": failure_log.log_counts,
        }
        self._metrics = LiveMetrics(self._pollers)
        tasks |= self._metrics.tasks() | housekeeping.tasks(stores)
        tasks |= statistics.tasks(self._pollers) | locks.tasks(self._pollers)
        tasks |= schedules.tasks(stores, burst=options.burst) if options.cron else {}
        self._periodic = PeriodicRunner(tasks, self._sign_off, deadlines)
        self._timekeeper = Timekeeper(stores[0].using, enabled=options.follow_database_clock)

    def stop(self, exit: Exit = Exit.DONE) -> None:
        """Give back what has not started and finish what has. Safe in a signal handler."""
        self._is_drained = False
        if self._exit is None:
            self._deadline = time.monotonic() + self.options.grace
        if self._exit is None or self._exit is Exit.REPLACE_ME:
            self._exit = exit
        self._wakeup.ring()

    def stop_now(self) -> None:
        self._exit, self._deadline = Exit.UNFINISHED, time.monotonic()
        self._wakeup.ring()

    def run(self) -> Exit:
        """The calling thread never waits for a database, so it always hears a signal."""
        for connection in connections.all(initialized_only=True):
            if not connection.in_atomic_block:
                connection.close()
        with failure_log.counting():
            stored = self._work()
        _tell_middleware()
        logger.info("Worker %s stopped.", self._heartbeat.name)
        return self._exit if stored and self._exit is not None else Exit.UNFINISHED

    def _work(self) -> bool:
        """Until it is told to stop. False if some results could not be stored."""
        self._deadlines.start()
        try:
            self.thread.start()
            while self._exit is None and self.thread.is_alive():
                self._health.show_alive()
                self.thread.join(1.0)
            if self._failure is not None:
                raise self._failure
            self._stop_claiming()
            stored = self._wind_down()
            self._periodic.close(finish=lambda: self._is_drained)
        finally:
            self._metrics.close()
            self._deadlines.close()
            self._keepalive.close()
            self._watchdog.close()
            for pool in self._pools:
                pool.close()
                self.left_threads_behind |= pool.is_stuck
            self._announcer.close()
            self._wakeup.close()
            self._timekeeper.close()
        return stored

    def _start(self) -> None:
        self._timekeeper.keep_time()
        self._metrics.start()
        self._periodic.start()
        self._completer.start(self._pollers)
        specs = [poller.store.spec for poller in self._pollers]
        self._keepalive.start(specs)
        self._watchdog.start(specs, is_supervised=self._is_supervised)
        if not self.options.burst:
            self._wakeup.watch(self._pollers)
        self._wakeup.listen()
        logger.info(
            "Worker %s started on %s.", self._heartbeat.name, ", ".join(self.options.queues)
        )

    def _sign_off(self) -> None:
        self._heartbeat.close()
        self._metrics.store_last()

    def _serve(self) -> None:
        connections = ThreadConnections(self._deadlines)
        backoff = ErrorBackoff("claim messages")
        try:
            self._start()
            while self._exit is None:
                try:
                    self._wakeup.listen()
                    self._timekeeper.keep_time()
                    pause = self._take_a_round()
                    backoff.ended()
                except Exception as error:
                    self.turned_at, pause = time.monotonic(), backoff.failed(error)
                connections.after_queries()
                self._wakeup.wait(min(pause, 1.0))
        except BaseException as error:
            self._failure = error
        finally:
            connections.close()

    def _stop_claiming(self) -> None:
        self._dispatcher.is_stopping = True
        self.thread.join(LAST_CLAIM)
        if self.thread.is_alive():
            self._deadlines.interrupt(self.thread, LAST_CLAIM)
            self.thread.join(LAST_CLAIM)

    def _take_a_round(self) -> float:
        if self._announcer.is_behind:
            self.turned_at = max(self.turned_at, self._announcer.moved_at)  # slow is not stuck
            return 1.0  # the receivers have to catch up first
        self.turned_at = time.monotonic()
        quiet = self._is_quiet()
        if quiet and self._dispatcher.allowance == 0:
            self.stop(Exit.REPLACE_ME)
        # Only a look that follows the last ack can tell that nothing is due.
        last_look = quiet and self.options.burst
        if not self._dispatcher.dispatch(everywhere=last_look) and last_look:
            self.stop()
            self._is_drained = True
        return self._dispatcher.sleep_time()

    def _is_quiet(self) -> bool:
        return not len(self._completer.jobs) and self._announcer.is_empty

    def _wind_down(self) -> bool:
        """False if some results could not be stored. Those messages will be delivered again."""
        if self._exit is not Exit.DONE or not self._is_quiet():
            logger.info("Worker %s is stopping.", self._heartbeat.name)
        for pool in self._pools:
            for job in pool.take_back():
                self._completer.add(job, job.give_back())
        for job in self._completer.jobs.matching(bool):
            for lease in job.leases:
                lease.is_wanted_back = True
        while time.monotonic() < self._deadline and self._has_work_to_wait_for():
            self._health.show_alive(is_stopping=True)
            time.sleep(0.01)
        if any(pool.running for pool in self._pools):
            self.left_threads_behind = True
            subprocesses.freeze()
        for pool in self._pools:
            may_be_victim = pool.shares_a_thread and _hung(pool) > 1
            for job in pool.running.copy():
                if job.timed_out is None:
                    logger.warning("Not waiting for the handler of %r.", job.leases)
                self._completer.abandon(job, may_be_victim=may_be_victim)
                pool.abandon(job)
                self.left_threads_behind = True
        ends = time.monotonic() + LAST_ACKS
        stored = self._completer.close(lambda: time.monotonic() < ends)
        while not self._announcer.is_empty and time.monotonic() < max(ends, self._deadline):
            time.sleep(0.01)
        if not stored:
            logger.error("Could not store the last acks. Those messages will be delivered again.")
        return stored

    def _has_work_to_wait_for(self) -> bool:
        return len(self._completer.jobs) > sum(map(_hung, self._pools))


def _tell_middleware() -> None:
    for each in middleware.installed():
        try:
            each.worker_stopped()
        except Exception:
            logger.exception("%s.worker_stopped raised.", type(each).__name__)


def _hung(pool: Pool[Job]) -> int:
    return sum(job.is_hung for job in pool.running.copy())
