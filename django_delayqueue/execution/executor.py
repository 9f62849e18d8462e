"""Calling a handler, and telling what its run amounts to."""

import asyncio
import contextvars
import inspect
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from asgiref.sync import SyncToAsync, sync_to_async
from django.db import Error

from .. import signals
from ..core import clock
from ..core.validation import duration_ms
from ..envelope import Envelope
from ..exceptions import ConfigurationError, HandlerTimeout, InvalidPayload
from ..lifecycle import attempts, handler_context
from ..lifecycle.lease import Lease
from ..retry import Fail
from ..storage.store import Store, app_model
from ..worker.jobs import Job
from ..worker.log import logger
from .async_subprocesses import KilledIfCancelled

Messages = list[Envelope[Any]]

_SYNC_CALL = SyncToAsync.__call__.__code__


class Runner:
    """At least once: run the handler, and leave an ending on each claim for the settler."""

    may_repeat = True

    def __init__(self, store: Store) -> None:
        if len(store.queue.handlers) != 1:
            count = len(store.queue.handlers) or "no"
            raise ConfigurationError(f"{store.queue} has {count} handlers, and needs just one.")
        self.store = store
        self.queue = store.queue
        self._is_keyed = store.is_keyed
        self.handler = store.queue.handlers[0]
        if store.model is not app_model("DelayedMessage"):
            handler_context.watch_deletions(store.model)

    def run(self, job: Job) -> None:
        messages = self._open(job.claims)
        clean = contextvars.copy_context()
        if messages and not self._attempt(job, messages):
            for message in self._singly(job, messages):
                clean.copy().run(self._attempt, job, [message])

    async def arun(self, job: Job) -> None:
        if self.may_repeat and all(claim.data is not None for claim in job.claims):
            messages = self._open(job.claims)
        else:  # it needs the database
            messages = await sync_to_async(self._open)(job.claims)
        clean = contextvars.copy_context()
        if messages and not await self._aattempt(job, messages):
            for message in self._singly(job, messages):
                await asyncio.create_task(self._aattempt(job, [message]), context=clean.copy())

    def failure(self, claim: Lease, error: BaseException) -> attempts.AttemptResult:
        return attempts.raised(claim, error)

    def _open(self, claims: Sequence[Lease]) -> Messages:
        messages = []
        for claim in claims:
            try:
                if claim.has_expired():
                    claim.ending = attempts.EXPIRED
                elif message := claim.open():
                    messages.append(message)
            except InvalidPayload as error:
                claim.ending = attempts.fatal(error)
            except Error as error:
                logger.warning("Could not fetch the payload of %r: %s", claim, error)
                claim.ending = attempts.RELEASED
        return messages

    def _singly(self, job: Job, messages: Messages) -> Iterator[Envelope[Any]]:
        """The messages of a failed batch, to run one by one so that the bad one fails alone."""
        if len(messages) == 1 or not self.may_repeat:
            return
        again = []
        for message in messages:
            claim = message._claim
            # `Retry` asks for the whole batch later, and not for each of its messages now.
            if claim.ending is None or isinstance(claim.ending, attempts.Snoozed):
                continue
            if handler_context.own_change(claim) is None:
                claim.ending = attempts.SUSPECTED if job.timed_out else None
                again.append(message)
        for message in again:
            if job.timed_out or job.is_abandoned:  # the worker gives the rest back
                return
            if message._claim.has_expired():
                message._claim.ending = attempts.EXPIRED
            else:
                yield message

    def _attempt(self, job: Job, messages: Messages) -> bool:
        claims = self._begin(job, messages)
        if signals.message_started.receivers:
            for message in messages:
                signals.message_started.send_robust(self.queue, message=message)
        token = handler_context.current.set(claims)
        try:
            if self.queue.timeout_of:
                self._choose_timeout(job, messages)
            self._call(job, messages)
        except BaseException as error:  # sys.exit() in a handler is a failure like any other
            return self._failed(claims, error)
        finally:
            handler_context.current.reset(token)
            job.attempting = []
        return True

    async def _aattempt(self, job: Job, messages: Messages) -> bool:
        claims = self._begin(job, messages)
        if signals.message_started.receivers:
            for message in messages:
                await signals.message_started.asend_robust(self.queue, message=message)
        token = handler_context.current.set(claims)
        limit = asyncio.timeout(None)
        try:
            async with limit:
                if self.queue.timeout_of:
                    self._choose_timeout(job, messages)
                if job.timeout_ms:
                    limit.reschedule(asyncio.get_running_loop().time() + job.timeout_ms / 1000)
                with KilledIfCancelled():
                    result = await self.handler.function(self._argument(messages))
            self._returned(job, result)
        except BaseException as error:
            if limit.expired():
                await _outwait_its_query(error)
                error = HandlerTimeout(job.timeout_ms).with_traceback(error.__traceback__)
            return self._failed(claims, error)
        finally:
            handler_context.current.reset(token)
            job.attempting = []
        return True

    def _begin(self, job: Job, messages: Messages) -> list[Lease]:
        claims, now = [message._claim for message in messages], clock.now_ms()
        for claim in claims:
            claim.attempt += claim.started_at is not None  # it is run again, out of its batch
            claim.started_at = now
        job.began, job.attempting = time.monotonic(), claims
        return claims

    def _argument(self, messages: Messages) -> Any:
        given = messages if self._is_keyed else [message.payload for message in messages]
        return given if self.handler.batch else given[0]

    def _choose_timeout(self, job: Job, messages: Messages) -> None:
        assert self.queue.timeout_of is not None
        chosen = [self.queue.timeout_of(message) for message in messages]
        if None in chosen:
            job.timeout_ms = None
        else:
            job.timeout_ms = max(duration_ms(each, "timeout", positive=True) for each in chosen)

    def _call(self, job: Job, messages: Messages) -> None:
        self._returned(job, self.handler.function(self._argument(messages)))

    def _returned(self, job: Job, result: Any) -> None:
        claims = job.attempting
        if job.timed_out is not None:
            raise job.timed_out
        if result is None:
            for claim in claims:
                claim.ending = attempts.SUCCEEDED
            return
        if inspect.isawaitable(result):
            raise Fail(f"{self.handler} returned an awaitable. Declare it with `async def`.")
        one_each = self.handler.batch and isinstance(result, list) and len(result) == len(claims)
        for index, claim in enumerate(claims):
            claim.ending = self._success(claim, result[index] if one_each else result)

    def _success(self, claim: Lease, result: Any) -> attempts.Succeeded:
        try:
            return (
                attempts.returned(result)
                if self.queue.keep_ms != 0 and self._is_keyed
                else attempts.Succeeded(result)
            )
        except InvalidPayload as error:
            # The work is done, and a retry would only do it again.
            logger.error("Message %r succeeded, but its result is not kept. %s", claim, error)
            return attempts.Succeeded(result)

    def _failed(self, claims: Sequence[Lease], error: BaseException) -> bool:
        for claim in claims:
            claim.ending = self.failure(claim, error)
        return False


async def _outwait_its_query(error: BaseException | None) -> None:
    """Cancelling ends no call on the ORM's one thread. If that call hangs, the watchdog acts."""
    while error is not None:
        if any(frame.f_code is _SYNC_CALL for frame, _ in traceback.walk_tb(error.__traceback__)):
            with suppress(asyncio.CancelledError):
                await sync_to_async(lambda: None)()
            return
        error = error.__context__
