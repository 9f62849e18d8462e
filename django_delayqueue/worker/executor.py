"""Calling a handler, and telling what became of each of its messages.

A run is divided into batches by the middleware. Each batch is decoded and checked, and then goes to
one call of the handler. If that fails, its messages are called again one by one. Methods whose
names begin with `a` are the async twins of their neighbours.
"""

import asyncio
import inspect
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import AsyncContextDecorator, ContextDecorator, suppress
from contextvars import copy_context
from typing import Any

from asgiref.sync import sync_to_async
from django.db import Error

from .. import signals
from .._compat import was_awaiting_sync_call
from ..core import clock, middleware
from ..core.kinds import is_task
from ..core.validation import duration_ms
from ..db import app_models
from ..db.store import Store
from ..db.transactions import backoff
from ..envelope import Envelope
from ..exceptions import (
    ConfigurationError,
    HandlerTimeout,
    Interrupted,
    InvalidPayload,
    WorkflowError,
)
from ..lifecycle import exits, handler_context
from ..lifecycle.exits import (
    NO_RESULT,
    RELEASED,
    SUSPECTED,
    AttemptResult,
    Failed,
    Released,
    Results,
    Snoozed,
    Succeeded,
)
from ..lifecycle.lease import Lease
from ..retry import Fail, Retry
from ..steps import gathers, handlers
from .at_most_once import AtMostOnce
from .declining import Declining
from .log import logger
from .run import Run, batches, fails_the_attempt, report_and_raise
from .supervision.subprocesses import KilledIfCancelled

# The last two are what a generator function returns under `contextmanager`.
_LAZY = (Generator, AsyncGenerator, map, filter, ContextDecorator, AsyncContextDecorator)

# A run's later batches wait this many seconds for its earlier ones. Then they are given back, so
# that other threads can take them, and so that none starts long after it was cancelled.
BATCH_PATIENCE = 0.5

Messages = list[Envelope[Any]]


