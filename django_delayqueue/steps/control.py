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
from . import cleanup, records, waits
from .events import Inbox
from .records import EVENT, EVENTS, RECEIVE, WITHDRAWN, Record

if TYPE_CHECKING:
    from ..models import AbstractDelayedMessage, ArchivedMessage

    MessageRow = AbstractDelayedMessage | ArchivedMessage


def store_of(row: MessageRow) -> Store:
    """The store of a live message, or the one that an archived message came from."""
    model = row._meta.concrete_model or type(row)
    if isinstance(row, app_models.ArchivedMessage):
        model = apps.get_model(row.source["model"]) if row.source else app_models.DelayedMessage
    return Store.of_kind(row.pKind, model, str(row._state.db))


def end_sleep(row: MessageRow, wait_id: str | None = None) -> bool:
    """End a sleep, or the delay before a step's next attempt. False unless it is in that wait.

    Without an id, that is the wait at which the message was suspended.
    """
    store, workflow = store_of(row), str(row.workflow)

    def end() -> bool:
        with store.table.transaction():
            # One that is running has read its records already, and would sleep all the same.
            if not (locked := _lock(store, row)) or _is_leased(store, locked):
                return False
            waits_for = store.table.read(store.kind, locked, "waitsFor")[row.pk]
            current = waits.current(store, workflow, waits_for)
            wait = current if wait_id is None else records.get(store, workflow, wait_id)
            if wait is None or not can_be_ended(wait):
                return False
            records.update(store, wait.id, finishedAt=clock.now_ms())
            blocking.end_wait(store, locked, [waits_for])
            return True

    return store.run(end)


def can_be_ended(record: Record) -> bool:
    kind = waits.KINDS.get(record.sort)
    return kind is not None and kind.end_button is not None and record.finishedAt is None


def withdraw(row: MessageRow, event_id: str) -> bool:
    """Take an event back. If it has been received, retry from the wait that received it.

    False if the event or the row is gone, or if that retry is refused.
    """
    store, workflow = store_of(row), str(row.workflow)

    def take_back() -> bool:
        with store.table.transaction():
            is_archived = isinstance(row, app_models.ArchivedMessage)
            locked = [] if is_archived else _lock(store, row)
            if not (_lock_archived(store, row) if is_archived else locked):
                return False
            if (event := records.get(store, workflow, event_id)) is None or event.sort != EVENT:
                return False
            takers = Inbox([event]).takers(records.read(store, workflow, sort=RECEIVE))
            if event_id in takers:
                if not _retry(store, row, takers[event_id].id):
                    return False
            elif _is_leased(store, locked):  # its run has read the event, so it has to start again
                finish(store, dict.fromkeys(locked, Changed({"scheduledAt": clock.now_ms()})))
            records.update(store, event_id, sort=WITHDRAWN)
            return True

    return store.run(take_back)


def retry_from(row: MessageRow, step_id: str) -> bool:
    """Forget this step and the later ones, and run the message now. Its events stay.

    False if the step or the row is gone, or if the key of an archived row is live again.
    """
    store = store_of(row)

    def retry() -> bool:
        with store.table.transaction():
            return _retry(store, row, step_id)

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


def _retry(store: Store, row: MessageRow, step_id: str) -> bool:
    if isinstance(row, app_models.ArchivedMessage):
        return _retry_archived(store, row, step_id)
    return _retry_live(store, row, step_id)


def _retry_live(store: Store, row: AbstractDelayedMessage, step_id: str) -> bool:
    locked = _lock(store, row)
    if not (locked and (doomed := _from_step(store, row.workflow, step_id))):
        return False
    cleanup.delete_records(store, doomed, finish)
    changes = {"scheduledAt": clock.now_ms(), "waitsFor": None, "failureCount": 0}
    return bool(finish(store, dict.fromkeys(locked, Changed(changes))))


def _retry_archived(store: Store, row: ArchivedMessage, step_id: str) -> bool:
    archived = store.related_table(app_models.ArchivedMessage).filter(pk=row.pk)
    if not (_lock_archived(store, row) and (doomed := _from_step(store, row.workflow, step_id))):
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


def _lock_archived(store: Store, row: MessageRow) -> bool:
    same = store.related_table(app_models.ArchivedMessage).filter(pk=row.pk, workflow=row.workflow)
    return bool(same.select_for_update().values_list("pk"))


def _is_leased(store: Store, locked: list[keys.LockedRow]) -> bool:
    return bool(locked) and any(store.table.read(store.kind, locked, "lockUuid").values())


def _from_step(store: Store, workflow: str | None, step_id: str) -> list[tuple[str, str | None]]:
    """The record and gather ids of this step and of the later ones."""
    found = records.find(store, ("position", "id", "gather", "sort"), filter(None, [workflow]))
    found.sort(key=itemgetter(0))
    calls = [(id, gather) for _, id, gather, sort in found if sort not in EVENTS]
    return list(dropwhile(lambda call: call[0] != step_id, calls))
