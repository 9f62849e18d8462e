"""What an operator can do to a workflow. Each takes a row that has been loaded."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from operator import itemgetter
from typing import TYPE_CHECKING

from django.apps import apps
from django.db import transaction
from django.db.models import QuerySet

from ..core import clock
from ..db import RowRef, app_models
from ..db.columns import chunks
from ..db.store import Store
from ..lifecycle import blocking, keys
from ..lifecycle.exits import Changed
from ..lifecycle.finish import finish
from ..lifecycle.requeue import requeue
from . import cleanup, records

if TYPE_CHECKING:
    from ..models import AbstractDelayedMessage, ArchivedMessage

    MessageRow = AbstractDelayedMessage | ArchivedMessage


def store_of(row: MessageRow) -> Store:
    """The store of a live message, or the one that an archived message came from."""
    model = row._meta.concrete_model or type(row)
    if isinstance(row, app_models.ArchivedMessage):
        model = apps.get_model(row.source["model"]) if row.source else app_models.DelayedMessage
    return Store.of_kind(row.pKind, model, str(row._state.db))


def end_sleep(row: MessageRow) -> bool:
    """End a message's sleep now. False unless it is asleep."""
    store = store_of(row)

    def end() -> bool:
        with store.table.transaction():
            # One that is running has read its records already, and would sleep all the same.
            locked, tokens = _lock(store, row), store.messages.values_list("lockUuid", flat=True)
            locked = [ref for ref in locked if tokens.get(pKey=ref.key) is None]
            sleeps = records.read(store, str(row.workflow), sort=records.SLEEP) if locked else []
            sleeps = [each for each in sleeps if each.finishedAt is None]
            for each in sleeps:
                records.update(store, each.id, finishedAt=clock.now_ms())
                blocking.end_wait(store, locked, [f"{records.SLEEP}/{each.name}"])
            return bool(sleeps)

    return store.run(end)


def retry_from(row: MessageRow, step_id: str) -> bool:
    """Forget this step and the later ones, and run the message now. Its events stay.

    False if the step or the row is gone, or if the key of an archived row is live again.
    """
    store = store_of(row)

    def retry() -> bool:
        with store.table.transaction():
            if isinstance(row, app_models.ArchivedMessage):
                return _retry_archived(store, row, step_id)
            return _retry_live(store, row, step_id)

    return store.run(retry)


@contextmanager
def discarding(archived: QuerySet[ArchivedMessage]) -> Iterator[None]:
    """Wrap the deletion of archived rows, so that their step records go with them."""
    rows = archived.none() if archived.query.is_sliced else archived.filter(workflow__isnull=False)
    found = list(rows.order_by().values_list("pk", "pKind"))
    if not found:
        yield
        return
    store = Store.of_kind(found[0][1], app_models.DelayedMessage, archived.db)
    with transaction.atomic(archived.db), store.table.transaction():
        # Locked first, so that one which is being requeued just now keeps its records.
        for part in chunks(sorted(pk for pk, _ in found), store.table.rows_per_write):
            locked = store.related_sql(app_models.ArchivedMessage).find(
                ("workflow",), "id", part, lock=True
            )
            workflows = [workflow for (workflow,) in locked if workflow is not None]
            cleanup.discard(store, workflows, finish)
        yield


def _retry_live(store: Store, row: AbstractDelayedMessage, step_id: str) -> bool:
    locked = _lock(store, row)
    if not (locked and (doomed := _from_step(store, row.workflow, step_id))):
        return False
    cleanup.delete_records(store, doomed, finish)
    changes = {"scheduledAt": clock.now_ms(), "waitsFor": None, "failureCount": 0}
    return bool(finish(store, dict.fromkeys(locked, Changed(changes))))


def _retry_archived(store: Store, row: ArchivedMessage, step_id: str) -> bool:
    archived = store.related_table(app_models.ArchivedMessage).filter(pk=row.pk)
    if not archived.filter(workflow=row.workflow).select_for_update().values_list("pk"):
        return False
    if not (doomed := _from_step(store, row.workflow, step_id)):
        return False
    if not requeue(archived, force=True, resume=False):
        return False
    cleanup.delete_records(store, doomed, finish)
    # A failure before that step stays on record, so a later requeue must not clear it.
    steps = store.related_table(app_models.Step).filter(workflow=row.workflow)
    steps.filter(sort=records.FATAL).update(sort=records.FAILED)
    archived.update(workflow=None)  # a success stays in the history, but its records go along
    store.with_key(row.pKey).update(workflow=row.workflow)
    return True


def _lock(store: Store, row: MessageRow) -> list[keys.LockedRow]:
    """Lock the message, and return it unless it has gone or has become another workflow."""
    locked = keys.lock(store, [RowRef(row.pk, row.pKey, None)])
    return [ref for ref in locked if ref.workflow is not None and ref.workflow == row.workflow]


def _from_step(store: Store, workflow: str | None, step_id: str) -> list[tuple[str, str | None]]:
    """The record and gather ids of this step and of the later ones."""
    found = records.find(store, ("position", "id", "gather", "sort"), filter(None, [workflow]))
    found.sort(key=itemgetter(0))
    calls = [(id, gather) for _, id, gather, sort in found if sort != records.EVENT]
    return list(dropwhile(lambda call: call[0] != step_id, calls))
