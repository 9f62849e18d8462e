"""`concurrency` and `rate`, across all consumers. A queue without them never comes here."""

from collections.abc import Sequence
from typing import Any

from django.db.models import F, Min, Q, QuerySet, Sum

from ..core import clock
from ..dialects import RowRef
from ..storage.store import Store

_STARTS = ""
# A handler starts a moment after its claim, and the limit is a promise about starts.
_START_MARGIN_MS = 25


def ensure_state(store: Store) -> None:
    states = store.related_table("QueueState")
    states.bulk_create([states.model(name=store.queue.name)], ignore_conflicts=True)


def available(store: Store, wanted: int, *, wait: bool, lapsed_before: int) -> int | None:
    """How many may be claimed, or None if another consumer is counting and we did not `wait`.

    Others cannot count until this transaction ends.
    """
    state = store.related_table("QueueState").filter(name=store.queue.name)
    if not state.exists():
        ensure_state(store)
    if not state.select_for_update(skip_locked=not wait):
        return None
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
        # Rounded up to a hundredth of the period, so that any rate needs at most 100 rows.
        step = rate.period_ms // 100
        ends = -(-clock.after(rate.period_ms + _START_MARGIN_MS) // step) * step
        starts = permits.filter(holder=_STARTS, expiresAt=ends)
        if not starts.update(amount=F("amount") + len(holders)):
            permits.create(queue=name, holder=_STARTS, amount=len(holders), expiresAt=ends)


def extend(store: Store, holders: Sequence[RowRef], until: int) -> None:
    if store.spec.concurrency is not None and holders:
        _held_by(store, holders).update(expiresAt=until)


def free(store: Store, holders: Sequence[RowRef]) -> None:
    if store.spec.concurrency is not None and holders:
        _held_by(store, holders).delete()


def next_expiry(store: Store) -> int | None:
    first = _permits(store).aggregate(first=Min("expiresAt"))["first"]
    return None if first is None else clock.to_ms(first)


def _permits(store: Store) -> QuerySet[Any]:
    return store.related_table("Permit").filter(queue=store.queue.name)


def _held_by(store: Store, holders: Sequence[RowRef]) -> QuerySet[Any]:
    return _permits(store).filter(holder__in=[_holder(holder) for holder in holders])


def _holder(holder: RowRef) -> str:
    return f"{holder.token}/{holder.id}"
