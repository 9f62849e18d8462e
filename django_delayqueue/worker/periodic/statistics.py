"""Keeping the planner from taking a full table for a nearly empty one.

A queue is often analysed while it holds next to nothing. When a backlog arrives, every claim and
ack would scan the table until autovacuum next comes by, which can take a minute.
"""

import time
from collections.abc import Sequence

from ...core.iterables import grouped
from ..log import logger
from ..poller import QueuePoller
from .runner import PeriodicTask

CHECK_EVERY = 0.5
# In a bloated table the check itself is slow, so it then rests this many times as long as it took.
REST_FACTOR = 30


def tasks(pollers: Sequence[QueuePoller]) -> dict[str, PeriodicTask]:
    tables = grouped(pollers, lambda poller: poller.store.place)
    return {f"analyse {place}": _Check(sharing) for place, sharing in tables.items()}


class _Check:
    """Runs at the start and after claims, so that it costs an idle worker no query."""

    def __init__(self, pollers: Sequence[QueuePoller]) -> None:
        self._pollers = pollers
        self._last_turn: float | None = None

    def __call__(self) -> float:
        turn, began = max(poller.turn for poller in self._pollers), time.monotonic()
        if turn != self._last_turn:
            self._last_turn, store = turn, self._pollers[0].store
            if store.table.analyse_if_underestimated():
                logger.info("Analysed %s, which has filled up.", store.place)
        return max(CHECK_EVERY, REST_FACTOR * (time.monotonic() - began))
