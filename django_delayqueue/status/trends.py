"""Whether each queue is catching up, from the live metrics that workers store."""

from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from ..core import clock
from ..core.activity import Activity
from ..core.utils import grouped
from ..models.metrics import ALL_TIME, HOUR, MINUTE, MOST_COUNTED, QueueMetric
from ..models.state import HEARTBEAT_SECONDS, SILENCE_MS, WorkerRecord
from . import inventory
from .counting import Count

# Rates cover this minute so far, and the two before it.
RATE_MINUTES = 3
# Workers store their counts every ten seconds, so a shorter time would exaggerate a rate.
SHORTEST_WINDOW_MS = 10_000
# Two samples that are any closer show more noise than trend.
SHORTEST_TREND_MS = 30_000


@dataclass(frozen=True)
class Point:
    """One queue over one stretch of time."""

    starts_at: datetime
    minutes: float
    """Its length, up to now."""
    activity: Activity
    backlog: int | None
    """The messages that were waiting to run at its end. None if no worker looked."""
    peak: Count
    """The highest sample. It is a lower bound unless all of this time was sampled."""
    is_watched: bool
    """Whether workers followed the backlog from its start to its end, and so know what came in."""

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
        return self.activity.growth / self.minutes if self.is_watched else 0

    @property
    def measured_rates(self) -> list[float | None]:
        """In, out and failures, each a minute. One that no worker has measured is None."""
        if self.is_watched:
            return [self.in_per_minute, self.out_per_minute, self.failures_per_minute]
        if self.activity.went_out:
            return [None, self.out_per_minute, self.failures_per_minute]
        return [None, None, None]

    @property
    def time_to_drain(self) -> timedelta | None:
        """Until the backlog is gone, at this pace. None if it is unknown or is not shrinking."""
        if self.backlog == 0 and self.is_watched:
            return timedelta()
        if self.backlog is None or self.growth_per_minute >= 0:
            return None
        return timedelta(minutes=self.backlog / -self.growth_per_minute)


class Watch:
    """When workers have been sampling each queue's backlog, going by their heartbeats.

    They store nothing for a queue that stays empty, so only this tells a zero from a gap.
    """

    def __init__(self, since: int) -> None:
        self._spans = defaultdict[str, list[tuple[int, int]]](list)
        records = WorkerRecord.objects.filter(heartbeatAt__gte=since - SILENCE_MS)
        for using in inventory.databases():
            for worker in records.using(using).filter(samplingSince__isnull=False):
                has_stopped = worker.phase == WorkerRecord.Phase.STOPPED
                slack = HEARTBEAT_SECONDS * 1000 if has_stopped else SILENCE_MS
                span = clock.to_ms(worker.samplingSince), clock.to_ms(worker.heartbeatAt) + slack
                for name in worker.queues:
                    insort(self._spans[name], span)

    def covers(self, name: str, start: int, end: int) -> bool:
        for since, until in self._spans[name]:
            if since <= start:
                start = max(start, until)
        return start > end


def rates(names: Collection[str]) -> dict[str, Point]:
    """Each queue's last few minutes. Its rates, trend and time to drain all come from this."""
    now = clock.now_ms()
    since = _floor(now, MINUTE * 1000) - (RATE_MINUTES - 1) * MINUTE * 1000
    by_queue, watch = grouped(_rows(names, MINUTE, since), lambda row: row.queue), Watch(since)
    points = {}
    for name in names:
        rows, is_watched_now = by_queue.get(name, []), watch.covers(name, now, now)
        start = clock.to_ms(rows[0].startsAt) if rows else since
        is_watched = watch.covers(name, start, now) if rows else is_watched_now
        whole = _point(rows, start, now, is_watched)
        points[name] = _telling(whole, list(_between_samples(rows))) if is_watched_now else whole
    return points


def _telling(whole: Point, shorter: list[Point]) -> Point:
    """The longest stretch over which a backlog has shrunk, or else the longest that was measured.

    So a burst no longer counts once it is being worked off. Nor does what a new worker finds
    waiting, which may have come in at any time.
    """
    measured = [whole, *shorter] if whole.is_watched else shorter
    shrinking = [point for point in measured if point.backlog and point.activity.growth < 0]
    return next(iter(shrinking or measured), whole)


def _between_samples(rows: list[QueueMetric]) -> Iterator[Point]:
    """The stretches from each minute's last sample to the newest of all, longest first."""
    times = [(row.startsAt, clock.to_ms(row.sampledAt)) for row in rows if row.sampledAt]
    for minute, start in times:
        if (end := times[-1][1]) - start >= SHORTEST_TREND_MS:
            yield _point([row for row in rows if row.startsAt > minute], start, end, True)


def series(names: Collection[str], span: timedelta, step: timedelta) -> dict[str, list[Point]]:
    """Each queue's points up to now, oldest first. The step is a minute or an hour."""
    now, step_ms = clock.now_ms(), step // clock.MILLISECOND
    starts = range(_floor(now, step_ms) - (span // step - 1) * step_ms, now + 1, step_ms)
    rows, watch = _rows(names, step_ms // 1000, starts[0]), Watch(starts[0])
    by_step = grouped(rows, lambda row: (row.queue, clock.to_ms(row.startsAt)))

    def points(name: str) -> Iterator[Point]:
        backlog = 0
        for start in starts:
            end, own = min(start + step_ms, now), by_step.get((name, start), [])
            # A long backlog is counted less often, so some steps have no sample of it.
            is_skipped = bool(backlog or own) and all(row.backlog is None for row in own)
            is_watched = watch.covers(name, start, end)
            point = _point(own, start, end, is_watched and not is_skipped)
            if is_watched and is_skipped and end - start < SILENCE_MS:  # too new to have one
                point = replace(point, peak=Count(backlog), is_watched=True)
            backlog = backlog if point.backlog is None else point.backlog
            yield point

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


def _point(rows: list[QueueMetric], start: int, end: int, is_watched: bool) -> Point:
    """Add up the rows of a stretch of time."""
    sampled = [row for row in rows if row.backlog is not None]
    by_database = grouped(sampled, lambda row: row._state.db).values()
    peak = sum(max(row.peak or row.backlog or 0 for row in same) for same in by_database)
    is_whole = is_watched and peak < MOST_COUNTED and all(row.peak is not None for row in sampled)
    return Point(
        starts_at=clock.to_datetime(start),
        minutes=max(end - start, SHORTEST_WINDOW_MS) / 60_000,
        activity=sum([row.activity for row in rows], Activity()),
        backlog=sum(same[-1].backlog or 0 for same in by_database) if sampled else None,
        peak=Count(peak, capped=not is_whole),
        is_watched=is_watched,
    )


def _floor(ms: int, step_ms: int) -> int:
    return ms - ms % step_ms