class Executor:
    """Runs one queue's handler. It returns the results, and storing them is up to its caller."""

    def __init__(self, store: Store) -> None:
        if len(store.queue.handlers) != 1:
            count = len(store.queue.handlers) or "no"
            raise ConfigurationError(f"{store.queue} has {count} handlers, and needs just one.")
        self.store, self.spec, self.handler = store, store.spec, store.queue.handlers[0]
        has_any = self.spec.delivery == "at-most-once" or self.handler.is_at_most_once
        self._at_most_once = AtMostOnce(store, self.handler) if has_any else None
        obstacle = self.handler.obstacle
        self._declining = Declining(store, obstacle) if obstacle else None
        self._gives_envelopes = store.shape.has_keys
        self._envelope = store.queue._envelope
        self._has_middleware = bool(middleware.installed())
        if store.model is not app_models.DelayedMessage:
            handler_context.watch_deletions(store.model)

    def run(self, run: Run) -> Results:
        """Run a plain handler. Call this in a context of its own, which the handler may change."""
        if len(run.leases) == 1:
            self._run(run, run.leases)
        else:
            for leases in self._batches(run):
                run.before_next_call()
                copy_context().run(self._run, run, leases)
        return run.results

    async def arun(self, run: Run) -> Results:
        """Run an async handler."""
        if len(run.leases) == 1:
            await self._arun(run, run.leases)
        else:
            for leases in self._batches(run):
                await run.abefore_next_call()
                await asyncio.create_task(self._arun(run, leases))  # with a copy of the context
        return run.results

    def abandon(self, run: Run, *, may_be_victim: bool) -> Results:
        """Return the results of a run that will not be waited for, though it may yet end.

        It `may_be_victim` if another handler that hangs could be what is holding it up.
        """
        run.is_abandoned, attempting = True, run.attempting
        results: Results = dict.fromkeys(run.leases, RELEASED) | run.results
        # In a batch there is no telling which message hung, until each runs alone.
        is_unclear = may_be_victim or len(attempting) > 1
        for lease in attempting:
            lease.interruption = lease.interruption or "stopping"
            if self._is_at_most_once(lease):
                stopped = Fail("The worker stopped before the handler had ended.")
                results[lease] = exits.fatal(run.timed_out or stopped)
            elif run.timed_out is None:
                results[lease] = RELEASED
            else:
                results[lease] = SUSPECTED if is_unclear else self._failure(lease, run.timed_out)
        return results

    def _failure(self, lease: Lease, error: BaseException) -> AttemptResult:
        if self._at_most_once and self._at_most_once.applies_to(lease):
            if isinstance(error, Retry):  # it cannot run again, but the others can rest
                error = exits.note_pause(lease, error) or error
            return self._at_most_once.failure(error)
        return exits.raised(lease, error)

    # From a run to the calls of its handler

    def _run(self, run: Run, leases: list[Lease]) -> None:
        """Deliver one batch: to one call, and after a failure to a call for each message."""
        leases = self._open(run, leases)
        if self._declining and (obstacles := self._declining.obstacles(leases)):
            leases = self._declining.put_off(run, leases, obstacles)
        if self._at_most_once and self._at_most_once.applies_to_any(leases):
            leases = self._at_most_once.start(run, leases)
        if len(leases) == 1:
            self.call(run, leases)
        elif leases:
            copy_context().run(self.call, run, leases)
            for lease in self._again_singly(run, leases):
                run.before_next_call()
                copy_context().run(self.call, run, [lease])

    async def _arun(self, run: Run, leases: list[Lease]) -> None:
        if all(lease.has_payload for lease in leases):
            leases = self._open(run, leases)
        else:
            leases = await sync_to_async(self._open)(run, leases)
        if self._declining and (obstacles := self._declining.obstacles(leases)):
            leases = await sync_to_async(self._declining.put_off)(run, leases, obstacles)
        if self._at_most_once and self._at_most_once.applies_to_any(leases):
            leases = await sync_to_async(self._at_most_once.start)(run, leases)
        if len(leases) == 1:
            await self.acall(run, leases)
        elif leases:
            await asyncio.create_task(self.acall(run, leases))
            for lease in self._again_singly(run, leases):
                await run.abefore_next_call()
                await asyncio.create_task(self.acall(run, [lease]))

    def _batches(self, run: Run) -> Iterator[list[Lease]]:
        """Yield the messages that may share a call, for each call. Give back any that are left."""
        if not self._has_middleware:
            yield run.leases
            return
        group, began = run.leases[0].group, time.monotonic()
        in_order = self.spec.is_ordered(group) or self.spec.is_debounced(group)
        for leases in batches(run.leases, in_order=in_order):
            yield leases
            if run.timed_out or run.is_abandoned or leases[0].is_wanted_back:
                break
            if time.monotonic() > began + BATCH_PATIENCE:
                break
            if in_order and any(_is_unfinished(run, lease) for lease in leases):
                break
        run.results = dict.fromkeys(run.leases, RELEASED) | run.results

    def _is_at_most_once(self, lease: Lease) -> bool:
        return bool(self._at_most_once and self._at_most_once.applies_to(lease))

    def _open(self, run: Run, leases: list[Lease]) -> list[Lease]:
        """Decode the payloads, and return the leases to be handled. The others get results."""
        opened = []
        for lease in leases:
            try:
                if lease.row.expiresAt is not None and lease.has_expired():
                    run.results[lease] = exits.EXPIRED
                elif run.pauses and run.is_paused(lease):
                    run.results[lease] = RELEASED
                elif lease.open():
                    opened.append(lease)
                else:
                    run.results[lease] = NO_RESULT
            except InvalidPayload as error:
                run.results[lease] = exits.unreadable(lease, error)
            except Error as error:
                logger.warning("Could not fetch the payload of %r: %s", lease, error)
                run.results[lease] = RELEASED
            if run.results and self._holds_up_its_group(run, lease):
                run.results |= dict.fromkeys(leases[leases.index(lease) + 1 :], RELEASED)
                break
        return opened

    def _holds_up_its_group(self, run: Run, lease: Lease) -> bool:
        """Whether the rest of an ordered group's run must not overtake this message."""
        return _is_unfinished(run, lease) and self.spec.is_ordered(lease.group)

    def _again_singly(self, run: Run, leases: list[Lease]) -> Iterator[Lease]:
        """Yield a failed batch's messages to be run alone, so that only the bad one fails."""
        again = self._to_run_singly(run, leases)
        run.results |= dict.fromkeys(again, SUSPECTED if run.timed_out else RELEASED)
        for lease in again:
            if run.timed_out or run.is_abandoned:
                return
            if lease.has_expired():
                run.results[lease] = exits.EXPIRED
            elif not run.is_paused(lease):
                yield lease
                if self._holds_up_its_group(run, lease):
                    return

    def _to_run_singly(self, run: Run, leases: list[Lease]) -> list[Lease]:
        # A debounced group's messages are one piece of work.
        if len(leases) == 1 or not run.has_raised or self.spec.is_debounced(leases[0].group):
            return []
        return [
            lease
            for lease in leases
            if isinstance(run.results[lease], Failed)
            and not (self._is_at_most_once(lease) or handler_context.own_change(lease))
        ]

    # One call, plain or async

    def call(self, run: Run, leases: list[Lease]) -> None:
        """Call the handler once, inside the middleware, and leave the results on the run."""
        messages = self._begin(run, leases)
        if not self._has_middleware:
            return self._call(run, leases, messages)
        try:
            with middleware.around("around_run", messages):
                self._call(run, leases, messages)
                report_and_raise(run, self._ended(run, leases))
        except BaseException as error:
            if fails_the_attempt(run, leases, error):
                self._end(run, self._failures(run, leases, error))

    async def acall(self, run: Run, leases: list[Lease]) -> None:
        messages = self._begin(run, leases)
        if not self._has_middleware:
            return await self._acall(run, leases, messages)
        try:
            with middleware.around("around_run", messages):
                await self._acall(run, leases, messages)
                report_and_raise(run, self._ended(run, leases))
        except BaseException as error:
            if fails_the_attempt(run, leases, error):
                self._end(run, self._failures(run, leases, error))

    def _ended(self, run: Run, leases: list[Lease]) -> Iterator[Lease]:
        """Yield those whose attempt is over, unlike a failed batch's that will be run alone."""
        again = set(self._to_run_singly(run, leases))
        yield from (lease for lease in leases if lease not in again)

    def _call(self, run: Run, leases: list[Lease], messages: Messages) -> None:
        try:
            for message in messages if signals.message_started.receivers else ():
                signals.message_started.send_robust(self.store.queue, message=message)
            self._end(run, self._handle(run, self._enter(run, messages)))
        except BaseException as error:  # sys.exit() in a handler is a failure like any other
            self._end(run, self._failures(run, leases, error))

    async def _acall(self, run: Run, leases: list[Lease], messages: Messages) -> None:
        try:
            for message in messages if signals.message_started.receivers else ():
                await signals.message_started.asend_robust(self.store.queue, message=message)
            self._end(run, await self._ahandle(run, self._enter(run, messages)))
        except BaseException as error:
            self._end(run, self._failures(run, leases, error))

    def _begin(self, run: Run, leases: list[Lease]) -> Messages:
        """Start the clock, enter the handler's context, and return the envelopes."""
        handler_context.current.set(leases)
        now, messages = clock.now_ms(), []
        for lease in leases:
            lease.attempt += lease.started_at is not None  # it is run again, out of its batch
            lease.started_at = now
            messages.append(self._envelope(lease))
        run.timeout_ms, run.began, run.attempting = self.spec.timeout_ms, time.monotonic(), leases
        run.error, run.has_committed, run.has_raised = None, False, False
        return messages

    def _enter(self, run: Run, messages: Messages) -> Any:
        """Start the timeout, and return the handler's argument."""
        if callable(timeout_of := self.spec.timeout):
            chosen = [timeout_of(message) for message in messages]
            if None not in chosen:
                run.timeout_ms = max(duration_ms(each, "timeout", positive=True) for each in chosen)
        if run.timeout_ms:
            run.start_timeout()
        given = messages if self._gives_envelopes else [each.payload for each in messages]
        return given if self.handler.batch else given[0]

    def _handle(self, run: Run, argument: Any) -> Results:
        """Call the handler's function. `ExactlyOnce` wraps this in its transaction."""
        value = handlers.call(run.attempting[0], self.handler.function, argument)
        return self._successes(run, argument, value)

    async def _ahandle(self, run: Run, argument: Any) -> Results:
        limit = asyncio.timeout(run.timeout_ms and run.timeout_ms / 1000)
        try:
            async with limit:
                with KilledIfCancelled():
                    value = await handlers.acall(run.attempting[0], self.handler.function, argument)
        except BaseException as error:
            if not limit.expired():
                raise
            if was_awaiting_sync_call(error) and not (run.session and run.session.is_waiting):
                # Cancelling ends no call on the ORM's thread. If it hangs, the watchdog acts.
                with suppress(asyncio.CancelledError):
                    await sync_to_async(lambda: None)()
            raise HandlerTimeout(run.timeout_ms).with_traceback(error.__traceback__) from None
        return self._successes(run, argument, value)

    def _end(self, run: Run, results: Results) -> None:
        run.results = run.results | results if run.results else results
        run.attempting = ()
        for lease in results:
            if lease.pause:
                run.note_pause(*lease.pause)

    # From what the handler raised or returned to a result for each message

    def _failures(self, run: Run, leases: list[Lease], error: BaseException) -> Results:
        """Return the results of a call that raised."""
        error = run.error = _as_meant(error, leases)
        interruption = error if isinstance(error, Interrupted) else None
        if interruption is not None and interruption.cause == "timeout":
            timeout = HandlerTimeout(run.timeout_ms).with_traceback(error.__traceback__)
            error = run.error = run.timed_out = run.timed_out or timeout
        elif interruption is not None:
            return {lease: self._interrupted(lease, interruption) for lease in leases}
        run.has_raised = True
        return {lease: self._failure(lease, error) for lease in leases}

    def _interrupted(self, lease: Lease, interruption: Interrupted) -> AttemptResult:
        """Return a result for an interruption, which may have been another message's."""
        if lease.interruption in ("cancelled", "lost"):
            logger.info("Stopped the handler of %r, which was %s.", lease, lease.interruption)
            return NO_RESULT
        if self._is_at_most_once(lease):
            return exits.fatal(Fail("Its handler was interrupted, and may not run again."))
        if interruption.cause == "database":
            return Snoozed(clock.after(round(1000 * backoff(lease.attempt))))
        return RELEASED

    def _successes(self, run: Run, argument: Any, value: object) -> Results:
        """Return the results of a call that returned, or raise what the handler has swallowed."""
        leases = run.attempting
        if run.timed_out is not None:
            raise run.timed_out
        # Asked of the journal, since the handler may have caught the exception.
        if (journal := leases[0].journal) is not None:
            if journal.refusal is not None:
                raise journal.refusal
            if journal.suspended is not None:
                return {leases[0]: journal.suspended}
        if value is None:
            return dict.fromkeys(leases, exits.SUCCEEDED)
        self._require_done(value)
        values = value if isinstance(value, list | tuple) else None
        # A debounced group's messages are one piece of work, so they may share one result.
        if not self.handler.batch or (values is None and self.spec.is_debounced(leases[0].group)):
            return {lease: self._success(lease, value) for lease in leases}
        for each in values or ():
            self._require_done(each)
        if reason := _why_unmatched(leases, argument, value):
            return dict.fromkeys(leases, self._without_value(leases, reason))
        return dict(zip(leases, map(self._success, leases, values or ()), strict=True))

    def _require_done(self, value: object) -> None:
        """Fail if the handler returned its work in a form that nobody is going to run."""
        if inspect.isawaitable(value):
            raise Fail(
                f"{self.handler} returned an awaitable. Declare it with `async def`, and await it."
            )
        if isinstance(value, _LAZY):
            raise Fail(
                f"{self.handler} returned a generator or a lazy iterator, whose body never ran. "
                "A handler has to do its work before it returns, and cannot `yield`."
            )

    def _success(self, lease: Lease, value: object) -> Succeeded:
        if not self._is_result_read(lease):
            return Succeeded(value)
        try:
            # Written out now, before the handler's next call can change the same object.
            return exits.returned(value)
        except InvalidPayload as error:
            return self._without_value([lease], str(error), value)

    def _without_value(
        self, leases: Sequence[Lease], reason: str, value: object = None
    ) -> Succeeded:
        """Succeed all the same, since the work is done and a retry would only do it again."""
        if read := list(filter(self._is_result_read, leases)):
            logger.error("No result is kept for %r, which succeeded. %s", read, reason)
        return exits.not_stored(reason, value)

    def _is_result_read(self, lease: Lease) -> bool:
        """Whether a result is stored, in the archive or for a parent. Hooks get it in any case."""
        if not self._gives_envelopes:
            return False
        may_be_kept = self.spec.keep_ms != 0 or is_task(self.spec.kind)  # by its own `keep`
        return may_be_kept or lease.key.startswith(gathers.KEY_START)


