"""Whether each queue is catching up, from the live metrics that workers store."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from ..core import clock
from ..core.activity import Activity
from ..core.utils import grouped
from ..models.metrics import ALL_TIME, HOUR, MINUTE, QueueMetric
from . import inventory

# Rates cover this minute so far, and the two before it.
RATE_MINUTES = 3
# Workers store their counts every ten seconds, so a shorter time would exaggerate a rate.
SHORTEST_WINDOW_MS = 10_000


@dataclass(frozen=True)
class Point:
    """One queue over one stretch of time."""

    starts_at: datetime
    minutes: float
    """Its length, up to now."""
    activity: Activity
    backlog: int | None
    """The messages that were waiting to run at its end. None if no worker looked."""
    latest_growth: float | None = None
    """A minute's growth at its end, if that is known. A burst at its start says nothing of that."""

    @property
    def in_per_minute(self) -> float:
        return self.activity.came_in / self.minutes

    @property
    def out_per_minute(self) -> float:
        return self.activity.went_out / self.minutes

    @property
    def failures_per_minute(self) -> float:
        return self.activity.failures / self.minutes

    @property
    def growth_per_minute(self) -> float:
        if self.latest_growth is not None:
            return self.latest_growth
        return self.activity.growth / self.minutes

    @property
    def time_to_drain(self) -> timedelta | None:
        """Until the backlog is gone, at this pace. None if it is unknown or is not shrinking."""
        if self.backlog == 0:
            return timedelta()
        if self.backlog is None or self.growth_per_minute >= 0:
            return None
        return timedelta(minutes=self.backlog / -self.growth_per_minute)


def rates(names: Collection[str]) -> dict[str, Point]:
    """Each queue over the last few minutes, or since the first of them in which it had work."""
    now = clock.now_ms()
    since = _floor(now, MINUTE * 1000) - (RATE_MINUTES - 1) * MINUTE * 1000
    by_queue, points = grouped(_rows(names, MINUTE, since), lambda row: row.queue), {}
    for name in names:
        rows = by_queue.get(name, [])
        start = clock.to_ms(rows[0].startsAt) if rows else since
        point = _point(rows, start, now, otherwise=None)
        points[name] = replace(point, latest_growth=_latest_growth(rows))
    return points


def series(names: Collection[str], span: timedelta, step: timedelta) -> dict[str, list[Point]]:
    """Each queue's points up to now, oldest first. The step is in whole minutes, or whole hours.

    Hours have rows of their own, so a step of an hour reads a sixtieth of the rows.
    """
    now, step_ms = clock.now_ms(), step // clock.MILLISECOND
    starts = range(_floor(now, step_ms) - (span // step - 1) * step_ms, now + 1, step_ms)
    rows = _rows(names, MINUTE if step_ms % (HOUR * 1000) else HOUR, starts[0])
    by_step = grouped(rows, lambda row: (row.queue, _floor(clock.to_ms(row.startsAt), step_ms)))

    def points(name: str) -> Iterator[Point]:
        backlog: int | None = 0
        for start in starts:
            # Workers store nothing for a queue that stays empty.
            otherwise = 0 if backlog == 0 else None
            end = min(start + step_ms, now)
            yield (point := _point(by_step.get((name, start), []), start, end, otherwise))
            backlog = point.backlog

    return {name: list(points(name)) for name in names}


def latest_runs(name: str, hours: int) -> Activity:
    """The last so many hours in which its handler ran, however long ago they were."""
    busy = [row.activity for row in _rows([name], HOUR, 0) if row.runTime]
    return sum(busy[-hours:], Activity())


def totals(names: Collection[str]) -> dict[str, Activity]:
    """All that has ever been counted. Pruning never lowers these."""
    found = defaultdict[str, Activity](Activity)
    for row in _rows(names, ALL_TIME, 0):
        found[row.queue] += row.activity
    return {name: found[name] for name in names}


def once_served() -> set[str]:
    """The queues whose handlers a worker has run, or whose backlog it has sampled."""
    rows = QueueMetric.objects.filter(period=ALL_TIME)
    rows = rows.exclude(runTime__isnull=True, sampledAt__isnull=True)
    names = rows.values_list("queue", flat=True)
    return {name for using in inventory.databases() for name in names.using(using)}


def _rows(names: Collection[str], period: int, since: int) -> list[QueueMetric]:
    """These queues' metrics from every database, oldest first."""
    rows = QueueMetric.objects.filter(period=period, startsAt__gte=since, queue__in=names)
    found = [row for using in inventory.databases() for row in rows.using(using)]
    return sorted(found, key=lambda row: row.startsAt)


def _point(rows: list[QueueMetric], start: int, end: int, otherwise: int | None) -> Point:
    """Add up the rows of a stretch of time. `otherwise` is the backlog if none has a sample."""
    samples = {row._state.db: row.backlog for row in rows if row.backlog is not None}
    return Point(
        starts_at=clock.to_datetime(start),
        minutes=max(end - start, SHORTEST_WINDOW_MS) / 60_000,
        activity=sum([row.activity for row in rows], Activity()),
        backlog=sum(samples.values()) if samples else otherwise,
    )


def _latest_growth(rows: list[QueueMetric]) -> float | None:
    """The backlog's growth in a minute, from the last sample and the newest not too close to it."""
    sampled = [row for row in rows if row.sampledAt and row._state.db == rows[-1]._state.db]
    for earlier in reversed(sampled):
        ms = clock.to_ms(sampled[-1].sampledAt) - clock.to_ms(earlier.sampledAt)
        if ms >= SHORTEST_WINDOW_MS:
            return ((sampled[-1].backlog or 0) - (earlier.backlog or 0)) * 60_000 / ms
    return None


def _floor(ms: int, step_ms: int) -> int:
    return ms - ms % step_ms
