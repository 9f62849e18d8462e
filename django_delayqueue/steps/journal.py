"""One run of a workflow's handler: the records that it replays, and the writing of new ones."""

import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from itertools import count
from typing import TypeVar

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from .._compat import blocks_from_testcase, commit_callbacks
from ..core import clock, validation
from ..db import in_transaction, transactions
from ..db.base.sql import LONGEST_IDLE_MS
from ..db.base.table import Save
from ..db.columns import RawRow
from ..exceptions import (
    CannotDecrypt,
    ConfigurationError,
    Interrupted,
    StepError,
    WaitInTransaction,
)
from ..lifecycle import claim, handler_context
from ..lifecycle.exits import AwaitsKey, Suspended, awaiting_key
from ..lifecycle.lease import Lease
from . import commits, records
from .events import Inbox
from .failures import Failures, always
from .gathers import Gather
from .records import EVENTS, NO_POSITION, RAISED, Record, checking
from .side_by_side import Tasks, Turns

logger = logging.getLogger("django_delayqueue")

R = TypeVar("R")

MAX_STEPS = 10_000

running_step: ContextVar[tuple[Lease, Record] | None] = ContextVar("delayqueue_step", default=None)
waits_for_locks: ContextVar[bool] = ContextVar("delayqueue_waits_for_locks", default=True)


class Suspension(BaseException):
    """Unwinds a handler at a wait. It is no Exception, so that the handler does not catch it."""


class MessageLocked(Exception):
    """Another transaction has locked the message, and `waits_for_locks` is off. Try again later."""


class _LeaseLost(Exception):
    pass


def journal_of(lease: Lease) -> "Journal":
    """The journal of this run, which its first step or wait makes."""
    if lease not in handler_context.current.get():
        raise ConfigurationError(
            f"Message {lease!r} can have steps only inside its handler, as a worker or drain() "
            "calls it. Nothing would run it again after poll(), or in a thread that you started."
        )
    if lease.journal is None:
        _require_replay(lease)
        lease.journal = Journal(lease)
    return lease.journal


def _require_replay(lease: Lease) -> None:
    """Refuse steps to a handler that could not be run again from the top."""
    store, handler = lease.store, lease.store.queue.handlers[0]
    store.require_keys()
    picks = handler.is_at_most_once
    if store.spec.delivery == "at-most-once" or (picks is not None and picks(lease.payload)):
        raise ConfigurationError(
            f"Message {lease!r} is at-most-once, but a handler with steps has to run again."
        )
    if handler.batch is not None:
        raise ConfigurationError(
            f"{handler} is a batch handler, and cannot have steps: each message waits on its own."
        )


