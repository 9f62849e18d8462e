"""The two delivery guarantees that differ from at-least-once."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress

from django.db import Error, transaction

from .. import dialects
from ..core import clock
from ..lifecycle import attempts, handler_context
from ..lifecycle.events import announce
from ..lifecycle.finish import still_held
from ..lifecycle.lease import Lease
from ..retry import Fail
from ..storage.store import Store
from ..storage.transactions import backoff
from ..worker.jobs import Job
from ..worker.log import logger
from .completion import store_endings
from .executor import Messages, Runner


def runner_for(store: Store) -> Runner:
    guarantees = {"at-least-once": Runner, "exactly-once": ExactlyOnce, "at-most-once": AtMostOnce}
    return guarantees[store.queue.delivery](store)


class AtMostOnce(Runner):
    """The row is deleted just before the handler starts, and history is written from a copy."""

    may_repeat = False

    def __init__(self, store: Store) -> None:
        super().__init__(store.require_keys())

    def failure(self, claim: Lease, error: BaseException) -> attempts.AttemptResult:
        return attempts.fatal(error)

    def _open(self, claims: Sequence[Lease]) -> Messages:
        messages = super()._open(claims)
        store, opened = self.store, [message._claim for message in messages]
        try:
            rows = store.run(lambda: store.by_id([claim.id for claim in opened]))
            deleted = store.run(lambda: store.table.delete(store.kind, opened))
        except Error as error:
            logger.warning("Could not finish %r ahead of their handler: %s", opened, error)
            rows, deleted = {}, set()
        for claim in opened:
            if claim.id in deleted:
                handler_context.OwnChange(claim, row=rows[claim.id])
            else:
                claim.ending = attempts.RELEASED
        return [message for message in messages if message._claim.id in deleted]


_CLOSED_CONNECTION = (
    "The handler closed its database connection, as close_old_connections() does, "
    "so its exactly-once transaction was rolled back."
)
_CHANGED_OWN_ROW = (
    "The handler deleted or changed its own message where the queue cannot see it, as in raw SQL, "
    "so its transaction was rolled back. Call message.ack() before doing that."
)


class _LeaseLost(Exception):
    def __init__(self, claims: list[Lease]) -> None:
        self.claims = claims


class ExactlyOnce(Runner):
    """The handler's writes and the fenced ack commit together, or neither does."""

    def _call(self, job: Job, messages: Messages) -> None:
        claims, table = job.attempting, self.store.table
        committed: list[bool] = []
        job.began, in_handler = math.inf, False  # waiting for SQLite's write lock is not its time
        try:
            with job.poller.transaction():
                table.connection.on_commit(lambda: committed.append(True))
                job.began, in_handler = time.monotonic(), True
                super()._call(job, messages)
                if table.connection.closed_in_transaction:
                    raise transaction.TransactionManagementError(_CLOSED_CONNECTION)
                in_handler = False
                acks = store_endings(self.store, claims, wait=True)
                if acks.lost:
                    raise _LeaseLost(acks.lost)
        except _LeaseLost:
            raise
        except Exception as error:
            if committed:
                logger.exception("An on_commit callback of %r raised.", claims)
            elif in_handler or not dialects.server(table.connection).is_transient(error):
                raise
            else:  # our own statements failed, which is no fault of the message
                logger.warning("Could not commit %r, so it will run again: %s", claims, error)
                pause_ms = round(1000 * backoff(claims[0].attempt))
                self._end(claims, attempts.Snoozed(clock.after(pause_ms)))
                return
        job.attempting = []
        announce(acks.stored)
        self._end(claims, None)

    def _failed(self, claims: Sequence[Lease], error: BaseException) -> bool:
        if not isinstance(error, _LeaseLost):
            return super()._failed(claims, error)
        self._end(claims, attempts.RELEASED)
        self._end(error.claims, None)
        with suppress(Error):
            # Only the handler's own writes can have hidden these, and they would do so every time.
            ours = still_held(self.store, error.claims)
            self._end(ours, attempts.fatal(Fail(_CHANGED_OWN_ROW)))
        return True

    def _end(self, claims: Sequence[Lease], ending: attempts.AttemptResult | None) -> None:
        for claim in claims:
            claim.ending = ending
