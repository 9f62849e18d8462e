"""Exactly once: the handler's writes and the fenced ack commit together, or neither does."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

from django.db import Error, transaction

from .. import db
from ..core import clock
from ..core.spec import QueueSpec
from ..db.base.sql import SHORTEST_IDLE_MS
from ..db.store import Store
from ..db.transactions import backoff, close_if_broken
from ..lifecycle import announce, claim, exits
from ..lifecycle.exits import NO_RESULT, Results
from ..lifecycle.finish import emit_on_commit
from ..lifecycle.lease import Lease
from ..retry import Fail
from .deadlines import has_call_under_way
from .executor import Executor
from .log import logger
from .results import complete
from .run import Run

Begin = Callable[[], AbstractContextManager[object]]

_CLOSED_CONNECTION = (
    "The handler closed its database connection, as close_old_connections() does, "
    "so its exactly-once transaction was rolled back."
)
_CHANGED_OWN_ROW = (
    "The handler deleted or changed its own message where the queue cannot see it, as in raw SQL, "
    "so its transaction was rolled back. Call message.ack() before doing that."
)


def executor_for(store: Store, begin: Begin) -> Executor:
    """Return a queue's executor. `begin` opens the transaction of an exactly-once handler."""
    return ExactlyOnce(store, begin) if store.spec.delivery == "exactly-once" else Executor(store)


class _LeaseLost(Exception):
    """Rolls back a handler whose messages are no longer its own."""

    def __init__(self, leases: list[Lease]) -> None:
        self.leases = leases


class ExactlyOnce(Executor):
    """An executor that acks in the handler's transaction, and returns NO_RESULT for a success."""

    def __init__(self, store: Store, begin: Begin) -> None:
        super().__init__(store)
        self._transaction = begin

    def _handle(self, run: Run, argument: object) -> Results:
        leases, table = run.attempting, self.store.table
        committed: list[bool] = []
        committing_on = None
        run.began, in_handler = math.inf, False  # waiting for SQLite's write lock is not its time
        try:
            with self._transaction(), table.transaction():
                table.connection.on_commit(lambda: committed.append(True))
                run.began, in_handler = time.monotonic(), True
                leases[0].atomic_depth = len(table.connection.atomic_blocks)
                run.start_timeout()
                results = super()._handle(run, argument)
                if table.connection.closed_in_transaction:
                    raise transaction.TransactionManagementError(_CLOSED_CONNECTION)
                in_handler = False
                if leases[0].journal is not None:
                    leases[0].journal.fence()  # if it finds no row, so does the ack
                # Events are emitted below, even if an on_commit callback of the handler's raises.
                completed = complete(self.store, results, emit=None)
                if completed.lost:
                    raise _LeaseLost(completed.lost)
                committing_on = table.connection.connection
        except _LeaseLost as error:
            return self._after_losing(leases, error.leases)
        except Exception as error:
            if committed:
                logger.exception("An on_commit callback of %r raised.", leases)
            elif in_handler or not table.server.is_transient(error):
                raise
            else:  # our own statements failed, which is no fault of the message
                return self._after_database_error(leases, error, committing_on)
        run.attempting, run.has_committed = (), True
        for lease in completed.stored.keys() - completed.unreleased:
            lease.has_row = False
        emit_on_commit(self.store, completed.stored, announce.emit)
        return dict.fromkeys(leases, NO_RESULT)

    def _after_database_error(
        self, leases: Sequence[Lease], error: Exception, committing_on: object
    ) -> Results:
        """Return the results of a run whose ack or commit failed.

        `committing_on` is the driver's connection, if the run had come as far as its commit.
        """
        connection = self.store.connection
        close_if_broken(connection)
        if committing_on is not None and connection.connection is not committing_on:
            logger.warning(
                "Lost the database connection while committing %r. "
                "It will run again only if the commit did not go through: %s",
                leases,
                error,
            )
            return dict.fromkeys(leases, exits.RELEASED)  # which finds no row if it did
        logger.warning("Could not commit %r, so it will run again: %s", leases, error)
        pause_ms = round(1000 * backoff(leases[0].attempt))
        return dict.fromkeys(leases, exits.Snoozed(clock.after(pause_ms)))

    def _after_losing(self, leases: Sequence[Lease], lost: list[Lease]) -> Results:
        results: Results = dict.fromkeys(leases, exits.RELEASED)
        results |= dict.fromkeys(lost, NO_RESULT)
        with suppress(Error):
            # Only the handler's own writes can have hidden these, and they would do so every time.
            ours = claim.still_leased(self.store, lost)
            results |= dict.fromkeys(ours, exits.fatal(Fail(_CHANGED_OWN_ROW)))
        return results


