"""Moving rows to the archive."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..core import clock
from ..dialects import PerRow, RowRef
from ..storage import own_columns
from ..storage.store import Store, app_model
from . import trail
from .attempts import Failed, Succeeded
from .lease import Lease


def archive(
    store: Store,
    targets: Sequence[RowRef],
    outcome: str,
    changes: Mapping[str, Any],
    *,
    wait: bool = True,
) -> set[Any]:
    changes = {**changes, "outcome": outcome, "finishedAt": clock.now_ms()}
    if store.model is not app_model("DelayedMessage"):
        names = [field.name for field in own_columns.fields_of(store.model)]
        rows = store.by_id([target.id for target in targets], "id", *names)
        targets = [target for target in targets if target.id in rows]
        changes["source"] = PerRow(
            {id: json.dumps(own_columns.dump(row)) for id, row in rows.items()}
        )
    archive_model = app_model("ArchivedMessage")
    return store.table.archive(store.kind, targets, archive_model, changes, wait=wait)


def expire(
    store: Store, targets: Sequence[RowRef], changes: Mapping[str, Any], *, wait: bool = True
) -> set[Any]:
    if store.queue.keep_ms == 0:
        return store.table.delete(store.kind, targets, wait=wait)
    return archive(store, targets, "expired", changes, wait=wait)


def archive_copy(claim: Lease, row: Any) -> None:
    """Archive an attempt from a copy of its row, when the row itself left before the end."""
    ending, archive_model = claim.ending, app_model("ArchivedMessage")
    shared = {field.name for field in archive_model._meta.concrete_fields} - {"id"}
    standard = {field.name for field in app_model("DelayedMessage")._meta.concrete_fields}
    archived = archive_model(
        **{name: getattr(row, name) for name in shared & standard},
        startedAt=claim.started_at,
        finishedAt=clock.now_ms(),
        source=own_columns.dump(row),
    )
    if isinstance(ending, Succeeded):
        archived.outcome, archived.result = "succeeded", ending.result
    elif isinstance(ending, Failed):
        archived.outcome, archived.errorSummary = "failed", ending.summary
        archived.lastError, archived.trail = ending.text, trail.failed(row.trail, claim)
        archived.failureCount += 1
    archived.save(using=claim.store.using)
