"""Committing the steps of several threads' workflows together, on PostgreSQL.

While one commit is under way, the records that come in wait in a batch. One of their threads then
stores them all, on its own connection. Each is fenced by its own lease, and each thread goes on
only after that commit.
"""

import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from django.db import Error

from ..db import PerRow
from ..db.columns import Id
from ..db.store import Store
from ..db.transactions import close_if_broken
from ..lifecycle.lease import Lease
from . import records

Row = Mapping[str, object]

PATIENCE = 0.02
"""Seconds after which a commit no longer holds up the next. It may be waiting for a lock."""
LONGEST_GATHERING = 0.002
"""Seconds that a batch waits at most for the threads of the one before to come back."""
LONGEST_RESULT = 8192
"""A larger one is stored by itself, so that it slows no other."""


def progress(workflow: object) -> dict[str, object]:
    """What a new record changes in its message."""
    return {"workflow": workflow, "waitsFor": None, "failureCount": 0, "lapseCount": 0}


@dataclass(eq=False)
class _Batch:
    rows: dict[Lease, Row] = field(default_factory=dict)
    stored: set[Id] | None = None
    """The ids of the messages whose records it has stored. None, if its write has failed."""
    is_over: threading.Event = field(default_factory=threading.Event)


class _Line:
    """The commits of one queue's records, in one process."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._next = _Batch()
        self._start_at = 0.0
        """When the next batch starts, however small it is."""
        self._expected: float = 1
        """The size at which it starts sooner."""

    def commit(self, lease: Lease, row: Row, alone: Callable[[], bool]) -> bool | None:
        with self._changed:
            batch = self._next
            # A run that has lost its lease may meet its successor, and rows are told by their ids.
            if has_joined := all(each.id != lease.id for each in batch.rows):
                batch.rows[lease] = row
            is_leader = has_joined and self._wait_to_lead(batch)
        if not has_joined:
            return alone()
        if is_leader:
            began = time.monotonic()
            try:
                if len(batch.rows) == 1:
                    return alone()
                batch.stored = _store(lease.store, batch.rows)
            finally:
                self._end(batch, time.monotonic() - began)
        else:
            batch.is_over.wait()
        if batch.stored is None:
            return None
        return lease.id in batch.stored or alone()

    def _wait_to_lead(self, batch: _Batch) -> bool:
        """Whether this thread is to store the batch. Its first keeps time, and any may fill it."""
        is_first = len(batch.rows) == 1
        while batch is self._next:
            now = time.monotonic()
            if len(batch.rows) >= self._expected or now >= self._start_at:
                self._next, self._start_at, self._expected = _Batch(), now + PATIENCE, math.inf
                return True
            if not is_first:
                break
            self._changed.wait(self._start_at - now)
        return False

    def _end(self, batch: _Batch, took: float) -> None:
        """Let its threads go on, and give them a moment to join those that have come since."""
        with self._changed:
            self._start_at = time.monotonic() + min(took, LONGEST_GATHERING)
            self._expected = len(batch.rows) + len(self._next.rows)
            self._changed.notify_all()
        batch.is_over.set()


_lines: dict[object, _Line] = {}


def commit(lease: Lease, row: Row, alone: Callable[[], bool]) -> bool | None:
    """Store a new record, and say if its lease was good. None if it may not have been committed.

    `alone` stores just this one, and waits if its message is locked.
    """
    key = lease.store.kind, lease.store.location
    line = _lines.get(key) or _lines.setdefault(key, _Line())
    return line.commit(lease, row, alone)


def _store(store: Store, rows: Mapping[Lease, Row]) -> set[Id] | None:
    changes = progress(PerRow({lease.id: lease.workflow for lease in rows}))
    try:
        return store.table.update_and_insert(store.kind, rows, changes, records.table(store))
    except Error:  # which need not be this thread's fault, so each finds out by itself
        close_if_broken(store.connection)
        return None
