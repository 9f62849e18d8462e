"""What a message's exit does to its workflow, and to its parent's."""

from collections.abc import Iterable, Mapping
from operator import attrgetter

from ..core.utils import grouped
from ..db import RowRef
from ..db.columns import text_refs
from ..db.store import Store
from ..exceptions import ChildFailed
from ..lifecycle import blocking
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
from . import cleanup, events, gathers, outcomes, records


def applies_to(store: Store, rows: Iterable[RowRef]) -> bool:
    """Whether any of these rows is a workflow or a child."""
    return store.shape.has_keys and (
        any(map(attrgetter("workflow"), rows)) or gathers.has_child(rows)
    )


def lock_first(store: Store, exits: Exits, wait: bool) -> Exits:
    """Lock what `react` will need. Without `wait`, return only the exits that could have it."""
    busy = outcomes.lock_parents(store, outcomes.ending_children(exits), wait=wait)
    return {row: exit for row, exit in exits.items() if row not in busy} if busy else exits


def react(store: Store, exits: Exits, finish: Finish) -> None:
    """Do what has to commit with a batch of exits. `finish` calls it after their write."""
    gathers.copy_parents(store, exits)  # first, since the clean-up may delete the gathers
    ended = outcomes.ending_children(exits)
    outcomes.record(store, {row.key: outcomes.ending_of(exits[row]) for row in ended})
    exits = {row: exit for row, exit in exits.items() if row.workflow is not None}
    _end_waits_that_are_over(store, exits)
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


def _end_waits_that_are_over(store: Store, exits: Exits) -> None:
    """Wake the messages whose wait ended while they were being suspended.

    Whatever ended such a wait found its message still running, and could not wake it.
    """
    waits = {row: exit for row, exit in exits.items() if isinstance(exit, Suspended)}
    by_sort = grouped(waits.items(), lambda pair: pair[1].waits_for.partition("/")[0])
    over = [
        *events.arrived_meanwhile(store, dict(by_sort.get(records.RECEIVE, ()))),
        *outcomes.ended_meanwhile(store, dict(by_sort.get(records.GATHER, ()))),
    ]
    rows = [RowRef(lease.id, lease.key, None) for lease in over]  # their leases have just ended
    blocking.end_wait(store, rows, [waits[lease].waits_for for lease in over])


def woken_while_held(store: Store, held_at: Mapping[RowRef, int]) -> set[RowRef]:
    """Of messages that were held at these times, those whose wait has ended since.

    An event, or the end of a sleep, does not wake a held message, so it is caught up on here. To
    wake one needlessly is harmless: its handler goes back to waiting.
    """
    rows = {row.workflow: row for row in held_at if row.workflow}
    if not rows:
        return set()
    columns = ("workflow", "sort", "name", "finishedAt", "until")
    ended, sent, awaited = set(), set(), set()
    for workflow, sort, name, finished_at, until in records.find(store, columns, rows):
        row = rows[workflow]
        if sort == records.EVENT:
            sent.add((row, name))
        elif sort == records.RECEIVE and finished_at is None:
            awaited.add((row, name))
        elif sort == records.SLEEP and held_at[row] <= (finished_at or 0) < until:
            ended.add(row)
    return ended | {row for row, _ in sent & awaited}
