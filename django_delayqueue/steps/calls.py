"""Making a handler's steps and waits, from plain code and from async code."""

import asyncio
import inspect
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, TypeVar

from asgiref.sync import iscoroutinefunction, sync_to_async

from ..core import clock, middleware
from ..exceptions import StepError
from ..lifecycle.exits import as_json
from ..lifecycle.lease import Lease
from ..retry import Retry, RetryPolicy
from . import attempts, failures
from .journal import Journal, MessageLocked, Suspension, journal_of, running_step, waits_for_locks
from .records import CANCELLED, FAILURES, STEP, Record, checking
from .side_by_side import PATIENCE, current_task

Function = Callable[..., Any]
Args = tuple[object, ...]
Kwargs = dict[str, object]
R = TypeVar("R")

FIRST_PAUSE, LONGEST_PAUSE = 0.01, 0.5


def step(
    lease: Lease,
    name: str,
    function: Function,
    args: Args,
    kwargs: Kwargs,
    retry: RetryPolicy | None = None,
) -> Any:
    """Replay a step's record, or else call its function and record the result."""
    journal = journal_of(lease)
    call = journal.next_call(STEP, name)
    record = journal.begin(call)
    if record is not None and record.sort == STEP:
        return record.value
    if record is not None and record.sort in FAILURES:
        journal.failures.replayed(record, rebuilt := failures.rebuild(record))
        raise rebuilt
    if retry is not None:
        journal.require_no_transaction(call)
        if (delay := attempts.delay(journal, call)) is not None:
            raise journal.suspension(delay)
    call = attempts.numbered(journal, call)
    try:
        with attempts.undoable(journal, retry), _inside(journal, call, function):
            value = function(*args, **kwargs)
        if inspect.iscoroutine(value):
            value.close()
            raise StepError(f"The step {call} is async. Use `await message.astep(...)`.")
        record = _finished(call, value)
    except Exception as error:
        if retry is None or isinstance(error, Retry):
            journal.failures.raised(call, error)
        else:
            attempts.failed(journal, call, error, retry)
        raise
    return journal.write(record).value


def wait(
    journal: Journal,
    sort: str,
    name: str,
    do: Callable[..., R],
    *args: object,
    linger: Callable[..., float] | None = None,
) -> R:
    """Make a wait of any sort.

    `do` gets the journal, the call, its record if it has one, and `args`. It returns the wait's
    result, or raises the journal's suspension. `linger` gives seconds to let pass before a new one.
    """
    call = journal.next_call(sort, name)
    earlier = journal.begin(call)
    if not _is_replayed_from_memory(earlier):
        journal.require_no_transaction(call)
    if earlier is None and linger is not None and (seconds := linger(journal, call, *args)):
        time.sleep(seconds)
    return do(journal, call, earlier, *args)


def _is_replayed_from_memory(wait: Record | None) -> bool:
    """Whether a wait is over, and its record is all that it takes to return from it."""
    return wait is not None and wait.finishedAt is not None and wait.gather is None


@contextmanager
def _inside(journal: Journal, call: Record, function: Function) -> Iterator[None]:
    """Wrap the call of a step's function: mark the step as running, and apply middleware."""
    if not callable(function):
        raise StepError(
            f"The step {call} needs a function, not {type(function).__name__}. "
            "Pass the function and its arguments, and do not call it."
        )
    token = running_step.set((journal.lease, call))
    try:
        if middleware.installed():
            with middleware.around("around_step", journal.lease.envelope(), call.name):
                yield
        else:
            yield
    finally:
        running_step.reset(token)


def _finished(call: Record, value: object) -> Record:
    with checking():
        result = as_json(value, f"result of the step {call}")
    return call._replace(finishedAt=clock.now_ms(), result=result)


# In an async handler, whose tasks may make these calls side by side


async def astep(
    lease: Lease,
    name: str,
    function: Function,
    args: Args,
    kwargs: Kwargs,
    retry: RetryPolicy | None = None,
) -> Any:
    journal = journal_of(lease)
    async with _suspending_last(journal):
        call, is_in_order = journal.next_call(STEP, name), journal.tasks.enter(name)
        with _running(journal):
            record = await _begin(journal, call, is_in_order)
            if record is None:
                return await _run(journal, call, function, args, kwargs, retry)
            if record.sort != CANCELLED:
                return await _replay(journal, record)
        await _wait_to_be_cancelled(journal, record)
        with _running(journal):
            return await _run(journal, call, function, args, kwargs, retry)


