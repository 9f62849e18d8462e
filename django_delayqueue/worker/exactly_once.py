"""Exactly once: the handler's writes and the fenced ack commit together, or neither does."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from django.db import Error, transaction

from ..core import clock
from ..db.store import Store
from ..db.transactions import backoff, close_if_broken
from ..lifecycle import announce, claim, exits
from ..lifecycle.exits import NO_RESULT, Results
from ..lifecycle.finish import emit_on_commit
from ..lifecycle.lease import Lease
from ..retry import Fail
from .completion import complete
from .executor import Executor
from .run import Run

logger = logging.getLogger("django_delayqueue.worker")

Begin = Callable[[], AbstractContextManager[Any]]

_CLOSED_CONNECTION = (
    "The handler closed its database connection, as close_old_connections() does, "
    "so its exactly-once transaction was rolled back."
)
_CHANGED_OWN_ROW = (
    "The handler deleted or changed its own message where the queue cannot see it, as in raw SQL, "
    "so its transaction was rolled back. Call message.ack() before doing that."
)


def executor_for(store: Store, begin: Begin) -> Executor:
    """`begin` opens the transaction of an exactly-once handler."""
    return ExactlyOnce(store, begin) if store.spec.delivery == "exactly-once" else Executor(store)


class _LeaseLost(Exception):
    def __init__(self, leases: list[Lease]) -> None:
        self.leases = leases


class ExactlyOnce(Executor):
    """It stores successes itself, and returns NO_RESULT for them."""

    def __init__(self, store: Store, begin: Begin) -> None:
        super().__init__(store)
        self._transaction = begin

    def _handle(self, run: Run, argument: Any) -> Results:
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
        emit_on_commit(self.store, completed.stored, announce.emit)
        return dict.fromkeys(leases, NO_RESULT)

    def _after_database_error(
        self, leases: Sequence[Lease], error: Exception, committing_on: object
    ) -> Results:
        """`committing_on` is the driver's connection, if the run had come as far as its commit."""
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
