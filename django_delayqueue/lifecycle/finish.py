"""The one function through which every exit is stored.

It writes the rows, lets groups and steps react, and frees places under limits, all in one
transaction. A plain ack needs only the write, and then no transaction is opened.
"""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter

from ..control import pauses
from ..core import tokens
from ..cron import runs
from ..db import NewRow, RowRef
from ..db.store import Store
from ..db.transactions import after_commit
from ..groups import exits as group_exits
from ..steps import exits as step_exits
from . import announce, handler_context, keys, limits, writes
from .exits import Changed, Exits, Removal, is_dead_letter

Emit = Callable[[Exits], None] | None
"""What is told of exits after their commit, to log them and send signals."""

_token_of = attrgetter("token")

observers: list[Callable[[Store, Exits], None]] = []
"""Told of each batch of exits once it has committed. A worker counts its metrics this way."""


def finish(
    store: Store,
    exits: Exits,
    *,
    wait: bool = True,
    written: bool = False,
    runs_are_over: bool = False,
    emit: Emit = announce.emit,
) -> Exits:
    """Store each row's exit, and return those that were stored.

    A write is fenced by the row's token, if it has one.

    wait           If False, rows that another transaction has locked are passed over.
    written        Another statement, such as an offer's, has written the rows. If they have
                   reactions, its transaction has to be still open.
    runs_are_over  No handler is still at work on any of the rows, so none has to keep its key.
    """
    batches = {} if written else writes.batches(exits)
    leaving = [] if written else _leaving(store, exits, runs_are_over)
    in_groups = group_exits.applies_to(store, exits) and not _are_within_lanes(exits)
    in_steps = step_exits.applies_to(store, exits)
    is_reacting = (in_groups or in_steps) and bool(batches or written or leaving)
    may_run = not (written or runs_are_over) and any(map(_may_be_running, exits))
    pausing = pauses.asked_by(exits)
    is_one_write = len(batches) + bool(leaving) <= 1 and not (is_reacting or may_run or pausing)
    with store.table.atomic_if(not is_one_write):
        if pausing:
            exits = pauses.lock_first(store, exits, pausing, wait or written)
            batches = {} if written else writes.batches(exits)
            leaving = [row for row in leaving if row in exits]
        if in_steps and batches:
            exits = step_exits.lock_first(store, exits, wait)
            batches = writes.batches(exits)
        if may_run:
            exits = _keep_keys(store, exits, wait)
            batches = writes.batches(exits)
        if not runs_are_over:
            keys.outdate(store, _removed_unclaimed(exits))
        stored = exits if written else writes.write(store, exits, batches, wait=wait)
        # An exit can cause others: of merged messages, and of children. They come back here.
        if in_groups and stored:
            group_exits.react(store, stored, finish)
        if in_steps and stored:
            step_exits.react(store, stored, finish)
        if pausing:
            pauses.react(store, stored)
        limits.free(store, leaving)
        if in_groups and len(leaving) < len(exits):
            limits.keep(store, stored.keys() - leaving)
    emit_on_commit(store, stored, emit)
    return stored


def emit_on_commit(store: Store, stored: Exits, emit: Emit) -> None:
    """Announce exits after the commit.

    A caller that wraps `finish` in a transaction of its own passes it no `emit`, and calls this.
    """
    if stored and emit is not None:
        after_commit(store.connection, partial(_committed, store, stored, emit))


def has_reactions(store: Store, rows: Iterable[RowRef | NewRow]) -> bool:
    """Whether groups or steps have work to do when these rows exit, or replace others."""
    return group_exits.applies_to(store, rows) or step_exits.applies_to(store, rows)


def _committed(store: Store, stored: Exits, emit: Callable[[Exits], None]) -> None:
    runs.record(store, stored)
    for observe in observers:
        observe(store, stored)
    emit(stored)


def _leaving(store: Store, exits: Exits, runs_are_over: bool) -> list[RowRef]:
    """The rows whose places under a limit are free now. A running handler keeps its own."""
    if not store.spec.has_places:
        marked = set(filter(tokens.is_marked, set(map(_token_of, exits))))
        if not marked:
            return []
        exits = {row: exit for row, exit in exits.items() if row.token in marked}
    running = set(handler_context.current.get())
    return [
        row
        for row, exit in exits.items()
        if row.token is not None and row not in running and exit is not Removal.STARTED
        if limits.has_place(row) and (runs_are_over or not keys.is_workers(row.token))
    ]


def _are_within_lanes(exits: Exits) -> bool:
    """Whether their groups need not hear of these exits, since other messages have their places."""
    return not any(limits.has_place(row) or is_dead_letter(exit) for row, exit in exits.items())


def _may_be_running(row: RowRef) -> bool:
    return row.token is None or keys.is_workers(row.token)


def _keep_keys(store: Store, exits: Exits, wait: bool) -> Exits:
    """Lock the rows, and copy the leases that workers have on them. Return the exits of those."""
    unlocked = [row for row in exits if not isinstance(row, keys.LockedRow)]
    locked = [*(exits.keys() - unlocked), *keys.lock(store, unlocked, wait=wait)]
    keys.copy_leases(store, locked)
    ids = {row.id for row in locked}
    return {row: exit for row, exit in exits.items() if row.id in ids}


def _removed_unclaimed(exits: Exits) -> list[str]:
    """The keys of the messages that leave without ever being claimed again."""
    return [
        row.key
        for row, exit in exits.items()
        if row.token is None and exit is not Removal.REPLACED and not isinstance(exit, Changed)
    ]
