"""A group's permits: what its blocked messages wait for. When one goes, the line advances.

The start of `holder` tells the sort:

place   A running message, under `concurrency`, `ordered` or `debounce`. It expires with the lease.
start   So many starts, until they no longer count against `rate`. Below zero, it returns some.
stop    A dead letter that has stopped an ordered group. It never expires.
timer   The group has to be looked at again, as at the end of a debounce.
ended   Names a permit that is over, for the next claim to delete.
"""

import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from django.db.models import QuerySet

from .. import db
from ..core import clock
from ..core.utils import grouped
from ..db import PerRow, RowRef, app_models
from ..db.columns import text_refs
from ..db.queries import first_expiry
from ..db.store import Store
from ..db.transactions import wake_workers
from .options import Groups

if TYPE_CHECKING:
    from ..models import GroupPermit

PLACE, START, STOP, TIMER, ENDED = "place/", "start/", "stop/", "timer/", "ended/"
NEVER = clock.LATEST
UNLIMITED = 2**31
LOCKED_RETRY_MS = 50
MOST_EXPIRED = 2000


class Permit(NamedTuple):
    """A row of `GroupPermit`, as the driver gives it."""

    holder: str
    group: str
    amount: int
    expiresAt: int


Permits = dict[str, list[Permit]]
"""By group."""


def of_queue(store: Store) -> "QuerySet[GroupPermit]":
    return store.related_table(app_models.GroupPermit).filter(queue=store.queue.name)


def of_groups(store: Store, groups: Collection[str]) -> Permits:
    rows = _table(store).find(Permit._fields, "group", list(groups), queue=store.queue.name)
    return grouped(map(Permit._make, rows), lambda permit: permit.group)


def of_sort(sort: str, permits: Iterable[Permit]) -> list[Permit]:
    return [permit for permit in permits if permit.holder.startswith(sort)]


def room(options: Groups, permits: Sequence[Permit], starting: int = 0) -> int:
    """How many more of a group's messages may start, beside some that are `starting`."""
    most = UNLIMITED
    if options.is_serial:
        if permits and (
            of_sort(PLACE, permits) or (options.stops_on_failure and of_sort(STOP, permits))
        ):
            return 0
    elif options.concurrency is not None:
        most = options.concurrency - len(of_sort(PLACE, permits))
    if options.rate_limit is not None:
        starts = sum([each.amount for each in of_sort(START, unexpired(permits, clock.now_ms()))])
        most = min(most, options.rate_limit.starts - starts - starting)
    return max(most, 0)


def unexpired(permits: Iterable[Permit], now: int) -> list[Permit]:
    return [permit for permit in permits if permit.expiresAt > now]


def next_expiry(store: Store) -> int | None:
    """When the first of a queue's permits expires."""
    return first_expiry(_table(store), store.queue.name, NEVER)


def place_of(token: str | None, id: int) -> str:
    """The `holder` of the place that a message has under one lease."""
    return f"{PLACE}{token}/{id}"


def message_in(place: str) -> int:
    """The id of the message that has a place: the reverse of `place_of`."""
    return int(place.rpartition("/")[2])


def places_of(store: Store, holders: Sequence[RowRef]) -> dict[str, RowRef]:
    """Those of these running messages that have a place in a group, by that place's `holder`."""
    if store.spec.groups is None or not store.spec.groups.has_places:
        return {}
    return {place_of(each.token, each.id): each for each in holders if each.group is not None}


def extend_places(store: Store, holders: Sequence[RowRef], until: int, *, wait: bool) -> set[int]:
    """Extend these messages' places, and return the ids of those for which that failed."""
    if not (places := places_of(store, holders)):
        return set()
    extended = _table(store).update(store.kind, text_refs(places), {"expiresAt": until}, wait=wait)
    return {holder.id for place, holder in places.items() if place not in extended}


def stop_of(archive_id: int) -> str:
    """The `holder` of the stop that stands for a dead letter."""
    return f"{STOP}{archive_id}"


def group_of_place(store: Store, token: str, id: int) -> str | None:
    """The group in which a lease has a place, for when its message has gone."""
    place = of_queue(store).filter(holder=place_of(token, id)).values_list("group", flat=True)
    return None if store.spec.groups is None else store.run(place.first)


def add(store: Store, permits: Sequence[Permit]) -> None:
    name = store.queue.name
    _table(store).insert((*Permit._fields, "queue"), [(*permit, name) for permit in permits])


def count_starts(store: Store, starts: Mapping[str, int], known: Permits, until: int) -> None:
    """Count starts against the rate `until` a time. Those with the same time share a row."""
    new, amounts = [], PerRow()
    for group, count in starts.items():
        same = [each for each in of_sort(START, known.get(group, ())) if each.expiresAt == until]
        if same:
            amounts[same[0].holder] = same[0].amount + count
        else:
            new.append(Permit(_unique(START), group, count, until))
    add(store, new)
    _table(store).update(store.kind, text_refs(amounts), {"amount": amounts})


def return_starts(store: Store, unused: Iterable[tuple[str, int]]) -> None:
    """Cancel starts, each given by its group and its end. It is an INSERT, and locks nothing."""
    counts = Counter(unused).items()
    add(store, [Permit(_unique(START), group, -count, until) for (group, until), count in counts])


def look_again(store: Store, times: Mapping[str, int]) -> None:
    """Have a claim advance these groups at their times. It is an INSERT, and locks nothing."""
    if times:
        add(store, [Permit(_unique(TIMER), group, 0, at) for group, at in times.items()])
        wake_workers(store.connection, store.kind, min(times.values()))


def look_again_soon(store: Store, groups: Iterable[str]) -> None:
    """Set a short timer for groups whose rows or permits were locked."""
    look_again(store, dict.fromkeys(groups, clock.after(LOCKED_RETRY_MS)))


def lock(store: Store, holders: Iterable[str]) -> set[str]:
    """Lock the permits without waiting, and return those that were locked."""
    return _table(store).lock(store.kind, text_refs(holders), wait=False)


def end(store: Store, holders: Collection[str]) -> None:
    """Delete permits. One that a claim has locked, to block rows on it, is left to the next."""
    deleted = _table(store).delete(store.kind, text_refs(holders), wait=False)
    end_at_next_claim(store, [holder for holder in holders if holder not in deleted])


def end_at_next_claim(store: Store, holders: Sequence[str]) -> None:
    """Leave a note for the next claim to delete these permits."""
    if found := _table(store).find(("holder", "group"), "holder", holders):
        add(store, [Permit(f"{_unique(ENDED)}/{holder}", group, 0, 0) for holder, group in found])
        wake_workers(store.connection, store.kind, 0)


def expire(store: Store, lapsed_before: int) -> set[str]:
    """Delete the expired permits, and return their groups. Only a claim may call this."""
    rows = of_queue(store).filter(expiresAt__lte=clock.now_ms()).order_by("expiresAt")
    rows = rows.exclude(holder__startswith=PLACE, expiresAt__gt=lapsed_before)
    found = dict(rows.values_list("holder", "group")[:MOST_EXPIRED])
    named = {holder.split("/", 2)[2] for holder in found if holder.startswith(ENDED)}
    _table(store).delete(store.kind, text_refs(found.keys() | named), wait=False)
    return set(found.values())


def _unique(sort: str) -> str:
    return sort + secrets.token_hex(12)


def _table(store: Store) -> db.Table:
    return store.related_sql(app_models.GroupPermit)