class Journal:
    """A message's step records, read once for each run, and the writer of new ones."""

    def __init__(self, lease: Lease) -> None:
        self.lease, self.store = lease, lease.store
        self.began = time.monotonic()
        self.suspended: Suspended | AwaitsKey | None = None
        self.awaited: Record | None = None
        """The record of the wait at which it is suspended."""
        self.is_loaded = lease.workflow is None
        self.workflow = lease.workflow or records.first_workflow_id(str(lease.token), lease.id)
        lease.workflow = self.workflow
        self.address = records.address(self.store, lease.key, self.workflow)
        self.records: dict[str, Record] = {}
        self.raised: dict[str, Record] = {}
        """The RAISED ones, which are kept apart since no replay returns them."""
        self.gathers: dict[str, Gather] = {}
        """Those that have been read ahead of their replay, in the order of their records."""
        self.child_results: dict[str, RawRow] = {}
        """The same for the results of their children, by key."""
        self.failures = Failures()
        self.refusal: StepError | None = None
        """Raised in an asyncio task, where the handler might never see it."""
        self._events: list[Record] = []
        self._calls: dict[str, int] = {}
        self._positions = count()
        self.is_exactly_once = self.store.spec.delivery == "exactly-once"
        self._owes_fence = False
        self._has_progressed = False
        """Whether this run has committed `_progress`, so that its row needs no more changes."""

    @cached_property
    def tasks(self) -> Tasks:
        return Tasks()

    @cached_property
    def turns(self) -> Turns:
        """Use it only once the records are loaded."""
        return Turns(self.records.values(), self.tasks)

    @cached_property
    def inbox(self) -> Inbox:
        """Use it only once the records are loaded."""
        return Inbox([*self._events, *self.records.values()])

    # Replaying

    def next_call(self, sort: str, name: str) -> Record:
        """A blank record for this call. It makes no query, so calls are numbered as they come."""
        if type(name) is not str or name not in self._calls:
            with checking():
                validation.text(name, "name of a step or an event", validation.MAX_KEY_LENGTH)
        if (outer := running_step.get()) is not None and outer[0] is self.lease:
            raise StepError(
                f"{name!r} is inside the step {outer[1]}, which a replay does not enter. "
                "Call it from the handler itself."
            )
        if self.suspended is not None:  # the handler has caught the first one
            raise Suspension
        handler_context.raise_if_interrupted(self.lease)
        occurrence = self._calls[name] = self._calls.get(name, 0) + 1
        id = records.digest(self.workflow, name, occurrence)
        return Record(id, sort, name, occurrence, NO_POSITION, clock.now_ms())

    def load(self) -> None:
        """Read the records, unless that has been done."""
        if not self.is_loaded:
            found = self.query(lambda: records.read(self.store, self.workflow))
            calls = [each for each in found if each.sort not in EVENTS]
            self.records = {each.id: each for each in calls if each.sort != RAISED}
            self.raised = {each.id: each for each in calls if each.sort == RAISED}
            self._events = [each for each in found if each.sort in EVENTS]
            self._positions = count(max((each.position for each in calls), default=-1) + 1)
            # No records at all may mean that the message has gone, and all its steps would run.
            if not (found or self._is_still_leased()):
                raise self._lost()
            self.is_loaded = True

    def begin(self, call: Record) -> Record | None:
        """Catch up with what the handler did before this call, and return the call's record."""
        if self.failures.are_open or not self.is_loaded:
            if waits_for_locks.get():  # an async call has done this in its own task
                self.failures.go_on()
            self.catch_up()
        return self.recorded(call)

    def catch_up(self) -> None:
        self.load()
        self.store_failures()

    def store_failures(self) -> None:
        """Record those that the handler has gone on from."""
        for failure in self.failures.unstored():
            if not failure.stands():
                self.records.pop(failure.record.id, None)
            failure.stored_as, failure.stands = self.write(failure.to_store()).sort, always
            if self._is_in_handlers_atomic(self.store.connection):
                failure.stands = _unless_rolled_back(self.store.connection)

    def failing(self, error: BaseException) -> list[Record]:
        """The records to store along with the run's failure, which say what steps were to blame."""
        found = self.failures.ending(error)
        if self.is_exactly_once:  # the records of this run have been rolled back
            found += self.failures.rolled_back(error)
        return list({each.id: self.positioned(each) for each in found}.values())

    def recorded(self, call: Record) -> Record | None:
        """Its record, with no query. None means that the call is new, and may go ahead."""
        record = self.records.get(call.id)
        if record is not None:
            if record.sort != call.sort and (sort := records.call_of(record.sort)) != call.sort:
                raise StepError(
                    f"{call} was recorded as a {sort}, and is now a {call.sort}. "
                    "Give the new call another name."
                )
            return record
        if len(self.records) >= MAX_STEPS:
            raise StepError(
                f"{call} is one step too many: a message may have {MAX_STEPS:,}. "
                "Split the work among children, or go on in a new message."
            )
        if self.lease.is_wanted_back:
            raise Interrupted("stopping")
        return None

    # Waiting

    def require_no_transaction(self, call: Record) -> None:
        """Refuse a wait in atomic(): it unwinds the handler, which would roll back its record."""
        if any(map(self._is_in_handlers_atomic, connections.all(initialized_only=True))):
            raise WaitInTransaction(f"{call} may wait for days, so it cannot be inside atomic().")

    def _is_in_handlers_atomic(self, connection: BaseDatabaseWrapper) -> bool:
        blocks = blocks_from_testcase(connection)
        ours = self.lease.atomic_depth if connection.alias == self.store.using else 0
        return len(blocks) > ours and not blocks[-1]

    def suspension(self, wait: Record) -> Suspension:
        """Note the wait, and return what to raise."""
        due_at = clock.BLOCKED if wait.until is None else wait.until
        if self.suspended is not None and self.awaited is not None:
            # Steps in other asyncio tasks may be waiting for their next attempts.
            due_at = min(due_at, self.suspended.due_at)
            wait = self.awaited if wait.sort == RAISED else wait
        self.awaited, self.suspended = wait, Suspended(due_at, wait.waits_for)
        return Suspension()

    # Recording

    def positioned(self, record: Record) -> Record:
        """The record with a position, which is after all others if it had none."""
        has_one = record.position != NO_POSITION
        return record if has_one else record._replace(position=next(self._positions))

    def write(self, record: Record, along_with: Callable[[], None] | None = None) -> Record:
        """Store a new record, or the end of a wait, if the lease is still good."""
        is_new = record.id not in self.records and record.id not in self.raised
        tries, record = count(), self.positioned(record)

        def attempt() -> None:
            # On a retry, look first: the last try may have committed and then lost its connection.
            if not (next(tries) and record in records.read(self.store, self.workflow)):
                self._store(record, is_new, along_with)

        try:
            self.query(attempt)
        except _LeaseLost:
            if not waits_for_locks.get() and self._is_still_leased():
                raise MessageLocked from None
            # A handler that has replaced or acked its own message goes on, with no more records.
            if handler_context.own_change(self.lease) is None:
                raise self._lost() from None
        (self.raised if record.sort == RAISED else self.records)[record.id] = record
        if self._has_progressed or not _is_progress(record):
            return record
        # A failure that rolls this record back has to go on counting from the earlier ones.
        if self.is_exactly_once or self._is_in_handlers_atomic(self.store.connection):
            self.store.connection.on_commit(self._note_progress)
        else:
            self._note_progress()
        return record

    def _store(self, record: Record, is_new: bool, along_with: Callable[[], None] | None) -> None:
        store, table, lease = self.store, self.store.table, self.lease
        row = records.row(store, lease.key, self.workflow, record, is_secret=lease.is_secret)
        steps = records.table(store)
        if along_with is None and not self.is_exactly_once:
            if not self._save(record, Save(steps, row, is_new)):
                raise _LeaseLost
            return
        if handler_context.own_change(self.lease) is not None:
            raise _LeaseLost  # which an exactly-once run would find out only after the write
        with table.transaction(savepoint=not self.is_exactly_once, idle_ms=LONGEST_IDLE_MS):
            if along_with is not None:
                along_with()  # first, so that the message's row is locked only briefly
            self._owes_fence = True
            if not (self.is_exactly_once or self.fence()):
                raise _LeaseLost
            steps.save(row, is_new)

    def _save(self, record: Record, save: Save) -> bool:
        """Store a record in one go, along with those of other threads if it can be."""
        store, table, wait = self.store, self.store.table, waits_for_locks.get()

        def alone() -> bool:
            if save.is_new and self._has_progressed:
                return table.insert_if_found(store.kind, self.lease, save, wait=wait)
            changes = self._progress if _is_progress(record) else {"workflow": self.workflow}
            return table.update_and_save(store.kind, self.lease, changes, save, wait=wait)

        is_small = len(record.result or "") <= commits.LONGEST_RESULT
        is_plain = save.is_new and is_small and _is_progress(record)
        # Async handlers share one thread, so they have no other to commit with.
        may_share = wait and table.can_update_and_insert and not in_transaction(table.connection)
        if not (is_plain and may_share):
            return alone()
        if (is_saved := commits.commit(self.lease, save.row, alone)) is not None:
            return is_saved
        return record in records.read(store, self.workflow) or alone()

    def fence(self) -> bool:
        """Note new records on the message's row. False if the lease has been lost.

        An exactly-once run does this only at its end, or the row's lock would hold up producers.
        """
        store, is_owed, self._owes_fence = self.store, self._owes_fence, False
        wait, rows = waits_for_locks.get(), [self.lease]
        return not is_owed or bool(store.table.update(store.kind, rows, self._progress, wait=wait))

    @property
    def _progress(self) -> dict[str, object]:
        return commits.progress(self.workflow)

    def _note_progress(self) -> None:
        self._has_progressed = True
        self.lease.row = self.lease.row._replace(failureCount=0)

    # Losing the lease

    def without_records(self) -> BaseException:
        """What to raise when records are missing, as when the message has just been replaced."""
        if self._is_still_leased():
            return StepError("Some records of its steps have been deleted. Offer it again.")
        return self._lost()

    def _is_still_leased(self) -> bool:
        return bool(self.query(lambda: claim.still_leased(self.store, [self.lease])))

    def _lost(self) -> Interrupted:
        [cause] = self.query(lambda: claim.causes_of_loss(self.store, [self.lease]))
        self.lease.interruption = cause
        return Interrupted(cause)

    def query(self, operation: Callable[[], R]) -> R:
        """Run a query. If the database is down, interrupt the run rather than fail the message."""
        connection = self.store.connection
        was_in_transaction = in_transaction(connection)
        try:
            return transactions.run(connection, operation)
        except CannotDecrypt as error:
            self.awaited, self.suspended = None, awaiting_key(self.lease, error)
            raise Suspension from None
        except Error as error:
            if was_in_transaction or not self.store.table.server.is_transient(error):
                raise
            logger.warning("Could not reach the steps of %r, so it will run again.", self.lease)
            raise Interrupted("database") from error


def _is_progress(record: Record) -> bool:
    """Whether a record resets its message's count of failures.

    A step's failure does not, or a step that always fails could be retried for ever.
    """
    return records.call_of(record.sort) == record.sort


def _unless_rolled_back(connection: BaseDatabaseWrapper) -> Callable[[], bool]:
    """Tell whether what has just been written still stands. A rollback forgets its callbacks."""
    committed: list[bool] = []

    def note() -> None:
        committed.append(True)

    connection.on_commit(note)
    return lambda: bool(committed) or note in commit_callbacks(connection)
