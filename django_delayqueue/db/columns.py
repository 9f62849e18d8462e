"""The columns of a table of messages, and the values that statements on it take and give.

A new column needs a field on the model and a line in `COLUMNS`. The statements follow from it.
"""

from collections import namedtuple
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias, TypeVar

from django.db.models import Field, Model, Q

from ..core import clock

T = TypeVar("T")

Id: TypeAlias = Any
"""A primary key as the driver takes it. That of a `Queued` model may be of any type."""
AnyField: TypeAlias = "Field[Any, Any]"
RawRow = tuple[Any, ...]
"""A row as the driver gives it, without Django's converters."""
Sql = tuple[str, list[Any]]
"""A statement, or a part of one, and its parameters."""


class Column(NamedTuple):
    """What offers and claims do with one column."""

    name: str
    offered: bool = False
    """Whether an offer sets it. If not, an offer that replaces the message sets it to `reset`."""
    reset: str = "NULL"
    compared: bool = False
    """Whether an offer with another value here is a different offer."""
    claimed: bool = False
    """Whether a claim reads it, into `Lease.row`."""
    on_queued: bool = False
    """Whether `Queued` models have it too."""
    stand_in: str = ""
    """If they do not, the column that a claim reads instead. By default, NULL."""


COLUMNS = (
    Column("pKind", offered=True),
    Column("pKey", offered=True, claimed=True),
    Column("payload", offered=True, compared=True, claimed=True),
    Column("payloadIsJson", offered=True, compared=True),
    Column("scheduledAt", offered=True, claimed=True, on_queued=True),
    Column(
        "scheduledAtInitially", offered=True, compared=True, claimed=True, stand_in="scheduledAt"
    ),
    Column("createdAt", offered=True, claimed=True, stand_in="scheduledAt"),
    Column("priority", offered=True, compared=True, claimed=True, on_queued=True),
    Column("headers", offered=True, compared=True, claimed=True),
    Column("expiresAt", offered=True, compared=True, claimed=True),
    Column("replyTo", offered=True, compared=True, claimed=True),
    Column("attemptCount", reset="0", claimed=True, on_queued=True),
    Column("lapseCount", reset="0", claimed=True, on_queued=True),
    Column("failureCount", reset="0", claimed=True, on_queued=True),
    Column("lockUuid", on_queued=True),
    Column("lockOwner", on_queued=True),
    Column("lastAttemptAt", on_queued=True),
    Column("lastError", on_queued=True),
    Column("progress"),
    Column("trail"),
    Column("group", offered=True, compared=True, claimed=True),
    Column("groupPosition", offered=True, claimed=True),
    Column("context", offered=True, claimed=True),
    Column("campaign", offered=True, compared=True),
    Column("workflow", claimed=True),
    Column("waitsFor"),
)

WORKER_TOKEN = "worker-"
"""How a `lockUuid` starts if a worker has claimed the row."""

NAMES = frozenset(column.name for column in COLUMNS)
OFFERED = tuple(column.name for column in COLUMNS if column.offered)
COMPARED = tuple(column.name for column in COLUMNS if column.compared)
RESETS = tuple((column.name, column.reset) for column in COLUMNS if not column.offered)
CLAIMED = tuple(column for column in COLUMNS if column.claimed)


def _tuple_of(names: Iterable[str]) -> Any:
    fields = list(names)
    return namedtuple("Row", fields, defaults=[None] * len(fields))


class NewRow(_tuple_of([*OFFERED, "can_update", "key_is_new", "own_columns", "own_defaults"])):  # type: ignore[misc]
    """A checked offer: the offered columns, ready for the database, and then how to store them.

    `key_is_new` says that the key was made up for this offer, so that no stored row can have it.
    On a table of the project's own, `own_columns` has the values of its fields by name, and
    `own_defaults` those that were generated, such as `auto_now`, and make no offer different.
    """

    __slots__ = ()
    _replace: Callable[..., "NewRow"]

    # As a `RowRef` has them, for groups and steps.
    key = property(attrgetter("pKey"))
    workflow = None


