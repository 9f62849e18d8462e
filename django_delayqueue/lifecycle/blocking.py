"""Taking a message out of the due range until another finishes, and putting it back.

Whoever blocks a row must lock what it waits for until the commit. Otherwise that could finish
unseen in between, find nothing to unblock, and leave the row blocked.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from django.db.models import BigIntegerField, Case, F, Q, When

from ..core import clock
from ..db import RowRef
from ..db.base.sql import Blank, Reused
from ..db.store import Store, bigint
from ..db.transactions import wake_workers

IS_BLOCKED = Q(scheduledAt=clock.BLOCKED)
BY_ITS_GROUP = IS_BLOCKED & Q(waitsFor__isnull=True)
"""The others were blocked by their own handlers, to wait for children or an event."""

_LAPSES = Reused(F("lapseCount") + Case(When(lockUuid__isnull=True, then=0), default=1))


def block(store: Store, locked: Sequence[RowRef], **changes: object) -> None:
    """Block locked rows. They must be due, so that unblocking can never deliver one early."""
    # The columns that others are computed from come last, since MySQL assigns from left to right.
    changes |= {"lapseCount": _LAPSES, "lockUuid": None, "lockOwner": None, "waitsFor": None}
    store.table.update(store.kind, locked, {**changes, "scheduledAt": clock.BLOCKED}, wait=False)


def unblock(store: Store, rows: Sequence[RowRef], still: Q) -> set[Any]:
    """Make them due now, behind all that is due already. Returns the ids that it could lock.

    The rows may have changed since they were read, so only those that `still` match are moved.
    """
    if not rows:
        return set()
    now = clock.now_ms()
    due_at = Reused(_now_if(still), {"now": now})
    wake_workers(store.connection, store.kind, now)
    return store.table.update(store.kind, rows, {"scheduledAt": due_at}, wait=False)


@lru_cache
def _now_if(still: Q) -> Case:
    now, as_it_is = Blank("now"), bigint("scheduledAt")
    return Case(When(still, then=now), default=as_it_is, output_field=BigIntegerField())


def end_wait(store: Store, locked: Sequence[RowRef], waits_for: Sequence[str]) -> None:
    """Make those rows due whose handlers wait for one of `waits_for`, unless held or running."""
    waits = Q(waitsFor__in=waits_for, lockUuid__isnull=True, scheduledAt__gt=clock.now_ms())
    unblock(store, locked, waits)
