"""The producer's side: putting messages in, and taking them back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from django.db import transaction

from .. import signals
from ..core.utils import grouped
from ..db import Dialect, NewRow, RowRef, transactions
from ..db.base.upsert import Outcomes
from ..db.columns import COMPARED
from ..db.store import Store, locate
from ..db.transactions import wake_workers
from ..groups import offers as group_offers
from ..offers import Offer, OfferOptions, OfferResult, Outcome
from ..steps import cleanup
from . import bulk, handler_context, keys
from .exits import Removal
from .finish import finish, has_reactions
from .rows import build_rows, write_in_middleware

# JOINED A batch that offers one key several times.  One upsert can write a key only once, so
# JOINED such a batch is sent in rounds. The outcomes must be those of offering its rows one
# JOINED after the other.


def plan(rows: Sequence[NewRow]) -> tuple[list[Sequence[int]], dict[int, Outcome]]:
    """Split rows into at most four rounds, none of which repeats a key.

    Returns the indexes of each round's rows, and the outcomes that are known without a query.
    """
    if len({(row.pKind, row.pKey) for row in rows}) == len(rows):
        return [range(len(rows))], {}
    by_key = grouped(range(len(rows)), lambda index: rows[index][:2])
    rounds: list[list[int]] = [[], [], [], []]
    foreseen: dict[int, Outcome] = {}
    for indexes in by_key.values():
        for round_, index in zip(rounds, _worth_sending(rows, indexes, foreseen), strict=False):
            round_.append(index)
    return [round_ for round_ in rounds if round_], foreseen


def _worth_sending(
    rows: Sequence[NewRow], indexes: list[int], foreseen: dict[int, Outcome]
) -> list[int]:
    """Of one key's offers, only the first, and the first that may update, depend on the table."""
    asked, changes = indexes[:1], []
    stored = rows[indexes[0]] if rows[indexes[0]].can_update else None
    for index in indexes[1:]:
        row = rows[index]
        if not row.can_update or (stored is not None and _same(stored, row)):
            foreseen[index] = Outcome.IGNORED
            continue
        if stored is None:
            asked.append(index)
        else:
            foreseen[index] = Outcome.UPDATED
            changes.append(index)
        stored = row
    # The last change alone might match the stored row again, and then would not void its lease.
    return asked + changes[-2:]


def _same(one: NewRow, other: NewRow) -> bool:
    return _compared(one) == _compared(other)


def _compared(row: NewRow) -> list[Any]:
    # psycopg's wrappers of JSON and bytes keep their value in `obj`, and compare by identity.
    own = [repr(getattr(value, "obj", value)) for value in (row.own_columns or {}).values()]
    return [*[getattr(row, name) for name in COMPARED], list(row.own_columns or ()), own]


R = TypeVar("R")


def offer_one(store: Store, payload: Any, options: OfferOptions) -> OfferResult:
    return offer_batch(store, [Offer(payload, **options)])[0]


def offer_batch(store: Store, offers: Iterable[Offer[Any]]) -> list[OfferResult]:
    return offer_rows(store, build_rows(store, offers))


def offer_rows(store: Store, rows: Sequence[NewRow]) -> list[OfferResult]:
    return write_in_middleware(
        [store], rows, lambda rows: _results(store, rows, write_rows(store, rows))
    )


def offer_to_all(stores: Sequence[Store], offer: Offer[Any]) -> dict[Store, OfferResult]:
    """One copy, under one key, for each of these queues in one database. One write a table."""
    if not stores:
        return {}
    copies = []
    for store in stores:
        (row,) = build_rows(store, [offer])
        copies.append(row._replace(key_is_new=False))  # `write_all` may be run again
        offer = replace(offer, key=row.pKey)
    return write_in_middleware(stores, copies, partial(_write_copies, stores))


def _write_copies(stores: Sequence[Store], copies: Sequence[NewRow]) -> dict[Store, OfferResult]:
    rows = dict(zip(stores, copies, strict=True))
    tables = grouped(stores, lambda store: store.model._meta.db_table)

    def write_all() -> dict[Store, Outcome]:
        outcomes: dict[Store, Outcome] = {}
        with stores[0].table.atomic_if(len(tables) > 1):
            for _, sharing in sorted(tables.items()):
                outcomes |= zip(
                    sharing, write_rows(sharing[0], [rows[s] for s in sharing]), strict=True
                )
        return outcomes

    may_repeat = all(store.spec.delivery == "at-least-once" for store in stores)
    outcomes = transactions.run(stores[0].connection, write_all, may_repeat=may_repeat)
    return {store: _results(store, [rows[store]], [outcomes[store]])[0] for store in stores}


def _results(
    store: Store, rows: Sequence[NewRow], outcomes: Sequence[Outcome]
) -> list[OfferResult]:
    if signals.message_offered.receivers:
        for row, outcome in zip(rows, outcomes, strict=True):
            signals.message_offered.send_robust(store.queue, key=row.pKey, outcome=outcome)
    return list(map(OfferResult._make, zip(map(attrgetter("pKey"), rows), outcomes, strict=True)))


