"""What a producer hands in, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, Generic, NamedTuple, TypedDict

from .core.clock import Duration
from .core.generics import T
from .core.registry import Declaration, QueueRef
from .exceptions import ResultNotStored


class Outcome(StrEnum):
    """What an offer did: stored a new message, replaced one, or left one as it was."""

    CREATED = "created"
    UPDATED = "updated"
    IGNORED = "ignored"


class OfferResult(NamedTuple):
    """The message's key, given or made up, and what the offer did."""

    key: str
    outcome: Outcome


@dataclass(slots=True)
class Offer(Generic[T]):
    """One message of a batch. It is checked when it is offered."""

    payload: T
    _: KW_ONLY
    key: str | None = None
    at: datetime | None = None
    delay: Duration | None = None
    priority: int = 0
    can_update: bool = True
    headers: Mapping[str, Any] | None = None
    expires: Duration | None = None
    reply_to: QueueRef | None = None
    fields: Mapping[str, Any] | None = None
    group: str | None = None


class OfferContext(dict[str, Any]):
    """What middleware fills in, to be stored with each message of one call."""

    message_keys: Sequence[str] = ()
    """Of the messages that are being offered."""


@dataclass(slots=True)
class Child:
    """A message for `gather` to offer. `queue.child()` makes one."""

    queue: Declaration
    offer: Offer[Any]
    on_offered: Callable[[str, int], None] | None = None
    """Called with its row's key and `createdAt`."""


class ChildOptions(TypedDict, total=False):
    """The keywords of `Offer` that a child may be given."""

    at: datetime | None
    delay: Duration | None
    priority: int
    can_update: bool
    headers: Mapping[str, Any] | None
    expires: Duration | None
    reply_to: QueueRef | None
    fields: Mapping[str, Any] | None
    group: str | None


class OfferOptions(ChildOptions, total=False):
    """The keywords of `Offer`, for the calls that pass them on."""

    key: str | None


@dataclass(frozen=True)
class Result:
    """How a key last finished."""

    key: str
    outcome: str
    """One of "succeeded", "failed", "cancelled" and "expired"."""
    _value: Any
    error: str | None
    """The traceback, if it failed."""
    attempts: int
    finished_at: datetime
    _why_not_stored: str | None = None

    @property
    def value(self) -> Any:
        """What the handler returned. Raises `ResultNotStored` if that could not be kept."""
        if self._why_not_stored is not None:
            raise ResultNotStored(
                f"Message {self.key!r} succeeded, but has no result. {self._why_not_stored}"
            )
        return self._value

    @property
    def succeeded(self) -> bool:
        return self.outcome == "succeeded"


class Limits(NamedTuple):
    """The `concurrency` and `rate` of a queue or a group. None is no limit."""

    concurrency: int | None = None
    rate: str | None = None


class Progress(NamedTuple):
    """How far a running message has come, as its consumer last reported."""

    done: float
    total: float | None
