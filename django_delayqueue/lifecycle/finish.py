"""Storing how attempts ended. Every write is fenced, so a stale consumer changes nothing."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from django.db.models import F
from django.db.models.functions import Greatest

from ..core import clock
from ..core.iterables import grouped
from ..dialects import PerRow
from ..storage.notify import wake_workers
from ..storage.states import bigint
from ..storage.store import Store
from . import trail
from .archive import archive, expire
from .attempts import Expired, Failed, Released, Snoozed, Succeeded
from .lease import Lease

UNLOCKED = {"lockUuid": None, "lockOwner": None}

Ids = set[Any]
Claims = Sequence[Any]
"""Claims whose endings are all of the one type that a writer below expects."""


def settle(store: Store, claims: Sequence[Lease], *, wait: bool = True) -> list[Lease]:
    """Store each claim's ending, and return the claims that were still held.

    Without `wait`, rows that another transaction has locked are passed over: see `still_held`.
    """
    groups = grouped(claims, lambda claim: type(claim.ending))
    settled = []
    with store.table.atomic_if(len(groups) > 1):
        for ending, group in groups.items():
            ids = _WRITERS[ending](store, group, wait)
            settled += group if len(ids) == len(group) else [c for c in group if c.id in ids]
    return settled


def still_held(store: Store, claims: Sequence[Lease]) -> list[Lease]:
    tokens = store.table.read(store.kind, claims, "lockUuid")
    return [claim for claim in claims if tokens.get(claim.id) == claim.token]


def extend_leases(store: Store, claims: Sequence[Lease], until: int) -> Ids:
    return store.table.update(store.kind, claims, {"scheduledAt": until})


def renew_leases(store: Store, claims: Sequence[Lease], until: int) -> Ids:
    """Like `extend`, but it neither waits for a locked row nor shortens a lease."""
    later = Greatest(bigint("scheduledAt"), bigint(until))
    return store.table.update(store.kind, claims, {"scheduledAt": later}, wait=False)


def _succeed(store: Store, claims: Claims, wait: bool) -> Ids:
    if not store.is_keyed:
        return _stay(store, claims, {"lastOutcome": "succeeded"}, wait)
    if store.queue.keep_ms == 0:
        return store.table.delete(store.kind, claims, wait=wait)
    results = PerRow({claim.id: claim.ending.result_json for claim in claims})
    changes = {"startedAt": _starts(claims), "attemptCount": _attempts(claims), "result": results}
    return archive(store, claims, "succeeded", changes, wait=wait)


def _postpone(store: Store, claims: Claims, wait: bool) -> Ids:
    due_times = PerRow({claim.id: claim.ending.due_at for claim in claims})
    return _release(store, claims, {"scheduledAt": due_times}, wait)


def _give_back(store: Store, claims: Claims, wait: bool) -> Ids:
    places = PerRow({claim.id: claim.due_at for claim in claims})
    changes = {"scheduledAt": places, "attemptCount": _runs(claims)}
    if any(claim.ending.suspected for claim in claims):
        least = {c.id: store.queue.suspect_lapses * c.ending.suspected for c in claims}
        changes["lapseCount"] = PerRow({c.id: max(c.lapses, least[c.id]) for c in claims})
    return _release(store, claims, changes, wait)


def _expire(store: Store, claims: Claims, wait: bool) -> Ids:
    return expire(store, claims, {"attemptCount": _runs(claims)}, wait=wait)


def _fail(store: Store, claims: Claims, wait: bool) -> Ids:
    retried = [claim for claim in claims if claim.ending.delay_ms is not None]
    dead = [claim for claim in claims if claim.ending.delay_ms is None]
    changes = {
        "attemptCount": _attempts(claims),
        "failureCount": F("failureCount") + 1,
        "lastError": PerRow({claim.id: claim.ending.text for claim in claims}),
        **({"trail": _trails(store, claims)} if store.is_keyed else {"lastOutcome": "failed"}),
    }
    ids = set()
    with store.table.atomic_if(bool(retried and dead)):
        if retried:
            due_times = PerRow({claim.id: clock.after(claim.ending.delay_ms) for claim in retried})
            ids |= _release(store, retried, {**changes, "scheduledAt": due_times}, wait)
        if dead:
            ids |= (_bury if store.is_keyed else _stay)(store, dead, changes, wait)
    return ids


def _bury(store: Store, claims: Claims, changes: dict[str, Any], wait: bool) -> Ids:
    summaries = PerRow({claim.id: claim.ending.summary for claim in claims})
    changes = {**changes, "startedAt": _starts(claims), "errorSummary": summaries}
    return archive(store, claims, "failed", changes, wait=wait)


def _stay(store: Store, claims: Claims, changes: dict[str, Any], wait: bool) -> Ids:
    """How a `Queued` row finishes."""
    changes = {**changes, **UNLOCKED, "scheduledAt": None}
    return store.table.update(store.kind, claims, changes, wait=wait)


def _release(store: Store, claims: Claims, changes: dict[str, Any], wait: bool) -> Ids:
    ids = store.table.update(store.kind, claims, {**changes, **UNLOCKED}, wait=wait)
    if ids:
        wake_workers(store.connection, store.kind, min(changes["scheduledAt"].values()))
    return ids


def _trails(store: Store, claims: Claims) -> PerRow:
    stored = store.table.read(store.kind, claims, "trail")
    before = {claim: json.loads(stored.get(claim.id) or "[]") for claim in claims}
    return PerRow({claim.id: json.dumps(trail.failed(before[claim], claim)) for claim in claims})


def _attempts(claims: Claims) -> PerRow:
    return PerRow({claim.id: claim.attempt for claim in claims})


def _runs(claims: Claims) -> PerRow:
    """Without an attempt that never started. One that was cut off makes the next a redelivery."""
    return PerRow({claim.id: claim.attempt - (claim.started_at is None) for claim in claims})


def _starts(claims: Claims) -> PerRow:
    return PerRow({claim.id: claim.started_at for claim in claims})


_WRITERS: dict[type, Callable[[Store, Claims, bool], Ids]] = {
    Succeeded: _succeed,
    Snoozed: _postpone,
    Failed: _fail,
    Released: _give_back,
    Expired: _expire,
}
