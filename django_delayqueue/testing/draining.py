"""The worker's claim, run and ack, one handler call at a time and in the caller's thread."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import copy_context
from datetime import datetime, tzinfo
from functools import partial
from typing import Any
from unittest import mock

from asgiref.sync import async_to_sync
from django.db import Error, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Min, Q
from django.utils import timezone

from .. import _compat, cron
from ..core import clock, registry, validation
from ..core.registry import Declaration, QueueRef
from ..core.utils import async_twin
from ..cron import stored
from ..db.store import Store
from ..exceptions import InvalidArgument
from ..groups import permits
from ..lifecycle import announce, limits
from ..lifecycle.claim import claim_due, look
from ..lifecycle.exits import RELEASED, Exit, Exits, Failed, Results
from ..lifecycle.lease import Lease
from ..worker.exactly_once import executor_for
from ..worker.executor import Executor
from ..worker.results import complete
from ..worker.run import Run, split

OWNER = "drain"


def drain(
    *queues: QueueRef,
    until: datetime | clock.Duration | None = None,
    raise_errors: bool = True,
    max_messages: int = 10_000,
) -> int:
    """Run what is due in these queues, or in all, and return how many messages ran.

    With `until`, a time or a duration from now, also run what falls due by then, without sleeping.
    A handler's error is stored as the worker would store it, and then raised if `raise_errors`.
    """
    run = _Drain(queues, raise_errors, validation.count(max_messages, "max_messages"))
    if until is None:
        run.while_due()
    elif isinstance(until, datetime):
        run.until(validation.moment_ms(until, "until"))
    else:
        run.until(clock.after(validation.duration_ms(until, "until")))
    return run.count


adrain = async_twin(drain)


def _served(asked: Sequence[QueueRef]) -> list[Declaration]:
    """Return the queues that were asked for, or all that a worker would serve."""
    served = registry.served()
    chosen = []
    for each in asked:
        if isinstance(each, Declaration):
            # A second `Queue("name")` stands for the one in force, as in every other call.
            same = each, registry.kinds.get(each.kind, each)
            found = [queue for queue in same if queue.handlers or queue.schedules][:1]
        else:
            found = [queue for queue in served if queue.name == validation.name(each)]
        if not found:
            raise InvalidArgument(f"The queue {each!r} has no handler, so it cannot be drained.")
        chosen += found
    return list(dict.fromkeys(chosen)) or served


class _Drain:
    """One call of `drain`."""

    def __init__(self, asked: Sequence[QueueRef], raise_errors: bool, most: int) -> None:
        self.count = 0
        self._raise_errors = raise_errors
        self._most = most
        self._queues = queues = _served(asked)
        self._stored = stored.of_queues(queues if asked else None)
        stores = [Store.of(queue) for queue in queues if queue.handlers]
        self._executors = list(map(_executor, stores))

    def while_due(self) -> int:
        """Run what is due, and return a time at which nothing more could be claimed."""
        while True:
            looked_at = clock.now_ms()
            if not sum(self._take_turn(executor) for executor in self._executors):
                return looked_at

    def until(self, end: int) -> None:
        """Run what is due, move time on to what falls due next, and so on up to `end`."""
        with _time_travel() as move_to:
            while True:
                began_at, next_tick = clock.now_ms(), cron.refresh(self._queues)
                for schedules in self._stored:
                    schedules.offer_all()
                looked_at = self.while_due()
                times = [clock.to_ms(next_tick) if next_tick else None]
                times += [
                    at
                    for executor in self._executors
                    for at in _next_claim_times(executor, looked_at)
                ]
                upcoming = [at for at in times if at is not None and at > looked_at]
                # Asked only now, since a handler may have stored a schedule or edited one.
                upcoming += filter(None, [each.next_run(began_at) for each in self._stored])
                if not upcoming or min(upcoming) > end:
                    return
                move_to(min(upcoming))

    def _take_turn(self, executor: Executor) -> bool:
        """Claim, run and ack one call's messages. Return whether anything happened."""
        store, handler = executor.store, executor.handler
        with _running_callbacks():
            claimed = claim_due(
                *look(store),
                handler.batch or 1,
                lease_ms=store.spec.worker_lease_ms,
                owner=OWNER,
                by_worker=True,
                where=handler.where,
                batch=handler.batch,
                emit=_emit,
            )
            results: Results = dict.fromkeys(claimed.unwanted, RELEASED)
            for leases in split(store.spec, claimed.leases, handler.batch or 1):
                results |= copy_context().run(executor.run, Run(leases))
            complete(store, results, emit=_emit)
        for lease, result in [*claimed.discarded.items(), *results.items()]:
            self._count_or_raise(lease, result)
        return bool(results or claimed.discarded or claimed.has_changed)

    def _count_or_raise(self, lease: Lease, result: Exit) -> None:
        # Ctrl-C and the test runner's own failures are raised whatever `raise_errors` says.
        if isinstance(result, Failed) and (
            self._raise_errors or not isinstance(result.error, Exception | SystemExit)
        ):
            raise result.error
        self.count += lease.started_at is not None
        if self.count > self._most:
            raise AssertionError(
                f"More than {self._most} messages ran, and the last was {lease!r}. Unless a "
                "handler retries or offers for ever, pass a higher max_messages."
            )


