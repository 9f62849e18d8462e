"""`gather`: offering children, waiting for them, and reading their results."""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

from django.db.models import Exists, OuterRef

from ..core import clock, encryption
from ..core.registry import Declaration
from ..core.utils import grouped
from ..db import NewRow, app_models
from ..db.store import Store
from ..exceptions import ChildFailed, InvalidArgument, StepError
from ..lifecycle.lease import Lease
from ..lifecycle.offer import offer_rows
from ..lifecycle.rows import build_rows
from ..offers import Child
from . import gathers
from .gathers import Gather
from .journal import Journal
from .outcomes import SUCCEEDED, reopen
from .records import Record

MAX_CHILDREN = 250_000
MAX_DEPTH = 20
RESULTS_AHEAD = 500

Listing = Callable[[Record], list[Child]]
Batches = list[tuple[Store, list[NewRow]]]


def listing(children: Iterable[Child]) -> Listing:
    """Return a function that reads and checks the children, at most once.

    A replay need not read them, and a write that is repeated must not read them twice.
    """
    return cache(partial(_checked, children))


def gather(
    journal: Journal,
    call: Record,
    earlier: Record | None,
    children: Listing,
    return_exceptions: bool,
) -> list[Any]:
    """Offer the children unless that is on record. Return their results, or suspend the handler."""
    record = earlier or _start(journal, call, children(call))
    if (id := record.gather) is None:  # it has no children
        return []
    found = earlier and _read(journal, id)
    if found and found.isFatal:
        _offer_failed_again(journal, record, found, children(call))
        found = _read(journal, id)
    if not found or found.pending:
        raise journal.suspension(record)
    return _results(journal, record, found, return_exceptions)


def _read(journal: Journal, id: str) -> Gather:
    """Read a gather, and all the later ones too. Or each replay would make a query for each."""
    if id not in journal.gathers:
        recorded = sorted(journal.records.values(), key=attrgetter("position"))
        ids = [each.gather for each in recorded if each.gather is not None]
        ids = ids[ids.index(id) :]
        found = journal.query(lambda: gathers.read(journal.store, ids))
        journal.gathers = {each: found[each] for each in ids if each in found}
    if id not in journal.gathers:
        raise journal.without_records()
    return journal.gathers.pop(id)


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
    """Build the children's rows. All is checked here, before the transaction begins."""

    def queue_of(key: str) -> Declaration:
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
    """The queues and groups that a parent and its ancestors hold up while they wait."""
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
    """Refuse children that the parent could never see the end of."""
    if store.using != parent.using:
        raise InvalidArgument(f"{store.queue} is not in the same database as its parent.")
    if behind := turns and turns & {(store.queue.name, row.group) for row in rows}:
        _, group = min(behind)
        raise InvalidArgument(
            f"It is in the group {group!r}, where it would wait behind its ancestor for ever."
        )


def _queues(batches: Batches, earlier: str = "[]") -> str:
    """The JSON for `Gather.queues`: the model and kind of each queue that has children."""
    queues = {(store.model._meta.label_lower, store.kind) for store, _ in batches}
    return json.dumps(sorted(queues | set(map(tuple, json.loads(earlier)))))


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
    """Offer the failed children that a requeue could not bring back, having no archived row."""
    store = journal.store
    # One that was brought back may have failed again already.
    kinds = [each.kind for each in found.child_stores(store)]
    archived = store.related_table(app_models.ArchivedMessage).filter(
        pKind__in=kinds, pKey=OuterRef("key")
    )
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
    rows = _read_results(journal, found)
    failed = [row for row in rows if row[1] != SUCCEEDED]
    if failed and not return_exceptions:
        more = f" {len(failed):,} of its {len(rows):,} children did not succeed."
        key, outcome, error = failed[0]
        raise _failure(record, key, outcome, error, more if len(failed) > 1 else "")
    return [row[2] if row[1] == SUCCEEDED else _failure(record, *row) for row in rows]


def _read_results(journal: Journal, found: Gather) -> list[tuple[str, str, Any]]:
    """Read its children's keys, outcomes and results, and fill the query up with later gathers'."""
    keys = found.child_keys()
    if keys[0] not in journal.child_results:
        wanted = list(keys)
        for later in journal.gathers.values():
            # Only once it has ended for good can its results not change.
            if later.pending or later.isFatal or len(wanted) + later.total > RESULTS_AHEAD:
                break
            wanted += later.child_keys()
        table = journal.store.related_sql(app_models.ChildResult)
        read = journal.query(lambda: table.find(("key", "outcome", "result"), "key", wanted))
        if any(encryption.is_encrypted(result) for _, _, result in read):
            journal.lease.has_read_secrets = True  # what it stores from now on may repeat them
            read = journal.query(lambda: [(*row[:2], encryption.decrypt(row[2])) for row in read])
        journal.child_results = {row[0]: row for row in read}
    rows = [journal.child_results.pop(key) for key in keys if key in journal.child_results]
    if len(rows) != found.total:
        raise journal.without_records()
    return [(key, outcome, result and json.loads(result)) for key, outcome, result in rows]


def _failure(
    call: Record, key: str, outcome: str, error: str | None, more: str = ""
) -> ChildFailed:
    index = gathers.index_of(key)
    what = f"failed with {error}" if error else f"was {outcome}"
    failure = ChildFailed(f"Child {index} of the gather {call} {what.rstrip('.')}.{more}")
    failure.index, failure.key, failure.outcome, failure.error = index, key, outcome, error
    return failure
