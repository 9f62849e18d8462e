"""The values that go into and come out of a `Table`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from django.db.models import Q

T = TypeVar("T")

# Escaping can double it, and MariaDB drops a connection that sends more than 16 MiB at once.
STATEMENT_BYTES = 4 * 1024 * 1024
# SQLite's default limit. PostgreSQL's, under `server_side_binding`, is twice as high.
STATEMENT_PARAMETERS = 32_766


@dataclass(eq=False)
class RowRef:
    """A row to write to. With a token, the write happens only while the row carries that token."""

    id: Any
    key: str
    token: str | None
    group: str | None = field(default=None, kw_only=True)
    workflow: str | None = field(default=None, kw_only=True)


def text_refs(ids: Iterable[str]) -> list[RowRef]:
    """For a table whose primary key is text, such as that of steps or of group permits."""
    return [RowRef(id, id, None) for id in ids]


class PerRow(dict[Any, Any]):
    """A column's new value for each row, by id."""


class NextDue(NamedTuple):
    """The earliest due time within one priority of one kind."""

    priority: int
    due_at: int


class Peek(NamedTuple):
    next_due: dict[str, list[NextDue]]
    """By kind, highest priority first."""
    paused: set[str]
    """The names of the paused queues."""


class ClaimQuery(NamedTuple):
    """What one claim asks for: rows of a kind and priority that fell due from `since` to `now`."""

    kind: str
    priority: int
    since: int
    now: int
    limit: int
    where: Q | None
    payloads: bool
    lapsed_before: int
    """A row whose lease ended later than this is left to its holder."""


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
