"""Keeping to a queue's `concurrency` and `rate` across all consumers.

Both limits are counted in `Permit` rows: one for each running message's place, and one for the
starts of each moment. A permit expires with its lease, so a dead consumer's places free themselves.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from django.db.models import F, Q, QuerySet

from ..control import earlier_runs
from ..core import clock, tokens
from ..core.spec import QueueSpec
from ..db import RowRef, app_models
from ..db.columns import NO_CONTROLS, Controls
from ..db.queries import STARTS, Usage, usage
from ..db.store import Store
from ..groups import exits as group_exits
from ..groups import permits as group_permits
from .lease import Lease


def controls(store: Store) -> Controls:
    """Read the queue's pause and overrides. A peek finds them too."""
    return store.dialect.due_index.controls().get(store.queue.name, NO_CONTROLS)


def under(store: Store, controls: Controls) -> Store:
    """The store to claim from: the same, with the overrides in its options."""
    if controls.concurrency is None and controls.rate is None:
        return store
    return store._replace(spec=_overridden(store.spec, controls.concurrency, controls.rate))


@lru_cache(maxsize=1024)
def _overridden(spec: QueueSpec, concurrency: int | None, rate: str | None) -> QueueSpec:
    return replace(spec, concurrency=concurrency or spec.concurrency, rate=rate or spec.rate)


def ensure_state(store: Store) -> None:
    """Create the queue's `QueueState` row, unless it has one."""
    states = store.related_table(app_models.QueueState)
    states.bulk_create([states.model(name=store.queue.name)], ignore_conflicts=True)


def lock(store: Store, *, wait: bool) -> bool:
    """Keep other claims out until this transaction ends. False if one is in, and we do not wait."""
    states, name = store.related_sql(app_models.QueueState), store.queue.name
    state = [RowRef(name, name, None)]
    if states.lock(store.kind, state, wait=wait):
        return True
    if not wait and states.read(store.kind, state, "name"):
        return False
    ensure_state(store)
    return bool(states.lock(store.kind, state, wait=wait))


def available(store: Store, wanted: int, *, ahead: int, lapsed_before: int) -> int:
    """How many may be claimed, by a consumer that has the lock. `ahead` of them would wait."""
    if not store.spec.is_limited:
        return wanted
    used, now = _usage(store), clock.now_ms()
    if used.first_expiry is not None and used.first_expiry <= now:
        ended = Q(holder=STARTS) | Q(expiresAt__lte=lapsed_before)
        expired = _permits(store).filter(ended, expiresAt__lte=now)
        expired.exclude(holder__startswith=group_permits.EARLIER).delete()
        if store.spec.concurrency is not None and store.spec is not store.queue.spec:  # overridden
            earlier_runs.recount_in_queue(store)
        used = _usage(store)
    if store.spec.concurrency is not None:
        # Half of the places are kept for messages that start at once, here or in other workers.
        wanted = max(wanted - ahead, min(wanted, store.spec.concurrency // 2 - used.places))
    return _within_limits(store, used, wanted)


def full_until(store: Store) -> int | None:
    """If a claim would get nothing now, when the first permit expires. It takes no lock."""
    used = _usage(store)
    is_current = used.first_expiry is not None and used.first_expiry > clock.now_ms()
    return used.first_expiry if is_current and not _within_limits(store, used, 1) else None


def take(store: Store, holders: Sequence[RowRef], until: int, *, start_by: int) -> None:
    """Give them places `until` a time, and count them against the rate from `start_by`."""
    name, rate, permits = store.queue.name, store.spec.rate_limit, []
    if store.spec.concurrency is not None:
        permits += [(name, 1, until, _holder(holder)) for holder in holders]
    if rate is not None and holders:
        ends = min(rate.counts_until(start_by), clock.LATEST)
        starts = _permits(store).filter(holder=STARTS, expiresAt=ends)
        if not starts.update(amount=F("amount") + len(holders)):
            permits.append((name, len(holders), ends, STARTS))
    store.related_sql(app_models.Permit).insert(("queue", "amount", "expiresAt", "holder"), permits)


def extend(store: Store, holders: Sequence[RowRef], until: int, *, wait: bool = True) -> set[Any]:
    """Keep the places `until` a time. Returns the ids of those whose group places were missed."""
    leaders = list(set(map(_leader, holders)))
    if in_queue := _with_places(store, leaders):
        _held_by(store, in_queue).update(expiresAt=until)
    missed = group_permits.extend_places(store, leaders, until, wait=wait)
    return {holder.id for holder in holders if _leader(holder).id in missed} if missed else missed


def free(store: Store, holders: Sequence[RowRef]) -> None:
    """End the places of these messages, and let their groups go on."""
    leaders = list(map(_leader, holders))
    if in_queue := _with_places(store, leaders):
        _held_by(store, in_queue).delete()
    group_exits.free_places(store, leaders)


def keep(store: Store, holders: Iterable[RowRef]) -> None:
    """See to the places of messages that leave while their handlers still run."""
    group_exits.keep_places(store, [_leader(each) for each in holders if has_place(each)])


def has_place(row: RowRef) -> bool:
    """False if another message of its lane has the place."""
    return not isinstance(row, Lease) or row.has_place


def next_expiry(store: Store) -> int | None:
    """When the queue's first permit expires."""
    return _usage(store).first_expiry


def _within_limits(store: Store, used: Usage, wanted: int) -> int:
    if store.spec.concurrency is not None:
        wanted = min(wanted, store.spec.concurrency - used.places)
    if store.spec.rate_limit is not None:
        wanted = min(wanted, store.spec.rate_limit.starts - used.starts)
    return max(wanted, 0)


def _usage(store: Store) -> Usage:
    rate = store.spec.rate_limit
    horizon = clock.LATEST if rate is None else rate.horizon(clock.now_ms())
    return usage(store.related_sql(app_models.Permit), store.queue.name, horizon)


def _with_places(store: Store, leaders: Sequence[RowRef]) -> Sequence[RowRef]:
    """Those that have a place under the queue's `concurrency`, declared or not."""
    if store.spec.concurrency is not None:
        return leaders
    return [each for each in leaders if tokens.has_queue_place(each.token)]


def _permits(store: Store) -> QuerySet[Any]:
    return store.related_table(app_models.Permit).filter(queue=store.queue.name)


def _held_by(store: Store, holders: Sequence[RowRef]) -> QuerySet[Any]:
    return _permits(store).filter(holder__in=[_holder(holder) for holder in holders])


def _leader(row: RowRef) -> RowRef:
    return (row.leader or row) if isinstance(row, Lease) else row


def _holder(holder: RowRef) -> str:
    return f"{holder.token}/{holder.id}"
