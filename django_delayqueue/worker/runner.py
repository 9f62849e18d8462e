"""Calling a handler, under its queue's delivery guarantee."""

import asyncio
import inspect
import time
from collections.abc import Sequence
from typing import Any

from asgiref.sync import sync_to_async
from django.db import Error, transaction

from .. import clock, dialects, signals
from ..envelope import Envelope
from ..exceptions import ConfigurationError, HandlerTimeout, InvalidPayload
from ..operations import endings, running
from ..operations.announcing import announce
from ..operations.claim import Claim
from ..operations.store import Store
from ..retry import Fail
from ..validation import duration_ms
from .acking import store_endings
from .jobs import Job
from .log import logger

Messages = list[Envelope[Any]]


def runner_for(store: Store) -> "Runner":
    guarantees = {"at-least-once": Runner, "exactly-once": ExactlyOnce, "at-most-once": AtMostOnce}
    return guarantees[store.queue.delivery](store)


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

    def run(self, job: Job) -> None:
        messages = self._open(job.claims)
        if messages and not self._attempt(job, messages):
            for message in self._singly(job, messages):
                self._attempt(job, [message])

    async def arun(self, job: Job) -> None:
        if self.may_repeat and all(claim.data is not None for claim in job.claims):
            messages = self._open(job.claims)
        else:  # it needs the database
            messages = await sync_to_async(self._open)(job.claims)
        if messages and not await self._aattempt(job, messages):
            for message in self._singly(job, messages):
                await self._aattempt(job, [message])

    def failure(self, claim: Claim, error: BaseException) -> endings.Ending:
        return endings.raised(claim, error)

    def _open(self, claims: Sequence[Claim]) -> Messages:
        messages = []
        for claim in claims:
            try:
                if claim.expires_at is not None and claim.expires_at <= clock.now_ms():
                    claim.ending = endings.EXPIRED
                elif message := claim.open():
                    messages.append(message)
            except InvalidPayload as error:
                claim.ending = endings.fatal(error)
            except Error as error:
                logger.warning("Could not fetch the payload of %r: %s", claim, error)
                claim.ending = endings.UNSTARTED
        return messages

    def _singly(self, job: Job, messages: Messages) -> Messages:
        """The messages of a failed batch, to run one by one so that the bad one fails alone."""
        if len(messages) == 1 or not self.may_repeat:
            return []
        again = []
        for message in messages:
            claim = message._claim
            if claim.ending is not None and running.own_change(claim) is None:
                claim.ending = endings.SUSPECTED if job.timed_out else None
                again.append(message)
        return [] if job.timed_out else again

    def _attempt(self, job: Job, messages: Messages) -> bool:
        claims = self._begin(job, messages)
        if signals.message_started.receivers:
            for message in messages:
                signals.message_started.send_robust(self.queue, message=message)
        token = running.current.set(claims)
        try:
            if self.queue.timeout_of:
                self._choose_timeout(job, messages)
            self._call(job, messages)
        except BaseException as error:  # sys.exit() in a handler is a failure like any other
            return self._failed(claims, error)
        finally:
            running.current.reset(token)
            job.attempting = []
        return True

    async def _aattempt(self, job: Job, messages: Messages) -> bool:
        claims = self._begin(job, messages)
        if signals.message_started.receivers:
            for message in messages:
                await signals.message_started.asend_robust(self.queue, message=message)
        token = running.current.set(claims)
        limit = asyncio.timeout(None)
        try:
            async with limit:
                if self.queue.timeout_of:
                    self._choose_timeout(job, messages)
                if job.timeout_ms:
                    limit.reschedule(asyncio.get_running_loop().time() + job.timeout_ms / 1000)
                result = await self.handler.function(self._argument(messages))
            self._returned(job, result)
        except BaseException as error:
            if limit.expired():
                error = HandlerTimeout(job.timeout_ms).with_traceback(error.__traceback__)
            return self._failed(claims, error)
        finally:
            running.current.reset(token)
            job.attempting = []
        return True

    def _begin(self, job: Job, messages: Messages) -> list[Claim]:
        claims, now = [message._claim for message in messages], clock.now_ms()
        for claim in claims:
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
                claim.ending = endings.SUCCEEDED
            return
        if inspect.isawaitable(result):
            raise Fail(f"{self.handler} returned an awaitable. Declare it with `async def`.")
        one_each = self.handler.batch and isinstance(result, list) and len(result) == len(claims)
        for index, claim in enumerate(claims):
            claim.ending = self._success(claim, result[index] if one_each else result)

    def _success(self, claim: Claim, result: Any) -> endings.Succeeded:
        try:
            return (
                endings.returned(result)
                if self.queue.keep_ms != 0 and self._is_keyed
                else endings.Succeeded(result)
            )
        except InvalidPayload as error:
            # The work is done, and a retry would only do it again.
            logger.error("Message %r succeeded, but its result is not kept. %s", claim, error)
            return endings.Succeeded(result)

    def _failed(self, claims: Sequence[Claim], error: BaseException) -> bool:
        for claim in claims:
            claim.ending = self.failure(claim, error)
        return False


class AtMostOnce(Runner):
    """The row is deleted just before the handler starts, and history is written from a copy."""

    may_repeat = False

    def __init__(self, store: Store) -> None:
        super().__init__(store.require_keys())

    def failure(self, claim: Claim, error: BaseException) -> endings.Ending:
        return endings.fatal(error)

    def _open(self, claims: Sequence[Claim]) -> Messages:
        messages = super()._open(claims)
        store, opened = self.store, [message._claim for message in messages]
        try:
            rows = store.run(lambda: store.rows.in_bulk([claim.id for claim in opened]))
            deleted = store.run(lambda: store.table.delete(store.kind, opened))
        except Error as error:
            logger.warning("Could not finish %r ahead of their handler: %s", opened, error)
            rows, deleted = {}, set()
        for claim in opened:
            if claim.id in deleted:
                running.OwnChange(claim, row=rows[claim.id])
            else:
                claim.ending = endings.UNSTARTED
        return [message for message in messages if message._claim.id in deleted]


class _LeaseLost(Exception):
    def __init__(self, claims: list[Claim]) -> None:
        self.claims = claims


class ExactlyOnce(Runner):
    """The handler's writes and the fenced ack commit together, or neither does."""

    def _call(self, job: Job, messages: Messages) -> None:
        claims, table = job.attempting, self.store.table
        committed: list[bool] = []
        in_handler = False
        try:
            with transaction.atomic(self.store.using), table.transaction():
                table.connection.on_commit(lambda: committed.append(True))
                job.began, in_handler = time.monotonic(), True
                super()._call(job, messages)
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
                self._end(claims, endings.UNSTARTED)
                return
        job.attempting = []
        announce(acks.stored)
        self._end(claims, None)

    def _failed(self, claims: Sequence[Claim], error: BaseException) -> bool:
        if not isinstance(error, _LeaseLost):
            return super()._failed(claims, error)
        self._end(claims, endings.UNSTARTED)
        self._end(error.claims, None)
        return True

    def _end(self, claims: Sequence[Claim], ending: endings.Ending | None) -> None:
        for claim in claims:
            claim.ending = ending
