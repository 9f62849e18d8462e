"""Saying so when a lock keeps work waiting. Claims pass over locks, and so meet no error."""

import time
from collections.abc import Sequence
from typing import Any

from django.db.models import Q

from ...core import clock
from ..backoff import REPORT_EVERY
from ..log import logger
from ..poller import QueuePoller
from .runner import PeriodicTask


def tasks(pollers: Sequence[QueuePoller]) -> dict[str, PeriodicTask]:
    return {f"look for locks on {poller.store.kind!r}": _LockCheck(poller) for poller in pollers}


class _LockCheck:
    """Runs once a lease, and costs a query only while something is due."""

    def __init__(self, poller: QueuePoller) -> None:
        self._poller = poller
        self._lease_ms = min(max(poller.lease_ms, 1000), 30_000)
        self._first_ids: set[Any] = set()
        self._quiet_until = 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        if now >= self._quiet_until and (locked := self._find()):
            self._quiet_until = now + REPORT_EVERY
            text = "Passing over %s, which another transaction has kept locked for over %g s."
            logger.warning(text, locked, self._lease_ms / 1000)
        return self._lease_ms / 1000

    def _find(self) -> str | None:
        poller, store = self._poller, self._poller.store
        if poller.locked_out_for > self._lease_ms / 1000:
            return f"the limits of {store.queue.name!r}"
        now_ms = clock.now_ms()
        due = store.rows.filter(poller.executor.handler.where or Q(), scheduledAt__lte=now_ms)
        firsts = [
            first
            for front in poller.next_due
            if front.due_at <= now_ms
            for first in store.table.refs(
                due.filter(priority=front.priority).order_by("scheduledAt")[:1]
            )
        ]
        stuck = [first for first in firsts if first.id in self._first_ids]
        self._first_ids = {first.id for first in firsts}
        free = store.table.lock(store.kind, stuck, wait=False)
        keys = [first.key for first in stuck if first.id not in free]
        return f"the message {keys[0]!r} of {store.queue.name!r}" if keys else None