def write_rows(store: Store, rows: Sequence[NewRow]) -> list[Outcome]:
    """Store rows, of any kinds in this store's table, as if one after the other."""
    if not rows:
        return []
    dialect = store.dialect
    keys_are_new = all(row.key_is_new for row in rows)

    def attempt() -> list[Outcome]:
        nonlocal keys_are_new
        if not keys_are_new:
            return _upsert(store, dialect, rows)
        # A second attempt has to upsert, since this one may commit and then lose its connection.
        keys_are_new = False
        dialect.upsert.insert(group_offers.blocked_behind_firsts(store, rows)[0])
        return [Outcome.CREATED] * len(rows)

    return _commit(store, rows, attempt)


def _commit(store: Store, rows: Sequence[NewRow], attempt: Callable[[], R]) -> R:
    # If the commit's answer is lost, a worker may finish the message before it is offered again.
    connection, may_repeat = store.connection, store.spec.delivery == "at-least-once"
    result = transactions.run(connection, attempt, may_repeat=may_repeat)
    for kind in {row.pKind for row in rows}:
        wake_workers(connection, kind, min([row.scheduledAt for row in rows if row.pKind == kind]))
    return result


def _upsert(store: Store, dialect: Dialect, rows: Sequence[NewRow]) -> list[Outcome]:
    rounds, outcomes = plan(rows)
    handler_context.before_change(store, ((row.pKind, row.pKey) for row in rows))
    reacting = _with_reactions(store, rows)
    if reacting and len(rows) == 1:
        # Most keys are new. Then nothing is replaced, and the row's id is its place in its group.
        if dialect.upsert.offer([rows[0]._replace(can_update=False)]):
            return [Outcome.CREATED]
        if not rows[0].can_update:
            return [Outcome.IGNORED]
    with dialect.table.atomic_if(len(rows) > 1 or bool(reacting)):
        # An upsert cannot tell which group a row was in, so that is read beforehand.
        before = [_find(each, [row.pKey for row in rows]) for each in reacting]
        for each in reacting:
            rows = group_offers.still_waiting(each, group_offers.ranked(each, rows))
        rows, firsts = group_offers.blocked_behind_firsts(store, rows)
        for indexes in rounds:
            written = _upsert_round(store, dialect, [rows[index] for index in indexes])
            for index in indexes:
                outcomes.setdefault(index, written.get(rows[index][:2], Outcome.IGNORED))
        group_offers.stand_in_for(
            store, [rows[i] for i in firsts if outcomes[i] is Outcome.IGNORED]
        )
        if reacting:
            changed = [row for i, row in enumerate(rows) if outcomes[i] is not Outcome.IGNORED]
            group_offers.renumber_ties(store, changed)
        for each, old in zip(reacting, before, strict=True):
            updated = [rows[i] for i, outcome in outcomes.items() if outcome is Outcome.UPDATED]
            replaced = {row.pKey for row in updated if row.pKind == each.kind}
            old |= _find(each, replaced - old.keys())  # those that were first stored in between
            finish(each, {old[key]: Removal.REPLACED for key in sorted(replaced)}, written=True)
    return [outcomes[index] for index in range(len(rows))]


def _upsert_round(store: Store, dialect: Dialect, rows: Sequence[NewRow]) -> Outcomes:
    """Insert or replace rows with distinct keys.

    Replacing a workflow or a running message takes several statements, and other offers must not
    pay for those. So the first statement leaves both alone, and only the ignored offers go on.
    """
    written = dialect.upsert.offer(rows, spare_busy=True)
    if len(written) == len(rows):
        return written
    ignored = [row for row in rows if row.can_update and row[:2] not in written]
    for kind, same in grouped(ignored, attrgetter("pKind")).items():
        own = store.with_kind(kind)
        with dialect.table.transaction():
            locked = {row.key: row for row in keys.lock_keys(own, [row.pKey for row in same])}
            written |= dialect.upsert.offer([row for row in same if row.pKey in locked])
            replaced = [row for row in locked.values() if (kind, row.key) in written]
            keys.copy_leases(own, replaced)
            cleanup.start_afresh(own, replaced, finish)
            if gone := [row for row in same if row.pKey not in locked]:
                written |= _upsert_round(own, dialect, gone)
    return written


def _with_reactions(store: Store, rows: Sequence[NewRow]) -> list[Store]:
    """Nothing else in `finish` applies to a replacement, so the other queues need not go there."""
    stores = map(store.with_kind, sorted({row.pKind for row in rows}))
    return [each for each in stores if has_reactions(each, rows)]


def _find(store: Store, wanted: Iterable[str]) -> dict[str, RowRef]:
    columns = ("id", *store.shape.key_fields)
    rows = store.table.find(columns, "pKey", list(wanted), pKind=store.kind)
    return {ref.key: ref for _, refs in locate(*store.location, rows) for ref in refs}


def drop(store: Store, key: str) -> bool:
    rows = store.with_key(key)

    def delete() -> bool:
        if bulk.needs_django(store.model):
            # Django begins the transaction, so the project's receivers have no idle limit. On
            # SQLite ours then takes the write lock, which cannot be waited for after a read.
            with transaction.atomic(store.using, savepoint=False), store.table.transaction():
                return bool(rows.all().delete()[0])
        with store.table.transaction():
            handler_context.before_change(store, [(store.kind, key)])
            locked = keys.lock_keys(store, [key])
            return bool(finish(store, dict.fromkeys(locked, Removal.DELETED)))

    return store.run(delete)
