"""Making the asyncio tasks of one handler replay as they first ran."""

import asyncio
import sys
import time
from bisect import insort
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from .records import CANCELLED, Record

Task = asyncio.Task[Any]

PATIENCE = 1.0
"""Seconds that a replay may lag behind the first run before it counts as taking another path."""
ROUNDS_BETWEEN_TURNS = 10
"""Of the event loop. An outcome takes one or two to pass each task on its way to the handler."""

lineage: ContextVar[tuple[Task, ...]] = ContextVar("delayqueue_lineage", default=())
"""The handler's own task, this task's other ancestors, and this task once it has made a call."""
MAX_LINEAGE = 100
"""So that tasks that start one another for ever are not all kept in memory."""


def trace_lineage() -> None:
    """Make each task that a handler starts on this loop know which task started it."""
    loop = asyncio.get_running_loop()
    if not isinstance(factory := loop.get_task_factory(), _TracingFactory):
        loop.set_task_factory(_TracingFactory(factory))


class _TracingFactory:
    """A task factory that adds the task that starts another to the new one's `lineage`."""

    def __init__(self, inner: Callable[..., Any] | None) -> None:
        self._inner = inner

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        if 0 < len(known := lineage.get()) < MAX_LINEAGE:
            parent = asyncio.current_task(loop)
            if parent is not None and parent not in known:
                lineage.set((*known, parent))  # which the new task copies
        if self._inner is None:
            return asyncio.Task(coroutine, loop=loop, **options)
        return self._inner(loop, coroutine, **options)


class Tasks:
    """What is known of the handler's tasks, which asyncio does not relate to each other."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.are_several = False
        """Whether any but the handler's own has made a call."""
        self.open_wait: Record | None = None
        """The wait that one of them has begun."""
        self.running: set[asyncio.Future[None]] = set()
        """One for each step that has begun and not ended."""
        self.parked: set[Task] = set()
        """Those that wait to be cancelled, as they were in an earlier run."""
        self._callers: set[Task] = set()
        self._owners: dict[str, Task] = {}
        """Which task uses each name, not counting a task's first call."""
        self._last_use: dict[str, tuple[int, int]] = {}
        """The census and the round of the event loop in which each name was last used."""
        self._first_seen: WeakKeyDictionary[Task, int] = WeakKeyDictionary()
        self._census = self._round = 0

    def enter(self, name: str) -> bool:
        """Note this task's call. False if a replay could number it among its namesakes otherwise.

        Tasks that are started together make their first calls in order, unless they await something
        else beforehand. Later calls come in any order.
        """
        task = current_task()
        if task not in self._first_seen:
            self._take_census()
        is_first, is_handler = task not in self._callers, task in lineage.get()[:1]
        last, self._last_use[name] = self._last_use.get(name), (self._census, self._round)
        asyncio.get_running_loop().call_soon(self._next_round)
        if not is_first:
            return self._owners.setdefault(name, task) is task
        self._callers.add(task)
        if not is_handler:
            self.are_several = True
            lineage.set((*lineage.get(), task))
        if is_handler or last is None:
            return True
        return self._first_seen[task] > last[0] or self._round == last[1]

    def witnesses(self, error: BaseException) -> Callable[[], bool]:
        """Return a test of whether the code that calls it may have seen this task's error."""
        census, task, ancestors = self._take_census(), current_task(), lineage.get()

        def is_witness() -> bool:
            # asyncio has no public way to ask if a task's exception has been retrieved.
            if getattr(task, "_log_traceback", False):
                return False
            others = (each for each in lineage.get() if each not in ancestors)
            is_bystander = any(self._first_seen.get(each, census + 1) <= census for each in others)
            return not is_bystander or sys.exception() is error

        return is_witness

    def _take_census(self) -> int:
        """Number the loop's tasks, to tell later which of them existed by now."""
        self._census += 1
        for task in asyncio.all_tasks().difference(self._first_seen):
            self._first_seen[task] = self._census
        return self._census

    def _next_round(self) -> None:
        self._round += 1


class Turns:
    """Lets calls return one at a time, in the order of their records' positions."""

    def __init__(self, recorded: Iterable[Record], tasks: Tasks) -> None:
        self._tasks = tasks
        returned = (each for each in recorded if each.sort != CANCELLED)
        self._expected = deque(sorted(returned, key=lambda each: each.position))
        self._arrived: set[str] = set()
        self._line: list[tuple[int, asyncio.Event]] = []
        self._is_taken = False

    @asynccontextmanager
    async def take(self, record: Record) -> AsyncIterator[None]:
        """Wait until it is this record's turn, and keep the others waiting for the block."""
        self._arrived.add(record.id)
        entry = record.position, asyncio.Event()
        insort(self._line, entry, key=lambda each: each[0])
        try:
            self._wake_first()
            await self._wait(record, entry[1])
            self._is_taken = True
        finally:
            self._line.remove(entry)
            self._wake_first()
        try:
            yield
        finally:
            self._release(ROUNDS_BETWEEN_TURNS if self._tasks.are_several else 0)

    async def _wait(self, record: Record, woken: asyncio.Event) -> None:
        while True:
            woken.clear()
            if self._is_taken or self._line[0][1] is not woken:
                await woken.wait()
            elif (missing := self._missing_before(record)) is None:
                return
            else:
                try:
                    lag = max(missing.startedAt - record.startedAt, 0) / 1000
                    async with asyncio.timeout(lag + PATIENCE):
                        await woken.wait()
                except TimeoutError:
                    # This replay has taken another path, so wait for no call that has not come.
                    self._expected.clear()

    def _missing_before(self, record: Record) -> Record | None:
        """An earlier record that some other task may be about to ask for."""
        expected = self._expected
        while expected and expected[0].position < record.position:
            if expected[0].id not in self._arrived and self._tasks.are_several:
                return expected[0]
            expected.popleft()
        return None

    def _wake_first(self) -> None:
        if self._line and not self._is_taken:
            self._line[0][1].set()

    def _release(self, rounds: int) -> None:
        if rounds:
            asyncio.get_running_loop().call_soon(self._release, rounds - 1)
        else:
            self._is_taken = False
            self._wake_first()


def current_task() -> Task:
    task = asyncio.current_task()
    assert task is not None
    return task
