"""`gather`: offering children, waiting for them, and reading their results."""

import json
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice
from typing import Any

from django.db.models import Exists, OuterRef

from ..core import clock
from ..core.utils import grouped
from ..db import NewRow, PerRow, RowRef
from ..db.columns import text_refs
from ..db.store import Store
from ..exceptions import ChildFailed, InvalidArgument, InvalidPayload, StepError
from ..lifecycle import blocking, exits
from ..lifecycle.exits import (
    Exit,
    Exits,
    Expired,
    Failed,
    Removal,
    Succeeded,
    Suspended,
    is_dead_letter,
)
from ..lifecycle.lease import Lease
from ..lifecycle.offer import offer_rows
from ..lifecycle.rows import build_rows
from ..offers import Child
from . import gathers, records
from .gathers import Gather
from .journal import Journal
from .records import GATHER, Record

# JOINED What the end of a child does for its parent.  Locks are taken in one order: the gather,
# JOINED then the parent if these are its last children, then the children. So a view that has
# JOINED locked a parent holds up the ack of its last children only.

SUCCEEDED, FAILED, LOST = "succeeded", "failed", "lost"
_OF_REMOVAL = {
    Removal.CANCELLED: "cancelled",
    Removal.DELETED: "dropped",
    Removal.MOVED: "moved",
    Removal.REPLACED: "replaced",
}

Ending = tuple[str, str | None]
"""An outcome, and the result or the error as JSON."""


def ending_children(exits: Exits) -> list[Any]:
    return [
        row
        for row, exit in exits.items()
        if row.key.startswith(gathers.KEY_START) and _is_final(exit)
    ]


def _is_final(exit: Exit) -> bool:
    if isinstance(exit, Removal):
        return exit in _OF_REMOVAL
    return isinstance(exit, Succeeded | Expired) or is_dead_letter(exit)


def ending_of(exit: Exit) -> Ending:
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


def lock_parents(store: Store, children: Collection[Any], *, wait: bool) -> set[Any]:
    """Return the children that have to be passed over, since something could not be locked."""
    by_id = _by_gather(children, lambda child: child.key)
    locked = gathers.read(store, by_id, lock="wait" if wait else "skip")
    busy = set(gathers.read(store, by_id.keys() - locked.keys()))
    closing = [each for each in locked.values() if each.pending <= len(by_id[each.id])]
    for own, parents in live_parents(store, closing):
        got = own.table.lock(own.kind, list(parents.values()), wait=wait)
        busy |= {id for id, parent in parents.items() if parent.id not in got and not wait}
    return {child for id in busy for child in by_id[id]}


def record(store: Store, endings: Mapping[str, Ending]) -> None:
    """Store them by key, count them, and wake the parents that they were the last children of."""
    by_id, results = _by_gather(endings, str), store.related_sql("ChildResult")
    found = gathers.read(store, by_id, lock="wait")
    keys = [key for id in found for key in by_id[id]]
    # A child that has been moved, or sent again, ends a second time under the same key.
    known = {key for (key,) in results.find(("key",), "key", keys)}
    new = [key for key in keys if key not in known]
    results.insert(("key", "outcome", "result"), [(key, *endings[key]) for key in new])
    counts = {id: len(keys) for id, keys in _by_gather(new, str).items()}
    pending = PerRow({id: found[id].pending - count for id, count in counts.items()})
    gathers.update(store, pending, pending=pending)
    for own, parents in live_parents(store, [found[id] for id in pending if not pending[id]]):
        own.table.lock(own.kind, list(parents.values()))
        blocking.end_wait(own, list(parents.values()), [f"{records.GATHER}/{id}" for id in parents])


def reopen(store: Store, keys: Iterable[str]) -> None:
    """Have parents wait for these children again, unless they caught the failure and went on."""
    by_id, results = _by_gather(keys, str), store.related_sql("ChildResult")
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


def _by_gather(children: Iterable[Any], key_of: Any) -> dict[str, list[Any]]:
    by_id = grouped(children, lambda child: gathers.gather_id_of(key_of(child)))
    return {id: same for id, same in by_id.items() if id is not None}