def _is_unfinished(run: Run, lease: Lease) -> bool:
    return isinstance(run.results.get(lease), Failed | Released | Snoozed)


def _why_unmatched(leases: Sequence[Lease], given: Sequence[object], values: object) -> str | None:
    """Say why there is no telling which of a batch's values is whose. A guess could leak one."""
    if not isinstance(values, list | tuple):
        return (
            f"The batch handler returned {type(values).__name__}, "
            "not a list with one value for each message."
        )
    if len(values) != len(leases):
        return f"The batch handler returned {len(values)} values for {len(leases)} messages."
    is_as_given = len(given) == len(leases) and all(
        getattr(each, "_lease", None) is lease or each is lease.payload
        for each, lease in zip(given, leases, strict=True)
    )
    if not is_as_given and any(value is not None for value in values):
        return "The batch handler changed its list of messages, so its values have no sure order."
    return None


def _as_meant(error: BaseException, leases: list[Lease]) -> BaseException:
    """Return our own exception, if a TaskGroup or the cancelling of a task has disguised it."""
    ours = (Interrupted, WorkflowError)
    while isinstance(error, BaseExceptionGroup) and error.split(ours)[1] is None:
        error = error.exceptions[0]
    cause = leases[0].interruption
    if isinstance(error, asyncio.CancelledError) and cause in ("cancelled", "stopping"):
        return Interrupted(cause)
    return error
