"""Storing offers. `rows.py` has checked them and made their rows.

An offer takes the cheapest of three ways that is right for it:

1. If its keys were made up for it, no stored row can have them, and it is a plain INSERT.
2. With keys of the caller's, it is one upsert, which inserts, replaces or ignores each row.
3. It needs a transaction only to replace a running message, a workflow, a child or a member of a
   group, since each of those leaves something behind that has to be dealt with.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from .. import signals
from ..core import encryption
from ..core.utils import grouped
from ..db import NewRow, RowRef, transactions
from ..db.base.upsert import Outcomes
from ..db.columns import COMPARED
from ..db.store import Store
from ..groups import offers as group_offers
from ..offers import Offer, OfferOptions, OfferResult, Outcome
from ..steps import cleanup
from . import handler_context, keys
from .exits import Removal
from .finish import finish, has_reactions
from .rows import build_rows, write_in_middleware


def offer_one(store: Store, payload: object, options: OfferOptions) -> OfferResult:
    return offer_batch(store, [Offer(payload, **options)])[0]


def offer_batch(store: Store, offers: Iterable[Offer[Any]]) -> list[OfferResult]:
    return offer_rows(store, build_rows(store, offers))


def offer_rows(
    store: Store,
    rows: Sequence[NewRow],
    write: Callable[[Store, Sequence[NewRow]], list[Outcome]] | None = None,
) -> list[OfferResult]:
    """Store checked rows inside the project's middleware, and send `message_offered` for each.

    `write` stands in for `write_rows`, as when another thread has to call that.
    """
    return write_in_middleware(
        [store], rows, lambda rows: _announce(store, rows, (write or write_rows)(store, rows))
    )


def write_rows(store: Store, rows: Sequence[NewRow]) -> list[Outcome]:
    """Store rows as if one after the other, with no middleware or signals, and wake the workers.

    The rows may be of any kinds that share this store's table.
    """
    if not rows:
        return []
    may_insert = all(row.key_is_new for row in rows)

    def attempt() -> list[Outcome]:
        nonlocal may_insert
        if not may_insert:
            return _upsert(store, rows)
        # A second attempt has to upsert, since this one may commit and then lose its connection.
        may_insert = False
        lined_up, _ = group_offers.blocked_behind_firsts(store, rows)
        store.dialect.upsert.insert(lined_up)
        return [Outcome.CREATED] * len(rows)

    connection = store.connection
    outcomes = transactions.run(connection, attempt, may_repeat=_may_repeat(store))
    for kind in {row.pKind for row in rows}:
        first_due = min([row.scheduledAt for row in rows if row.pKind == kind])
        transactions.wake_workers(connection, kind, first_due)
    return outcomes


def _may_repeat(store: Store) -> bool:
    """Whether an offer may be sent again when the answer to its commit was lost.

    A worker may have finished the message in between, and it would then run twice.
    """
    return store.spec.delivery == "at-least-once"


def _announce(
    store: Store, rows: Sequence[NewRow], outcomes: Sequence[Outcome]
) -> list[OfferResult]:
    """Send `message_offered` for each row, and return what the caller gets."""
    if signals.message_offered.receivers:
        for row, outcome in zip(rows, outcomes, strict=True):
            signals.message_offered.send_robust(store.queue, key=row.pKey, outcome=outcome)
    return list(map(OfferResult._make, zip(map(attrgetter("pKey"), rows), outcomes, strict=True)))


# Topics


def offer_to_all(stores: Sequence[Store], offer: Offer[Any]) -> dict[Store, OfferResult]:
    """Give a copy, under the same key, to each of these queues in one database, or to none."""
    if not stores:
        return {}
    copies = []
    for store in stores:
        (row,) = build_rows(store, [offer])
        copies.append(row._replace(key_is_new=False))  # `write_all` may be run again
        offer = replace(offer, key=row.pKey)
    return write_in_middleware(stores, copies, partial(_write_copies, stores))


def _write_copies(stores: Sequence[Store], copies: Sequence[NewRow]) -> dict[Store, OfferResult]:
    """Store each queue's copy, with one write for each table."""
    copy_for = dict(zip(stores, copies, strict=True))
    tables = grouped(stores, lambda store: store.model._meta.db_table)

    def write_all() -> dict[Store, Outcome]:
        outcomes: dict[Store, Outcome] = {}
        with stores[0].table.atomic_if(len(tables) > 1):
            for _, sharing in sorted(tables.items()):
                written = write_rows(sharing[0], [copy_for[store] for store in sharing])
                outcomes |= zip(sharing, written, strict=True)
        return outcomes

    may_repeat = all(map(_may_repeat, stores))
    outcomes = transactions.run(stores[0].connection, write_all, may_repeat=may_repeat)
    return {store: _announce(store, [copy_for[store]], [outcomes[store]])[0] for store in stores}


