"""The worker's side of isolated queues: keeping processes, and recording those that die."""

import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import psutil
from django.db import Error, connections

from ...core import clock
from ...exceptions import HandlerCrashed, HandlerTimeout, InvalidPayload
from ...lifecycle.exits import NO_RESULT, SUSPECTED, Results, Succeeded, raised
from ...lifecycle.handler_context import OwnChange
from ...lifecycle.lease import Lease
from ..jobs import Job
from ..log import ErrorBackoff, logger, megabytes
from ..metrics import ByQueue
from ..options import WorkerOptions
from ..run import Run
from ..supervision import process_tree, subprocesses
from ..supervision.child import Child, ending
from ..supervision.stopping import STRAY_THREADS
from ..supervision.watchdog import CANCEL_PATIENCE, TICK
from ..threads import Pool
from . import runner

# An idle process is looked at this often, in case it has died.
IDLE_TICK = 0.5


@dataclass(eq=False)
class ProcessPool(Pool[Job]):
    """Runs each job alone in one of several processes, with a thread here to tend each.

    Its `width` is the number of processes that are ready, so no job waits for one to start.
    """

    takes_lanes = True

    options: WorkerOptions
    count: Callable[[str, ByQueue], None]
    """Adds to the live metrics of a database."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.errors = ErrorBackoff("start a process for isolated handlers")
        self.failed_starts = 0
        """How many there have been in a row."""
        self.code_files: frozenset[Path] = frozenset()
        """What its processes have imported, under --reload."""
        self._mark = os.environ.get(process_tree.MARK, "") + subprocesses.new_mark()
        self._change = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._guard: subprocess.Popen[bytes] | None = None
        self._has_started = self._is_ending = self._is_closed = False

    def start(self) -> None:
        self._guard = _start_guard(self._mark)
        for _ in range(self.options.isolated):
            thread = threading.Thread(target=self._keep, name="delayqueue-isolated", daemon=True)
            self._threads.append(thread)
            thread.start()

    @property
    def is_starting(self) -> bool:
        """Whether its first process is on its way."""
        return bool(self._threads) and not (self._has_started or self.failed_starts)

    def submit(self, work: Sequence[Job]) -> None:
        with self._change:
            self.waiting.extend(work)
            self._change.notify(len(work))

    def run_down(self) -> None:
        """End each process as soon as there is no job for it."""
        with self._change:
            self._is_ending = True
            self._change.notify_all()

    def kill_running(self) -> None:
        """Kill the handlers that are left, and wait until their results have been handed on."""
        self._is_closed = True
        self.run_down()
        ends = time.monotonic() + CANCEL_PATIENCE
        while self.running and time.monotonic() < ends:
            time.sleep(0.01)

    def close(self) -> None:
        self.kill_running()
        ends = time.monotonic() + CANCEL_PATIENCE
        for thread in self._threads:
            thread.join(max(ends - time.monotonic(), 0))
        if self._guard is not None:
            if not any(thread.is_alive() for thread in self._threads):
                self._guard.kill()  # what finished handlers have started may stay
            self._guard.communicate()

    def _keep(self) -> None:
        """Keep one process at work, and replace it when it ends."""
        while not self._is_ending:
            child = None
            try:
                child = Child.start(runner.serve, self._mark + subprocesses.new_mark(), links=2)
                if self._is_ready(child):
                    self.failed_starts = 0
                    self.errors.ended()
                    self._serve(child)
            except Exception as error:
                self.failed_starts += 1
                pause = self.errors.failed(error)
                with self._change:
                    self._change.wait_for(lambda: self._is_ending, pause)
            finally:
                if child is not None:
                    _end(child)

    def _is_ready(self, child: Child) -> bool:
        """Wait until a new process has set up. Return False if it is no longer wanted."""
        child.tell(self.options)
        while not child.links[0].has_news(TICK) and child.poll() is None:
            if self._is_ending:
                child.kill()
                return False
        if not (child.links[0].has_news() and child.links[0].receive()):
            raise ChildProcessError(f"It {ending(_wait_for_exit(child))}.")
        return True

    def _serve(self, child: Child) -> None:
        """Give a process one job after another, until it dies, grows too big or is not needed."""
        limit, checked_at, queues = self.options.max_memory, 0.0, set()
        self._widen(1)
        try:
            while (job := self._next(child)) is not None:
                delivery, results = _Delivery(job, child, self.count), None
                try:
                    results = delivery.run(lambda: self._is_closed)
                except Exception:
                    logger.exception("Unexpected error in the worker. Its messages will run again.")
                    child.kill()
                    _wait_for_exit(child)
                if delivery.imported:
                    self.code_files |= delivery.imported
                queues.add(job.poller.store.queue.name)
                is_spent = child.poll() is not None
                if limit and not is_spent and (now := time.monotonic()) > checked_at + TICK:
                    checked_at, is_spent = now, _is_too_big(child, limit, queues)
                if is_spent:
                    break
                self._finished(job, results)
        finally:
            self._widen(-1)  # first, or a job would be claimed for a process that has gone
        if job is not None:
            self._finished(job, results)

    def _next(self, child: Child) -> Job | None:
        """Wait for a job. Return None if the process has died, or the pool is running down."""
        with self._change:
            while child.poll() is None:
                with suppress(IndexError):
                    job = self.waiting.popleft()
                    self.running[job] = child
                    return job
                if self._is_ending:
                    return None
                self._change.wait(IDLE_TICK)
        logger.warning("The idle isolated process %d %s.", child.pid, ending(_wait_for_exit(child)))
        return None

    def _widen(self, by: int) -> None:
        with self._change:
            self.width += by
            self._has_started = True
        self.ring()


class _ChangeElsewhere(OwnChange):
    """A change that a handler made to its own message in an isolated process.

    It counts only if the row is then not found.
    """

    def __init__(self, news: runner.Changed) -> None:
        self.row, self.is_finished, self._committed = news.row, news.is_finished, True


class _Delivery:
    """Follows one job through one process.

    It copies the news onto the job, so that the worker's other threads see how far it has got.
    """

    def __init__(self, job: Job, child: Child, count: Callable[[str, ByQueue], None]) -> None:
        self._job, self._child, self._count = job, child, count
        self._leases = {lease.id: lease for lease in job.leases}
        self._told: dict[Lease, runner.Interruption] = {}
        self.imported: frozenset[Path] = frozenset()
        self._has_begun = False
        self._notes: list[str] = []
        self._cancelled_at = math.inf

    def run(self, is_stopping: Callable[[], bool]) -> Results:
        """Send the job, and wait until it is done, or its process dies or has to be killed."""
        job, child, began = self._job, self._child, time.monotonic()
        if began > job.stale_at or any(map(job.is_paused, job.leases)):
            return job.give_back()
        leases = [
            (each.token, each.owner, _picklable(each.row), each.attempt) for each in job.leases
        ]
        child.tell(runner.Order(job.poller.store.kind, leases, clock.correction))
        link, look_at = child.links[0], began + TICK
        while True:
            if link.has_news(TICK):
                if (news := link.receive()) is None:
                    break
                if isinstance(news, runner.Done):
                    job.poller.pace.ran(time.monotonic() - began)
                    return self._done(news)
                self._note(news)
            elif child.poll() is not None and not link.has_news():  # its own fork has the link
                break
            if (now := time.monotonic()) >= look_at:
                look_at = now + TICK / 2
                self._pass_on_interruptions()
                if is_stopping() or self._is_overdue(now) or self._ignores_a_cancel(now):
                    child.kill()
                    return self._died(was_killed=True)
        return self._died(was_killed=False)

    def _note(self, news: object) -> None:
        job = self._job
        match news:
            case runner.Began(attempts, started_at):
                for id, attempt in attempts.items():
                    self._leases[id].attempt, self._leases[id].started_at = attempt, started_at
                job.timeout_ms, job.began = None, time.monotonic()
                job.attempting, self._has_begun = [self._leases[id] for id in attempts], True
            case runner.Timed(timeout_ms):
                job.timeout_ms, job.began = timeout_ms, time.monotonic()
            case runner.TimedOut(notes):
                self._notes = notes
            case runner.Changed(id, merged_rows=merged_rows):
                self._leases[id].own_change = _ChangeElsewhere(news)
                self._leases[id].merged_rows = merged_rows
            case runner.Imported(files):
                self.imported = files
            case runner.Progressed(id, progress):
                self._leases[id].unsent_progress = progress

    def _pass_on_interruptions(self) -> None:
        for lease in self._job.leases:
            if lease.interruption or lease.is_wanted_back:
                news = runner.Interruption(
                    lease.token, lease.id, lease.interruption, lease.is_wanted_back
                )
                # Only once it has begun is the process sure to know the lease.
                if self._has_begun and news != self._told.get(lease):
                    self._told[lease] = news
                    self._child.links[1].send(news)

    def _is_overdue(self, now: float, patience: float = CANCEL_PATIENCE) -> bool:
        timeout_ms = self._job.timeout_ms
        return timeout_ms is not None and now >= self._job.began + timeout_ms / 1000 + patience

    def _ignores_a_cancel(self, now: float) -> bool:
        """Whether all its messages were cancelled so long ago that it should have stopped."""
        causes = {each.own_change is None and each.interruption for each in self._job.attempting}
        self._cancelled_at = min(self._cancelled_at, now) if causes == {"cancelled"} else math.inf
        return now >= self._cancelled_at + CANCEL_PATIENCE

    def _done(self, news: runner.Done) -> Results:
        job = self._job
        job.attempting = ()
        for pause in news.pauses:
            job.note_pause(*pause)
        if news.activity:
            self._count(job.poller.store.using, news.activity)
            job.poller.wake()  # for a retry, or for what waited behind it
        results: Results = dict.fromkeys(job.leases, NO_RESULT)
        for id, (result_json, why_not_stored) in news.successes.items():
            results[self._leases[id]] = Succeeded(None, result_json, why_not_stored)
        return results

    def _died(self, *, was_killed: bool) -> Results:
        """Work out the results, once nothing of the handler is left."""
        job, child = self._job, self._child
        how = ending(_wait_for_exit(child))
        process_tree.kill_marked(child.mark)
        error: Exception | None = None
        if self._is_overdue(time.monotonic(), CANCEL_PATIENCE if not was_killed else 0):
            error = HandlerTimeout(job.timeout_ms)
            for note in (f"It did not stop, so its process {how}.", *self._notes):
                error.add_note(note)
        elif not was_killed:
            error = HandlerCrashed(how)
        attempting, job.attempting = job.attempting, ()
        if len(attempting) != 1 or error is None:
            logger.warning("The process %d, which had %r, %s.", child.pid, job.leases, how)
        if error is not None and not attempting:
            # It died before or after the handler, so only a second time shows that it is to blame.
            [first, *others], spec = job.leases, job.poller.store.spec
            if others or not spec.is_suspect(first.row.lapseCount):
                return dict.fromkeys(job.leases, SUSPECTED)
            return {first: raised(first, error)}
        for lease in attempting:
            _open(lease)
        run = Run(job.leases)
        run.attempting, run.timed_out = attempting, cast(HandlerTimeout, error)
        return job.poller.executor.abandon(run, may_be_victim=False)


def _picklable(row: Sequence[object]) -> tuple[object, ...]:
    return tuple([bytes(each) if type(each) is memoryview else each for each in row])


def _open(lease: Lease) -> None:
    """Decode the payload for the retry policy and the hooks, as the process did unharmed."""
    copy = lease.own_change.row if lease.own_change else None
    if copy is not None and lease.row.payload is None:
        lease.row = lease.row._replace(payload=copy.payload)
    try:
        lease.open()
    except (Error, InvalidPayload) as error:
        logger.warning("Could not read the payload of %r: %s", lease, error)
    finally:
        connections.close_all()


def _is_too_big(child: Child, limit: int, queues: set[str]) -> bool:
    """Whether a process has passed --max-memory, which is then logged."""
    if (used := process_tree.resident_memory(child.pid)) > limit:
        logger.warning(
            "The isolated process %d will be replaced: it uses %s, and --max-memory is %s. "
            "It has been running %s.",
            *(child.pid, megabytes(used), megabytes(limit), ", ".join(sorted(queues))),
        )
    return used > limit


def _wait_for_exit(child: Child, patience: float = CANCEL_PATIENCE) -> int:
    """Wait for a process that is on its way out, and kill it if it takes too long."""
    kill_at = time.monotonic() + patience
    while (status := child.poll()) is None:
        if time.monotonic() >= kill_at:
            child.kill()
        time.sleep(0.01)
    return status


def _end(child: Child) -> None:
    child.close()
    _wait_for_exit(child, STRAY_THREADS + 1)


def _start_guard(mark: str) -> "subprocess.Popen[bytes]":
    """Start a small process that kills all the others if this one is killed.

    They cannot be left to notice, since C code may keep them from running any Python.
    """
    env = os.environ | {"PYTHONPATH": str(Path(psutil.__file__).parent.parent)}
    command = [sys.executable, "-P", process_tree.__file__, mark]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=env)
