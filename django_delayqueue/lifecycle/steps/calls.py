"""`step` and `sleep`."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from typing import Any

from ...core import clock, middleware, validation
from ...core.clock import Duration
from ...exceptions import InvalidArgument, InvalidPayload, StepError
from ..attempts import as_json
from .journal import Journal, running_step
from .records import SLEEP, STEP, Record

Function = Callable[..., Any]


def step(journal: Journal, name: str, function: Function, args: Any, kwargs: Any) -> Any:
    call = journal.next_call(STEP, name)
    if (record := journal.recorded(call)) is not None:
        return record.value
    with inside(journal, call, function):
        value = function(*args, **kwargs)
    if inspect.iscoroutine(value):
        value.close()
        raise StepError(f"The step {call} is async. Use `await message.astep(...)`.")
    return journal.write(finished(call, value)).value


@contextmanager
def inside(journal: Journal, call: Record, function: Function) -> Iterator[None]:
    if not callable(function):
        raise StepError(
            f"The step {call} needs a function, not {type(function).__name__}. "
            "Pass the function and its arguments, and do not call it."
        )
    token = running_step.set((journal.lease, call))
    try:
        with _middleware_around(journal, call):
            yield
    finally:
        running_step.reset(token)


def _middleware_around(journal: Journal, call: Record) -> AbstractContextManager[None]:
    if not middleware.installed():
        return nullcontext()
    return middleware.around("around_step", journal.lease.envelope(), call.name)


def finished(call: Record, value: Any) -> Record:
    try:
        result = as_json(value, f"result of the step {call}")
    except InvalidPayload as error:
        raise StepError(str(error)) from None
    return call._replace(finishedAt=clock.now_ms(), result=result)


def sleep(
    journal: Journal, call: Record, duration: Duration | None, until: datetime | None
) -> None:
    if (duration is None) == (until is None):
        raise InvalidArgument(f"The sleep {call} needs either a duration or until.")
    journal.require_no_transaction(call)
    record, now = journal.recorded(call), clock.now_ms()
    if record is None:
        record = call._replace(until=validation.due_ms(until, duration, now))
    if record.finishedAt is not None:
        return
    if record.until is not None and record.until <= now:
        journal.write(record._replace(finishedAt=now))
        return
    if record.id not in journal.records:
        journal.write(record)
    raise journal.suspension(record.until, f"{SLEEP}/{call.name}")
