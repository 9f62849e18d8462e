"""A group's line: its messages in the order that they are to run.

A row's `groupPosition` says where it stands, and one index on that column holds every line. This
module defines the positions, reads lines, and unblocks the rows at their fronts. Unblocking is
always safe: it only brings the group to a claim, which decides what may start.
"""

import heapq
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from operator import attrgetter

from django.db.models import BigIntegerField, Case, Expression, ExpressionWrapper, F, Q, When
from django.db.models.expressions import Combinable
from django.db.models.functions import Least
from django.db.models.lookups import GreaterThan

from ..core import clock, registry
from ..core.utils import grouped
from ..db import InLine, NewRow, Positions, Probe, RowRef, in_callers_transaction
from ..db.base.sql import Reused
from ..db.columns import ClaimedRow
from ..db.store import Store, bigint
from ..lifecycle import blocking
from . import permits

# These numbers are stored, so their meaning must not change. Equal positions go by id.
_SPAN = 2**58
_PRIORITY_STEP = 2**48  # more than any time in milliseconds

REQUEUED = -6 * _SPAN
"""Plus its id in the archive: a dead letter that had stopped its group, and so goes first."""
STARTED = -5 * _SPAN
"""Plus its index in its run: it keeps the turn of an ordered or debounced group."""
MERGED = -4 * _SPAN
"""Plus the id of the message that a debounce delivers in its place."""
WAITING = -2 * _SPAN
"""Adjusted by `waiting`: blocked in a group that is neither ordered nor debounced."""
DELAYED = -_SPAN
"""Plus its due time."""
BY_ID = 0
"""Undelayed, and its id shows the order of offering. This is the column's default."""

ALL_WITH_THE_TURN = Positions(REQUEUED, MERGED - 1)
ALL_MERGED = Positions(MERGED, MERGED + _SPAN - 1)
ALL_WAITING = Positions(WAITING - _SPAN, DELAYED - 1)
ALL_BY_ID = Positions(BY_ID, BY_ID)
ALL_RANKED = Positions(1, 2**63 - 1)
"""Undelayed too, but offered with a key. Such a row may have an old id, so it stores its `rank`."""


Row = InLine | ClaimedRow
Lines = dict[str, list[InLine]]
"""By group."""

group_of = attrgetter("group")
_by_position = attrgetter("groupPosition", "id")

_IS_WAITING = blocking.BY_ITS_GROUP | Q(
    groupPosition__gte=BY_ID,
    attemptCount=0,
    lockUuid__isnull=True,
    scheduledAt=F("scheduledAtInitially"),
)


# Positions


def in_line(now: int) -> list[Positions]:
    """The ranges of all positions but those delayed beyond `now`. Each has to be read alone."""
    return [Positions(REQUEUED, DELAYED + now), ALL_BY_ID, ALL_RANKED]


def position(due_at: int, now: int) -> int:
    """The position that a row of a group is offered with."""
    return BY_ID if due_at == now else DELAYED + due_at


def rank(row: InLine) -> int:
    """The sort key of an undelayed row. A million keyed offers fit between two ids."""
    return row.groupPosition or row.id << 20


def is_delayed(position: int) -> bool:
    return DELAYED <= position < BY_ID


def waiting(row: Row | NewRow) -> int:
    """The position of a blocked row in a group with no order: by priority, then due time."""
    due_at = min(row.scheduledAtInitially, row.scheduledAt)
    return int(WAITING - row.priority * _PRIORITY_STEP + due_at)


@cache
def waiting_in_sql() -> Reused:
    due_at = Least(bigint("scheduledAtInitially"), bigint("scheduledAt"))
    return Reused(bigint(WAITING) - bigint("priority") * bigint(_PRIORITY_STEP) + due_at)


def delayed_in_sql(due_at: Combinable) -> Expression:
    return bigint(DELAYED) + due_at


def rescheduled(due_at: Combinable) -> Expression:
    """The position of a row whose due time changes, as an expression.

    A message that is put off leaves the line until then. One that is to run now stays in it.
    """
    was_delayed = Q(groupPosition__gte=DELAYED, groupPosition__lt=BY_ID)
    is_put_off = Q(
        GreaterThan(ExpressionWrapper(due_at, BigIntegerField()), bigint(clock.now_ms()))
    )
    moves = Q(group__isnull=False) & (was_delayed | is_put_off)
    return Case(
        When(moves, then=delayed_in_sql(due_at)),
        default=F("groupPosition"),
        output_field=BigIntegerField(),
    )


# Reading lines


def is_blocked(row: InLine) -> bool:
    """Whether its group blocks a row, and not a wait of its own handler."""
    return row.scheduledAt == clock.BLOCKED and row.waitsFor is None


