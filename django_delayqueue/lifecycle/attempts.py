"""The ways that an attempt can end."""

import logging
import traceback
from dataclasses import dataclass
from typing import Any

from ..core import clock, conf, strict_json, validation
from ..envelope import Envelope
from ..exceptions import InvalidPayload
from ..retry import Backoff, Fail, Retry
from .lease import Lease

logger = logging.getLogger("django_delayqueue")

MAX_ERROR_LENGTH = 16_000
MAX_SUMMARY_LENGTH = 200


@dataclass(frozen=True, slots=True)
class Succeeded:
    result: Any = None
    result_json: str | None = None


@dataclass(frozen=True, slots=True)
class Snoozed:
    """Due again, with no failure counted."""

    due_at: int
    error: Retry | None = None


@dataclass(frozen=True, slots=True)
class Failed:
    error: BaseException
    text: str
    summary: str
    delay_ms: int | None
    """None makes it a dead letter."""


@dataclass(frozen=True, slots=True)
class Released:
    """Back in its old place, with no failure counted."""

    suspected: bool = False
    """Whether it has to run alone next time."""


@dataclass(frozen=True, slots=True)
class Expired:
    pass


AttemptResult = Succeeded | Snoozed | Failed | Released | Expired

SUCCEEDED = Succeeded()
RELEASED = Released()
SUSPECTED = Released(suspected=True)
EXPIRED = Expired()


def returned(result: Any) -> Succeeded:
    """Raises InvalidPayload for a result that cannot be stored."""
    if result is None:
        return SUCCEEDED
    data, limit = strict_json.dumps(result, "result"), conf.options().MAX_PAYLOAD_BYTES
    if len(data) > limit:
        raise InvalidPayload(
            f"The result is too large: {len(data)} bytes, and MAX_PAYLOAD_BYTES is {limit}."
        )
    return Succeeded(result, data.decode())


def raised(claim: Lease, error: BaseException) -> Snoozed | Failed:
    if isinstance(error, Retry):
        return Snoozed(clock.after(error.delay_ms), error)
    if isinstance(error, Fail):
        return fatal(error)
    return _failed(error, _retry_delay_ms(claim, error))


def fatal(error: BaseException) -> Failed:
    return _failed(error, None)


def _failed(error: BaseException, delay_ms: int | None) -> Failed:
    try:
        reason = str(error)
    except Exception:
        reason = "(its message could not be shown)"
    name = type(error).__name__
    summary = name + ": " + reason.strip().partition("\n")[0] if reason.strip() else name
    try:
        text = "".join(traceback.format_exception(error))
    except Exception:
        text = summary
    return Failed(
        error, storable(text, MAX_ERROR_LENGTH), storable(summary, MAX_SUMMARY_LENGTH), delay_ms
    )


def storable(text: str, most: int) -> str:
    """Make any text safe for a column, keeping both of its ends if it is too long."""
    text = text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
    half = (most - 5) // 2
    return text if len(text) <= most else f"{text[:half]} ... {text[-half:]}"


def _retry_delay_ms(claim: Lease, error: BaseException) -> int | None:
    failures = claim.failures + 1
    try:
        policy = claim.store.queue.retry
        if hasattr(policy, "for_message"):
            policy = policy.for_message(Envelope(claim, claim.payload))
        delay = policy(failures, error)
        return None if delay is None else validation.duration_ms(delay, "A retry delay")
    except Exception:
        logger.exception("The retry policy failed for %r, so the default one is used.", claim)
        delay = Backoff()(failures)
        return None if delay is None else round(delay * 1000)
