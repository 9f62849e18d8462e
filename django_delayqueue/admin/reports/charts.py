"""Bar charts over time, which chart.html draws as SVG: the recent past, and the coming day."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from operator import add

from django.db.models import Model, Q, QuerySet
from django.utils import dateformat
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core import clock
from ...core.activity import SHORTEST, Activity, Histogram, Percentile
from ...core.clock import HOUR_MS
from ...db.bounded import POLL_INDEX, along
from ...db.store import Store, by_table
from ...status import trends
from ...status.counting import Count, count_each_up_to, falling_due
from ...status.forecasts import hour_of
from ...status.overview import Condition, Overview
from .. import display
from ..base import Context
from ..display import Text, duration, rate, whole
from ..filters import FallingDueFilter
from .links import Lists

HEIGHT = 100
LEAST_HEIGHT = 2
TICKS = 4
PERCENTILE = 95
HOURS = 24
MOST_PARTS = 10
UNKNOWN = Count(0, capped=True)


@dataclass(frozen=True)
class Block:
    """A bar, or one layer of it."""

    value: float
    colour: str = ""
    """The state whose colour it takes, if not the chart's."""
    url: str | None = None
    text: str = ""
    """What its link opens."""


@dataclass(frozen=True)
class Bar:
    """One step of time in a chart, with the text of its tooltip."""

    start: int
    text: str
    blocks: Sequence[Block]
    is_gap: bool = False
    """Whether it was not measured, which must not look like a zero."""

    @property
    def value(self) -> float:
        return sum(block.value for block in self.blocks)


