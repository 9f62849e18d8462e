"""Unblocking what raw SQL or a change of `Groups` has left blocked for nothing.

It is only a repair. Every exit that goes through `finish` unblocks what waited for it.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from ..core import clock
from ..db import InLine, RowRef, app_models
from ..db.store import Store, bigint, by_table
from ..lifecycle import blocking, bulk
from . import line, permits
from .options import Groups

# Another machine, whose clock may be this far ahead, sets the due time of a row that it unblocks.
CLOCK_MARGIN_MS = 60_000
# A sweep looks at a group once, and not for each chunk of its rows.
GROUPS_TO_REMEMBER = 10_000


def sweep(stores: Iterable[Store]) -> Iterator[int]:
    """Repair the stores a chunk of blocked rows at a time, and yield how many each unblocked."""
    for sharing in by_table(store for store in stores if store.shape.has_keys):
        for store in _with_groups(sharing):
            store.run(partial(_forget_unused_permits, store))
            seen: set[str] = set()
            for priority in store.run(partial(store.dialect.due_index.levels, store.kind)):
                blocked = store.rows.filter(blocking.BY_ITS_GROUP, priority=priority)
                for chunk in bulk.walk(blocked, "pKey", "group", "groupPosition"):
                    groups = {row[2] for row in chunk if row[2] is not None}
                    yield store.run(partial(_repair, store, chunk, groups - seen))
                    seen = groups | seen if len(seen) < GROUPS_TO_REMEMBER else groups


def _with_groups(stores: Sequence[Store]) -> list[Store]:
    """The stores that have groups or once had. It takes two queries for a whole table."""
    first, others = stores[0], [store for store in stores if store.spec.groups is None]
    rows = first.all_messages.filter(group__isnull=False)
    rows = rows.filter(pKind__in=[store.kind for store in others])
    names = [store.queue.name for store in others]
    left = first.related_table(app_models.GroupPermit).filter(queue__in=names)
    had_groups = first.run(rows.exists) or first.run(left.exists)
    return [store for store in stores if had_groups or store.spec.groups is not None]


def _forget_unused_permits(store: Store) -> None:
    # Pauses and overrides stay: this may be the old code, in a deploy that adds the groups.
    options, unused = store.spec.groups, permits.of_queue(store).filter(setAt=None)
    if options is not None:
        unused = unused.filter(expiresAt=permits.NEVER, deadLetter__isnull=False)
        if options.stops_on_failure:
            dead = store.related_table(app_models.ArchivedMessage).filter(outcome="failed")
            unused = unused.exclude(deadLetter__in=dead.values("pk"))
    holders = list(unused.values_list("pk", flat=True)[:1000])
    with store.table.atomic_if(bool(holders)):
        permits.end(store, holders)


def _repair(
    store: Store, rows: Sequence[tuple[int, str, str | None, int | None]], groups: set[str]
) -> int:
    """Unblock the rows whose positions do not fit the options, and advance the free groups."""
    options = store.spec.groups
    astray = [
        RowRef(id, key, None)
        for id, key, group, position in rows
        if options is None
        or group is None
        or position is None
        or options.is_serial == line.ALL_WAITING.covers(position)
    ]
    with store.table.transaction():
        count = len(blocking.unblock(store, astray, blocking.BY_ITS_GROUP))
        if options is None:
            return count
        return count + _advance(store, options, groups)


def _advance(store: Store, options: Groups, groups: set[str]) -> int:
    held, now = permits.of_groups(store, groups), clock.now_ms()
    free = [
        group
        for group in groups
        if permits.room(options, held.get(group, ()))
        and not (options.debounce and permits.of_sort(permits.TIMER, held.get(group, ())))
    ]
    fronts = [rows[0] for rows in line.read(store, free, 1).values()]
    put_off = [front for front in fronts if _was_put_off(front, now)]
    _move_out_of_line(store, put_off)
    line.advance(store, {front.group for front in put_off})
    line.unblock(store, waiting := [front for front in fronts if line.is_waiting(front, now)])
    return len(waiting) + len(put_off)


def _was_put_off(front: InLine, now: int) -> bool:
    """Whether SQL has rescheduled the row, and left it in its old position."""
    has_started = front.attemptCount or front.lockUuid or front.waitsFor
    is_far_off = front.scheduledAt > now + CLOCK_MARGIN_MS
    return is_far_off and not (has_started or line.is_waiting(front, now))


def _move_out_of_line(store: Store, rows: Sequence[InLine]) -> None:
    locked = line.lock_unchanged(store, rows)
    changes = {"groupPosition": line.delayed_in_sql(bigint("scheduledAt"))}
    for row in rows:
        if row.id in locked:
            store.table.update(row.pKind, line.refs([row]), changes)
