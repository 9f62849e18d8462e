"""Live metrics: counted in memory, and added to the table as often as the heartbeat."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from django.db import Error, connections
from django.db.models import Q

from .. import db
from ..core import clock, conf, registry
from ..core.activity import Activity, Histogram
from ..core.utils import grouped
from ..db import NextDue
from ..db.store import Store, by_table
from ..db.upserts import upsert
from ..lifecycle import finish
from ..lifecycle.exits import (
    AwaitsKey,
    Exit,
    Exits,
    Expired,
    Failed,
    Removal,
    Snoozed,
    Succeeded,
    Suspended,
)
from ..lifecycle.lease import Lease
from ..models.metrics import ALL_TIME, HOUR, MINUTE, MOST_COUNTED, QueueMetric
from ..models.state import HEARTBEAT_SECONDS
from .periodic import PeriodicTask
from .poller import QueuePoller

# After a sample, this many times as long as it took has to pass before the next.
REST_FACTOR = 200
# But counting a short queue is no reason to skip a sample.
FREE_SECONDS = 0.05
# A stopping worker tries for this many seconds, with these pauses, to store its last counts.
LAST_WAIT, LOCKED_PAUSE = 2.0, 0.02
# Durations wait until there are this many, since a histogram of one costs about as much.
MOST_UNSORTED = 1000

_OUTCOMES: dict[type | Removal, str] = {
    Succeeded: "succeeded",
    Snoozed: "postponed",
    AwaitsKey: "postponed",
    Suspended: "postponed",
    Expired: "expired",
    Removal.MOVED: "succeeded",
    Removal.RETRIED: "retried",
}
_KEY = ("period", "startsAt", "queue")
_VALUES = [f.name for f in QueueMetric._meta.concrete_fields if f.name not in ("id", *_KEY)]

ByQueue = dict[str, Activity]


class LiveMetrics:
    """A worker's meter, with a writer for each database. With METRICS off, it does nothing."""

    def __init__(self, pollers: Sequence[QueuePoller]) -> None:
        counted = pollers if conf.options().METRICS else []
        self.meter = Meter(counted)
        databases = grouped([poller.store for poller in counted], lambda store: store.using)
        self._writers = {
            using: MetricsWriter(self.meter, stores) for using, stores in databases.items()
        }

    def tasks(self) -> dict[str, PeriodicTask]:
        return {f"store metrics in {using!r}": each.store for using, each in self._writers.items()}

    def start(self) -> None:
        if self._writers:
            finish.observers.append(self.meter.count)

    def store_last(self) -> None:
        for writer in self._writers.values():
            with suppress(Error):  # the counts of the last few seconds are lost
                writer.store_last()

    def close(self) -> None:
        with suppress(ValueError):
            finish.observers.remove(self.meter.count)


class Meter:
    """Counts what becomes of messages, a whole batch at a time, so each costs very little.

    The worker's threads share it.
    """

    def __init__(self, pollers: Sequence[QueuePoller]) -> None:
        self._lock = threading.Lock()
        self._unstored: dict[str, ByQueue] = {}
        self._lateness: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
        self._outcomes: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        """Both by database and queue, for the exits that `_unstored` does not yet include."""
        self._stores = [poller.store for poller in pollers]
        self._run_times: dict[str, list[float]] = {}
        for poller in pollers:
            poller.pace.run_times = self._run_times[poller.store.kind] = []

    def count(self, store: Store, exits: Exits) -> None:
        """Count a batch of exits that has been committed."""
        # A worker also clears and polls temporary queues, each of which would get its own rows.
        if not registry.is_settled(store.kind) and store not in self._stores:
            return
        if set(map(type, exits.values())) == {Succeeded}:
            outcomes, counted = {"succeeded": len(exits)}, list(exits)
        else:
            named = {row: name for row, exit in exits.items() if (name := _outcome(exit))}
            outcomes, counted = Counter(named.values()), list(named)
        if not counted:
            return
        lateness = [
            row.started_at - row.row.scheduledAt
            for row in counted
            if type(row) is Lease and row.started_at is not None
        ]
        key = store.using, store.queue.name
        with self._lock:
            self._outcomes[key].update(outcomes)
            self._lateness[key] += lateness
            is_full = len(self._lateness[key]) >= MOST_UNSORTED
        if is_full:
            self._sum_up()

    def add(self, using: str, more: ByQueue) -> None:
        with self._lock:
            unstored = self._unstored.setdefault(using, {})
            for name, activity in more.items():
                unstored[name] = unstored[name] + activity if name in unstored else activity

    def take(self, using: str) -> ByQueue:
        """Return the counts for one database, and start them again from nothing."""
        self._sum_up()
        with self._lock:
            return self._unstored.pop(using, {})

    def _sum_up(self) -> None:
        """Move what has been counted to `_unstored`, with its durations sorted into histograms."""
        with self._lock:
            outcomes, self._outcomes = self._outcomes, defaultdict(Counter)
            lateness, self._lateness = self._lateness, defaultdict(list)
        for (using, name), counts in outcomes.items():
            late = Histogram.of(lateness[using, name], per_second=1000)
            self.add(using, {name: Activity(**counts, lateness=late, run_time=Histogram())})
        for store in self._stores:
            if self._run_times[store.kind] and (times := self._take_run_times(store.kind)):
                self.add(store.using, {store.queue.name: Activity(run_time=Histogram.of(times))})

    def _take_run_times(self, kind: str) -> list[float]:
        with self._lock:
            times = self._run_times.get(kind, [])
            taken = times[:]
            del times[: len(taken)]  # not `clear`, since handlers' threads append without the lock
        return taken


