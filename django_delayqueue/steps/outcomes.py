"""What the end of a child does for its parent.

Locks are taken in one order: the gather, then the parent if these are its last children, then the
children. So a view that has locked a parent holds up the ack of its last children only.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from ..core import encryption, registry
from ..core.utils import grouped
from ..db import PerRow, RowRef, app_models
from ..db.columns import text_refs
from ..db.store import Store
from ..exceptions import InvalidPayload
from ..lifecycle import blocking, exits
from ..lifecycle.exits import (
    Exit,
    Exits,
    Expired,
    Failed,
    Removal,
    Succeeded,
    is_dead_letter,
)
from ..lifecycle.lease import Lease
from . import gathers, records
from .gathers import Gather

SUCCEEDED, FAILED, LOST = "succeeded", "failed", "lost"
_OF_REMOVAL = {
    Removal.CANCELLED: "cancelled",
    Removal.DELETED: "dropped",
    Removal.MOVED: "moved",
    Removal.REPLACED: "replaced",
}

C = TypeVar("C")
Ending = tuple[str, str | None]
"""An outcome, and the result or the error as JSON."""


def ending_children(exits: Exits) -> list[RowRef]:
    """The children among these rows whose exits are final."""
    return [
        row
        for row, exit in exits.items()
        if row.key.startswith(gathers.KEY_START) and _is_final(exit)
    ]


def _is_final(exit: Exit) -> bool:
    if isinstance(exit, Removal):
        return exit in _OF_REMOVAL
    return isinstance(exit, Succeeded | Expired) or is_dead_letter(exit)


def ending_of(child: RowRef, exit: Exit) -> Ending:
    """What a child's final exit tells its parent, as it is stored."""
    outcome, text = _ending(exit)
    return outcome, child.stored(text) if isinstance(child, Lease) else text


def _ending(exit: Exit) -> Ending:
    if isinstance(exit, Succeeded):
        if exit.why_not_stored:
            return FAILED, json.dumps(f"ResultNotStored: {exit.why_not_stored}")
        try:  # a queue that keeps nothing has not written the result out yet
            return SUCCEEDED, exit.result_json or exits.as_json(exit.result, "result")
        except InvalidPayload as error:
            return FAILED, json.dumps(exits.summary_of(error))
    if isinstance(exit, Failed):
        return FAILED, json.dumps(exit.summary)
    return _OF_REMOVAL[exit] if isinstance(exit, Removal) else "expired", None


def lock_parents(store: Store, children: Collection[RowRef], *, wait: bool) -> set[RowRef]:
    """Lock these children's gathers, and the parents whose last children they are.

    Returns the children that have to be passed over, since something could not be locked.
    """
    by_id = _by_gather(children, lambda child: child.key)
    locked = gathers.read(store, by_id, lock="wait" if wait else "skip")
    busy = set(gathers.read(store, by_id.keys() - locked.keys()))
    closing = [each for each in locked.values() if each.pending <= len(by_id[each.id])]
    for own, parents in live_parents(store, closing):
        got = own.table.lock(own.kind, list(parents.values()), wait=wait)
        busy |= {id for id, parent in parents.items() if parent.id not in got and not wait}
    return {child for id in busy for child in by_id[id]}


def record(store: Store, endings: Mapping[str, Ending]) -> None:
    """Store children's endings by key, count them, and wake the parents that have none left."""
    by_id, results = _by_gather(endings, str), store.related_sql(app_models.ChildResult)
    found = gathers.read(store, by_id, lock="wait")
    keys = [key for id in found for key in by_id[id]]
    # A child that has been moved, or sent again, ends a second time under the same key.
    known = {key for (key,) in results.find(("key",), "key", keys)}
    new = [key for key in keys if key not in known]
    secret = {key for id in found if registry.is_encrypted(found[id].pKind) for key in by_id[id]}
    rows = [(key, *endings[key]) for key in new]
    rows = [(key, how, encryption.encrypt(v) if key in secret else v) for key, how, v in rows]
    results.insert(("key", "outcome", "result"), rows)
    counts = {id: len(keys) for id, keys in _by_gather(new, str).items()}
    pending = PerRow({id: found[id].pending - count for id, count in counts.items()})
    gathers.update(store, pending, pending=pending)
    for own, parents in live_parents(store, [found[id] for id in pending if not pending[id]]):
        own.table.lock(own.kind, list(parents.values()))
        blocking.end_wait(own, list(parents.values()), [f"{records.GATHER}/{id}" for id in parents])


def reopen(store: Store, keys: Iterable[str]) -> None:
    """Have parents wait for these children again, unless they caught the failure and went on."""
    by_id, results = _by_gather(keys, str), store.related_sql(app_models.ChildResult)
    for id, gather in gathers.read(store, by_id, lock="wait").items():
        if gather.pending or gather.isFatal:
            stored = results.find(("key", "outcome"), "key", by_id[id])
            failed = text_refs(key for key, outcome in stored if outcome != SUCCEEDED)
            count = len(results.delete(store.kind, failed))
            gathers.update(store, [id], pending=gather.pending + count)


def live_parents(store: Store, of: Iterable[Gather]) -> list[tuple[Store, dict[str, RowRef]]]:
    """For each queue, the parents by the ids of their gathers."""
    found = []
    for _, same in sorted(grouped(of, lambda each: (each.table, each.pKind)).items()):
        own, keys = same[0].parent_store(store), [each.pKey for each in same]
        rows = own.table.find(("workflow", "id", "pKey"), "pKey", keys, pKind=own.kind)
        live = {workflow: RowRef(id, key, None) for workflow, id, key in rows}
        found.append((own, {g.id: live[g.workflow] for g in same if g.workflow in live}))
    return found


def _by_gather(children: Iterable[C], key_of: Callable[[C], str]) -> dict[str, list[C]]:
    by_id = grouped(children, lambda child: gathers.gather_id_of(key_of(child)))
    return {id: same for id, same in by_id.items() if id is not None}
