"""Steps and waits in an async handler, whose tasks may call them side by side."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from asgiref.sync import iscoroutinefunction, sync_to_async

from ...exceptions import StepError
from . import calls
from .journal import Journal, MessageLocked, waits_for_locks
from .records import STEP, Record

R = TypeVar("R")

FIRST_PAUSE, LONGEST_PAUSE = 0.01, 0.5


async def step(journal: Journal, name: str, function: Any, args: Any, kwargs: Any) -> Any:
    call = _next_call(journal, STEP, name)
    # Let other tasks start even if this step is recorded, or a replay would reorder their calls.
    await asyncio.sleep(0)
    if not journal.is_loaded:
        await sync_to_async(journal.load)()
    if (record := journal.recorded(call)) is not None:
        return record.value
    with calls.inside(journal, call, function):
        start = function if iscoroutinefunction(function) else sync_to_async(function)
        value = await start(*args, **kwargs)
        if inspect.isawaitable(value):  # from a lambda, say
            value = await value
    return (await _when_unlocked(partial(journal.write, calls.finished(call, value)))).value


async def wait(journal: Journal, sort: str, name: str, do: Callable[..., R], *args: Any) -> R:
    """A message has one due time and one `waitsFor`, so it cannot wait for two things."""
    call = _next_call(journal, sort, name)
    if (other := journal.open_wait) is not None:
        journal.refusal = StepError(f"{call} waits beside {other}. Await one and then the other.")
        raise journal.refusal
    journal.open_wait = call
    try:
        return await _when_unlocked(partial(do, journal, call, *args))
    finally:
        journal.open_wait = None


def _next_call(journal: Journal, sort: str, name: str) -> Record:
    """Tasks make their first calls in the order that they start, but later ones in any order."""
    call, task = journal.next_call(sort, name), asyncio.current_task()
    if task in journal.tasks and journal.task_of_name.setdefault(name, task) is not task:
        journal.refusal = StepError(
            f"Two asyncio tasks use the name {name!r}, and a replay could swap their records. "
            "Give each its own name, such as with the id of its item."
        )
        raise journal.refusal
    journal.tasks.add(task)
    return call


async def _when_unlocked(write: Callable[[], R]) -> R:
    """All async handlers share the ORM's one thread, so it must not wait for a view's lock."""
    pause = FIRST_PAUSE
    while True:
        try:
            return await sync_to_async(_without_waiting)(write)
        except MessageLocked:
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)


def _without_waiting(write: Callable[[], R]) -> R:
    token = waits_for_locks.set(False)
    try:
        return write()
    finally:
        waits_for_locks.reset(token)