def _outcome(exit: Exit) -> str | None:
    if isinstance(exit, Failed):
        return "failed" if exit.delay_ms is None else "retried"
    return _OUTCOMES.get(exit if isinstance(exit, Removal) else type(exit))


class MetricsWriter:
    """Adds a worker's counts to the rows that all workers of one database share.

    It writes nothing for a queue that stays idle and empty.
    """

    def __init__(self, meter: Meter, stores: Sequence[Store]) -> None:
        self._meter, self._using = meter, stores[0].using
        self._sampler = BacklogSampler(stores)
        self._rows = QueueMetric.objects.using(self._using)
        self._with_total: set[str] = set()
        """The queues whose row for all time is known to exist."""
        self._with_backlog: set[str] | None = None
        """The queues whose last sample was not zero."""

    def store(self) -> float:
        """Store the counts so far, as a periodic task."""
        self._store(self._sampler.sample())
        return HEARTBEAT_SECONDS

    def store_last(self) -> None:
        """Store what is left. Workers tend to stop together, so wait a little for the others."""
        deadline = time.monotonic() + LAST_WAIT
        while self._store({}) and time.monotonic() < deadline:
            time.sleep(LOCKED_PAUSE)
        self._store(self._sampler.sample(is_last=True))

    def _store(self, samples: Mapping[str, int]) -> bool:
        """Store the counts and these backlogs. Return whether some counts have to wait."""
        if self._with_backlog is None:  # perhaps left by a worker that has stopped
            behind = self._rows.filter(period=ALL_TIME, backlog__gt=0)
            self._with_backlog = set(behind.values_list("queue", flat=True))
        unstored = self._meter.take(self._using)
        changed = {name for name in samples if samples[name] or name in self._with_backlog}
        try:
            for name in self._add(changed | unstored.keys(), unstored, samples):
                unstored.pop(name, None)
                if samples.get(name):
                    self._with_backlog.add(name)
                elif name in samples:
                    self._with_backlog.discard(name)
        finally:
            self._meter.add(self._using, unstored)
        return bool(unstored)

    def _add(self, names: set[str], activity: ByQueue, samples: Mapping[str, int]) -> set[str]:
        """Return the queues that were stored, which are those that no other worker is storing.

        The row for all time is the lock on a queue's other rows, and nobody waits for it.
        """
        if not names:
            return names
        self._create_totals(names - self._with_total)
        totals = self._rows.filter(period=ALL_TIME, queue__in=names)
        with db.of(connections[self._using], QueueMetric).table.transaction():
            locked = {row.queue: row for row in totals.select_for_update(skip_locked=True)}
            now = clock.now_ms()
            rows = [
                row for period in (MINUTE, HOUR) for row in self._current(period, set(locked), now)
            ]
            rows += locked.values()  # last, because the others need the sample before this one
            for row in rows:
                more, backlog = activity.get(row.queue, Activity()), samples.get(row.queue)
                if backlog is not None:
                    more = replace(more, growth=backlog - (locked[row.queue].backlog or 0))
                    row.note_backlog(backlog, now)
                row.add(more)
            upsert(self._rows, rows, ["id"], _VALUES)
        self._with_total = (self._with_total - names) | locked.keys()
        return set(locked)

    def _create_totals(self, names: set[str]) -> None:
        if names:
            found = self._rows.filter(period=ALL_TIME, queue__in=names)
            missing = sorted(names.difference(found.values_list("queue", flat=True)))
            rows = [QueueMetric(period=ALL_TIME, startsAt=0, queue=name) for name in missing]
            self._rows.bulk_create(rows, ignore_conflicts=True)

    def _current(self, period: int, names: set[str], now: int) -> list[QueueMetric]:
        key = {"period": period, "startsAt": now - now % (period * 1000)}
        found = {row.queue: row for row in self._rows.filter(**key, queue__in=names)}
        return [found.get(name) or QueueMetric(**key, queue=name) for name in sorted(names)]


class BacklogSampler:
    """Counts the messages that wait to run in one database's queues.

    Empty queues cost one query for each table.
    """

    def __init__(self, stores: Sequence[Store]) -> None:
        self._tables = by_table(stores)
        self._rest_until = 0.0
        self._behind: set[str] = set()
        """The queues whose last sample was not zero."""

    def sample(self, *, is_last: bool = False) -> dict[str, int]:
        """Return the backlog by queue name. While it rests, it leaves out those that had one."""
        is_resting = time.monotonic() < self._rest_until and not is_last
        skipped, backlogs = self._behind if is_resting else set(), dict[str, int]()
        for stores in self._tables:
            stores[0].connection.ensure_connection()
            peek = stores[0].dialect.due_index.peek([store.kind for store in stores])
            began = time.monotonic()
            for store in stores:
                if (name := store.queue.name) not in skipped:
                    counts = [_count(store, front) for front in peek.next_due[store.kind]]
                    backlogs[name] = backlogs.get(name, 0) + sum(counts)
            took = time.monotonic() - began - FREE_SECONDS
            self._rest_until = max(self._rest_until, began + REST_FACTOR * took)
        self._behind = skipped | {name for name, backlog in backlogs.items() if backlog}
        return backlogs


def _count(store: Store, front: NextDue) -> int:
    now = clock.now_ms()
    ranges = [Q(scheduledAt__range=(front.due_at, now))] if front.due_at <= now else []
    # Messages that wait for their group's turn are behind too. A debounce means them to wait.
    if store.spec.groups is not None and store.spec.groups.debounce is None:
        ranges.append(Q(scheduledAt=clock.BLOCKED, waitsFor__isnull=True))
    level = store.rows.filter(priority=front.priority).order_by("scheduledAt").values("scheduledAt")
    return sum(level.filter(each)[:MOST_COUNTED].count() for each in ranges)