class _Transaction:
    """An exactly-once transaction that is open, and when to ping it next."""

    def __init__(self, store: Store, session: db.Session) -> None:
        self.store, self.session = store, session
        self.interval = max(store.spec.worker_lease_ms, SHORTEST_IDLE_MS) / 4000
        self.ping_at = time.monotonic() + self.interval
        self.lock = threading.Lock()
        """Taken during a ping, and for good once the transaction is about to end."""
        self.misses = 0
        """Pings in a row that found the connection in use, though not for a statement."""


class KeepAlive:
    """Renews the transactions of exactly-once handlers, as the completer renews their leases.

    The server ends such a transaction once it has been idle for a lease, which frees the locks of a
    worker that has frozen or vanished. A live worker pings it, however slow the handler is.
    """

    def __init__(self) -> None:
        self._open: set[_Transaction] = set()
        self._closing = threading.Event()
        self._unlimited: set[str] = set()
        """The kinds whose handlers keep pings from getting through."""

    def start(self, specs: Sequence[QueueSpec]) -> None:
        if leases_ms := [spec.worker_lease_ms for spec in specs if spec.delivery == "exactly-once"]:
            tick = min(max(min(leases_ms), SHORTEST_IDLE_MS) / 8000, 1.0)
            name = "delayqueue-keepalive"
            threading.Thread(target=self._run, args=[tick], name=name, daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    @contextmanager
    def transaction(self, store: Store) -> Iterator[None]:
        """Open a transaction with an idle limit, and keep it alive until the block ends."""
        table, lease_ms = store.table, store.spec.worker_lease_ms
        can_ping = table.server.session_class and store.kind not in self._unlimited
        with table.transaction(idle_ms=lease_ms) if can_ping else transaction.atomic(store.using):
            session = table.server.session() if can_ping else None
            if session is None:
                yield
                return
            session.allow_pings()
            self._open.add(opened := _Transaction(store, session))
            try:
                yield
            finally:
                self._open.discard(opened)
                if not opened.lock.acquire(timeout=4 * opened.interval):
                    session.cut()  # a ping has had no answer for a whole lease
                    opened.lock.acquire()

    def _run(self, tick: float) -> None:
        while not self._closing.wait(tick):
            now = time.monotonic()
            for opened in self._open.copy():
                if now >= opened.ping_at and opened.lock.acquire(blocking=False):
                    opened.ping_at = now + opened.interval
                    # A thread for each, so that one silent connection holds up no other.
                    threading.Thread(target=self._ping, args=[opened], daemon=True).start()

    def _ping(self, opened: _Transaction) -> None:
        connection, store = opened.session.connection, opened.store
        try:
            is_fine = connection.closed_in_transaction or opened.session.ping()
        finally:
            opened.lock.release()
        opened.misses = 0 if is_fine or has_call_under_way(connection) else opened.misses + 1
        if opened.misses > 1 and store.kind not in self._unlimited:
            self._unlimited.add(store.kind)
            logger.warning(
                "The handler of %r reads results as it goes, as with COPY, so its transaction "
                "cannot be pinged. This run may be cut off. Later ones get no idle limit.",
                store.queue.name,
            )
