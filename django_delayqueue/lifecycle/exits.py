"""The ways in which a message can finish or be taken out of line. Each goes through `finish`.

An attempt has a *result*. An *exit* is a result, or something that was done to the message from
outside: a removal, a change or a deferral.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ..core import clock, conf, strict_json, validation
from ..exceptions import CannotDecrypt, ConfigurationError, InvalidPayload, WorkflowError
from ..retry import Backoff, Fail, Retry
from .lease import Lease
from .tracebacks import text_of

logger = logging.getLogger("django_delayqueue")

MAX_ERROR_LENGTH = 16_000
MAX_SUMMARY_LENGTH = 200
KEY_WAIT_MS = 60_000
RESULT_NOT_STORED = "The result could not be stored. The worker's log says why."


@dataclass(frozen=True, slots=True)
class Succeeded:
    """Its handler returned, or its consumer acked it."""

    result: object = None
    result_json: str | None = None
    why_not_stored: str | None = None
    """Why the handler's value cannot be kept. The archive has it in `errorSummary`."""


@dataclass(frozen=True, slots=True)
class Snoozed:
    """Due again, with no failure counted."""

    due_at: int
    error: Retry | None = None


@dataclass(frozen=True, slots=True)
class AwaitsKey(Snoozed):
    """This consumer cannot decrypt it. It is left for another, with no attempt counted."""


@dataclass(frozen=True, slots=True)
class Suspended:
    """Its handler has come to a wait, and will be run again from the top once that is over."""

    due_at: int
    waits_for: str
    """The sort of the wait, a slash, and its name or the id of its gather."""


@dataclass(frozen=True, slots=True)
class Failed:
    """Its attempt raised. It is retried, or becomes a dead letter."""

    error: BaseException
    text: str
    summary: str
    delay_ms: int | None
    """None makes it a dead letter."""


@dataclass(frozen=True, slots=True)
class Released:
    """Given back, with its old due time and no failure counted."""

    suspected: bool = False
    """Whether it has to run with fewer others next time, as if it had lapsed."""


@dataclass(frozen=True, slots=True)
class Expired:
    """Its `expires` passed before it could run."""


@dataclass(frozen=True, slots=True)
class NoResult:
    """There is nothing to store: the lease was lost, or the result has been stored already."""


AttemptResult = Succeeded | Snoozed | Suspended | Failed | Released | Expired | NoResult
Results = dict[Lease, AttemptResult]

NO_RESULT = NoResult()
SUCCEEDED = Succeeded()
RELEASED = Released()
SUSPECTED = Released(suspected=True)
EXPIRED = Expired()


class Removal(Enum):
    """Why a row leaves its table without an attempt's result."""

    CANCELLED = auto()
    ABANDONED = auto()
    """A child that is cancelled because its parent no longer waits for it."""
    DELETED = auto()
    """Dropped, deleted through the ORM, or removed by its schedule."""
    MOVED = auto()
    """To another queue, later in the same transaction."""
    REPLACED = auto()
    """By an offer of the same key."""
    RETRIED = auto()
    """By Celery, whose retry is a message of its own."""
    STARTED = auto()
    """At most once: deleted ahead of its handler, whose result follows as a second exit."""


@dataclass(frozen=True, slots=True, eq=False)
class Changed:
    """Rescheduled, held, edited or the like, which voids any lease."""

    columns: Mapping[str, object]


@dataclass(frozen=True, slots=True)
class Deferred:
    """Claimed, but put off without an attempt, because an earlier run of its key goes on."""

    due_at: int


Exit = AttemptResult | Removal | Changed | Deferred
Exits = Mapping[Any, Exit]
"""By `RowRef`. An attempt's result is by `Lease`, except that a prune also gives `Expired`.

A mapping is invariant in its key, so naming `RowRef` here would refuse `Results`.
"""
Finish = Callable[..., Exits]
"""`finish.finish`. It passes itself to groups and steps, whose reactions finish other rows."""


def returned(result: object) -> Succeeded:
    """The result of a handler that returned. Raises InvalidPayload if that cannot be stored."""
    return SUCCEEDED if result is None else Succeeded(result, as_json(result, "result"))


def not_stored(reason: str, result: object = None) -> Succeeded:
    """A success whose value cannot be read later. Hooks still get `result`."""
    return Succeeded(result, why_not_stored=storable(reason, MAX_SUMMARY_LENGTH))


