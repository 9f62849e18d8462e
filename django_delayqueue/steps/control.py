"""What an operator can do to a workflow. Each takes a row that has been loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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


def store_of(row: Any) -> Store:
    """For an archived row, the table that it came from."""
    model = row._meta.concrete_model
    if model is app_models.ArchivedMessage:
        model = apps.get_model(row.source["model"]) if row.source else app_models.DelayedMessage
    return Store.of_kind(row.pKind, model, row._state.db)


def end_sleep(row: Any) -> bool:
    """False unless the live message is asleep."""
    store = store_of(row)

    def end() -> bool:
        with store.table.transaction():
            # One that is running has read its records already, and would sleep all the same.
            locked, tokens = _lock(store, row), store.messages.values_list("lockUuid", flat=True)
            locked = [ref for ref in locked if tokens.get(pKey=ref.key) is None]
            sleeps = records.read(store, row.workflow, sort=records.SLEEP) if locked else []
            sleeps = [each for each in sleeps if each.finishedAt is None]
            for each in sleeps:
                records.update(store, each.id, finishedAt=clock.now_ms())
                blocking.end_wait(store, locked, [f"{records.SLEEP}/{each.name}"])
            return bool(sleeps)

    return store.run(end)


def retry_from(row: Any, step_id: str) -> bool:
    """Forget this step and the later ones, and run the message now. Its events stay.

    False if the step or the row is gone, or if the key of an archived row is live again.
    """
    store = store_of(row)
    is_live = not isinstance(row, app_models.ArchivedMessage)

    def retry() -> bool:
        with store.table.transaction():
            return (_retry_live if is_live else _retry_archived)(store, row, step_id)

    return store.run(retry)


@contextmanager
def discarding(archived: QuerySet[Any]) -> Iterator[None]:
    """Wrap the deletion of these rows."""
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


def _retry_live(store: Store, row: Any, step_id: str) -> bool:
    locked = _lock(store, row)
    if not (locked and (doomed := _from_step(store, row.workflow, step_id))):
        return False
    cleanup.delete_records(store, doomed, finish)
    changes = {"scheduledAt": clock.now_ms(), "waitsFor": None, "failureCount": 0}
    return bool(finish(store, dict.fromkeys(locked, Changed(changes))))


def _retry_archived(store: Store, row: Any, step_id: str) -> bool:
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


def _lock(store: Store, row: Any) -> list[keys.LockedRow]:
    locked = keys.lock(store, [RowRef(row.pk, row.pKey, None)])
    return [ref for ref in locked if ref.workflow is not None and ref.workflow == row.workflow]


def _from_step(store: Store, workflow: str, step_id: str) -> list[tuple[str, str | None]]:
    found = records.find(store, ("id", "gather", "sort", "position"), [workflow])
    calls = sorted([each for each in found if each[2] != records.EVENT], key=lambda each: each[3])
    ids = [each[0] for each in calls]
    return [(each[0], each[1]) for each in calls[ids.index(step_id) :]] if step_id in ids else []
