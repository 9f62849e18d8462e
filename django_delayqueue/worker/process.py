"""One worker process, from its start to its exit."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from django.db import connections

from ..core import conf
from ..db.store import Store
from ..db.timekeeper import Timekeeper
from ..lifecycle import announce
from ..models import WorkerRecord
from . import housekeeping, schedules
from .completer import Announcer, Completer
from .connections import ThreadConnections
from .deadlines import Deadlines
from .dispatcher import Dispatcher
from .event_loop import EventLoop
from .exactly_once import KeepAlive
from .health import Health, Heartbeat
from .isolation.pool import ProcessPool
from .jobs import Job
from .log import ErrorBackoff, logger, megabytes
from .metrics import ByQueue, LiveMetrics
from .options import ExitStatus, WorkerOptions
from .periodic import PeriodicRunner, PeriodicTask
from .poller import QueuePoller, share_tables
from .supervision import process_tree
from .supervision.surroundings import stores_named, tell_middleware
from .supervision.watchdog import CANCEL_PATIENCE, LoopProbe, Watchdog
from .threads import Pool, ThreadPool
from .wakeup import Wakeup

# How long the last acks may take, once the grace period is over.
LAST_ACKS = 5.0
# How long a claim that is under way may keep a stopping worker waiting.
LAST_CLAIM = 0.5
# How often the main thread looks at the memory, and at what an old process still waits for.
TICK = 0.1
# A burst gives up once each isolated process has failed to start this many times.
BURST_FAILED_STARTS = 3
HEARTBEAT = "send a heartbeat"


class Worker:
    """Builds a process's threads, starts them, and decides when and how they stop.

    It is *old* once it has handed over: it claims no more, and stays for its healthy handlers.
    """

    def __init__(
        self,
        options: WorkerOptions,
        replace: Callable[[], None],
        *,
        is_supervised: bool = False,
        stores: list[Store] | None = None,
        make_pool: Callable[..., Pool[Job]] = ThreadPool,
    ) -> None:
        """`replace` asks for another process to take over. It is called once at most.

        Celery's worker gives `stores` that are not declared, and a pool that hands jobs to Celery.
        """
        self._replace = replace
        self._is_old = threading.Lock()
        """Taken for good as it hands over."""
        self._older_processes = 0
        """How many keep its replacement from starting."""
        self._has_stuck_call = False
        self._is_supervised = is_supervised
        self.options = options
        self.left_threads_behind = False
        self._exit: ExitStatus | None = None
        """Set as soon as it is to stop."""
        self._deadline = 0.0
        """When the grace period ends."""
        self._is_drained = False
        """Whether it stops because a burst has found nothing due."""
        self._failure: BaseException | None = None
        self.thread = threading.Thread(target=self._serve, name="delayqueue-claims", daemon=True)
        self.turned_at = time.monotonic()
        stores = stores or stores_named(options.queues)
        shortest_lease = min(store.spec.worker_lease_ms for store in stores)
        self._deadlines = deadlines = Deadlines(
            {s.using for s in stores}, shortest_lease, self._on_stuck_call
        )
        self._keepalive = KeepAlive()
        self._wakeup = wakeup = Wakeup(deadlines)
        self._announcer = announcer = Announcer(wakeup.ring, deadlines)
        self._completer = completer = Completer(announcer.emit, wakeup.ring, deadlines)
        threads = make_pool(options.threads, completer.add, wakeup.ring, deadlines)
        loop = EventLoop(options.coroutines, completer.add, wakeup.ring, deadlines, options.threads)
        self._pools: list[Pool[Job]] = [threads, loop]
        """Those whose handlers run in this process, and cannot be killed."""
        self._loop, self._loop_probe = loop, LoopProbe(loop)
        self._isolated = ProcessPool(0, completer.add, wakeup.ring, deadlines, options, self._count)

        def pool_of(store: Store) -> Pool[Job]:
            if store.spec.isolated:
                return self._isolated
            return loop if store.queue.handlers[0].is_async else threads

        self._pollers = [
            QueuePoller(store, pool_of(store), self._keepalive)
            for store in stores
            if store.queue.handlers
        ]
        self._has_isolated = any(poller.pool is self._isolated for poller in self._pollers)
        share_tables(self._pollers)
        self._health = Health(self._pollers, self, completer, deadlines, options.liveness_file)
        self._heartbeat = heartbeat = Heartbeat(stores)
        self._watchdog = Watchdog(self._pools, completer.jobs, self._on_hang)
        self._dispatcher = Dispatcher(
            self._pollers,
            heartbeat.name,
            completer,
            wakeup,
            self._watchdog,
            announcer.emit,
            options.max_messages,
        )
        self._metrics = LiveMetrics(self._pollers)
        self._periodic = PeriodicRunner(self._periodic_tasks(stores), self._sign_off, deadlines)
        self._timekeeper = Timekeeper(stores[0].using, enabled=options.follow_database_clock)

    @property
    def isolated_code_files(self) -> frozenset[Path]:
        return self._isolated.code_files

    def hand_over(self, reason: str, level: int = logging.INFO) -> None:
        """Stop claiming, have a replacement started, and exit once the healthy handlers end."""
        self._dispatcher.is_stopping = True
        if self._exit is None and self._is_old.acquire(blocking=False):
            logger.log(level, "Worker %s will be replaced: %s.", self._heartbeat.name, reason)
            self._replace()
            self._periodic.hurry(HEARTBEAT)
            self._isolated.run_down()

    def wait_for_room(self, older_processes: int) -> None:
        """Note that so many old processes keep the replacement from starting, or 0 if none do."""
        self._older_processes = older_processes
        if older_processes:
            logger.warning("Worker %s %s.", self._heartbeat.name, self._no_room())

    def let_go(self) -> None:
        """Let other workers have the messages of stuck handlers. The process has to end next."""
        self._completer.let_go(LAST_CLAIM if self._exit is ExitStatus.UNFINISHED else LAST_ACKS / 2)

    def stop(self) -> None:
        """Give back what has not started and finish what has. Safe in a signal handler."""
        self._is_drained = False
        if self._exit is None:
            self._exit, self._deadline = ExitStatus.DONE, time.monotonic() + self.options.grace
        self._wakeup.ring()

    def stop_now(self) -> None:
        """Stop without waiting for the handlers that are running."""
        self._exit, self._deadline = ExitStatus.UNFINISHED, time.monotonic()
        self._wakeup.ring()

    def run(self) -> ExitStatus:
        """Work until stopped. This thread waits for no database, so it hears every signal."""
        for connection in connections.all(initialized_only=True):
            if not connection.in_atomic_block:
                connection.close()
        with announce.counting():
            stored = self._work()
        tell_middleware()
        logger.info("Worker %s stopped.", self._heartbeat.name)
        return self._exit if stored and self._exit is not None else ExitStatus.UNFINISHED

    def _work(self) -> bool:
        """Watch over the other threads, and then end them. Return whether all was stored."""
        self._deadlines.start()
        try:
            self.thread.start()
            while self._exit is None and self.thread.is_alive():
                self._health.show_alive()
                self._check_memory()
                if self._is_old.locked() and not self._can_still_finish_work():
                    self._exit = self._exit or ExitStatus.REPLACE_ME
                    self._wakeup.ring()
                is_limited = self.options.max_memory or self.options.max_messages
                self.thread.join(TICK if is_limited or self._is_old.locked() else 1.0)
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
            self._isolated.close()
            for pool in self._pools:
                pool.close()
                self.left_threads_behind |= pool.is_stuck
            self._announcer.close()
            self._wakeup.close()
            if not self.left_threads_behind:  # whose leases are still being renewed
                self._timekeeper.close()
        return stored

    # Why a process has to go

    def _on_hang(self, job: Job) -> None:
        # A warning, since the timeout itself is reported as the attempt's failure.
        self.hand_over(f"the handler of {job.attempting!r} ignored its timeout", logging.WARNING)
        # A coroutine may only be waiting for another, so it is judged when the process ends.
        if job.poller.pool.shares_a_thread:
            _roll_back(job)
        else:
            self._abandon(job)

    def _on_stuck_call(self, thread: threading.Thread) -> None:
        self._has_stuck_call = True
        self.hand_over("a call to the database is stuck", logging.WARNING)
        for pool in self._pools:
            for job, running_on in pool.running.copy().items():
                if running_on is thread:
                    job.is_hung = True
                    self._abandon(job)
        if thread is self._completer.thread:  # so no handler's result could be stored
            self._exit = self._exit or ExitStatus.REPLACE_ME

    def _check_memory(self) -> None:
        # One that has run nothing stays, since its replacement would be no smaller.
        limit, queues = self.options.max_memory, self._dispatcher.claimed_from
        if limit and queues and (used := process_tree.resident_memory()) > limit:
            self.hand_over(
                f"it uses {megabytes(used)}, and --max-memory is {megabytes(limit)}. "
                f"It has been running {', '.join(sorted(queues.copy()))}",
                logging.WARNING,
            )

    def _can_still_finish_work(self) -> bool:
        """Whether an old process has handlers or hooks left that are worth waiting for."""
        healthy = self._completer.jobs.matching(lambda job: not job.is_hung)
        is_in_doubt = self._has_stuck_call or _hung(self._loop)
        if is_in_doubt and self._loop_probe.is_held_up():
            healthy = [job for job in healthy if job.poller.pool is not self._loop]
        return bool(healthy) or not (self._announcer.is_empty or self._has_stuck_call)

    # The claiming thread

    def _start(self) -> None:
        self._timekeeper.keep_time()
        if self._has_isolated:
            self._isolated.start()
        self._metrics.start()
        self._periodic.start()
        self._completer.start(self._pollers)
        specs = [poller.store.spec for poller in self._pollers]
        self._keepalive.start([spec for spec in specs if not spec.isolated])
        self._watchdog.start(specs, is_supervised=self._is_supervised)
        if not self.options.burst:
            self._wakeup.watch(self._pollers)
        self._wakeup.listen()
        logger.info(
            "Worker %s started on %s.", self._heartbeat.name, ", ".join(self.options.queues)
        )

    def _serve(self) -> None:
        connections = ThreadConnections(self._deadlines)
        backoff = ErrorBackoff("claim messages")
        try:
            with connections.in_use:
                self._start()
            while self._exit is None:
                with connections.in_use:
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

    def _take_a_round(self) -> float:
        """Dispatch once, and return the seconds until the next time."""
        if self._announcer.is_behind:
            self.turned_at = max(self.turned_at, self._announcer.moved_at)  # slow is not stuck
            return 1.0  # the receivers have to catch up first
        self.turned_at = time.monotonic()
        if self._isolated.is_starting and (self.options.max_messages or self.options.max_memory):
            return 1.0  # or the other queues could use up each process before these had a turn
        # Only a look that follows the last ack can tell that nothing is due.
        last_look = self.options.burst and self._is_quiet()
        if last_look and self._has_isolated and not self._isolated.width:
            last_look = False  # its queues cannot be looked at until a process is ready
            if self._isolated.failed_starts >= BURST_FAILED_STARTS * self.options.isolated:
                logger.error("Giving up, since no isolated process starts.")
                self.stop_now()
        if not self._dispatcher.dispatch(everywhere=last_look) and last_look:
            self.stop()
            self._is_drained = True
        if self._dispatcher.allowance == 0:
            self.hand_over(f"it has taken {self.options.max_messages} messages")
        return self._dispatcher.sleep_time()

    def _is_quiet(self) -> bool:
        return not len(self._completer.jobs) and self._announcer.is_empty

    # Periodic work

    def _periodic_tasks(self, stores: list[Store]) -> dict[str, PeriodicTask]:
        cron = schedules.tasks(stores, burst=self.options.burst) if self.options.cron else {}
        return {
            HEARTBEAT: self._beat,
            "log repeated failures": announce.log_counts,
            **self._metrics.tasks(),
            **housekeeping.tasks(stores, self._pollers),
            **{name: self._while_current(task) for name, task in cron.items()},
        }

    def _while_current(self, task: PeriodicTask) -> PeriodicTask:
        """Skip a task once a replacement has started, whose code and schedules may be newer."""
        return lambda: 60 if self._is_old.locked() and not self._older_processes else task()

    def _beat(self) -> float:
        is_healthy = not (self._isolated.failed_starts or self._is_old.locked())
        # Those that are about to be ready count, or the first heartbeat would always say 0.
        isolated = self.options.isolated if is_healthy else self._isolated.width
        return self._heartbeat.beat(
            self._stalls(),
            isolated=isolated if self._has_isolated else None,
            phase=self._phase(),
        )

    def _phase(self) -> WorkerRecord.Phase | None:
        if self._exit in (ExitStatus.DONE, ExitStatus.UNFINISHED):
            return WorkerRecord.Phase.STOPPING
        return WorkerRecord.Phase.HANDING_OVER if self._is_old.locked() else None

    def _stalls(self) -> dict[str, str]:
        if not self._older_processes:
            return self._health.stalls()
        return {poller.store.kind: self._no_room() for poller in self._pollers}

    def _no_room(self) -> str:
        return (
            f"claims nothing, and cannot be replaced while {self._older_processes} older "
            "processes are still finishing their handlers"
        )

    def _count(self, using: str, activity: ByQueue) -> None:
        if conf.options().METRICS:
            self._metrics.meter.add(using, activity)

    def _sign_off(self) -> None:
        self._heartbeat.close()
        self._metrics.store_last()

    # Stopping

    def _stop_claiming(self) -> None:
        self._dispatcher.is_stopping = True
        self.thread.join(LAST_CLAIM)
        if self.thread.is_alive():
            self._deadlines.interrupt(self.thread, LAST_CLAIM)
            self.thread.join(LAST_CLAIM)

    def _wind_down(self) -> bool:
        """Give back, wait, interrupt and abandon, in that order. Return whether all was stored."""
        if self._exit is not ExitStatus.DONE or not self._is_quiet():
            logger.info("Worker %s is stopping.", self._heartbeat.name)
            self._periodic.hurry(HEARTBEAT)
        self._completer.lanes.close()
        for pool in (*self._pools, self._isolated):
            self._completer.give_back(pool.take_back())
        self._isolated.run_down()
        for job in self._completer.jobs.matching(bool):
            for lease in job.leases:
                lease.is_wanted_back = True
        self._wait_for_handlers(lambda: self._deadline)
        self._interrupt_handlers()
        self._isolated.kill_running()
        for pool in self._pools:
            for job in pool.running.copy():
                self.left_threads_behind = True
                if not job.is_hung:
                    logger.warning("Not waiting for the handler of %r.", job.leases)
                self._abandon(job)
        ends = time.monotonic() + LAST_ACKS
        stored = self._completer.close(lambda: time.monotonic() < ends)
        while not self._announcer.is_empty and time.monotonic() < max(ends, self._deadline):
            time.sleep(0.01)
        if not stored:
            logger.error("Could not store the last acks. Those messages will be delivered again.")
        return stored

    def _wait_for_handlers(self, until: Callable[[], float]) -> None:
        jobs = self._completer.jobs
        while time.monotonic() < until() and jobs.any(lambda job: not job.is_hung):
            self._health.show_alive(is_stopping=True)
            time.sleep(0.01)

    def _interrupt_handlers(self) -> None:
        """Ask those that are left to stop, and give them time to clean up, as a timeout does."""
        for pool in (*self._pools, self._isolated):
            for job in pool.running.copy():
                if not job.is_hung:
                    for lease in job.leases:
                        lease.interruption = lease.interruption or "stopping"
                    pool.cancel(job)
        ends = time.monotonic() + CANCEL_PATIENCE
        self._wait_for_handlers(lambda: 0 if self._exit is ExitStatus.UNFINISHED else ends)

    def _abandon(self, job: Job) -> None:
        """Stop waiting for a job's handler, and store a result in its stead."""
        if not job.is_abandoned:
            pool = job.poller.pool
            self._completer.abandon(job, may_be_victim=pool.shares_a_thread and _hung(pool) > 1)
            _roll_back(job)
            # To cancel a hung coroutine again would hide the call that it is stuck in.
            if not job.is_hung:
                pool.cancel(job)


def _roll_back(job: Job) -> None:
    if job.session and job in job.poller.pool.running:  # or its connections may be another's by now
        job.session.abandon()


def _hung(pool: Pool[Job]) -> int:
    return sum(job.is_hung for job in pool.running.copy())
