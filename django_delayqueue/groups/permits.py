"""A group's permits: what its blocked messages wait for. When one goes, the line advances.

The start of `holder` tells the sort:

place   A running message, under `concurrency`, `ordered` or `debounce`. It expires with the lease.
start   So many starts, until they no longer count against `rate`. Below zero, it returns some.
stop    A dead letter that has stopped an ordered group. It never expires.
timer   The group has to be looked at again, as at the end of a debounce.
ended   Names a permit that is over, for the next claim to delete.
pause   Nothing starts until it expires.
limits  Overrides the declared `concurrency` and `rate`. It never expires.
earlier So many running messages that have no places. See `control/earlier_runs.py`.
"""

import hashlib
import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from django.db.models import Q, QuerySet

from .. import db
from ..core import clock, tokens
from ..core.utils import grouped
from ..db import PerRow, RowRef, app_models
from ..db.columns import text_refs
from ..db.queries import first_expiry
from ..db.store import Store
from ..db.transactions import wake_workers
from ..db.upserts import upsert
from ..offers import Limits
from .options import Groups

if TYPE_CHECKING:
    from ..models import GroupPermit

PLACE, START, STOP, TIMER, ENDED = "place/", "start/", "stop/", "timer/", "ended/"
PAUSE, LIMITS, EARLIER = "pause/", "limits/", "earlier/"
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
    rate: str | None = None


Permits = dict[str, list[Permit]]
"""By group."""


def of_queue(store: Store) -> "QuerySet[GroupPermit]":
    return store.related_table(app_models.GroupPermit).filter(queue=store.queue.name)


def is_of_sort(sort: str) -> Q:
    """Match by a range of the primary key, which passes over the other sorts."""
    return Q(holder__range=(sort, f"{sort}~"))


def of_groups(store: Store, groups: Collection[str]) -> Permits:
    rows = _table(store).find(Permit._fields, "group", list(groups), queue=store.queue.name)
    return grouped(map(Permit._make, rows), lambda permit: permit.group)


def of_sort(sort: str, permits: Iterable[Permit]) -> list[Permit]:
    return [permit for permit in permits if permit.holder.startswith(sort)]


def room(options: Groups, permits: Sequence[Permit], starting: int = 0) -> int:
    """How many more of a group's messages may start, beside some that are `starting`."""
    declares_places, now = options.has_places, clock.now_ms()
    if permits:
        if paused_until(permits) is not None:
            return 0
        options = in_force(options, permits)
    most = UNLIMITED
    if options.is_serial:
        if permits and (
            of_sort(PLACE, permits) or (options.stops_on_failure and of_sort(STOP, permits))
        ):
            return 0
    elif options.concurrency is not None:
        most = options.concurrency - len(of_sort(PLACE, permits))
        if not declares_places:  # then a claim gives out its places only as it ends
            most -= starting + sum([each.amount for each in of_sort(EARLIER, permits)])
    if (rate := options.rate_limit) is not None:
        horizon = rate.horizon(now)
        starts = [
            each.amount for each in of_sort(START, permits) if now < each.expiresAt <= horizon
        ]
        most = min(most, rate.starts - sum(starts) - starting)
    return max(most, 0)


def paused_until(permits: Iterable[Permit]) -> int | None:
    """When the pause ends of the group that has these permits. None if it is not paused."""
    pauses = of_sort(PAUSE, permits)
    ends = max([each.expiresAt for each in pauses]) if pauses else 0
    return ends if ends > clock.now_ms() else None


def overrides(permits: Iterable[Permit]) -> Limits:
    """The limits that have been set at run time for the group that has these permits."""
    for each in of_sort(LIMITS, permits):
        return Limits(each.amount or None, each.rate)
    return Limits()


def in_force(options: Groups, permits: Iterable[Permit]) -> Groups:
    """The options of the group that has these permits, with its overrides."""
    for each in of_sort(LIMITS, permits):
        return _overridden(options, each.amount, each.rate)
    return options


@lru_cache(maxsize=1024)
def _overridden(options: Groups, concurrency: int, rate: str | None) -> Groups:
    # The queue may have been declared as ordered since the override was set.
    most = None if options.is_serial else concurrency or options.concurrency
    return replace(options, concurrency=most, rate=rate or options.rate)


def unexpired(permits: Iterable[Permit], now: int) -> list[Permit]:
    return [permit for permit in permits if permit.expiresAt > now]


def next_expiry(store: Store) -> int | None:
    """When the first of a queue's permits expires, which may be `NEVER`. None if it has none."""
    return first_expiry(_table(store), store.queue.name)


def place_of(token: str | None, id: int) -> str:
    """The `holder` of the place that a message has under one lease."""
    return f"{PLACE}{token}/{id}"


def message_in(place: str) -> int:
    """The id of the message that has a place: the reverse of `place_of`."""
    return int(place.rpartition("/")[2])


def places_of(store: Store, holders: Sequence[RowRef]) -> dict[str, RowRef]:
    """Those of these running messages that have a place in a group, by that place's `holder`."""
    if store.spec.groups is None or not store.spec.groups.has_places:
        holders = [each for each in holders if tokens.has_group_place(each.token)]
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
    rows = [(*permit[:4], store.queue.name) for permit in permits]
    _table(store).insert((*Permit._fields[:4], "queue"), rows)


def count_starts(store: Store, starts: Mapping[tuple[str, int], int], known: Permits) -> None:
    """Count starts against the rate, by group and end. Those with the same of both share a row."""
    new, amounts = [], PerRow()
    for (group, until), count in starts.items():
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


def pause(store: Store, group: str, until: int, instead_of: Sequence[Permit]) -> None:
    """Pause a group, and delete its shorter pauses. It waits for no lock."""
    row = _unique(PAUSE), group, 0, until, clock.now_ms(), store.queue.name
    _table(store).insert(("holder", "group", "amount", "expiresAt", "setAt", "queue"), [row])
    _table(store).delete(store.kind, text_refs([each.holder for each in instead_of]), wait=False)


def override(store: Store, group: str, changes: Mapping[str, Any]) -> None:
    """Change some of a group's overrides. They share one permit, which goes with the last."""
    name, table = store.queue.name, store.related_table(app_models.GroupPermit)
    holder = LIMITS + hashlib.sha256(f"{name}|{group}".encode()).hexdigest()
    values = {"amount": changes.get("concurrency") or 0, "rate": changes.get("rate")}
    changed = [{"concurrency": "amount", "rate": "rate"}[limit] for limit in changes]
    row = table.model(holder, name, group, expiresAt=NEVER, setAt=clock.now_ms(), **values)
    upsert(table, [row], ["holder"], [*changed, "setAt"])
    table.filter(holder=holder, amount=0, rate=None).delete()


def expire(store: Store, lapsed_before: int) -> dict[str, str]:
    """Delete the expired permits, and return the group of each. Only a claim may call this."""
    rows = of_queue(store).filter(expiresAt__lte=clock.now_ms()).order_by("expiresAt")
    rows = rows.exclude(holder__startswith=PLACE, expiresAt__gt=lapsed_before)
    found = dict(rows.values_list("holder", "group")[:MOST_EXPIRED])
    named = {holder.split("/", 2)[2] for holder in found if holder.startswith(ENDED)}
    _table(store).delete(store.kind, text_refs(found.keys() | named), wait=False)
    return found


def _unique(sort: str) -> str:
    return sort + secrets.token_hex(12)


def _table(store: Store) -> db.Table:
    return store.related_sql(app_models.GroupPermit)
