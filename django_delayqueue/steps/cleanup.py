"""Cancelling a workflow's children, and deleting its records."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from ..db import RowRef
from ..db.columns import chunks, text_refs
from ..db.store import Store, app_model
from ..exceptions import EventTimeout
from ..lifecycle import handler_context
from ..lifecycle.exits import Removal, summary_of
from ..lifecycle.finish import finish
from . import events, gathers, records
from .gathers import Gather


def cancel_children(store: Store, of: Iterable[Gather]) -> None:
    """Their own children follow, since they go through `finish` too."""
    for gather in of:
        for own in gather.child_stores(store) if gather.pending else ():
            live = own.table.refs(own.rows.filter(gathers.keys_of(gather.id)).order_by("pKey"))
            for part in chunks(live, own.table.rows_per_write):
                locked = own.table.lock_anew(own.kind, part)
                handler_context.before_change(own, [(own.kind, ref.key) for ref in locked])
                finish(own, dict.fromkeys(locked, Removal.ABANDONED))


def discard(store: Store, workflows: Iterable[str]) -> None:
    """Call it in the transaction that removes their messages."""
    delete_records(store, records.find(store, ("id", "gather"), workflows))


def start_afresh(store: Store, replaced: Sequence[RowRef]) -> None:
    """Discard the workflows that offers have just replaced, except for their unreceived events."""
    kept = events.set_aside(store, replaced)
    discard(store, filter(None, [row.workflow for row in replaced]))
    for row in replaced:
        if row.id in kept:
            events.hand_over(store, row.key, kept[row.id])


def delete_records(store: Store, doomed: Sequence[tuple[str, str | None]]) -> None:
    """`doomed` holds (record id, gather id) pairs. Rows that are locked are left to the sweep."""
    found = gathers.read(store, [gather for _, gather in doomed if gather is not None])
    cancel_children(store, found.values())
    deleted = gathers.table(store).delete(store.kind, text_refs(found), wait=False)
    for id in deleted:
        gathers.results_of(store, id).delete()
    ids = [id for id, gather in doomed if gather in deleted or gather not in found]
    records.table(store).delete(store.kind, text_refs(ids), wait=False)


def forget_fatal(store: Store, workflow: str, error_summary: str) -> None:
    """Delete the failure or the timeout that made it a dead letter, so that it is tried again."""
    doomed = [id for (id,) in records.find(store, ("id",), [workflow], sort=records.FATAL)]
    if error_summary.startswith(f"{EventTimeout.__name__}:"):
        waits = records.read(store, workflow, sort=records.RECEIVE)
        timed_out = [each for each in waits if each.finishedAt and each.result is None]
        doomed += [e.id for e in timed_out if summary_of(events.timeout_of(e)) == error_summary]
    records.table(store).delete(store.kind, text_refs(doomed))


@contextmanager
def discarding(archived: QuerySet[Any]) -> Iterator[None]:
    """Wrap the deletion of these rows."""
    rows = archived.none() if archived.query.is_sliced else archived.filter(workflow__isnull=False)
    found = list(rows.order_by().values_list("pk", "pKind"))
    if not found:
        yield
        return
    store = Store.of_kind(found[0][1], app_model("DelayedMessage"), archived.db)
    with transaction.atomic(archived.db), store.table.transaction():
        # Locked first, so that one which is being requeued just now keeps its records.
        for part in chunks(sorted(pk for pk, _ in found), store.table.rows_per_write):
            locked = store.related_sql("ArchivedMessage").find(("workflow",), "id", part, lock=True)
            discard(store, [workflow for (workflow,) in locked if workflow is not None])
        yield