async def async_wait(
    journal: Journal,
    sort: str,
    name: str,
    do: Callable[..., R],
    *args: object,
    linger: Callable[..., float] | None = None,
) -> R:
    """Like `wait`, but it refuses one beside another: a message has one due time and `waitsFor`."""
    async with _suspending_last(journal):
        call, is_in_order = journal.next_call(sort, name), journal.tasks.enter(name)
        with _alone(journal, call):
            earlier = await _begin(journal, call, is_in_order)
            call = call._replace(position=(earlier or journal.positioned(call)).position)
            async with journal.turns.take(call):
                if _is_replayed_from_memory(earlier):
                    return do(journal, call, earlier, *args)
                if earlier is None and linger is not None:
                    await asyncio.sleep(linger(journal, call, *args))
                return await when_unlocked(partial(do, journal, call, earlier, *args))


@contextmanager
def _alone(journal: Journal, wait: Record) -> Iterator[None]:
    if (other := journal.tasks.open_wait) is not None:
        journal.refusal = StepError(
            f"{wait} waits beside {other}. Await one and then the other, or use areceive_any."
        )
        raise journal.refusal
    journal.tasks.open_wait = wait
    try:
        yield
    finally:
        journal.tasks.open_wait = None


async def _begin(journal: Journal, call: Record, is_in_order: bool) -> Record | None:
    """Return a call's record. `is_in_order` says if a replay will give the call the same number."""
    # Let other tasks start even if this call is recorded, or a replay would reorder their calls.
    await asyncio.sleep(0)
    journal.failures.go_on()
    if not journal.is_loaded or journal.failures.unstored():
        await when_unlocked(journal.catch_up)
    if (record := journal.recorded(call)) is None and not is_in_order:
        journal.refusal = StepError(
            f"Two asyncio tasks use the name {call.name!r}, and a replay could swap their records. "
            "Give each its own name, such as with the id of its item."
        )
        raise journal.refusal
    return record


async def _run(
    journal: Journal,
    call: Record,
    function: Function,
    args: Args,
    kwargs: Kwargs,
    retry: RetryPolicy | None,
) -> Any:
    if retry is not None and (delay := attempts.delay(journal, call)) is not None:
        # After the other tasks' records, so that they get as far as they did before.
        async with journal.turns.take(journal.positioned(call)):
            raise journal.suspension(delay)
    call = attempts.numbered(journal, call)
    try:
        try:
            with _inside(journal, call, function):
                start = function if iscoroutinefunction(function) else sync_to_async(function)
                value = await start(*args, **kwargs)
                if inspect.isawaitable(value):  # from a lambda, say
                    value = await value
            record = journal.positioned(_finished(call, value))
        except Exception as error:
            async with journal.turns.take(call := journal.positioned(call)):
                if retry is None or isinstance(error, Retry):
                    journal.failures.raised(call, error, journal.tasks.witnesses(error))
                else:
                    await when_unlocked(partial(attempts.failed, journal, call, error, retry))
                raise
        async with journal.turns.take(record):
            return (await when_unlocked(partial(journal.write, record))).value
    except asyncio.CancelledError as error:
        seconds = json.dumps(round(time.monotonic() - journal.tasks.began, 3))
        journal.failures.raised(journal.positioned(call)._replace(result=seconds), error)
        raise


async def _replay(journal: Journal, record: Record) -> Any:
    async with journal.turns.take(record):
        if record.sort == STEP:
            return record.value
        error = failures.rebuild(record)
        journal.failures.replayed(record, error, journal.tasks.witnesses(error))
        raise error


async def _wait_to_be_cancelled(journal: Journal, record: Record) -> None:
    """Give the timeout or the race that cancelled this step the time to do so again.

    If it does not, the replay has taken another path, on which the step has to run.
    """
    journal.tasks.parked.add(task := current_task())
    try:
        await asyncio.sleep(record.value + PATIENCE)
    finally:
        journal.tasks.parked.discard(task)


@contextmanager
def _running(journal: Journal) -> Iterator[None]:
    journal.tasks.running.add(ended := asyncio.get_running_loop().create_future())
    try:
        yield
    finally:
        journal.tasks.running.remove(ended)
        ended.set_result(None)


@asynccontextmanager
async def _suspending_last(journal: Journal) -> AsyncIterator[None]:
    """Hold a suspension back until other tasks' steps are recorded, or they would run again."""
    try:
        yield
    except Suspension:
        while journal.tasks.running:
            await asyncio.wait(journal.tasks.running)
        raise


async def when_unlocked(write: Callable[[], R]) -> R:
    """Make a write on the ORM's thread, trying again for as long as the message is locked.

    All async handlers share that thread, so it must not wait for a view's lock.
    """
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
