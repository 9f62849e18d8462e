"""Acting on every row of a queryset, a chunk at a time, so that memory and locks stay small."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import partial
from typing import Any

from django.db import connections
from django.db.models import QuerySet
from django.db.models.expressions import Combinable

from .. import db
from ..core import validation
from ..db import RowRef, transactions
from ..db.columns import chunks, shape_of
from ..db.store import Store, locate
from . import handler_context, holds, keys
from .exits import Changed, Exit, Exits
from .finish import finish
from .keys import LockedRow

CHUNK = 500
# A planner that takes a large queue for a small one reads all of it for each chunk.
CHUNKS_BEFORE_ANALYSIS = 10

Decide = Callable[[Store, Sequence[LockedRow]], Exits]
"""From locked rows to the exits that they are to take."""

KindAndKey = tuple[str, str]
Witness = Callable[[str, Sequence[KindAndKey]], None]
"""Takes a database, and the messages in it that a chunk of an action has changed."""

_witness: ContextVar[Witness | None] = ContextVar("witness", default=None)


@contextmanager
def witnessed_by(witness: Witness) -> Iterator[None]:
    """Report which messages the actions in this block change. They return only how many."""
    token = _witness.set(witness)
    try:
        yield
    finally:
        _witness.reset(token)


def count_changed(using: str, changed: Sequence[KindAndKey]) -> int:
    """Count the messages that a chunk has changed, and tell any witness of them."""
    if changed and (witness := _witness.get()):
        witness(using, changed)
    return len(changed)


def change(rows: QuerySet[Any], **changes: Any) -> int:
    """Set columns, which voids any lease. Returns how many rows were changed."""
    return finish_all(rows, Changed(changes))


def unassign(rows: QuerySet[Any], due_at: Combinable | datetime | int) -> int:
    """Take rows from their consumers, and free the places that those held under a limit."""

    def decide(store: Store, locked: Sequence[LockedRow]) -> Exits:
        holders = [RowRef(row.id, row.key, row.lease_token, group=row.group) for row in locked]
        return dict.fromkeys(holders, Changed({"scheduledAt": due_at}))

    return act(rows, decide)


def cancel(rows: QuerySet[Any]) -> bool:
    """Archive the rows as cancelled, running or not. Returns whether there were any."""
    # A row that was deleted while we waited for it may have been inserted anew.
    return bool(act(rows, holds.cancel) or act(rows, holds.cancel))


def cancel_key(store: Store, key: str) -> bool:
    """The same for the message with this key."""
    return bool(act_on_keys(store.require_keys(), [validation.key(key)], None, holds.cancel))


def finish_all(rows: QuerySet[Any], exit: Exit, *, wait: bool = True) -> int:
    """Give every row the same exit. Returns how many were stored."""
    return act(rows, lambda _, refs: dict.fromkeys(refs, exit), wait=wait)


def act(rows: QuerySet[Any], decide: Decide, *, wait: bool = True) -> int:
    """Lock the matching rows and finish them as `decide` says. Each chunk is a transaction."""
    count = 0
    for store, refs in _chunks(rows):
        lock = partial(keys.lock, store, refs, wait=wait)
        count += count_changed(store.using, store.run(partial(_act_on, store, lock, rows, decide)))
    return count


def act_on_keys(
    store: Store, wanted: Iterable[str], rows: QuerySet[Any] | None, decide: Decide
) -> int:
    """Like `act`, for the queue's messages that have these keys, if they are among any `rows`."""
    count = 0
    for chunk in chunks(sorted(set(wanted)), CHUNK):
        lock = partial(keys.lock_keys, store, chunk)
        count += count_changed(store.using, store.run(partial(_act_on, store, lock, rows, decide)))
    return count


def walk(rows: QuerySet[Any], *columns: str, may_analyse: bool = False) -> Iterator[list[Any]]:
    """Yield chunks of (pk, *columns), going on by pk, so that rows may change along the way."""
    ordered = rest = rows.order_by("pk").values_list("pk", *columns)
    walked = 0
    # The connection is looked up each time, since housekeeping may go on in another thread.
    while chunk := transactions.run(connections[rows.db], partial(_first_chunk, rest)):
        yield list(dict.fromkeys(chunk))
        if len(chunk) < CHUNK:
            return
        if (walked := walked + 1) == CHUNKS_BEFORE_ANALYSIS and may_analyse:
            db.of(connections[rows.db], rows.model).table.analyse()
        rest = ordered.filter(pk__gt=chunk[-1][0])


def lock_before_reading(rows: QuerySet[Any]) -> None:
    """On SQLite, take the write lock, for which a transaction that has read cannot wait."""
    table = db.of(connections[rows.db], rows.model).table
    if table.server.single_writer and db.in_transaction(table.connection):
        table.write_nothing()


def _first_chunk(rows: QuerySet[Any, Any]) -> list[Any]:
    return list(rows[:CHUNK])


def _chunks(rows: QuerySet[Any]) -> Iterator[tuple[Store, list[RowRef]]]:
    """Yield the rows a chunk at a time, divided by queue."""
    lock_before_reading(rows)
    for chunk in walk(rows, *shape_of(rows.model).key_fields, may_analyse=True):
        yield from locate(rows.model, rows.db, chunk)


def _act_on(
    store: Store, lock: Callable[[], list[LockedRow]], rows: QuerySet[Any] | None, decide: Decide
) -> list[KindAndKey]:
    with store.table.transaction():
        locked = {row.id: row for row in lock()}
        if rows is not None:  # matched only now, since until then a row may be claimed or replaced
            locked = {ref.id: locked[ref.id] for ref in store.table.refs_among(rows, locked)}
        handler_context.before_change(store, ((store.kind, row.key) for row in locked.values()))
        if put_off := [row for row in locked.values() if row.owner == keys.EARLIER_RUN]:
            keys.make_due(store, put_off)  # or the end of another's lease would pass for their time
            locked |= {row.id: row for row in keys.lock(store, put_off)}
        stored = finish(store, decide(store, list(locked.values()))) if locked else {}
        return [(store.kind, row.key) for row in stored]