MAX_CHILDREN = 250_000
MAX_DEPTH = 20

Listing = Callable[[Record], list[Child]]
Batches = list[tuple[Store, list[NewRow]]]


def listing(children: Iterable[Child]) -> Listing:
    """A replay need not read them, and a write that is repeated must not read them twice."""
    return cache(partial(_checked, children))


def gather(journal: Journal, call: Record, children: Listing, return_exceptions: bool) -> list[Any]:
    journal.require_no_transaction(call)
    earlier = journal.begin(call)
    record = earlier or _start(journal, call, children(call))
    if (id := record.gather) is None:  # it has no children
        return []
    found = earlier and _read(journal, id)
    if found and found.isFatal:
        _offer_failed_again(journal, record, found, children(call))
        found = _read(journal, id)
    if not found or found.pending:
        raise journal.suspension(None, f"{GATHER}/{id}")
    return _results(journal, record, found, return_exceptions)


def _read(journal: Journal, id: str) -> Gather:
    if not (found := journal.query(lambda: gathers.read(journal.store, [id]))):
        raise journal.without_records()
    return found[id]


def _checked(children: Iterable[Child], call: Record) -> list[Child]:
    if not isinstance(children, Iterable):
        raise StepError(f"The gather {call} needs a list, not {type(children).__name__}.")
    listed = list(islice(children, MAX_CHILDREN + 1))
    if len(listed) > MAX_CHILDREN:
        raise StepError(f"The gather {call} has too many children: the limit is {MAX_CHILDREN:,}.")
    for each in listed:
        if not isinstance(each, Child):
            raise StepError(
                f"The gather {call} takes what queue.child() returns, not {type(each).__name__}."
            )
    return listed


def _start(journal: Journal, call: Record, children: Sequence[Child]) -> Record:
    if not children:
        return journal.write(call._replace(finishedAt=clock.now_ms()))
    id, store, total = secrets.token_hex(16), journal.store, len(children)
    if (depth := _depth_of(journal) + 1) > MAX_DEPTH:
        raise StepError(f"The gather {call} is nested too deep: the limit is {MAX_DEPTH} levels.")
    by_key = {gathers.child_key(id, index): child for index, child in enumerate(children)}
    batches = _batches(journal, call, by_key, are_new=True)
    row = (*journal.address.values(), id, depth, total, total, False, _queues(batches))

    def offer_all() -> None:
        gathers.table(store).insert(Gather._fields, [row])
        _offer(batches, by_key)

    return journal.write(call._replace(gather=id), offer_all)


def _depth_of(journal: Journal) -> int:
    if (id := gathers.gather_id_of(journal.lease.key)) is None:
        return 0
    found = journal.query(lambda: gathers.read(journal.store, [id]))
    return found[id].depth if found else 0


def _batches(
    journal: Journal, call: Record, children: Mapping[str, Child], *, are_new: bool
) -> Batches:
    """Everything is checked here, before the transaction begins."""

    def queue_of(key: str) -> Any:
        return children[key].queue

    parts = list(grouped(children, queue_of).items())
    stores = {queue: Store.of(queue) for queue, _ in parts}
    turns = set()
    if any(store.spec.groups for store in stores.values()):
        turns = journal.query(lambda: set(_turns_kept(journal.lease)))
        # A group's order spans kinds.
        parts = [(queue, list(keys)) for queue, keys in groupby(children, queue_of)]
    batches = []
    try:
        for queue, keys in parts:
            offers = [replace(children[key].offer, key=key, can_update=False) for key in keys]
            rows = build_rows(stores[queue], offers)
            _require_reachable(journal.store, stores[queue], rows, turns)
            changes = {"key_is_new": are_new, "context": journal.lease.row.context}
            batches.append((stores[queue], [row._replace(**changes) for row in rows]))
    except InvalidArgument as error:
        raise StepError(f"A child of the gather {call} was refused. {error}") from error
    return batches