@dataclass(frozen=True)
class Chart:
    """Bars with a title and a scale. Every chart in the admin is one of these."""

    colour: str
    title: str
    summary: str
    bars: Sequence[Bar]
    show: Callable[[float], str]
    """Words for a height."""
    line: Sequence[float | None] = ()
    """A second series, drawn over the bars. It breaks at each None."""
    legend: Sequence[tuple[str, str]] = ()
    """Colours and their meanings."""
    note: str = ""

    @cached_property
    def top(self) -> float:
        return max([*(bar.value for bar in self.bars), *filter(None, self.line)])

    @property
    def has_gaps(self) -> bool:
        return any(bar.is_gap for bar in self.bars)

    @property
    def scale(self) -> str:
        return self.show(self.top)

    @property
    def ticks(self) -> list[str]:
        return [_time(bar.start) for bar in self.bars[:: len(self.bars) // TICKS]]

    @property
    def path(self) -> str:
        return path_of(self.line, self.top)

    def columns(self) -> Iterator[Context]:
        """The bars with their coordinates, formatted here since a template might localize them."""
        top = self.top
        for index, bar in enumerate(self.bars):
            blocks, y, time = [], float(HEIGHT), _time(bar.start)
            for block in bar.blocks:
                if block.value:
                    height = max(HEIGHT * block.value / top, LEAST_HEIGHT)
                    y -= height
                    blocks.append({"y": f"{y:.1f}", "height": f"{height:.1f}", "of": block})
            yield {"x": str(index), "time": time, "bar": bar, "blocks": blocks}


def path_of(values: Sequence[float | None], top: float) -> str:
    """An SVG path through the middle of each column that has a value."""
    path, last = [], None
    for index, value in enumerate(values):
        if value is not None:
            point = f"{index + 0.5},{HEIGHT - HEIGHT * value / (top or 1):.0f}"
            path.append(f"M{point}h0" if last is None else f"L{point}")
        last = value
    return "".join(path)


def simple_bars(
    starts: Sequence[int], values: Sequence[float], show: Callable[[float], str]
) -> list[Bar]:
    return [Bar(at, show(value), [Block(value)]) for at, value in zip(starts, values, strict=True)]


def _time(ms: int) -> str:
    return dateformat.format(display.local(clock.to_datetime(ms)), "H:i")


@dataclass(frozen=True)
class Span:
    """How far back the live charts go, and how wide their bars are."""

    title: Text
    length: timedelta
    step: timedelta


SPANS = {
    "hour": Span(_("Last hour"), timedelta(hours=1), timedelta(minutes=1)),
    "day": Span(_("Last day"), timedelta(days=1), timedelta(hours=1)),
}


class LiveCharts:
    """The charts of the metrics that workers store, for one queue or several added up."""

    def __init__(self, queues: Sequence[Condition], span: Span) -> None:
        self.title = span.title
        self._by_queue = trends.series([queue.name for queue in queues], span.length, span.step)
        # No worker samples a polled queue, and that is no gap in the figures of the others.
        sampled = [
            points
            for queue, points in zip(queues, self._by_queue.values(), strict=True)
            if queue.where.needs_a_worker or any(point.activity != Activity() for point in points)
        ]
        self._is_a_sum = len(sampled) > 1
        self._points = [_combined(same) for same in zip(*sampled, strict=True)]
        self._starts = [clock.to_ms(point.starts_at) for point in self._points]
        self._total = sum([point.activity for point in self._points], Activity())

    @property
    def has_figures(self) -> bool:
        return any(point.peak.value or point.activity.went_out for point in self._points)

    def sparkline(self, name: str) -> dict[str, str] | None:
        """One queue's backlog, or None if none was seen."""
        peaks = [point.peak for point in self._by_queue[name]]
        if not (highest := _highest(peaks)).value:
            return None
        return {
            "path": path_of(
                [None if peak == UNKNOWN else peak.value for peak in peaks], highest.value
            ),
            "width": str(len(peaks)),
            "text": gettext("Backlog, peak %s") % display.number(highest),
        }

    def charts(self) -> list[Chart]:
        return [self._flow(), self._backlog(), self._failures(), self._lateness()]

    def _flow(self) -> Chart:
        both = gettext("%(in)s in, %(out)s out")
        bars, line = [], []
        for start, point in zip(self._starts, self._points, strict=True):
            rates = {"in": rate(point.in_per_minute), "out": rate(point.out_per_minute)}
            if is_gap := not point.is_watched and point.backlog is None:
                text = gettext("%(out)s out a minute, in not measured") % rates
            else:
                text = gettext("%s a minute") % (both % rates)
            bars.append(Bar(start, text, [Block(point.out_per_minute)], is_gap))
            # A step that has just begun has no counts yet, which would look like a sudden drop.
            line.append(None if is_gap or point.minutes < 0.5 else point.in_per_minute)
        totals = {"in": self._total.came_in, "out": self._total.went_out}
        return Chart(
            "succeeded",
            gettext("In and out"),
            both % {name: whole(value) for name, value in totals.items()},
            bars,
            lambda value: gettext("%s a minute") % rate(value),
            line=line,
            legend=[("due", gettext("in")), ("succeeded", gettext("out"))],
        )

    def _backlog(self) -> Chart:
        bars = [
            Bar(start, gettext("not measured"), [], is_gap=True)
            if point.peak == UNKNOWN
            else Bar(start, display.number(point.peak), [Block(point.peak.value)])
            for start, point in zip(self._starts, self._points, strict=True)
        ]
        highest = _highest([point.peak for point in self._points])
        if self._is_a_sum:
            summary = gettext("the peaks of the queues, added up")
        else:
            summary = gettext("peak %s") % display.number(highest)
        summary = gettext("not measured") if highest == UNKNOWN else summary
        return Chart("due", gettext("Backlog"), summary, bars, whole)

    def _failures(self) -> Chart:
        def describe(activity: Activity) -> str:
            counts = {"retried": activity.retried, "failed": activity.failed}
            shown = {name: whole(count) for name, count in counts.items()}
            return gettext("%(retried)s to retry, %(failed)s for good") % shown

        activities = [point.activity for point in self._points]
        bars = [
            Bar(start, describe(each), [Block(each.failed), Block(each.retried, "retrying")])
            for start, each in zip(self._starts, activities, strict=True)
        ]
        legend = [("retrying", gettext("to retry")), ("failed", gettext("for good"))]
        summary = describe(self._total)
        return Chart("failed", gettext("Failures"), summary, bars, whole, legend=legend)

    def _lateness(self) -> Chart:
        return self._durations("retrying", gettext("Lateness"), lambda each: each.lateness)

    def run_time(self) -> Chart:
        return self._durations("blocked", gettext("Run time"), lambda each: each.run_time)

    def _durations(self, colour: str, title: str, of: Callable[[Activity], Histogram]) -> Chart:
        found = [of(point.activity).percentile(PERCENTILE) for point in self._points]
        bars = [
            Bar(start, _in_words(each), [Block(each.estimate)] if each else [])
            for start, each in zip(self._starts, found, strict=True)
        ]
        summary = _in_words(of(self._total).percentile(PERCENTILE))
        is_close = all(each.is_close for each in found if each)
        scale = gettext("about %s") if is_close else gettext("very roughly %s")
        return Chart(colour, title, summary, bars, lambda top: scale % duration(top))


def _in_words(percentile: Percentile | None) -> str:
    if percentile is None:
        return gettext("nothing ran")
    if percentile.is_close:
        return gettext("95%% within about %s") % duration(max(percentile.estimate, SHORTEST))
    if percentile.high == math.inf:
        return gettext("5%% over %s") % duration(percentile.low)
    bounds = {"low": duration(percentile.low), "high": duration(percentile.high)}
    return gettext("95%% within %(low)s to %(high)s") % bounds


def _highest(peaks: Sequence[Count]) -> Count:
    return Count(max(peak.value for peak in peaks), any(peak.capped for peak in peaks))


def _combined(points: Sequence[trends.Point]) -> trends.Point:
    """Add up several queues' points for the same stretch of time."""
    backlogs = [point.backlog for point in points if point.backlog is not None]
    return replace(
        points[0],
        activity=sum([point.activity for point in points], Activity()),
        backlog=sum(backlogs) if backlogs else None,
        peak=sum([point.peak for point in points], Count()),
        is_watched=all(point.is_watched for point in points),
    )


def falling_due_chart(
    overview: Overview, queue: str | None, cap: int | None, lists: Lists
) -> tuple[Chart, bool]:
    """What falls due in each coming hour, and whether counting stopped at `cap` in any."""
    now = clock.now_ms()
    starts = range(hour_of(now), hour_of(now) + HOURS * HOUR_MS, HOUR_MS)
    stores = overview.whereabouts(queue).stores.values() if queue else overview.stores
    tables = {
        same[0].location: _parts(overview, same, starts.stop, cap) for same in by_table(stores)
    }
    hours = [falling_due(start, start + HOUR_MS, now) for start in starts]
    by_table_and_hour = {location: _count(parts, hours, cap) for location, parts in tables.items()}
    bars, total = [], Count()
    for index, start in enumerate(starts):
        counts = {location: each[index] for location, each in by_table_and_hour.items()}
        number = lists.number(counts, queue=queue, falling_due=FallingDueFilter.value_for(start))
        blocks = [Block(part.count.value, url=part.url, text=str(part)) for part in number.parts]
        count = sum(counts.values(), Count())
        bars.append(Bar(start, display.number(count), blocks))
        total += count
    summary = gettext("%s in the coming day") % display.number(total)
    return Chart("scheduled", gettext("Falling due"), summary, bars, whole), total.capped


def _parts(
    overview: Overview, stores: Sequence[Store], end: int, cap: int | None
) -> list[QuerySet[Model]]:
    """The rows of stores that share a table, as querysets that use the poll index."""
    fronts = [(s.kind, f.priority) for s in stores for f in overview.fronts(s) if f.due_at < end]
    if not fronts:
        return []
    kinds, levels = sorted({kind for kind, _ in fronts}), sorted({level for _, level in fronts})
    model, using = stores[0].location
    # The order keeps PostgreSQL from scanning the table in the hope of early matches.
    rows = along(model._base_manager.using(using), POLL_INDEX).order_by("priority", "scheduledAt")
    if stores[0].shape.has_keys:
        rows = rows.filter(pKind__in=kinds)
    if stores[0].shape.has_keys and len(kinds) > 1:  # to order by a single kind, MariaDB sorts all
        rows = rows.order_by("pKind", "priority", "scheduledAt")
    # Given several priorities, it reads every match before it stops at a limit.
    if cap and 1 < len(levels) <= MOST_PARTS and rows.values("priority")[HOURS * cap :][:1]:
        return [rows.filter(priority=level) for level in levels]
    return [rows.filter(priority__in=levels)]


def _count(parts: list[QuerySet[Model]], hours: list[Q], cap: int | None) -> list[Count]:
    """Count the rows of each hour, with a query for each part."""
    totals = [Count()] * len(hours)
    for rows in parts:
        counts = count_each_up_to([rows.filter(hour).values("scheduledAt") for hour in hours], cap)
        totals = list(map(add, totals, counts))
    return totals