def is_waiting(row: InLine, now: int) -> bool:
    """Whether a row waits only for its turn, and so may be unblocked.

    Its group has blocked it, or it is undelayed but its producer's clock is fast.
    """
    return is_blocked(row) or (
        row.scheduledAt > now
        and row.scheduledAt == row.scheduledAtInitially
        and row.groupPosition >= BY_ID
        and not (row.attemptCount or row.lockUuid)
    )


def joined_at(row: InLine) -> int:
    """When a row joined its line: when it was offered or, if delayed, when it fell due."""
    if is_delayed(row.groupPosition):
        return row.groupPosition - DELAYED
    return max(row.createdAt, row.scheduledAtInitially)


def may_be_serial(store: Store) -> bool:
    """Whether the order in its groups may matter. A producer need not know the options."""
    return store.spec.groups is None or store.spec.groups.is_serial


def read(store: Store, groups: Collection[str], depth: int) -> Lines:
    """Read the first `depth` rows of each group's line, in order.

    The line of a group with no order has only the rows that had to wait.
    """
    ranges = in_line(clock.now_ms()) if may_be_serial(store) else [ALL_WAITING]
    found = read_ranges(store, groups, ranges, depth)
    return {g: rows if len(rows) == 1 else _in_order(rows)[:depth] for g, rows in found.items()}


def read_ranges(
    store: Store,
    groups: Collection[str],
    ranges: Sequence[Positions],
    depth: int,
    *,
    from_back: bool = False,
    with_held: bool = False,
) -> Lines:
    """Read up to `depth` rows from one end of each range of each group, in no order."""
    if not groups:
        return {}
    # A group spans the kinds of a name, as those of plain and async tasks.
    kinds = {store.kind, *[queue.kind for queue in registry.kinds_named(store.queue.name)]}
    probe = Probe(ranges, depth, from_back, with_held)
    return grouped(store.dialect.group_index.read(sorted(kinds), list(groups), probe), group_of)


def _in_order(rows: list[InLine]) -> list[InLine]:
    positioned = sorted([row for row in rows if row.groupPosition < BY_ID], key=_by_position)
    first = [row for row in positioned if row.groupPosition < DELAYED]
    undelayed = [row for row in rows if row.groupPosition >= BY_ID]
    undelayed.sort(key=lambda row: (rank(row), row.id))
    # A merge compares only the two heads, so no producer's clock can reorder either list.
    return [*first, *heapq.merge(positioned[len(first) :], undelayed, key=joined_at)]


# Unblocking


def advance(store: Store, groups: Collection[str]) -> None:
    """Let each group go on, now that what it waited for has gone."""
    _advance(store, [rows[0] for rows in read(store, groups, 1).values()])


def advance_on_commit(store: Store, groups: Collection[str]) -> None:
    """Like `advance`, but a view's transaction leaves it to a claim, to lock no other row."""
    # A running front has a place, whose end will advance the line.
    fronts = [rows[0] for rows in read(store, groups, 1).values() if rows[0].lockUuid is None]
    if in_callers_transaction(store.connection):
        permits.look_again(store, dict.fromkeys(map(group_of, fronts), 0))
    else:
        _advance(store, fronts)


def _advance(store: Store, fronts: Sequence[InLine]) -> None:
    now = clock.now_ms()
    unblock(store, [row for row in fronts if is_waiting(row, now)])
    watch(store, [row for row in fronts if not is_waiting(row, now)])


def watch(store: Store, fronts: Sequence[InLine]) -> set[int]:
    """Make sure that the rows behind these will go on, and return the ids of those it locked.

    Whoever removes a front after this lock will see the rows behind it. An open transaction that
    is removing one now may have seen none, so that group gets a timer.
    """
    locked = lock_unchanged(store, fronts)
    permits.look_again_soon(store, [row.group for row in fronts if row.id not in locked])
    return locked


def waiting_fronts(lines: Lines) -> list[InLine]:
    """The first row of each line, if it may be unblocked."""
    now = clock.now_ms()
    return [rows[0] for rows in lines.values() if is_waiting(rows[0], now)]


def unblock(store: Store, rows: Iterable[InLine]) -> None:
    """Make these rows due. One that is locked is not waited for, but left to a later claim."""
    missed = []
    for kind, same in grouped(rows, attrgetter("pKind")).items():
        moved = blocking.unblock(store.with_kind(kind), refs(same), _IS_WAITING)
        missed += [row.group for row in same if row.id not in moved]
    permits.look_again_soon(store, missed)


def lock_unchanged(store: Store, rows: Iterable[InLine]) -> set[int]:
    """Lock the rows without waiting, and return the ids of those that are as they were read."""
    columns, locked = store.dialect.group_index.columns, set()
    for kind, same in grouped(rows, attrgetter("pKind")).items():
        current = set(store.table.select(kind, refs(same), columns, lock="skip"))
        locked |= {row.id for row in same if row in current}
    return locked


def refs(rows: Iterable[Row]) -> list[RowRef]:
    return [RowRef(row.id, row.pKey, None) for row in rows]
