"""Giving offered and requeued rows their positions in line. It takes no lock on a group."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from django.db.models import Q

from ..core import clock
from ..core.utils import grouped
from ..db import InLine, NewRow
from ..db.store import Store
from ..lifecycle import keys
from . import line, permits

if TYPE_CHECKING:
    from ..models import ArchivedMessage

WAS_MERGED = Q(outcome="failed", group__isnull=False, lastAttemptAt__isnull=True)
"""The dead letters that a debounce had merged into another. A debounce delivers the last in line,
so these have to be requeued first."""


def ranked(store: Store, rows: Sequence[NewRow]) -> list[NewRow]:
    """Put undelayed rows at the back of their lines, by an explicit position.

    After an upsert the ids cannot show the order: a replaced row keeps its id, and new ids are
    given out in order of key.
    """
    if not line.may_be_serial(store):
        return list(rows)
    groups = {row.group for row in rows if _is_undelayed(store, row)}
    ranges = [line.ALL_BY_ID, line.ALL_RANKED]
    backs = line.read_ranges(store, groups, ranges, 1, from_back=True, with_held=True)
    last = {group: max(map(line.rank, found)) for group, found in backs.items()}
    return [
        row._replace(groupPosition=last.get(row.group, 0) + index)
        if _is_undelayed(store, row)
        else row
        for index, row in enumerate(rows, 1)
    ]


def renumber_ties(store: Store, written: Sequence[NewRow]) -> None:
    """Put a group's rows that are delayed until the same time in the order of offering.

    Their ids decide, and an upsert gives those out in order of key. So they are inserted again,
    which cannot deadlock now that their keys are locked.
    """
    if not line.may_be_serial(store):
        return
    # Of a key that was written twice, the later row counts, in its own position.
    latest = reversed({row[:2]: row for row in reversed(written)}.values())
    delayed = [row for row in latest if row.pKind == store.kind and _is_delayed(row)]
    ties = grouped(delayed, lambda row: (row.group, row.groupPosition)).values()
    if not (tied := [row for rows in ties if len(rows) > 1 for row in rows]):
        return
    stored = {row.key: row for row in keys.lock_keys(store, [row.pKey for row in tied])}
    # One that has taken over a workflow's events has more to it than its offer.
    again = [row for row in tied if stored[row.pKey].workflow is None]
    if (ids := [stored[row.pKey].id for row in again]) != sorted(ids):
        store.table.delete(store.kind, [stored[row.pKey] for row in again])
        store.dialect.upsert.insert(again)


def still_waiting(store: Store, rows: Sequence[NewRow]) -> list[NewRow]:
    """Give each replacement the `createdAt` of the waiting message that it replaces.

    Otherwise a key that is offered over and over would escape `max_wait`.
    """
    if store.spec.groups is None or store.spec.groups.max_wait is None:
        return list(rows)
    offered = [row.pKey for row in rows if row.pKind == store.kind and row.group is not None]
    stored = map(InLine._make, store.table.find(InLine._fields, "pKey", offered, pKind=store.kind))
    since = {
        (old.pKind, old.pKey, old.group): old.createdAt
        for old in stored
        if old.groupPosition >= line.BY_ID
    }
    return [row._replace(createdAt=since.get((*row[:2], row.group), row.createdAt)) for row in rows]


def blocked_behind_firsts(store: Store, rows: Sequence[NewRow]) -> tuple[list[NewRow], list[int]]:
    """Store all but the first of each group as blocked, and also return the indexes of those.

    So a claim does not have to work through one group's large batch to reach other groups.
    """
    options, lined_up = store.spec.groups, list(rows)
    if options is None or len(rows) == 1 or len({row[:2] for row in rows}) < len(rows):
        return lined_up, []
    firsts: dict[tuple[str, int], int] = {}
    for index, row in enumerate(rows):
        if row.group is None or row.pKind != store.kind or row.groupPosition < line.BY_ID:
            continue
        if firsts.setdefault((row.group, row.priority), index) != index:
            position = row.groupPosition if options.is_serial else line.waiting(row)
            lined_up[index] = row._replace(scheduledAt=clock.BLOCKED, groupPosition=position)
    return lined_up, list(firsts.values())


def stand_in_for(store: Store, ignored_firsts: Iterable[NewRow]) -> None:
    """Set a timer for each group whose first offer was ignored, or the rest would stay blocked."""
    permits.look_again(store, {row.group: 0 for row in ignored_firsts})


def in_requeue_order(store: Store, rows: "list[ArchivedMessage]") -> "list[ArchivedMessage]":
    """Sort archived messages so that a debounce delivers the same one as before."""
    if store.spec.groups is None or store.spec.groups.debounce is None:
        return rows
    return sorted(rows, key=lambda row: row.lastAttemptAt or row.createdAt)


def requeued_position(archive_id: int, *, had_stopped_its_group: bool) -> int:
    return line.REQUEUED + archive_id if had_stopped_its_group else line.BY_ID


def _is_delayed(row: NewRow) -> bool:
    return row.group is not None and line.is_delayed(row.groupPosition)


def _is_undelayed(store: Store, row: NewRow) -> bool:
    return row.group is not None and row.pKind == store.kind and row.groupPosition == line.BY_ID
