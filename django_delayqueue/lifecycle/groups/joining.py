"""Giving offered rows their places in line. It takes no lock on a group."""

from collections.abc import Iterable, Sequence

from ...core import clock
from ...dialects import InLine, NewRow
from ...storage.store import Store
from . import line, permits, positions


def ranked(store: Store, rows: Sequence[NewRow]) -> list[NewRow]:
    """Put undelayed rows at the back of their lines, by an explicit position.

    After an upsert the ids cannot show the order: a replaced row keeps its id, and new ids are
    given out in order of key.
    """
    options = store.spec.groups
    if options is not None and not options.is_serial:
        return list(rows)
    groups = {row.group for row in rows if _is_undelayed(store, row)}
    ranges = [positions.ALL_BY_ID, positions.ALL_RANKED]
    backs = line.read_ranges(store, groups, ranges, 1, from_back=True, with_held=True)
    last = {group: max(map(positions.rank, found)) for group, found in backs.items()}
    return [
        row._replace(groupPosition=last.get(row.group, 0) + index)
        if _is_undelayed(store, row)
        else row
        for index, row in enumerate(rows, 1)
    ]


def still_waiting(store: Store, rows: Sequence[NewRow]) -> list[NewRow]:
    """A replacement keeps `createdAt`, or a key offered over and over would escape `max_wait`."""
    if store.spec.groups is None or store.spec.groups.max_wait is None:
        return list(rows)
    keys = [row.pKey for row in rows if row.pKind == store.kind and row.group is not None]
    stored = map(InLine._make, store.table.find(InLine._fields, "pKey", keys, pKind=store.kind))
    since = {
        (old.pKind, old.pKey, old.group): old.createdAt
        for old in stored
        if old.groupPosition >= positions.BY_ID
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
        if row.group is None or row.pKind != store.kind or row.groupPosition < positions.BY_ID:
            continue
        if firsts.setdefault((row.group, row.priority), index) != index:
            position = row.groupPosition if options.is_serial else positions.waiting(row)
            lined_up[index] = row._replace(scheduledAt=clock.BLOCKED, groupPosition=position)
    return lined_up, list(firsts.values())


def stand_in_for(store: Store, ignored_firsts: Iterable[NewRow]) -> None:
    """Set a timer for each group whose first offer was ignored, or the rest would stay blocked."""
    permits.look_again(store, {row.group: 0 for row in ignored_firsts})


def _is_undelayed(store: Store, row: NewRow) -> bool:
    return (
        row.group is not None and row.pKind == store.kind and row.groupPosition == positions.BY_ID
    )
