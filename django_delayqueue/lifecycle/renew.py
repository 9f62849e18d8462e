"""Keeping a lease, and the place under `concurrency` that goes with it."""

from collections.abc import Sequence
from typing import Any

from django.db.models.functions import Greatest

from ..storage.states import bigint
from ..storage.store import Store
from . import limits
from .lease import Lease


def extend(store: Store, leases: Sequence[Lease], until: int) -> set[Any]:
    """Return the ids of those that had not been lost."""
    limits.extend(store, leases, until)
    return store.table.update(store.kind, leases, {"scheduledAt": until})


def renew(store: Store, leases: Sequence[Lease], until: int) -> set[Any]:
    """Like `extend`, but it neither waits for a locked row nor shortens a lease."""
    missed = limits.extend(store, leases, until, wait=False)
    later = Greatest(bigint("scheduledAt"), bigint(until))
    return store.table.update(store.kind, leases, {"scheduledAt": later}, wait=False) - missed


def still_leased(store: Store, leases: Sequence[Lease]) -> list[Lease]:
    tokens = store.table.read(store.kind, leases, "lockUuid")
    return [lease for lease in leases if tokens.get(lease.id) == lease.token]