# Keys that may be stored already


def _upsert(store: Store, rows: Sequence[NewRow]) -> list[Outcome]:
    """Insert, replace or ignore each row."""
    handler_context.before_change(store, ((row.pKind, row.pKey) for row in rows))
    queues = map(store.with_kind, sorted({row.pKind for row in rows}))
    reacting = [queue for queue in queues if has_reactions(queue, rows)]
    if not reacting:
        with store.table.atomic_if(len(rows) > 1):
            return _upsert_in_rounds(store, rows)
    if len(rows) == 1:
        # Most keys are new. Then nothing is replaced, and the row's id is its position.
        if store.dialect.upsert.offer([rows[0]._replace(can_update=False)]):
            return [Outcome.CREATED]
        if not rows[0].can_update:
            return [Outcome.IGNORED]
    with store.table.transaction():
        return _upsert_and_react(store, rows, reacting)


def _upsert_and_react(store: Store, rows: Sequence[NewRow], reacting: list[Store]) -> list[Outcome]:
    """Upsert, and tell `finish` of the replaced messages, whose groups or parents have to know."""
    # An upsert cannot tell which group a row was in, so that is read beforehand.
    before = [keys.find(queue, [row.pKey for row in rows]) for queue in reacting]
    for queue in reacting:
        rows = group_offers.still_waiting(queue, group_offers.ranked(queue, rows))
    outcomes = _upsert_in_rounds(store, rows, renumber=True)
    updated = [row for row, each in zip(rows, outcomes, strict=True) if each is Outcome.UPDATED]
    for queue, old in zip(reacting, before, strict=True):
        replaced = {row.pKey for row in updated if row.pKind == queue.kind}
        old |= keys.find(queue, replaced - old.keys())  # those that were first stored in between
        finish(queue, {old[key]: Removal.REPLACED for key in sorted(replaced)}, written=True)
    return outcomes


def _upsert_in_rounds(
    store: Store, rows: Sequence[NewRow], *, renumber: bool = False
) -> list[Outcome]:
    """Write the rows, in one round unless they repeat a key.

    `renumber` is for rows that were given positions in their groups, which may tie with others.
    """
    rounds, known = _plan_rounds(rows)
    rows, firsts = group_offers.blocked_behind_firsts(store, rows)
    for indexes in rounds:
        written = _upsert_round(store, [rows[index] for index in indexes])
        for index in indexes:
            known.setdefault(index, written.get(rows[index][:2], Outcome.IGNORED))
    group_offers.stand_in_for(store, [rows[i] for i in firsts if known[i] is Outcome.IGNORED])
    if renumber:
        changed = [row for i, row in enumerate(rows) if known[i] is not Outcome.IGNORED]
        group_offers.renumber_ties(store, changed)
    return [known[index] for index in range(len(rows))]


def _upsert_round(store: Store, rows: Sequence[NewRow]) -> Outcomes:
    """Write rows with distinct keys. Returns outcomes by `row[:2]`, which is the kind and the key.

    Replacing a workflow or a running message takes several statements, and other offers must not
    pay for those. So the first statement leaves both alone, and only the ignored offers go on.
    The same goes for an encrypted offer, which SQL cannot compare with what is stored.
    """
    first = [row._replace(can_update=False) if _is_encrypted(row) else row for row in rows]
    written = store.dialect.upsert.offer(first, spare_busy=True)
    if len(written) < len(rows):
        ignored = [row for row in rows if row.can_update and row[:2] not in written]
        for kind, same in grouped(ignored, attrgetter("pKind")).items():
            with store.table.transaction():
                written |= _replace_busy(store.with_kind(kind), same)
    return written


