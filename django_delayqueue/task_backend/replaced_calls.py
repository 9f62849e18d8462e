"""The history of a task's call that a later call with its key has replaced.

A queue's message is known by its key, so a replaced one leaves nothing behind. But a task's caller
holds the id of one call. That call is archived as cancelled when it is replaced. If it was running
and then comes to its end, the real outcome is written over that.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from django.db.models import TextField, Value

from ..core import clock, encryption
from ..core.clock import HOUR_MS
from ..db import app_models
from ..db.store import Store
from ..lifecycle import trail
from ..lifecycle.exits import AttemptResult, Failed, Succeeded, as_json, stored_summary
from ..lifecycle.lease import Lease
from ..lifecycle.writes import kept_until

if TYPE_CHECKING:
    from ..models import AbstractDelayedMessage, ArchivedMessage


CLOCK_MARGIN_MS = HOUR_MS
"""How far the clock of a task's caller may be behind its worker's."""


def archive(store: Store, row: AbstractDelayedMessage, keep_ms: int | None) -> None:
    """Copy a locked row to the archive. An offer replaces its step records, so they stay behind."""
    model = app_models.ArchivedMessage
    names = {field.name for field in model._meta.concrete_fields} & store.shape.column_names
    copy = model(**{name: getattr(row, name) for name in names - {"id", "workflow"}})
    copy.outcome, copy.finishedAt, copy.isOutdated = "cancelled", clock.now_ms(), True
    copy.trail = trail.extended(row.trail, trail.REPLACED, lease=row.lockUuid)
    copy.keptUntil = kept_until(keep_ms)
    copy.save(using=store.using)


def entry_of(row: AbstractDelayedMessage | ArchivedMessage) -> dict[str, Any] | None:
    """The trail's entry about it, if this is the copy of a replaced call with no other outcome."""
    is_cancelled = getattr(row, "outcome", None) == "cancelled"
    last = row.trail[-1] if is_cancelled and row.trail and isinstance(row.trail, list) else None
    return last if isinstance(last, dict) and last.get("event") == trail.REPLACED else None


def is_still_running(row: AbstractDelayedMessage | ArchivedMessage) -> bool:
    """Whether this is the copy of a call that was still running when the row was read."""
    if not (token := (entry_of(row) or {}).get("lease")):
        return False
    leases = app_models.KeyLease._base_manager.using(row._state.db)
    own = leases.filter(pKind=row.pKind, pKey=row.pKey, token=token)
    if own.filter(expiresAt__gt=clock.now_ms()).exists():
        return True
    # Its worker writes the outcome before it gives up the key, and may have done both just now.
    archived = app_models.ArchivedMessage._base_manager.using(row._state.db)
    return bool(archived.filter(pk=row.pk).exclude(outcome="cancelled").exists())


def record(lease: Lease, result: AttemptResult) -> Succeeded | Failed | None:
    """Write the outcome of a run whose row was not found. Return it, if the call has a copy."""
    if lease.task_name is None or not isinstance(result, Succeeded | Failed):
        return None
    if lease.journal is not None:  # a workflow has lost its step records, and is given up
        return None
    archived = lease.store.related_table(app_models.ArchivedMessage)
    # By time too, since a key that is enqueued all day has a great many copies.
    since = (lease.started_at or clock.now_ms()) - CLOCK_MARGIN_MS
    recent = archived.filter(outcome="cancelled", pKind=lease.store.kind, finishedAt__gte=since)
    same_key = recent.filter(pKey=lease.key, isOutdated=True)
    copies = list(same_key.filter(trail__icontains=str(lease.token)).only("outcome", "trail"))
    if (row := next(filter(entry_of, copies), None)) is None:
        return None
    changes: dict[str, Any] = {"finishedAt": clock.now_ms(), "startedAt": lease.started_at}
    if isinstance(result, Succeeded):
        stored = Value(lease.stored(as_json(result.result, "result")), TextField())
        changes |= {"outcome": "succeeded", "result": stored, "isOutdated": None}
        changes["keptUntil"] = kept_until(lease.payload.keep_ms)
    else:
        result = replace(result, delay_ms=None)  # the later call runs instead of a retry
        changes |= {
            "outcome": "failed",
            "keptUntil": None,
            "errorSummary": stored_summary(lease, result),
            "lastError": lease.stored(result.text),
            "failureCount": lease.row.failureCount + 1,
            "trail": trail.failed(row.trail, lease, result),
        }
    if lease.is_secret:  # reading it has decrypted it
        changes["trail"] = trail.with_texts(changes.get("trail", row.trail), encryption.encrypt)
    archived.filter(pk=row.pk).update(**changes)
    return result
