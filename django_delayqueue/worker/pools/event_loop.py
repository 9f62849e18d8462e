"""Async handlers, all on one event loop in a thread of its own."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any

from asgiref.sync import sync_to_async
from django.db import Error, connections

from ...execution import async_subprocesses
from ..connections.upkeep import CHECK_EVERY, ThreadConnections
from ..jobs import Job
from ..log import logger
from .base import Pool


class EventLoop(Pool[Job]):
    """The handlers' ORM calls all go to asgiref's one thread, so they share one connection."""

    shares_a_thread = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._connections: ThreadConnections | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._checked_at = -CHECK_EVERY

    def submit(self, work: Sequence[Job]) -> None:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            async_subprocesses.track(self._loop)
            threading.Thread(
                target=_keep_running, args=[self._loop], name="delayqueue-loop", daemon=True
            ).start()
        self.waiting.extend(work)
        self._loop.call_soon_threadsafe(self._start_waiting)

    def cancel(self, work: Job) -> None:
        task = self.running.get(work)
        if self._loop is not None and isinstance(task, asyncio.Task):
            self._loop.call_soon_threadsafe(task.cancel)

    def abandon(self, work: Job) -> None:
        self.cancel(work)

    def close(self) -> None:
        if self._loop is not None:
            closing = asyncio.run_coroutine_threadsafe(self._end_threads(), self._loop)
            try:
                closing.result(1)
            except TimeoutError:
                self.is_stuck = True
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _start_waiting(self) -> None:
        # These are first in line for the ORM's thread, and so ahead of the handlers' queries.
        now = time.monotonic()
        is_old = now >= self._checked_at + CHECK_EVERY
        if self.waiting and (is_old or self.deadlines.last_failure > self._checked_at):
            self._checked_at = now
            self._spawn(sync_to_async(self._check_connections)())
        upkeep = self._connections
        if upkeep and upkeep.has_schemas and self.waiting and not self.running:
            self._spawn(sync_to_async(upkeep.reset_schemas)())
        while len(self.running) < self.width:
            try:
                job = self.waiting.popleft()
            except IndexError:
                return
            self.running[job] = self._spawn(self._run(job))

    def _check_connections(self) -> None:
        self._connections = self._connections or ThreadConnections(self.deadlines)
        self._connections.check()

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # A context of its own, so that nothing that one handler sets reaches the next.
        task = asyncio.get_running_loop().create_task(coroutine, context=contextvars.Context())
        self._tasks.add(task)  # the loop itself keeps only weak references
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run(self, job: Job) -> None:
        results = None
        try:
            results = await job.arun(time.monotonic())
        except BaseException:
            logger.exception("Unexpected error in the worker. Its messages will be run again.")
        if any(isinstance(getattr(each, "error", None), Error) for each in job.results.values()):
            self._checked_at = -CHECK_EVERY
        self._finished(job, results)
        self._start_waiting()

    async def _end_threads(self) -> None:
        await sync_to_async(connections.close_all)()
        await asyncio.get_running_loop().shutdown_default_executor()


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio lets these out of the loop, as well as passing them to whoever awaits the task.
        with suppress(SystemExit, KeyboardInterrupt):
            return loop.run_forever()