class ClaimedRow(_tuple_of(["id", *[column.name for column in CLAIMED], "isScreened"])):  # type: ignore[misc]
    """The claimed columns, as the driver gives them.

    `scheduledAt` is when the message fell due. `payload` is None if it is too large to come along.
    `isScreened` is true if the claim saw no key lease or current dead letter of its key.
    """

    __slots__ = ()


# What goes into and comes out of a `Table`

# Escaping can double it, and MariaDB drops a connection that sends more than 16 MiB at once.
STATEMENT_BYTES = 4 * 1024 * 1024
# SQLite's default limit. PostgreSQL's, under `server_side_binding`, is twice as high.
STATEMENT_PARAMETERS = 32_766


@dataclass(eq=False)
class RowRef:
    """A row to write to. With a token, the write happens only while the row carries that token."""

    id: Id
    key: str
    token: str | None
    group: str | None = field(default=None, kw_only=True)
    workflow: str | None = field(default=None, kw_only=True)


def text_refs(ids: Iterable[str]) -> list[RowRef]:
    """Refer to rows of a table whose primary key is text, such as that of steps."""
    return [RowRef(id, id, None) for id in ids]


class PerRow(dict[Id, Any]):
    """A column's new value for each row, by id."""


class NextDue(NamedTuple):
    """The earliest due time within one priority of one kind."""

    priority: int
    due_at: int


class Controls(NamedTuple):
    """What has been set for a queue at run time."""

    paused_until: int = 0
    concurrency: int | None = None
    rate: str | None = None

    @property
    def is_paused(self) -> bool:
        return self.paused_until > clock.now_ms()


NO_CONTROLS = Controls()


class Peek(NamedTuple):
    """What a look at the poll index has found."""

    next_due: dict[str, list[NextDue]]
    """By kind, highest priority first."""
    controls: dict[str, Controls]
    """By name, for those of the queues that are paused or have overrides."""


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


# The two shapes of a queue's table, and all that differs between them


class Shape:
    """A table of messages. It holds many kinds, and a row leaves it when it finishes."""

    has_keys = True
    key_fields: tuple[str, ...] = ("pKind", "pKey", "group", "workflow")
    """With the pk, what makes a `RowRef`."""
    due_order: tuple[str, ...] = ("scheduledAt", "pk")
    """The order of the poll index within one kind and priority."""
    states: tuple[str, ...] = ("due", "scheduled", "running", "retrying", "blocked", "held")

    column_names = NAMES
    """Those of a message's columns that it has. Any other field is the project's, by any name."""

    def __init__(self, model: type[Model]) -> None:
        self.model = model
        self.own_fields: list[AnyField] = [
            field
            for field in model._meta.concrete_fields
            if field.name not in {"id", *self.column_names} and not field.generated
        ]
        """Those that the project has added."""

    @property
    def lock_field(self) -> str:
        """The field in whose order every statement locks rows, so that none can deadlock."""
        return "pKey"

    def of_kind(self, kind: str) -> dict[str, str]:
        """The keywords of a `filter` for one kind's rows."""
        return {"pKind": kind}

    def of_kind_sql(self, kind: str) -> str:
        """The same as the start of a WHERE clause, for `SqlWriter.sql`."""
        return f"{{pKind}} = {kind} AND"


class QueuedShape(Shape):
    """A `Queued` model. Its rows are one queue's messages, have no key or payload, and stay."""

    has_keys = False
    key_fields = ()
    due_order = ("scheduledAt",)
    states = Shape.states[:-2]  # a row without a due time is the project's own business
    column_names = frozenset(column.name for column in COLUMNS if column.on_queued)

    @property
    def lock_field(self) -> str:
        return str(self.model._meta.pk.name)

    def of_kind(self, kind: str) -> dict[str, str]:
        return {}

    def of_kind_sql(self, kind: str) -> str:
        return ""


_shapes: dict[type[Model], Shape] = {}


def shape_of(model: type[Model]) -> Shape:
    if model not in _shapes:
        # Any other table, as of permits or step records, is addressed by its pk alone too.
        has_messages = hasattr(model, "pKind") and hasattr(model, "payloadIsJson")
        _shapes[model] = Shape(model) if has_messages else QueuedShape(model)
    return _shapes[model]
