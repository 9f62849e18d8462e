"""A step's own attempts. Between two of them its record is RAISED, and the handler is suspended."""

from contextlib import AbstractContextManager, nullcontext

from django.db import transaction

from ..core import clock, validation
from ..exceptions import StepError, WorkflowError
from ..retry import Fail, RetryPolicy
from . import failures
from .journal import Journal
from .records import FAILED, RAISED, Record


def numbered(journal: Journal, call: Record) -> Record:
    """The call with the number of this attempt, unless it is the first."""
    earlier = journal.raised.get(call.id)
    return call if earlier is None else call.with_details(attempts=earlier.attempts + 1)


def delay(journal: Journal, call: Record) -> Record | None:
    """The record of the last attempt, if the next is not due yet."""
    earlier = journal.raised.get(call.id)
    if earlier is None or earlier.finishedAt is not None:
        return None
    return earlier if (earlier.until or 0) > clock.now_ms() else None


def undoable(journal: Journal, retry: RetryPolicy | None) -> AbstractContextManager[None]:
    """Wrap an attempt. Under exactly-once, the delay after it would commit its half-done writes."""
    is_needed = retry is not None and journal.is_exactly_once
    return transaction.atomic(journal.store.using) if is_needed else nullcontext()


def failed(journal: Journal, call: Record, error: Exception, retry: RetryPolicy) -> None:
    """Record a failed attempt. Suspend the handler until the next, or return if there is none."""
    if (delay_ms := _delay_ms(journal, call, error, retry)) is None:
        journal.failures.raised(call._replace(sort=FAILED), error)
        journal.store_failures()
        return
    until, described = clock.after(delay_ms), failures.as_json(error)
    record = journal.write(call._replace(sort=RAISED, until=until, result=described))
    raise journal.suspension(record)


def _delay_ms(journal: Journal, call: Record, error: Exception, retry: RetryPolicy) -> int | None:
    if isinstance(error, Fail | WorkflowError):
        return None
    try:
        seconds = retry(call.attempts, error)
        return None if seconds is None else validation.duration_ms(seconds, "A retry delay")
    except Exception as broken:
        journal.refusal = StepError(f"The retry policy of the step {call} failed: {broken}")
        raise journal.refusal from broken