def _turns_kept(parent: Lease) -> Iterator[tuple[str, str]]:
    """The queues and groups that it and its ancestors hold up while they wait."""
    store, key, group = parent.store, parent.key, parent.group
    while True:
        if group is not None and store.spec.groups is not None and store.spec.groups.is_serial:
            yield store.queue.name, group
        if not (above := gathers.read(store, filter(None, [gathers.gather_id_of(key)]))):
            return
        [gather] = above.values()
        store, key = gather.parent_store(store), gather.pKey
        group = store.with_key(key).values_list("group", flat=True).first()


def _require_reachable(
    parent: Store, store: Store, rows: Sequence[NewRow], turns: set[tuple[str, str]]
) -> None:
    if store.using != parent.using:
        raise InvalidArgument(f"{store.queue} is not in the same database as its parent.")
    if behind := turns and turns & {(store.queue.name, row.group) for row in rows}:
        _, group = min(behind)
        raise InvalidArgument(
            f"It is in the group {group!r}, where it would wait behind its ancestor for ever."
        )


def _queues(batches: Batches, earlier: str = "[]") -> str:
    places = {(store.model._meta.label_lower, store.kind) for store, _ in batches}
    return json.dumps(sorted(places | set(map(tuple, json.loads(earlier)))))


def _offer(batches: Batches, children: Mapping[str, Child]) -> None:
    for store, rows in batches:
        offer_rows(store, rows)
    created_at = {row.pKey: row.createdAt for _, rows in batches for row in rows}
    for key, child in children.items():
        if child.on_offered is not None:
            child.on_offered(key, created_at[key])


def _offer_failed_again(
    journal: Journal, record: Record, found: Gather, children: Sequence[Child]
) -> None:
    """After a requeue, for those that it could not bring back, having no archived row."""
    store = journal.store
    # One that was brought back may have failed again already.
    kinds = [each.kind for each in found.child_stores(store)]
    archived = store.related_table("ArchivedMessage").filter(pKind__in=kinds, pKey=OuterRef("key"))
    failed = gathers.results_of(store, found.id).exclude(outcome=SUCCEEDED)
    failed = failed.filter(~Exists(archived.exclude(outcome=SUCCEEDED)))
    keys = journal.query(lambda: list(failed.values_list("key", flat=True)))
    # If the handler gives other children this time, an index no longer says which is meant.
    is_same = len(children) == found.total
    by_key = {key: children[gathers.index_of(key)] for key in sorted(keys) if is_same}
    batches = _batches(journal, record, by_key, are_new=False)

    def offer_again() -> None:
        reopen(store, by_key)
        gathers.update(store, [found.id], isFatal=False, queues=_queues(batches, found.queues))
        _offer(batches, by_key)

    journal.write(record._replace(finishedAt=clock.now_ms()), offer_again)


def _results(journal: Journal, record: Record, found: Gather, return_exceptions: bool) -> list[Any]:
    stored = gathers.results_of(journal.store, found.id).order_by("key")
    rows = journal.query(lambda: list(stored.values_list("key", "outcome", "result")))
    if len(rows) != found.total:
        raise journal.without_records()
    failed = [row for row in rows if row[1] != SUCCEEDED]
    if failed and not return_exceptions:
        more = f" {len(failed):,} of its {len(rows):,} children did not succeed."
        key, outcome, error = failed[0]
        raise _failure(record, key, outcome, error, more if len(failed) > 1 else "")
    return [row[2] if row[1] == SUCCEEDED else _failure(record, *row) for row in rows]


def _failure(call: Record, key: str, outcome: str, error: Any, more: str = "") -> ChildFailed:
    index = gathers.index_of(key)
    what = f"failed with {error}" if error else f"was {outcome}"
    failure = ChildFailed(f"Child {index} of the gather {call} {what.rstrip('.')}.{more}")
    failure.index, failure.key, failure.outcome, failure.error = index, key, outcome, error
    return failure


def ended_meanwhile(store: Store, waits: Mapping[Lease, Suspended]) -> list[Lease]:
    """Of messages that have just been suspended, those whose last child ended as they ran."""
    by_id = {wait.waits_for.partition("/")[2]: lease for lease, wait in waits.items()}
    return [by_id[id] for id, found in gathers.read(store, by_id).items() if not found.pending]
