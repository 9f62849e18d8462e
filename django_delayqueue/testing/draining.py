"""The worker's claim, run and ack, one handler call at a time and in the caller's thread."""

import contextvars
import math
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from asgiref.sync import async_to_sync
from django.db.models import Min, Q

from .. import cron
from ..core import clock, registry, validation
from ..core.decorators import async_twin
from ..exceptions import InvalidArgument
from ..execution.completion import store_endings
from ..lifecycle import limits
from ..lifecycle.attempts import Failed
from ..lifecycle.claim import claim_due, next_due
from ..lifecycle.events import announce
from ..lifecycle.lease import Lease
from ..queues import Queue
from ..storage.store import Store
from ..worker.jobs import Job
from ..worker.poller import QueuePoller
from ..worker.pools.base import Pool
from . import commits, travel

OWNER = "drain"

_NO_POOL = Pool[Job](1, lambda _: None, lambda: None)


def drain(
    *queues: Queue[Any] | str,
    until: datetime | clock.Duration | None = None,
    raise_errors: bool = True,
    max_messages: int = 10_000,
) -> int:
    """Run what is due in these queues, or in all, and return how many messages ran.

    With `until`, a time or a duration from now, also run what falls due by then, without sleeping.
    A handler's error is stored as the worker would store it, and then raised if `raise_errors`.
    """
    run = _Drain(_served(queues), raise_errors, validation.count(max_messages, "max_messages"))
    if until is None:
        run.while_due()
    elif isinstance(until, datetime):
        run.until(validation.moment_ms(until, "until"))
    else:
        run.until(clock.after(validation.duration_ms(until, "until")))
    return run.count


adrain = async_twin(drain)


def _served(asked: Sequence[Queue[Any] | str]) -> list[Queue[Any]]:
    served = registry.served()
    chosen = []
    for each in asked:
        if isinstance(each, Queue):
            found = [each] if each.handlers or each.schedules else []
        else:
            found = [queue for queue in served if queue.name == validation.name(each)]
        if not found:
            raise InvalidArgument(f"The queue {each!r} has no handler, so it cannot be drained.")
        chosen += found
    return list(dict.fromkeys(chosen)) or served


class _Drain:
    def __init__(self, queues: Sequence[Queue[Any]], raise_errors: bool, most: int) -> None:
        self.count = 0
        self._raise_errors = raise_errors
        self._most = most
        self._queues = queues
        self._lanes = [
            QueuePoller(Store.of(each), _NO_POOL, _NO_POOL) for each in queues if each.handlers
        ]
        for lane in self._lanes:
            lane.runner = commits.guarded(lane.runner)

    def while_due(self) -> int:
        """Return a time at which nothing more could be claimed."""
        while True:
            looked_at = clock.now_ms()
            if not sum(self._take_turn(lane) for lane in self._lanes):
                return looked_at

    def until(self, end: int) -> None:
        with travel.time_travel() as move_to:
            while True:
                next_tick = cron.refresh(self._queues)
                looked_at = self.while_due()
                times = [clock.to_ms(next_tick) if next_tick else None]
                times += [at for lane in self._lanes for at in _chances(lane, looked_at)]
                upcoming = [at for at in times if at is not None and at > looked_at]
                if not upcoming or min(upcoming) > end:
                    return
                move_to(min(upcoming))

    def _take_turn(self, lane: QueuePoller) -> bool:
        store, handler = lane.store, lane.runner.handler
        claimed = claim_due(
            store,
            next_due(store),
            lane.job_size,
            lease_ms=lane.lease_ms,
            owner=OWNER,
            where=handler.where,
        )
        with commits.running_callbacks():
            _announce(claimed.discarded)
            if claimed.claims:
                job = Job(lane, claimed.claims, math.inf, math.inf)
                run = async_to_sync(job.arun) if handler.is_async else job.run
                contextvars.copy_context().run(run, time.monotonic())
                limits.hand_back(store, claimed.claims)
                _announce(store_endings(store, claimed.claims, wait=True).stored)
        for claim in claimed.discarded + claimed.claims:
            self._review(claim)
        return bool(claimed.claims or claimed.discarded)

    def _review(self, claim: Lease) -> None:
        if isinstance(claim.ending, Failed):
            error = claim.ending.error
            # Ctrl-C and the test runner's own failures are never the handler's to keep.
            if self._raise_errors or not isinstance(error, Exception | SystemExit):
                raise error
        self.count += claim.started_at is not None
        if self.count > self._most:
            raise AssertionError(
                f"More than {self._most} messages ran, and the last was {claim!r}. Unless a "
                "handler retries or offers for ever, pass a higher max_messages."
            )


def _announce(claims: list[Lease]) -> None:
    for claim in claims:
        with commits.savepoints():
            announce([claim])


def _chances(lane: QueuePoller, after: int) -> list[int | None]:
    """The next times at which a claim may find something."""
    later = lane.store.rows.filter(lane.runner.handler.where or Q(), scheduledAt__gt=after)
    due = later.aggregate(first=Min("scheduledAt"))["first"]
    reopens = limits.next_expiry(lane.store) if lane.is_limited else None
    return [due and clock.to_ms(due), reopens]
