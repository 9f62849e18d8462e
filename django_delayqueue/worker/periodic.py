"""The thread for periodic work, which must never hold up a claim or a renewal."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from django.db.models import Q

from ..core import clock
from ..core.utils import grouped
from .connections import ThreadConnections
from .deadlines import Deadlines
from .options import REPORT_EVERY, ErrorBackoff, logger
from .poller import QueuePoller

PeriodicTask = Callable[[], float]
"""Does a little work, and returns the seconds until it wants to run again: 0 if there is more."""

CLOSE_TIMEOUT = 3.0
# After a chunk in which nothing had to be done, the next is in no hurry.
IDLE_STEP_PAUSE = 0.05


def in_steps(start: Callable[[], Iterator[int]], every: float) -> PeriodicTask:
    """One chunk a run, so that a large backlog does not keep the other periodic tasks waiting."""
    steps: Iterator[int] | None = None

    def step() -> float:
        nonlocal steps
        current, steps = steps or start(), None
        if (count := next(current, None)) is None:
            return every
        steps = current
        return 0 if count else IDLE_STEP_PAUSE

    return step


class PeriodicRunner:
    def __init__(
        self, tasks: Mapping[str, PeriodicTask], last: Callable[[], None], deadlines: Deadlines
    ) -> None:
        """Each is named by what it does, for the log. `last` runs as the thread ends."""
        self._periodic = tasks
        self._last = last
        self._deadlines = deadlines
        self._due = dict.fromkeys(tasks, 0.0)
        self._backoffs = {name: ErrorBackoff(name) for name in tasks}
        self._closing = threading.Event()
        self._finishes = False
        self._thread = threading.Thread(
            target=self._run, name="delayqueue-periodic tasks", daemon=True
        )

    def start(self) -> None:
        """Each has had one run when this returns."""
        for name in self._periodic:
            self._do(name)
        self._thread.start()

    def close(self, *, finish: Callable[[], bool]) -> None:
        """For as long as `finish` says so, the tasks that are due get done first."""
        self._finishes = finish()
        self._closing.set()
        while self._thread.is_alive() and finish():
            self._thread.join(0.1)
        if self._thread.is_alive():
            self._thread.join(CLOSE_TIMEOUT)

    def _run(self) -> None:
        connections = ThreadConnections(self._deadlines)
        while True:
            name = min(self._due, key=self._due.__getitem__)
            is_closing = self._closing.wait(self._due[name] - time.monotonic())
            connections.after_queries()  # a connection may have gone stale during the wait
            if is_closing:
                break
            self._do(name)
            connections.after_queries()
        for name in self._periodic if self._finishes else ():
            while self._due[name] <= time.monotonic() and self._do(name) == 0:
                pass
        self._last()
        connections.close()

    def _do(self, name: str) -> float:
        try:
            pause = self._periodic[name]()
            self._backoffs[name].ended()
        except Exception as error:
            pause = self._backoffs[name].failed(error)
        self._due[name] = time.monotonic() + pause
        return pause


# JOINED Saying so when a lock keeps work waiting. Claims pass over locks, and so meet no error.


def lock_reports(pollers: Sequence[QueuePoller]) -> dict[str, PeriodicTask]:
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


# JOINED Keeping the planner from taking a full table for a nearly empty one.  A queue is often
# JOINED analysed while it holds next to nothing. When a backlog arrives, every claim and ack
# JOINED would scan the table until autovacuum next comes by, which can take a minute.

CHECK_EVERY = 0.5
# In a bloated table the check itself is slow, so it then rests this many times as long as it took.
REST_FACTOR = 30


def statistics_updates(pollers: Sequence[QueuePoller]) -> dict[str, PeriodicTask]:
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
