"""Cancelling a workflow's children, and deleting its records."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from ...dialects.rows import chunks, text_refs
from ...storage.store import Store, app_model
from .. import handler_context
from ..exits import Removal
from ..finish import finish
from . import gathers, records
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


def delete_records(store: Store, doomed: Sequence[tuple[str, str | None]]) -> None:
    """`doomed` holds (record id, gather id) pairs. Rows that are locked are left to the sweep."""
    found = gathers.read(store, [gather for _, gather in doomed if gather is not None])
    cancel_children(store, found.values())
    deleted = gathers.table(store).delete(store.kind, text_refs(found), wait=False)
    for id in deleted:
        gathers.results_of(store, id).delete()
    ids = [id for id, gather in doomed if gather in deleted or gather not in found]
    records.table(store).delete(store.kind, text_refs(ids), wait=False)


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
