"""Which of a stream's claimed messages Spark has not read yet.

A stream claims under an owner that ends in " (unread)", and the executor that has read a partition
takes that ending off. Kept in the rows, this reaches the driver and outlasts a restart, and the
next claim replaces it.
"""

from collections.abc import Sequence
from typing import Any

from django.db.models import QuerySet, Value
from django.db.models.functions import Replace

from ..dialects import RowRef
from ..storage.store import Store

SUFFIX = " (unread)"
PLAIN_OWNER = Replace("lockOwner", Value(SUFFIX))


def mark_read(store: Store, token: str, rows: QuerySet[Any]) -> None:
    def mark() -> None:
        # A frame that is read a second time finds none, and so waits for no lock.
        found = store.table.refs(rows.filter(lockOwner__endswith=SUFFIX))
        leased = [RowRef(ref.id, ref.key, token) for ref in found]
        store.table.update(store.kind, leased, {"lockOwner": PLAIN_OWNER})

    store.run(mark)


def count(store: Store, leases: Sequence[RowRef]) -> int:
    """Only of those still held: one that was replaced or taken over cannot be acked anyway."""
    owners = store.run(lambda: store.table.read(store.kind, leases, "lockOwner"))
    return sum(owner.endswith(SUFFIX) for owner in owners.values())
