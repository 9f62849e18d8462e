"""What a message's exit does to its workflow, and to its parent's."""

from collections.abc import Iterable, Mapping
from operator import attrgetter

from ..db import PerRow, RowRef
from ..db.columns import text_refs
from ..db.store import Store
from ..exceptions import ChildFailed
from ..lifecycle.exits import (
    Exits,
    Expired,
    Failed,
    Finish,
    Removal,
    Snoozed,
    Succeeded,
    Suspended,
    is_archived,
)
from ..lifecycle.lease import Lease
from . import cleanup, gathers, outcomes, records, waits


def applies_to(store: Store, rows: Iterable[RowRef]) -> bool:
    """Whether any of these rows is a workflow or a child."""
    return store.shape.has_keys and (
        any(map(attrgetter("workflow"), rows)) or gathers.has_child(rows)
    )


def lock_first(store: Store, exits: Exits, wait: bool) -> Exits:
    """Lock what `react` will need. Without `wait`, return only the exits that could have it."""
    busy = outcomes.lock_parents(store, outcomes.ending_children(exits), wait=wait)
    failed = {row: e for row, e in exits.items() if isinstance(e, Failed) and row not in busy}
    busy |= _note_failing_steps(store, failed, wait)
    return {row: exit for row, exit in exits.items() if row not in busy} if busy else exits


def _note_failing_steps(store: Store, failed: Mapping[Lease, Failed], wait: bool) -> set[Lease]:
    """Record the steps whose exceptions have ended these runs. Return the rows that it missed.

    It comes before the exits' write, since a dead letter takes its `workflow` to the archive.
    """
    raised = {
        lease: [
            records.row(store, lease.key, journal.workflow, each, is_secret=lease.is_secret)
            for each in failing
        ]
        for lease, exit in failed.items()
        if (journal := lease.journal) and (failing := journal.failing(exit.error))
    }
    if not raised:
        return set()
    workflows = PerRow({lease.id: lease.workflow for lease in raised})
    found = store.table.update(store.kind, list(raised), {"workflow": workflows}, wait=wait)
    if rows := [row for lease, own in raised.items() if lease.id in found for row in own]:
        records.table(store).delete(store.kind, text_refs(str(row["id"]) for row in rows))
        records.table(store).insert(list(rows[0]), [list(row.values()) for row in rows])
    return {lease for lease in raised if lease.id not in found}


def react(store: Store, exits: Exits, finish: Finish) -> None:
    """Do what has to commit with a batch of exits. `finish` calls it after their write."""
    gathers.copy_parents(store, exits)  # first, since the clean-up may delete the gathers
    ended = outcomes.ending_children(exits)
    outcomes.record(store, {row.key: outcomes.ending_of(row, exits[row]) for row in ended})
    exits = {row: exit for row, exit in exits.items() if row.workflow is not None}
    waits.wake_if_answered(store, [r for r, exit in exits.items() if isinstance(exit, Suspended)])
    _note_fatal_gathers(store, exits)
    _note_escaped_failures(store, exits)
    _clean_up(store, exits, finish)


def _note_fatal_gathers(store: Store, exits: Exits) -> None:
    """Mark each gather whose `ChildFailed` has ended a run, so that a requeue reopens it."""
    errors = [exit.error for exit in exits.values() if isinstance(exit, Failed)]
    keys = [getattr(error, "key", "") for error in errors if isinstance(error, ChildFailed)]
    gathers.update(store, set(filter(None, map(gathers.gather_id_of, keys))), isFatal=True)


def _note_escaped_failures(store: Store, exits: Exits) -> None:
    """Have a retry, or a requeue, call the steps again whose failures have ended these runs."""
    fatal: list[str] = []
    withdrawn: list[str] = []
    for lease, exit in exits.items():
        if isinstance(exit, Failed | Snoozed) and exit.error is not None and lease.journal:
            fatal += lease.journal.failures.fatal(exit.error)
        if isinstance(exit, Snoozed) and exit.error is not None and lease.journal:
            withdrawn += lease.journal.failures.withdrawn(exit.error)
    records.table(store).update(store.kind, text_refs(fatal), {"sort": records.FATAL})
    records.table(store).delete(store.kind, text_refs(withdrawn))


def _clean_up(store: Store, exits: Exits, finish: Finish) -> None:
    """Cancel a workflow's children as it ends, and delete its records unless it is archived.

    A dead letter keeps both, so that a requeue can resume it.
    """
    archived: list[str] = []
    deleted: list[str] = []
    for row, exit in exits.items():
        if isinstance(exit, Succeeded | Expired | Removal):
            (archived if is_archived(exit, store.spec.keep_ms) else deleted).append(row.workflow)
    cleanup.cancel_children(store, gathers.of_workflows(store, archived), finish)
    cleanup.discard(store, deleted, finish)
