"""What every worker does now and then: pruning, repairs, and reports of what is stuck."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import chain

from django.db.models import Q

from ..campaigns.publishing import finish_stalled
from ..core import clock, conf, registry
from ..core.kinds import queue_name_of
from ..core.utils import grouped
from ..db.store import Store, by_table
from ..groups.repair import sweep
from ..lifecycle.leftovers import prune_leftovers
from ..lifecycle.prune import clear_expired, prune_history
from ..models import (
    DelayedMessage,
)
from ..steps.repair import sweep_workflows
from .log import REPORT_EVERY, logger
from .periodic import PeriodicTask, in_steps
from .poller import QueuePoller

# While it claims, a worker checks the planner's statistics this often, in seconds.
STATISTICS_EVERY = 0.5
# In a bloated table the check itself is slow, so it then rests this many times as long as it took.
REST_FACTOR = 30


def tasks(stores: Sequence[Store], pollers: Sequence[QueuePoller]) -> dict[str, PeriodicTask]:
    """Return the periodic tasks for these queues, each named by what it does."""
    databases = sorted({store.using for store in stores})
    # A polled queue has no worker of its own to prune its history.
    polled = [Store.of(q) for q in registry.kinds.values() if q.spec.keep_ms and not q.handlers]
    kept = [*stores, *[store for store in polled if store.using in databases]]
    keeps = [store.spec.keep_ms / 1000 for store in kept if store.spec.keep_ms]
    tables = {store.location for store in stores} | {(DelayedMessage, each) for each in databases}
    found: dict[str, PeriodicTask] = {
        "prune history": in_steps(lambda: prune_history(kept), every=max(min([*keeps, 60]), 2)),
        "clear expired messages": in_steps(
            lambda: chain.from_iterable(clear_expired(*table) for table in tables), every=5
        ),
        "finish stalled writes": in_steps(
            lambda: chain.from_iterable(map(finish_stalled, databases)), every=5
        ),
        "prune leftovers": in_steps(
            lambda: chain.from_iterable(map(prune_leftovers, databases)), every=3600
        ),
        "look for unreadable messages": lambda: _report_unreadable(stores),
    }
    if (interval := conf.options().SWEEP_INTERVAL) is not None:
        found["sweep blocked messages"] = in_steps(lambda: sweep(stores), every=interval)
        sample = partial(sweep_workflows, stores, whole=False)
        found["sweep workflows"] = in_steps(sample, every=interval)
    for table, sharing in grouped(pollers, lambda poller: poller.store.location).items():
        found[f"analyse {table}"] = _StatisticsCheck(sharing)
    for poller in pollers:
        found[f"look for locks on {poller.store.kind!r}"] = _LockCheck(poller)
    return found


def _report_unreadable(stores: Sequence[Store]) -> float:
    """Warn of messages in these queues that have a serializer which no handler here has."""
    for served in by_table(
        store for store in stores if store.shape.has_keys and store.queue.handlers
    ):
        names, kinds = {store.queue.name for store in served}, {store.kind for store in served}
        for kind in served[0].dialect.due_index.kinds():
            if kind not in kinds and queue_name_of(kind) in names:
                logger.warning("Leaving messages of kind %r alone: no handler here reads it.", kind)
    return 300


class _LockCheck:
    """Warns when a lock keeps work waiting. Claims pass over locks, and so meet no error.

    It runs once a lease, and costs a query only while something is due.
    """

    def __init__(self, poller: QueuePoller) -> None:
        self._poller = poller
        self._lease_ms = min(max(poller.lease_ms, 1000), 30_000)
        self._first_ids: set[object] = set()
        self._quiet_until = 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        if now >= self._quiet_until and (locked := self._find()):
            self._quiet_until = now + REPORT_EVERY
            text = "Passing over %s, which another transaction has kept locked for over %g s."
            logger.warning(text, locked, self._lease_ms / 1000)
        return self._lease_ms / 1000

    def _find(self) -> str | None:
        """Name what has been locked since the last check, if anything has."""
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


class _StatisticsCheck:
    """Keeps the planner from taking a full table for a nearly empty one.

    A queue is often analysed while it holds next to nothing. When a backlog arrives, every claim
    and ack would scan the table until autovacuum next comes by, which can take a minute. The check
    runs at the start and after claims, so that it costs an idle worker no query.
    """

    def __init__(self, pollers: Sequence[QueuePoller]) -> None:
        self._pollers = pollers
        self._last_claim: float | None = None

    def __call__(self) -> float:
        claimed_at, began = max(poller.claimed_at for poller in self._pollers), time.monotonic()
        if claimed_at != self._last_claim:
            self._last_claim, store = claimed_at, self._pollers[0].store
            if store.table.analyse_if_underestimated():
                logger.info("Analysed %s, which has filled up.", store.location)
        return max(STATISTICS_EVERY, REST_FACTOR * (time.monotonic() - began))
