"""The charts of the last hour or day, from the metrics that workers store."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core import clock
from ...core.activity import Activity
from ...core.histograms import Histogram
from ...status import trends
from . import wording
from .charts import Bar, Block, Chart, polyline, simple_bars

PERCENTILE = 95


@dataclass(frozen=True)
class Span:
    title: Any
    length: timedelta
    step: timedelta


SPANS = {
    "hour": Span(_("Last hour"), timedelta(hours=1), timedelta(minutes=1)),
    "day": Span(_("Last day"), timedelta(days=1), timedelta(hours=1)),
}


class LiveCharts:
    """Of one queue, or of several added up."""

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
            "text": gettext("Backlog, at most %s") % wording.whole(top),
        }

    def charts(self) -> list[Chart]:
        return [self._flow(), self._backlog(), self._failures(), self._lateness()]

    def _flow(self) -> Chart:
        both = gettext("%(in)s in, %(out)s out")
        bars = []
        for start, point in zip(self._starts, self._points, strict=True):
            rates = {"in": point.in_per_minute, "out": point.out_per_minute}
            text = both % {name: wording.rate(value) for name, value in rates.items()}
            bars.append(Bar(start, gettext("%s a minute") % text, [Block(rates["out"])]))
        totals = {"in": self._total.came_in, "out": self._total.went_out}
        return Chart(
            "succeeded",
            gettext("In and out"),
            both % {name: wording.whole(value) for name, value in totals.items()},
            bars,
            lambda value: gettext("%s a minute") % wording.rate(value),
            # A step that has just begun has no counts yet, which would look like a sudden drop.
            line=[point.in_per_minute for point in self._points if point.minutes >= 0.5],
            legend=[("due", gettext("in")), ("succeeded", gettext("out"))],
        )

    def _backlog(self) -> Chart:
        bars = [
            Bar(start, gettext("not measured"), [])
            if point.backlog is None
            else Bar(start, wording.whole(point.backlog), [Block(point.backlog)])
            for start, point in zip(self._starts, self._points, strict=True)
        ]
        return Chart("due", gettext("Backlog"), gettext("waiting to run"), bars, wording.whole)

    def _failures(self) -> Chart:
        def describe(activity: Activity) -> str:
            counts = {"retried": activity.retried, "failed": activity.failed}
            shown = {name: wording.whole(count) for name, count in counts.items()}
            return gettext("%(retried)s to retry, %(failed)s for good") % shown

        activities = [point.activity for point in self._points]
        bars = [
            Bar(start, describe(each), [Block(each.failed), Block(each.retried, "retrying")])
            for start, each in zip(self._starts, activities, strict=True)
        ]
        legend = [("retrying", gettext("to retry")), ("failed", gettext("for good"))]
        summary = describe(self._total)
        return Chart("failed", gettext("Failures"), summary, bars, wording.whole, legend=legend)

    def _lateness(self) -> Chart:
        return self._durations("retrying", gettext("Lateness"), lambda each: each.lateness)

    def run_time(self) -> Chart:
        return self._durations("blocked", gettext("Run time"), lambda each: each.run_time)

    def _durations(self, colour: str, title: str, of: Callable[[Activity], Histogram]) -> Chart:
        values = [of(point.activity).percentile(PERCENTILE) or 0 for point in self._points]
        overall = of(self._total).percentile(PERCENTILE)
        summary = gettext("not measured")
        if overall is not None:
            summary = gettext("95%% within %s") % wording.duration(overall)
        bars = simple_bars(self._starts, values, wording.duration)
        return Chart(colour, title, summary, bars, wording.duration)


def _combined(points: Sequence[trends.Point]) -> trends.Point:
    """Several queues over the same stretch of time."""
    backlogs = [point.backlog for point in points if point.backlog is not None]
    return replace(
        points[0],
        activity=sum([point.activity for point in points], Activity()),
        backlog=sum(backlogs) if backlogs else None,
    )
