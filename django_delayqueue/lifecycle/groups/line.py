"""A group's messages in the order that they are to run, and unblocking the one at the front.

Unblocking is always safe: it only brings the group to a claim, which decides what may start.
"""

import heapq
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

from django.db.models import F, Q

from ...core import clock, registry
from ...core.iterables import grouped
from ...dialects import InLine, Positions, Probe, RowRef, in_callers_transaction
from ...storage.store import Store
from .. import blocking
from . import permits, positions

Lines = dict[str, list[InLine]]

group_of = attrgetter("group")
_by_position = attrgetter("groupPosition", "id")

_IS_WAITING = blocking.BY_ITS_GROUP | Q(
    groupPosition__gte=positions.BY_ID,
    attemptCount=0,
    lockUuid__isnull=True,
    scheduledAt=F("scheduledAtInitially"),
)


def is_waiting(row: InLine, now: int) -> bool:
    """Blocked by its group, or undelayed but not due yet because its producer's clock is fast."""
    return (row.scheduledAt == clock.BLOCKED and row.waitsFor is None) or (
        row.scheduledAt > now
        and row.scheduledAt == row.scheduledAtInitially
        and row.groupPosition >= positions.BY_ID
        and not (row.attemptCount or row.lockUuid)
    )


def joined_at(row: InLine) -> int:
    """When it was offered, or if it was delayed, when it fell due."""
    if positions.is_delayed(row.groupPosition):
        return row.groupPosition - positions.DELAYED
    return max(row.createdAt, row.scheduledAtInitially)


def read(store: Store, groups: Collection[str], depth: int) -> Lines:
    """The first `depth` rows of each. Of a group with no order, only those that had to wait."""
    options = store.spec.groups
    is_serial = options is None or options.is_serial  # a producer need not know
    ranges = positions.in_line(clock.now_ms()) if is_serial else [positions.ALL_WAITING]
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
    if not groups:
        return {}
    # A group spans the kinds of a name, as those of plain and async tasks.
    kinds = {store.kind, *[queue.kind for queue in registry.kinds_named(store.queue.name)]}
    probe = Probe(ranges, depth, from_back, with_held)
    return grouped(store.dialect.group_index.read(sorted(kinds), list(groups), probe), group_of)


def _in_order(rows: list[InLine]) -> list[InLine]:
    placed = sorted([row for row in rows if row.groupPosition < positions.BY_ID], key=_by_position)
    first = [row for row in placed if row.groupPosition < positions.DELAYED]
    undelayed = [row for row in rows if row.groupPosition >= positions.BY_ID]
    undelayed.sort(key=lambda row: (positions.rank(row), row.id))
    # A merge compares only the two heads, so no producer's clock can reorder either list.
    return [*first, *heapq.merge(placed[len(first) :], undelayed, key=joined_at)]


def advance(store: Store, groups: Collection[str]) -> None:
    """Unblock the front of each, now that what it waited for has gone."""
    unblock(store, waiting_fronts(read(store, groups, 1)))


def advance_on_commit(store: Store, groups: Collection[str]) -> None:
    """The same, but a view's transaction leaves it to the next claim, and so locks no other row."""
    fronts = waiting_fronts(read(store, groups, 1))
    if in_callers_transaction(store.connection):
        permits.look_again(store, dict.fromkeys(map(group_of, fronts), 0))
    else:
        unblock(store, fronts)


def waiting_fronts(lines: Lines) -> list[InLine]:
    now = clock.now_ms()
    return [rows[0] for rows in lines.values() if is_waiting(rows[0], now)]


def unblock(store: Store, rows: Iterable[InLine]) -> None:
    """It waits for no lock. A row that is locked is left to a later claim."""
    missed = []
    for kind, same in grouped(rows, attrgetter("pKind")).items():
        moved = blocking.unblock(store.with_kind(kind), refs(same), _IS_WAITING)
        missed += [row.group for row in same if row.id not in moved]
    permits.look_again_soon(store, missed)


def lock_unchanged(store: Store, rows: Iterable[InLine]) -> set[Any]:
    """Return the ids of those that could be locked at once, and are still as they were read."""
    columns, locked = store.dialect.group_index.columns, set()
    for kind, same in grouped(rows, attrgetter("pKind")).items():
        current = set(store.table.select(kind, refs(same), columns, lock="skip"))
        locked |= {row.id for row in same if row in current}
    return locked


def refs(rows: Iterable[Any]) -> list[RowRef]:
    return [RowRef(row.id, row.pKey, None) for row in rows]
