"""Looking up a message by its key, and waiting for something to turn up in the database."""

from __future__ import annotations

import asyncio
import json
import math
import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from asgiref.sync import sync_to_async
from django.db import Error

from .. import db
from .._compat import blocks_from_testcase
from ..core import clock, conf, encryption, validation
from ..core.clock import Duration
from ..db import app_models, in_transaction
from ..db.store import Store
from ..db.transactions import logger
from ..exceptions import ConfigurationError, WaitInTransaction
from ..offers import Progress, Result
from . import keys

if TYPE_CHECKING:
    from ..models import AbstractDelayedMessage


R = TypeVar("R")

FIRST_PAUSE = 0.005


def read(store: Store, key: str) -> AbstractDelayedMessage | None:
    return store.run(store.with_key(key).first)


def has(store: Store, key: str) -> bool:
    return bool(store.run(partial(keys.find, store.require_keys(), [validation.key(key)])))


def progress(store: Store, key: str) -> Progress | None:
    stored = store.run(store.with_key(key).values_list("progress", flat=True).first)
    return None if stored is None else Progress(stored["done"], stored["total"])


class Wait(Generic[R]):
    """Calls `look` again and again, with growing pauses, until `is_over` or the time is up."""

    def __init__(self, store: Store, wait: Duration | None) -> None:
        self.store = store
        self.wait_ms = None if wait is None else validation.duration_ms(wait, "wait")
        self._ends = time.monotonic() + (math.inf if self.wait_ms is None else self.wait_ms / 1000)
        self.next_due: int | None = None
        """When the last look expects there to be something."""

    def look(self) -> R:
        raise NotImplementedError

    def is_over(self, found: R) -> bool:
        return bool(found)

    def run(self) -> R:
        pauses = self._pauses()
        while not self.is_over(found := self._look()) and (pause := next(pauses, None)):
            time.sleep(pause)
        return found

    async def arun(self) -> R:
        # It sleeps on the event loop, because the ORM's one thread serves everybody.
        pauses, look = self._pauses(), sync_to_async(self._look)
        while not self.is_over(found := await look()) and (pause := next(pauses, None)):
            await asyncio.sleep(pause)
        return found

    def _look(self) -> R:
        if self.wait_ms != 0 and not all(blocks_from_testcase(self.store.connection)):
            raise WaitInTransaction(
                "Waiting inside atomic() would hold its locks and hide its writes for the whole "
                "wait. Wait outside the transaction, or pass wait=0."
            )
        while True:
            try:
                return self.look()
            except Error as error:
                # `look` has already backed off. A wait rides out an outage until its own end.
                connection = self.store.connection
                passing = db.server(connection).is_transient(error)
                if not passing or in_transaction(connection) or time.monotonic() >= self._ends:
                    raise
                logger.warning("Could not read %s, and will try again: %s", self.store.queue, error)
                time.sleep(conf.options().POLL_INTERVAL)

    def _pauses(self) -> Iterator[float]:
        """Seconds to sleep between looks, growing, until the time is up."""
        left = float("inf") if self.wait_ms is None else self.wait_ms / 1000
        longest = FIRST_PAUSE
        while left > 0:
            pause, before = min(longest, left), time.monotonic()
            if self.next_due is not None:
                pause = min(pause, max(self.next_due - clock.now_ms(), 1) / 1000)
            yield pause
            left -= max(time.monotonic() - before, pause)  # a test may have frozen the clock
            longest = min(longest * 2, conf.options().POLL_INTERVAL)


class _Ending(NamedTuple):
    """The columns of an archived message that make a `Result`."""

    outcome: Any
    result: str | None
    lastError: str | None
    errorSummary: str | None
    attemptCount: int
    finishedAt: int


class ResultWait(Wait[Result | None]):
    """Waits until a key is no longer live, and gives its newest outcome."""

    def __init__(self, store: Store, key: str, wait: Duration | None) -> None:
        if store.spec.keep_ms == 0:
            raise ConfigurationError(
                f"{store.queue} keeps no results. Declare it with `keep`, such as keep=3600."
            )
        super().__init__(store.require_keys(), wait)
        self.key = validation.key(key)
        self._is_live = False

    def is_over(self, found: Result | None) -> bool:
        return not self._is_live

    def look(self) -> Result | None:
        store = self.store
        # In this order, so that a message that finishes in between is not missed.
        self._is_live = has(store, self.key)
        unrecorded_until = 0 if self._is_live else self._at_most_once_lease()
        self._is_live |= unrecorded_until > clock.now_ms()
        row = None if self._is_live else store.run(self._newest)
        keep_ms = store.spec.keep_ms
        # A dead letter outlives `keep`, and would pass for the newest once a success is pruned.
        if row is None or (keep_ms and clock.after(-keep_ms) > row.finishedAt):
            return None
        if unrecorded_until > row.finishedAt:  # a later run was lost in a crash
            return None
        return Result(
            self.key,
            row.outcome,
            json.loads(encryption.decrypt(row.result) or "null"),
            encryption.decrypt(row.lastError) if row.outcome == "failed" else None,
            row.attemptCount,
            clock.to_datetime(row.finishedAt),
            row.errorSummary if row.outcome == "succeeded" else None,
        )

    def _newest(self) -> _Ending | None:
        archive = self.store.related_sql(app_models.ArchivedMessage)
        found = archive.newest(_Ending._fields, pKind=self.store.kind, pKey=self.key)
        return None if found is None else _Ending._make(found)

    def _at_most_once_lease(self) -> int:
        """When the lease of a run ends that has left the queue and has no outcome yet, or 0."""
        store = self.store
        if store.spec.delivery != "at-most-once":
            return 0
        leases = store.related_sql(app_models.KeyLease)
        found = store.run(lambda: leases.find(["expiresAt"], "pKey", [self.key], pKind=store.kind))
        return max([ends for (ends,) in found], default=0)
