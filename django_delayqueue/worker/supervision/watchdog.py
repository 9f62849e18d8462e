"""Finding handlers that have run past their timeout, and that do not stop."""

import asyncio
import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence

from asgiref.sync import sync_to_async

from ..._compat import is_awaiting_sync_call
from ...core.spec import QueueSpec
from ...exceptions import HandlerTimeout
from ..jobs import Job, LeasedJobs
from ..threads import Pool

TICK = 0.05
# At its timeout, a coroutine is cancelled and a thread can hear of it. One that is still there
# this many seconds later is taken to hang.
CANCEL_PATIENCE = 2.0
# A process whose threads have all stood still for this long beyond a timeout ends itself.
FROZEN_PATIENCE = 5.0
# An old process stops waiting for async handlers that a stuck one has held up for this long.
HELD_UP_PATIENCE = 30.0


class Watchdog:
    """A thread that marks jobs as timed out, and calls `on_hang` for those that still go on."""

    def __init__(
        self, pools: Sequence[Pool[Job]], jobs: LeasedJobs, on_hang: Callable[[Job], None]
    ) -> None:
        self._pools = pools
        self._jobs = jobs
        self._on_hang = on_hang
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="delayqueue-watchdog", daemon=True)
        self._frozen_after: float | None = None
        self._timer_lock = threading.Lock()
        self._timer_set_at: float | None = None

    def start(self, specs: Sequence[QueueSpec], *, is_supervised: bool) -> None:
        timeouts = [spec.timeout_ms for spec in specs if spec.timeout_ms and not spec.isolated]
        if timeouts and is_supervised:
            self._frozen_after = max(timeouts) / 1000 + FROZEN_PATIENCE
        if timeouts or any(callable(spec.timeout) for spec in specs):
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def before_start(self, spec: QueueSpec) -> None:
        """Set the timer for a job of this queue, which could freeze the watchdog's own thread."""
        if spec.timeout_ms and not spec.isolated:
            self._tend_timer()

    def _run(self) -> None:
        while not self._closing.wait(TICK):
            if self._timer_set_at is not None:
                self._tend_timer()
            for pool in self._pools:
                for job, thread in pool.running.copy().items():
                    self._inspect(job, thread)
        self._tend_timer()

    def _tend_timer(self) -> None:
        """Keep putting off faulthandler's timer, which ends the process if this thread stops.

        C code that hangs with the GIL stops every thread, but not that timer. It runs only while
        work with a timeout is leased, since other handlers may take their time.
        """
        if self._frozen_after is None:
            return
        with self._timer_lock:
            now = time.monotonic()
            if self._closing.is_set() or not self._jobs.any(_has_timeout):
                faulthandler.cancel_dump_traceback_later()
                self._timer_set_at = None
            elif self._timer_set_at is None or now > self._timer_set_at + 1:
                faulthandler.dump_traceback_later(self._frozen_after, exit=True, file=2)
                self._timer_set_at = now

    def _inspect(self, job: Job, thread: object) -> None:
        timeout_ms = job.timeout_ms
        if timeout_ms is None or job.is_hung or not job.attempting:
            return
        overdue = time.monotonic() - job.began - timeout_ms / 1000
        job.is_hung = overdue >= CANCEL_PATIENCE
        is_over = job.is_hung if job.poller.executor.handler.is_async else overdue >= 0
        if is_over and job.timed_out is None:
            job.timed_out = timeout_of(thread, timeout_ms)
        if job.is_hung:
            self._on_hang(job)


class LoopProbe:
    """Tells whether the healthy handlers on an event loop can still finish beside a stuck one.

    They cannot if it blocks the loop, or if it blocks the ORM's thread and they all wait for that.
    """

    def __init__(self, pool: Pool[Job]) -> None:
        self._pool = pool
        self._moved_at: float | None = None
        self._query: asyncio.Future[None] | None = None

    def is_held_up(self) -> bool:
        """Whether they have not moved for `HELD_UP_PATIENCE`. Call it often, to keep probing."""
        self._moved_at = self._moved_at or time.monotonic()
        for task in list(self._tasks())[:1]:
            task.get_loop().call_soon_threadsafe(self._look)
        return time.monotonic() > self._moved_at + HELD_UP_PATIENCE

    def _tasks(self) -> dict[asyncio.Task[object], Job]:
        running = self._pool.running.copy().items()
        return {task: job for job, task in running if isinstance(task, asyncio.Task)}

    def _look(self) -> None:
        jobs = self._tasks()
        hung = {task for task, job in jobs.items() if job.is_hung}
        waiting = sum(map(is_awaiting_sync_call, asyncio.all_tasks() - hung - {self._query}))
        has_answered = self._query is None or self._query.done()
        if has_answered:
            self._query = asyncio.ensure_future(sync_to_async(lambda: None)())
        if has_answered or waiting < len(jobs) - len(hung):
            self._moved_at = time.monotonic()


def timeout_of(thread: object, timeout_ms: int) -> HandlerTimeout:
    """Return the error for a handler that still runs on this thread, with where it has got to."""
    error = HandlerTimeout(timeout_ms)
    if frame := sys._current_frames().get(getattr(thread, "ident", 0)):
        error.add_note("It was at:\n" + "".join(traceback.format_stack(frame)))
    return error


def _has_timeout(job: Job) -> bool:
    spec = job.poller.store.spec
    return spec.timeout_ms is not None and not spec.isolated
