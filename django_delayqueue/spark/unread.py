"""Which of a stream's claimed messages Spark has not read yet.

A stream claims under an owner that ends in " (unread)", and the executor that has read a partition
removes that suffix. Because it is stored in the rows, the driver can see it, even after a restart.
The next claim overwrites it.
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
    """Counts only rows that are still leased: any others could not be acked anyway."""
    owners = store.run(lambda: store.table.read(store.kind, leases, "lockOwner"))
    return sum(owner.endswith(SUFFIX) for owner in owners.values())