def _executor(store: Store) -> Executor:
    """Return an executor that calls any handler from this thread, inside savepoints."""
    executor = executor_for(store, partial(transaction.atomic, store.using))
    call = async_to_sync(executor.acall) if executor.handler.is_async else executor.call

    def call_in_savepoints(run: Run, leases: list[Lease]) -> None:
        with _savepoints():
            copy_context().run(call, run, leases)

    executor.call = call_in_savepoints  # type: ignore[method-assign]
    return executor


def _emit(exits: Exits) -> None:
    for lease, exit in announce.of_interest(exits).items():
        with _savepoints():
            announce.emit({lease: exit})


def _next_claim_times(executor: Executor, after: int) -> list[int | None]:
    """Return the next times at which a claim may find something."""
    store = executor.store
    later = store.rows.filter(executor.handler.where or Q(), scheduledAt__gt=after)
    due = later.aggregate(first=Min("scheduledAt"))["first"]
    controls = limits.controls(store)
    reopens = limits.next_expiry(store) if limits.under(store, controls).spec.is_limited else None
    unblocks = None if store.spec.groups is None else permits.next_expiry(store)
    return [due and clock.to_ms(due), reopens, unblocks, controls.paused_until]


# A TestCase's transaction never commits, and an error breaks it


@contextmanager
def _running_callbacks() -> Iterator[None]:
    """Run the block's `on_commit` callbacks when it ends, as a commit would have."""
    earlier = {each: len(_compat.commit_callbacks(each)) for each in _in_test_transaction()}
    yield
    for connection, count in earlier.items():
        while len(_compat.commit_callbacks(connection)) > count:
            callback, robust = _compat.pop_commit_callback(connection, count)
            with suppress(Exception) if robust else nullcontext():
                callback()


def _in_test_transaction() -> list[BaseDatabaseWrapper]:
    """Return the connections whose innermost `atomic()` is a TestCase's."""
    opened = connections.all(initialized_only=True)
    return [each for each in opened if _compat.blocks_from_testcase(each)[-1:] == [True]]


def _savepoints() -> ExitStack:
    """Open a block that leaves the test's transaction usable, even if a query in it fails."""
    stack = ExitStack()
    for connection in _in_test_transaction():
        block = _compat.testcase_atomic(connection.alias)  # so that waits are allowed in it
        block.__enter__()
        stack.callback(_leave, block)
    return stack


def _leave(block: transaction.Atomic) -> None:
    # A worker keeps what a failing handler has written, and so does this. Django rolls back to the
    # savepoint only if the transaction is broken.
    with suppress(Error):
        block.__exit__(None, None, None)


# Moving time forward, for the queue and for `timezone.now()` in its handlers


@contextmanager
def _time_travel() -> Iterator[Callable[[int], None]]:
    """Yield a way to move on to a time. It adds to whatever time-machine or freezegun has done."""

    def move_to(at_ms: int) -> None:
        clock.correction += max(at_ms - clock.now_ms(), 0)

    with (
        mock.patch.object(clock, "correction", clock.correction),
        mock.patch.object(timezone, "datetime", _MovedDatetime(vars(timezone)["datetime"])),
    ):
        yield move_to


class _MovedDatetime:
    """Stands in for the class in `django.utils.timezone`, and so reaches every name of `now`."""

    def __init__(self, original: type[datetime]) -> None:
        self._original = original

    def now(self, tz: tzinfo | None = None) -> datetime:
        return self._original.now(tz) + clock.correction * clock.MILLISECOND

    def __call__(self, *args: Any, **kwargs: Any) -> datetime:
        return self._original(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._original, name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._original)
