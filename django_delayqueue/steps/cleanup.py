"""Cancelling a workflow's children, and deleting its records.

`finish` calls this module, and cancelled children go through `finish`. So callers pass it in.
"""

from collections.abc import Iterable, Sequence

from ..db import RowRef
from ..db.columns import chunks, text_refs
from ..db.store import Store
from ..exceptions import EventTimeout
from ..lifecycle import handler_context, keys
from ..lifecycle.exits import Finish, Removal, class_in
from . import events, gathers, records
from .gathers import Gather


def cancel_children(store: Store, of: Iterable[Gather], finish: Finish) -> None:
    """Cancel the live children of these gathers. Theirs follow, since they go through `finish`."""
    for gather in of:
        for own in gather.child_stores(store) if gather.pending else ():
            live = own.table.refs(own.rows.filter(gathers.keys_of(gather.id)).order_by("pKey"))
            for part in chunks(live, own.table.rows_per_write):
                locked = keys.lock(own, part)
                handler_context.before_change(own, [(own.kind, ref.key) for ref in locked])
                finish(own, dict.fromkeys(locked, Removal.ABANDONED))


def discard(store: Store, workflows: Iterable[str], finish: Finish) -> None:
    """Delete these workflows' records, in the transaction that removes their messages."""
    delete_records(store, records.find(store, ("id", "gather"), workflows), finish)


def start_afresh(store: Store, replaced: Sequence[RowRef], finish: Finish) -> None:
    """Discard the workflows that offers have just replaced, except for their unreceived events."""
    kept = events.set_aside(store, replaced)
    discard(store, filter(None, [row.workflow for row in replaced]), finish)
    for row in replaced:
        if row.id in kept:
            events.hand_over(store, row.key, kept[row.id])


def delete_records(store: Store, doomed: Sequence[tuple[str, str | None]], finish: Finish) -> None:
    """Delete records, given as (record id, gather id), along with their gathers and children.

    Rows that are locked are left to the sweep.
    """
    found = gathers.read(store, [gather for _, gather in doomed if gather is not None])
    cancel_children(store, found.values(), finish)
    deleted = gathers.table(store).delete(store.kind, text_refs(found), wait=False)
    for id in deleted:
        gathers.results_of(store, id).delete()
    ids = [id for id, gather in doomed if gather in deleted or gather not in found]
    records.table(store).delete(store.kind, text_refs(ids), wait=False)


def forget_fatal(store: Store, workflow: str, error_summary: str, error_text: str) -> None:
    """Delete the failure or the timeout that made it a dead letter, so that it is tried again."""
    doomed = [id for (id,) in records.find(store, ("id",), [workflow], sort=records.FATAL)]
    if class_in(error_summary) == EventTimeout.__name__:
        waits = records.read(store, workflow, sort=records.RECEIVE)
        timed_out = [each for each in waits if each.finishedAt and each.result is None]
        doomed += [e.id for e in timed_out if _ends_with(error_text, events.timeout_of(e))]
    records.table(store).delete(store.kind, text_refs(doomed))


def _ends_with(text: str, timeout: EventTimeout) -> bool:
    """Whether a traceback is this timeout's. An encrypted message's summary would not tell."""
    return f"{EventTimeout.__name__}: {timeout}" in text.rpartition("Traceback (most recent")[2]
