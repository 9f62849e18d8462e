"""Bar charts over time, which chart.html draws as SVG: the recent past, and the coming day."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property

from django.db.models import Model, QuerySet
from django.utils import dateformat
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core import clock
from ...core.activity import Activity, Histogram
from ...db.store import Store, by_table
from ...status import trends
from ...status.counting import Count, count_up_to, falling_due
from ...status.overview import Overview
from .. import display
from ..base import Context
from ..display import Text, duration, rate, whole
from ..filters import HOUR, FallingDueFilter
from .links import Lists

HEIGHT = 100
LEAST_HEIGHT = 2
TICKS = 4
PERCENTILE = 95
HOURS = 24
MOST_PARTS = 10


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
    line: Sequence[float] = ()
    """A second series, drawn over the bars."""
    legend: Sequence[tuple[str, str]] = ()
    """Colours and their meanings."""
    note: str = ""

    @cached_property
    def top(self) -> float:
        return max([*(bar.value for bar in self.bars), *self.line])

    @property
    def scale(self) -> str:
        return self.show(self.top)

    @property
    def ticks(self) -> list[str]:
        return [_time(bar.start) for bar in self.bars[:: len(self.bars) // TICKS]]

    @property
    def points(self) -> str:
        return polyline(self.line, self.top)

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
            yield {"x": str(index), "time": time, "text": bar.text, "blocks": blocks}


def polyline(values: Sequence[float], top: float) -> str:
    """The points of a line through the middle of each column."""
    heights = [HEIGHT * value / (top or 1) for value in values]
    return " ".join(f"{index + 0.5},{HEIGHT - height:.0f}" for index, height in enumerate(heights))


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

    def __init__(self, names: Collection[str], span: Span) -> None:
        self.title = span.title
        self._by_queue = trends.series(names, span.length, span.step)
        self._points = [_combined(same) for same in zip(*self._by_queue.values(), strict=True)]
        self._starts = [clock.to_ms(point.starts_at) for point in self._points]
        self._total = sum([point.activity for point in self._points], Activity())

    @property
    def has_figures(self) -> bool:
        return any(point.backlog or point.activity.went_out for point in self._points)

    def sparkline(self, name: str) -> dict[str, str] | None:
        """One queue's backlog, or None if it has had none. A gap repeats the sample before it."""
        backlogs = [0]
        for point in self._by_queue[name]:
            backlogs.append(backlogs[-1] if point.backlog is None else point.backlog)
        if not (top := max(backlogs)):
            return None
        return {
            "points": polyline(backlogs[1:], top),
            "width": str(len(backlogs) - 1),
            "text": gettext("Backlog, at most %s") % whole(top),
        }

    def charts(self) -> list[Chart]:
        return [self._flow(), self._backlog(), self._failures(), self._lateness()]

    def _flow(self) -> Chart:
        both = gettext("%(in)s in, %(out)s out")
        bars = []
        for start, point in zip(self._starts, self._points, strict=True):
            rates = {"in": point.in_per_minute, "out": point.out_per_minute}
            text = both % {name: rate(value) for name, value in rates.items()}
            bars.append(Bar(start, gettext("%s a minute") % text, [Block(rates["out"])]))
        totals = {"in": self._total.came_in, "out": self._total.went_out}
        return Chart(
            "succeeded",
            gettext("In and out"),
            both % {name: whole(value) for name, value in totals.items()},
            bars,
            lambda value: gettext("%s a minute") % rate(value),
            # A step that has just begun has no counts yet, which would look like a sudden drop.
            line=[point.in_per_minute for point in self._points if point.minutes >= 0.5],
            legend=[("due", gettext("in")), ("succeeded", gettext("out"))],
        )

    def _backlog(self) -> Chart:
        bars = [
            Bar(start, gettext("not measured"), [])
            if point.backlog is None
            else Bar(start, whole(point.backlog), [Block(point.backlog)])
            for start, point in zip(self._starts, self._points, strict=True)
        ]
        return Chart("due", gettext("Backlog"), gettext("waiting to run"), bars, whole)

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
        values = [of(point.activity).percentile(PERCENTILE) or 0 for point in self._points]
        overall = of(self._total).percentile(PERCENTILE)
        summary = gettext("not measured")
        if overall is not None:
            summary = gettext("95%% within %s") % duration(overall)
        bars = simple_bars(self._starts, values, duration)
        return Chart(colour, title, summary, bars, duration)


def _combined(points: Sequence[trends.Point]) -> trends.Point:
    """Add up several queues' points for the same stretch of time."""
    backlogs = [point.backlog for point in points if point.backlog is not None]
    return replace(
        points[0],
        activity=sum([point.activity for point in points], Activity()),
        backlog=sum(backlogs) if backlogs else None,
    )


def falling_due_chart(
    overview: Overview, queue: str | None, cap: int | None, lists: Lists
) -> tuple[Chart, bool]:
    """What falls due in each coming hour, and whether counting stopped at `cap` in any."""
    now = clock.now_ms()
    starts = range(now - now % HOUR, now - now % HOUR + HOURS * HOUR, HOUR)
    stores = overview.whereabouts(queue).stores.values() if queue else overview.stores
    tables = {
        same[0].location: _parts(overview, same, starts.stop, cap) for same in by_table(stores)
    }
    bars, total = [], Count()
    for start in starts:
        during = falling_due(start, start + HOUR, now)
        counts = {
            location: _count([rows.filter(during) for rows in parts], cap)
            for location, parts in tables.items()
        }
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
    rows = model._base_manager.using(using).order_by("priority", "scheduledAt")
    if stores[0].shape.has_keys:
        rows = rows.filter(pKind__in=kinds)
    if stores[0].shape.has_keys and len(kinds) > 1:  # to order by a single kind, MariaDB sorts all
        rows = rows.order_by("pKind", "priority", "scheduledAt")
    # Given several priorities, it reads every match before it stops at a limit.
    if cap and 1 < len(levels) <= MOST_PARTS and rows.values("priority")[HOURS * cap :][:1]:
        return [rows.filter(priority=level) for level in levels]
    return [rows.filter(priority__in=levels)]


def _count(parts: list[QuerySet[Model]], cap: int | None) -> Count:
    total = Count()
    for rows in parts:
        if cap is None:
            total += Count(rows.count())
        elif not total.capped:
            total += count_up_to(rows, "scheduledAt", cap - total.value)
    return total