def raised(lease: Lease, error: BaseException) -> Snoozed | Failed:
    """The result of a handler that raised, by the exception and the queue's retry policy."""
    if lease.journal is not None and lease.journal.failures.fatal(error):
        return fatal(error)  # every replay would raise it again
    if isinstance(error, Retry):
        if refusal := note_pause(lease, error):
            return _failed(refusal, _retry_delay_ms(lease, refusal))
        return Snoozed(clock.after(error.delay_ms), error)
    if isinstance(error, Fail | WorkflowError):
        return fatal(error)
    return _failed(error, _retry_delay_ms(lease, error))


def note_pause(lease: Lease, retry: Retry) -> ConfigurationError | None:
    """Leave on the lease the pause that a `Retry` asks for, or else return why it cannot be."""
    if retry.pause == "group" and lease.store.spec.groups is None:
        refusal = ConfigurationError(
            f'Retry(pause="group") needs a queue with groups. Declare {lease.store.queue.name!r} '
            'with groups=Groups(), or use pause="queue".'
        )
        refusal.__cause__ = retry
        return refusal
    if retry.pause == "queue":
        lease.pause = None, clock.after(retry.delay_ms)
    elif retry.pause == "group" and lease.group is not None:
        lease.pause = lease.group, clock.after(retry.delay_ms)
    return None


def fatal(error: BaseException) -> Failed:
    """A failure that makes a dead letter, whatever the retry policy says."""
    return _failed(error, None)


def unreadable(lease: Lease, error: Exception) -> AwaitsKey | Failed:
    """The result for a message that cannot be decoded. A missing key may yet be deployed."""
    return awaiting_key(lease, error) if isinstance(error, CannotDecrypt) else fatal(error)


def awaiting_key(lease: Lease, error: CannotDecrypt) -> AwaitsKey:
    logger.error("Message %r cannot be read, and waits. %s", lease, error)
    lease.started_at = None  # so that no attempt is counted
    return AwaitsKey(clock.after(KEY_WAIT_MS))


def is_dead_letter(exit: Exit) -> bool:
    return isinstance(exit, Failed) and exit.delay_ms is None


def is_archived(exit: Exit, keep_ms: int | None) -> bool:
    """Whether the row goes to the archive, in a queue that keeps its history for `keep_ms`."""
    if isinstance(exit, Succeeded | Expired):
        return keep_ms != 0
    return is_dead_letter(exit) or exit in (Removal.CANCELLED, Removal.ABANDONED)


def as_json(value: object, what: str) -> str | None:
    """The text to store for a value, or None for None."""
    if value is None:
        return None
    data, limit = strict_json.dumps(value, what), conf.options().MAX_PAYLOAD_BYTES
    if len(data) > limit:
        raise InvalidPayload(
            f"The {what} is too large: {len(data)} bytes, and MAX_PAYLOAD_BYTES is {limit}."
        )
    return data.decode()


def summary_of(error: BaseException) -> str:
    """An exception's type and first line."""
    try:
        reason = str(error)
    except Exception:
        reason = "(its message could not be shown)"
    name = type(error).__name__
    summary = name + ": " + reason.strip().partition("\n")[0] if reason.strip() else name
    return storable(summary, MAX_SUMMARY_LENGTH)


def stored_summary(lease: Lease, result: Succeeded | Failed) -> str | None:
    """What goes in `errorSummary`. Dead letters are grouped by that, so it is never encrypted."""
    if isinstance(result, Failed):
        return class_in(result.summary) if lease.is_secret else result.summary
    return RESULT_NOT_STORED if result.why_not_stored and lease.is_secret else result.why_not_stored


def class_in(summary: str) -> str:
    return summary.partition(":")[0]


def storable(text: str, most: int) -> str:
    """Make any text safe for a column, keeping both of its ends if it is too long."""
    text = text.replace("\0", "\\x00")
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    half = (most - 5) // 2
    return text if len(text) <= most else f"{text[:half]} ... {text[-half:]}"


def _failed(error: BaseException, delay_ms: int | None) -> Failed:
    summary = summary_of(error)
    try:
        text = text_of(error)
    except Exception:
        text = summary
    return Failed(error, storable(text, MAX_ERROR_LENGTH), summary, delay_ms)


def _retry_delay_ms(lease: Lease, error: BaseException) -> int | None:
    failures = lease.row.failureCount + 1
    try:
        policy = lease.store.spec.retry
        if hasattr(policy, "for_message"):
            policy = policy.for_message(lease.envelope())
        delay = policy(failures, error)
        return None if delay is None else validation.duration_ms(delay, "A retry delay")
    except Exception:
        logger.exception("The retry policy failed for %r, so the default one is used.", lease)
        delay = Backoff()(failures)
        return None if delay is None else round(delay * 1000)
