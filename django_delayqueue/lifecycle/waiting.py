"""Blocking until something turns up in the database."""

import asyncio
import math
import time
from collections.abc import Iterator
from typing import Generic, TypeVar

from asgiref.sync import sync_to_async
from django.db import Error

from .. import dialects
from .._compat import blocks_from_testcase
from ..core import clock, conf, validation
from ..dialects import in_transaction
from ..exceptions import WaitInTransaction
from ..storage.store import Store
from ..storage.transactions import logger

R = TypeVar("R")

FIRST_PAUSE = 0.005


class Wait(Generic[R]):
    def __init__(self, store: Store, wait: clock.Duration | None) -> None:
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
                passing = dialects.server(connection).is_transient(error)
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
