"""The work that could start now if there were more workers: the figure to scale on.

`due` will not do. Of a group's backlog only one message is due, and a due message may be paused or
over a limit. This counts by the claim's own rules, but takes no lock and reads a bounded number of
rows. Expired permits are left out, since with no worker nothing deletes them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from django.db.models import Sum

from ..core import clock
from ..core.utils import grouped
from ..db import app_models
from ..db.queries import STARTS
from ..db.store import Store
from ..groups import debounce, line, permits
from ..groups.options import Groups
from ..lifecycle import limits
from .counting import Count
from .inventory import Whereabouts, is_in_declared_table

MOST = 10_000
"""It reads about this many due messages of a queue, and as many blocked ones."""


def count_startable(where: Whereabouts) -> Count:
    """Count a queue's messages that no pause, limit or order keeps from starting."""
    total = Count()
    stores = [] if where.paused else filter(is_in_declared_table, where.stores.values())
    for kinds in grouped(stores, lambda store: store.location).values():
        kinds.sort(key=lambda store: not store.queue.handlers)  # a leftover kind has no options
        if ready := _ready(kinds):
            room = _room(limits.under(kinds[0], where.controls))
            total += ready if room > ready.value else Count(room)
    return total


def _room(store: Store) -> int:
    """How many more the queue's own limits allow."""
    now, room = clock.now_ms(), permits.UNLIMITED
    held = store.related_table(app_models.Permit).filter(queue=store.queue.name, expiresAt__gt=now)
    shares = []
    if store.spec.concurrency is not None:
        shares.append((store.spec.concurrency, held.exclude(holder=STARTS)))
    if (rate := store.spec.rate_limit) is not None:
        shares.append((rate.starts, held.filter(holder=STARTS, expiresAt__lte=rate.horizon(now))))
    for limit, used in shares:
        room = min(room, limit - used.aggregate(n=Sum("amount", default=0))["n"])
    return max(room, 0)


def _ready(kinds: Sequence[Store]) -> Count:
    """Count what could start but for the queue's own limits, among the kinds of one table."""
    store, due = kinds[0], Counter[str | None]()
    for each in kinds:
        due += _due_by_group(each, MOST + 1 - due.total())
    is_capped = due.total() > MOST
    if (options := store.spec.groups) is None:
        return Count(min(due.total(), MOST), is_capped)
    # A group with room has a due row, unless a permit has expired since the last claim.
    expired = permits.of_queue(store).filter(expiresAt__lte=clock.now_ms()).order_by("expiresAt")
    waiting = {group: count for group, count in due.items() if group is not None}
    groups = {*waiting, *expired.values_list("group", flat=True)[:MOST]}
    held, now = permits.of_groups(store, groups), clock.now_ms()
    rooms = {g: permits.room(options, permits.unexpired(held.get(g, ()), now)) for g in groups}
    rooms = {group: room for group, room in rooms.items() if room}
    if options.is_serial:
        in_groups = Count(_free_fronts(store, options, list(rooms)))
    else:
        spare = {group: room - waiting.get(group, 0) for group, room in rooms.items()}
        in_groups = Count(sum(min(room, waiting.get(g, 0)) for g, room in rooms.items()))
        in_groups += _blocked(store, {group: room for group, room in spare.items() if room > 0})
    found = due[None] + in_groups.value
    # A paused backlog that no worker has blocked yet may hide others. One worker will uncover them.
    return Count(min(max(found, is_capped), MOST), is_capped or in_groups.capped or found > MOST)


def _due_by_group(store: Store, most: int) -> Counter[str | None]:
    """Count up to so many due messages, leaving out those that the handler's `where` does."""
    found, now, rows = Counter[str | None](), clock.now_ms(), store.messages
    filters = [handler.where for handler in store.queue.handlers if handler.where is not None]
    for priority, due_at in store.dialect.due_index.levels(store.kind).items():
        if due_at is None or due_at > now or (left := most - found.total()) <= 0:
            continue
        due = rows.filter(priority=priority, scheduledAt__lte=now).order_by("scheduledAt")
        if filters:
            due = rows.filter(*filters, pk__in=list(due.values_list("pk", flat=True)[:left]))
        if store.spec.groups is None:
            found[None] += due.values("scheduledAt")[:left].count()
        else:
            found.update(due.values_list("group", flat=True)[:left])
    return found


def _free_fronts(store: Store, options: Groups, groups: list[str]) -> int:
    """How many of these ordered or debounced groups have a first message that is ready to run."""
    now, lines = clock.now_ms(), line.read(store, groups, 1)
    fronts = {
        group: front
        for group, (front, *_) in lines.items()
        if front.scheduledAt <= now or line.is_waiting(front, now)
    }
    times = {} if options.debounce is None else debounce.ready_times(store, options, fronts)
    return sum(times.get(group, 0) <= now for group in fronts)


def _blocked(store: Store, rooms: Mapping[str, int]) -> Count:
    """Count each group's blocked messages, up to its room.

    The groups share `MOST` rows evenly, and then the long ones share what the short ones have left.
    """
    counted, unfinished = dict.fromkeys(rooms, 0), list(rooms)
    for _ in range(2):
        if not unfinished:
            break
        left = MOST - sum(counted.values()) + sum(counted[group] for group in unfinished)
        depth = min(max(left // len(unfinished), 1), max(rooms[group] for group in unfinished))
        lines = line.read_ranges(store, unfinished, [line.ALL_WAITING], depth)
        for group, rows in lines.items():
            counted[group] = min(sum(map(line.is_blocked, rows)), rooms[group])
        unfinished = [g for g, rows in lines.items() if len(rows) >= depth and rooms[g] > depth]
    return Count(sum(counted.values()), capped=bool(unfinished))
