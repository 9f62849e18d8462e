"""Finding handlers that have run past their timeout, and that cannot be cancelled."""

import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from ..exceptions import HandlerTimeout
from ..queues import Queue
from .jobs import Job
from .log import logger
from .pool import Pool

TICK = 0.05
# A coroutine is cancelled at its timeout. One that is still there after this ignores it, or blocks.
CANCEL_PATIENCE = 2.0
FROZEN_PATIENCE = 5.0


class Watchdog:
    def __init__(self, pools: Sequence[Pool[Job]], on_hang: Callable[[], None]) -> None:
        self._pools = pools
        self._on_hang = on_hang
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="delayqueue-watchdog", daemon=True)
        self._frozen_after: float | None = None

    def start(self, queues: Sequence[Queue[Any]], *, is_supervised: bool) -> None:
        timeouts = [queue.timeout_ms for queue in queues if queue.timeout_ms]
        if timeouts and is_supervised:
            self._frozen_after = max(timeouts) / 1000 + FROZEN_PATIENCE
        if timeouts or any(queue.timeout_of for queue in queues):
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        armed_at = 0.0
        while not self._closing.is_set():
            if self._frozen_after and time.monotonic() > armed_at + 1:
                # C code that hangs with the GIL stops this thread too. This timer needs no GIL.
                faulthandler.dump_traceback_later(self._frozen_after, exit=True, file=2)
                armed_at = time.monotonic()
            for pool in self._pools:
                for job, runner in pool.running.copy().items():
                    self._inspect(job, runner)
            self._closing.wait(TICK)
        if armed_at:
            faulthandler.cancel_dump_traceback_later()

    def _inspect(self, job: Job, runner: object) -> None:
        timeout_ms = job.timeout_ms
        if timeout_ms is None or job.timed_out or not job.attempting:
            return
        patience = CANCEL_PATIENCE if job.lane.runner.handler.is_async else 0
        if time.monotonic() < job.began + timeout_ms / 1000 + patience:
            return
        error = HandlerTimeout(timeout_ms)
        if frame := sys._current_frames().get(getattr(runner, "ident", 0)):
            error.add_note("It was at:\n" + "".join(traceback.format_stack(frame)))
        job.timed_out = error
        logger.error(
            "The handler of %r timed out, so this process will be replaced.", job.attempting
        )
        self._on_hang()
