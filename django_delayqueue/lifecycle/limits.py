"""A queue's `concurrency` and `rate` across all consumers, and the places that leases hold."""

from collections.abc import Sequence
from typing import Any

from django.db.models import F, Min, Q, QuerySet, Sum

from ..core import clock
from ..dialects import RowRef
from ..storage.store import Store
from .groups import line
from .groups import permits as group_permits

_STARTS = ""


def ensure_state(store: Store) -> None:
    states = store.related_table("QueueState")
    states.bulk_create([states.model(name=store.queue.name)], ignore_conflicts=True)


def lock(store: Store, *, wait: bool) -> bool:
    """Keep other claims out until this transaction ends. False if one is in, and we do not wait."""
    state = store.related_table("QueueState").filter(name=store.queue.name).values_list("name")
    if state.select_for_update(skip_locked=not wait):
        return True
    if not wait and state.exists():
        return False
    ensure_state(store)
    return bool(state.select_for_update(skip_locked=not wait))


def available(store: Store, wanted: int, *, lapsed_before: int) -> int:
    """How many may be claimed, by a consumer that has the lock."""
    if not store.spec.is_limited:
        return wanted
    permits = _permits(store)
    ended = Q(holder=_STARTS) | Q(expiresAt__lte=lapsed_before)
    permits.filter(ended, expiresAt__lte=clock.now_ms()).delete()
    used = permits.aggregate(
        starts=Sum("amount", filter=Q(holder=_STARTS), default=0),
        places=Sum("amount", filter=~Q(holder=_STARTS), default=0),
    )
    if store.spec.concurrency is not None:
        wanted = min(wanted, store.spec.concurrency - used["places"])
    if store.spec.rate_limit is not None:
        wanted = min(wanted, store.spec.rate_limit.starts - used["starts"])
    return max(wanted, 0)


def take(store: Store, holders: Sequence[RowRef], until: int) -> None:
    permits, name, rate = _permits(store), store.queue.name, store.spec.rate_limit
    if store.spec.concurrency is not None:
        permits.bulk_create(
            permits.model(queue=name, holder=_holder(holder), expiresAt=until) for holder in holders
        )
    if rate is not None and holders:
        ends = min(rate.counts_until(clock.now_ms()), clock.LATEST)
        starts = permits.filter(holder=_STARTS, expiresAt=ends)
        if not starts.update(amount=F("amount") + len(holders)):
            permits.create(queue=name, holder=_STARTS, amount=len(holders), expiresAt=ends)


def extend(store: Store, holders: Sequence[RowRef], until: int, *, wait: bool = True) -> set[Any]:
    """Return the ids of those whose places in their groups could not be extended."""
    if store.spec.concurrency is not None and holders:
        _held_by(store, holders).update(expiresAt=until)
    if not (places := _group_places(store, holders)):
        return set()
    extended = group_permits.extend(store, places, until, wait=wait)
    return {holder.id for place, holder in places.items() if place not in extended}


def free(store: Store, holders: Sequence[RowRef]) -> None:
    if store.spec.concurrency is not None and holders:
        _held_by(store, holders).delete()
    if places := _group_places(store, holders):
        group_permits.end(store, places)
        line.advance_on_commit(store, set(map(line.group_of, places.values())))


def keep(store: Store, holders: Sequence[RowRef]) -> None:
    """For rows that leave ahead of their handlers. Their groups go on when their places end.

    But a lease that lapsed and was then renewed has lost its place, so a timer has to stand in.
    """
    places = _group_places(store, [each for each in holders if each.token is not None])
    lost = places.keys() - group_permits.lock(store, places)
    group_permits.look_again_soon(store, [line.group_of(places[place]) for place in lost])


def next_expiry(store: Store) -> int | None:
    first = _permits(store).aggregate(first=Min("expiresAt"))["first"]
    return None if first is None else clock.to_ms(first)


def _group_places(store: Store, holders: Sequence[RowRef]) -> dict[str, RowRef]:
    if store.spec.groups is None or not store.spec.groups.has_places:
        return {}
    place_of = group_permits.place_of
    return {place_of(each.token, each.id): each for each in holders if each.group is not None}


def _permits(store: Store) -> QuerySet[Any]:
    return store.related_table("Permit").filter(queue=store.queue.name)


def _held_by(store: Store, holders: Sequence[RowRef]) -> QuerySet[Any]:
    return _permits(store).filter(holder__in=[_holder(holder) for holder in holders])


def _holder(holder: RowRef) -> str:
    return f"{holder.token}/{holder.id}"