def _replace_busy(store: Store, rows: Sequence[NewRow]) -> Outcomes:
    """Replace messages that may be running or have steps, and deal with what they leave behind."""
    locked = {row.key: row for row in keys.lock_keys(store, [row.pKey for row in rows])}
    written = store.dialect.upsert.offer(_comparable(store, [r for r in rows if r.pKey in locked]))
    replaced = [row for row in locked.values() if (store.kind, row.key) in written]
    keys.copy_leases(store, replaced)
    cleanup.start_afresh(store, replaced, finish)
    if finished_meanwhile := [row for row in rows if row.pKey not in locked]:
        written |= _upsert_round(store, finished_meanwhile)
    return written


def _is_encrypted(row: NewRow) -> bool:
    return bool(row.payload.startswith(encryption.MARK_BYTES))


def _comparable(store: Store, rows: list[NewRow]) -> list[NewRow]:
    """Give each encrypted offer the bytes of its locked message, if their payloads are the same.

    No two encryptions are alike. A stored digest would show which messages are, and would not
    outlast its key.
    """
    by_key = {row.pKey: row for row in rows}
    wanted = [row.pKey for row in rows if _is_encrypted(row)]
    found = store.table.find(("id", "pKey", "payload"), "pKey", wanted, lock=True, pKind=store.kind)
    for id, key, stored in found:
        offered = by_key[key].payload
        stored = stored.encode() if isinstance(stored, str) else bytes(stored)
        if encryption.readable(stored) != encryption.readable(offered):
            continue
        if encryption.is_encrypted(stored):
            by_key[key] = by_key[key]._replace(payload=stored)
        else:  # it dates from before its queue was encrypted
            changes = {"payload": offered, "payloadIsJson": False}
            store.table.update(store.kind, [RowRef(id, key, None)], changes)
    return list(by_key.values())


# Batches that repeat a key


def _plan_rounds(rows: Sequence[NewRow]) -> tuple[list[Sequence[int]], dict[int, Outcome]]:
    """Split rows into at most four rounds, since one upsert can write a key only once.

    Returns the indexes of each round's rows, and the outcomes that are known without a query.
    All outcomes are those of offering the rows one after the other.
    """
    if len({(row.pKind, row.pKey) for row in rows}) == len(rows):
        return [range(len(rows))], {}
    rounds: list[list[int]] = [[], [], [], []]
    known: dict[int, Outcome] = {}
    for indexes in grouped(range(len(rows)), lambda index: rows[index][:2]).values():
        for round_, index in zip(rounds, _worth_sending(rows, indexes, known), strict=False):
            round_.append(index)
    return [round_ for round_ in rounds if round_], known


def _worth_sending(
    rows: Sequence[NewRow], indexes: list[int], known: dict[int, Outcome]
) -> list[int]:
    """Choose which of one key's offers go to the database, and add to the `known` outcomes.

    Only the first offer, and the first that may update, depend on what is stored. Each later one
    is compared with the one before it, and only the last two that change something are sent.
    """
    first, *later = indexes
    unknown, changes = [first], []
    stored = rows[first] if rows[first].can_update else None
    for index in later:
        row = rows[index]
        if not row.can_update or (stored is not None and _content(stored) == _content(row)):
            known[index] = Outcome.IGNORED
            continue
        if stored is None:
            unknown.append(index)
        else:
            known[index] = Outcome.UPDATED
            changes.append(index)
        stored = row
    # The last change alone might match the stored row again, and then would not void its lease.
    return unknown + changes[-2:]


def _content(row: NewRow) -> list[object]:
    """The values that make one offer of a key differ from another."""
    # psycopg's wrappers of JSON and bytes keep their value in `obj`, and compare by identity.
    own = [repr(getattr(value, "obj", value)) for value in (row.own_columns or {}).values()]
    row = row._replace(payload=encryption.readable(row.payload))
    return [*[getattr(row, name) for name in COMPARED], list(row.own_columns or ()), own]
