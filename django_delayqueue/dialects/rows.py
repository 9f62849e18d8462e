"""The values that go into and come out of a `Table`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from django.db.models import Q

T = TypeVar("T")

# Escaping can double it, and MariaDB drops a connection that sends more than 16 MiB at once.
STATEMENT_BYTES = 4 * 1024 * 1024
# SQLite's default limit. PostgreSQL's, under `server_side_binding`, is twice as high.
STATEMENT_PARAMETERS = 32_766


@dataclass(slots=True, eq=False)
class RowRef:
    """A row to write to. With a token, the write happens only while the row carries that token."""

    id: Any
    key: str
    token: str | None


class PerRow(dict[Any, Any]):
    """A column's new value for each target, by id."""


class NextDue(NamedTuple):
    """The front of one priority of one kind."""

    priority: int
    due_at: int


class Peek(NamedTuple):
    next_due: dict[str, list[NextDue]]
    """By kind, highest priority first."""
    paused: set[str]
    """The names of the paused queues."""


class ClaimQuery(NamedTuple):
    """What one claim is after: rows of a kind and priority that fell due from `since` to `now`."""

    kind: str
    priority: int
    since: int
    now: int
    limit: int
    where: Q | None
    payloads: bool
    lapsed_before: int
    """A row whose lease ended later than this is left to its holder."""


class NewRow(NamedTuple):
    """A checked offer. The fields ahead of `can_update` are columns."""

    pKind: str
    pKey: str
    payload: bytes
    payloadIsJson: bool
    scheduledAt: int
    scheduledAtInitially: int
    createdAt: int
    priority: int
    headers: str | None
    expiresAt: int | None
    replyTo: str | None
    can_update: bool
    key_is_new: bool = False
    """Whether the key was made up for this offer, so that no stored row can have it."""
    own_columns: Mapping[str, Any] | None = None
    """For a table of the project's own: values by field name, ready for the database."""
    own_defaults: Mapping[str, Any] | None = None
    """The same for generated values, such as `auto_now`, which make no offer different."""


OFFERED = NewRow._fields[: NewRow._fields.index("can_update")]
COMPARED = (
    *("payload", "payloadIsJson", "scheduledAtInitially"),
    *("priority", "headers", "expiresAt", "replyTo"),
)
ZEROED = ("attemptCount", "lapseCount", "failureCount")
CLEARED = ("lockUuid", "lockOwner", "lastAttemptAt", "lastError", "progress", "trail")


def chunks(
    items: Sequence[T], most: int, size: Callable[[T], int] | None = None
) -> list[Sequence[T]]:
    """Split into what one statement can carry, by rows and, given their `size`, by bytes."""
    if size is None:
        return [items[start : start + most] for start in range(0, len(items), most)]
    parts, start, total = [], 0, 0
    for index, weight in enumerate(map(size, items)):
        if index > start and (index - start == most or total + weight > STATEMENT_BYTES):
            parts.append(items[start:index])
            start, total = index, 0
        total += weight
    return [*parts, items[start:]] if items else []
