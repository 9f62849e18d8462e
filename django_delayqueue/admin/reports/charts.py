"""Bar charts over time, drawn as SVG by a template."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any

from django.db.models import QuerySet
from django.utils import dateformat, formats
from django.utils.text import capfirst
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ...core import clock, kinds, registry
from ...core.activity import Activity, Histogram
from ...core.kinds import serializer_name_of
from ...db.store import Store, by_table
from ...status import inventory, trends
from ...status.counting import Count, count_up_to, falling_due
from ...status.overview import Condition, Finding, Overview
from .. import display
from ..filters import HOUR, FallingDueFilter
from .links import Lists

HEIGHT = 100
LEAST_HEIGHT = 2
TICKS = 4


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
    start: int
    text: str
    blocks: Sequence[Block]

    @property
    def value(self) -> float:
        return sum(block.value for block in self.blocks)


@dataclass(frozen=True)
class Chart:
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

    def columns(self) -> Iterator[dict[str, Any]]:
        """Coordinates are formatted here, because a template might localize them."""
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


# JOINED Rates, durations and a queue's condition, in people's words.

# Each with the state whose colour it takes.
LABELS = {
    Finding.NO_WORKER: (_("no worker"), "failed"),
    Finding.STALLED: (_("worker stalled"), "failed"),
    Finding.FALLING_BEHIND: (_("falling behind"), "failed"),
    Finding.FAILING: (_("failing"), "failed"),
    Finding.BEHIND: (_("behind"), "retrying"),
    Finding.STOPPED_GROUPS: (_("stopped groups"), "failed"),
    Finding.UNDECLARED: (_("no worker"), "retrying"),
    Finding.PAUSED: (_("paused"), "paused"),
    Finding.CATCHING_UP: (_("catching up"), "scheduled"),
    Finding.POLLED: (_("polled"), "paused"),
    Finding.KEEPING_UP: (_("keeping up"), "succeeded"),
}
_SHORT_UNITS = ((86400, _("%d d")), (3600, _("%d h")), (60, _("%d min")), (1, _("%d s")))


def whole(value: float) -> str:
    return display.number(Count(round(value)))


def rate(per_minute: float) -> str:
    """With a decimal while it is small, so that a trickle is not shown as nothing."""
    if per_minute >= 10 or per_minute == 0:
        return whole(per_minute)
    return formats.number_format(f"{max(per_minute, 0.1):.1f}".removesuffix(".0"))


def duration(seconds: float) -> str:
    return gettext("%d ms") % round(seconds * 1000) if seconds < 2 else display.span(seconds)


def short_span(seconds: float) -> str:
    """For a narrow column."""
    size, unit = next((each for each in _SHORT_UNITS if seconds >= 2 * each[0]), _SHORT_UNITS[-1])
    return str(unit % round(seconds / size))


@dataclass(frozen=True)
class Remark:
    finding: Finding
    brief: str = ""
    """A few words, for the queue's row in the overview."""
    advice: str = ""
    """Whole sentences, for its own page."""

    @property
    def is_of_groups(self) -> bool:
        return self.finding is Finding.STOPPED_GROUPS

    @property
    def badge(self) -> str:
        label, colour = LABELS[self.finding]
        return display.badge(colour, label)


def remarks(condition: Condition) -> list[Remark]:
    return [Remark(finding, *_explain(finding, condition)) for finding in condition.findings]


def _explain(finding: Finding, condition: Condition) -> tuple[str, str]:
    recent, activity = condition.recent, condition.recent.activity
    facts = {
        "change": rate(abs(recent.growth_per_minute)),
        "drain": short_span(recent.time_to_drain.total_seconds()) if recent.time_to_drain else "",
        "failures": whole(activity.failures),
        "attempts": whole(activity.went_out),
    }
    match finding:
        case Finding.NO_WORKER:
            reasons = [_why_unserved(store, condition) for store in condition.unserved]
            return "", " ".join(dict.fromkeys(reasons))
        case Finding.UNDECLARED:
            return gettext("not declared"), _why_unserved(condition.unserved[0], condition)
        case Finding.STALLED:
            return "", " ".join(_stalls(condition))
        case Finding.FALLING_BEHIND:
            brief = gettext("+%(change)s a minute")
            advice = gettext("The backlog grows by %(change)s a minute, so it will not drain.")
        case Finding.CATCHING_UP:
            brief = gettext("drains in %(drain)s")
            advice = gettext("The backlog shrinks by %(change)s a minute, and drains in %(drain)s.")
        case Finding.BEHIND if recent.backlog is not None and not activity.went_out:
            brief = gettext("nothing goes out")
            advice = gettext("Messages are waiting, and none has finished in the last few minutes.")
        case Finding.BEHIND:
            brief = ""
            advice = gettext("Messages are waiting, and the backlog has not been seen to shrink.")
        case Finding.FAILING:
            brief = gettext("%(failures)s of %(attempts)s attempts")
            advice = gettext("%(failures)s of the last %(attempts)s attempts failed.")
        case Finding.STOPPED_GROUPS:
            return "", gettext("A dead letter stops its group until it is retried or skipped.")
        case Finding.PAUSED:
            return "", gettext("No message starts until the queue is resumed.")
        case Finding.POLLED if condition.where.is_polled:
            return "", gettext("It has no handler: people or your own code take its messages.")
        case Finding.POLLED:
            return "", gettext("People or your own code take the messages that its handler leaves.")
        case Finding.KEEPING_UP:
            return "", gettext("No message is late now.")
    return brief % facts, advice % facts


def _stalls(condition: Condition) -> Iterator[str]:
    for worker, why in condition.where.stalls.items():
        yield gettext("The worker %(worker)s %(why)s.") % {"worker": worker, "why": why}


def _why_unserved(store: Store, condition: Condition) -> str:
    is_expected = (store.kind, store.using) in condition.where.once_served
    if not inventory.is_in_declared_table(store):
        text = gettext("Some messages were left in the table “%s”, which it no longer uses.")
        return text % str(capfirst(store.model._meta.verbose_name_plural))
    if store.kind in registry.kinds or is_expected:
        return gettext("No live worker serves it. Start one with manage.py run_delayqueue_worker.")
    if kinds.is_task(store.kind):
        return gettext("Some of its tasks are for a backend that no live worker serves.")
    if store.queue.name in registry.declared:
        text = gettext("Some messages are in the format “%s”, which no live worker reads.")
        return text % serializer_name_of(store.kind)
    return gettext(
        "This project does not declare it. Unless another program polls for its messages, "
        "declare it with a handler in a queues.py, and start a worker."
    )


def headline(conditions: list[Condition]) -> str:
    troubled = sum(condition.findings[0].needs_attention for condition in conditions)
    if not troubled:
        return gettext("No queue needs attention.")
    text = ngettext("%s queue needs attention.", "%s queues need attention.", troubled)
    return text % whole(troubled)


# JOINED The charts of the last hour or day, from the metrics that workers store.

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
    """Several queues over the same stretch of time."""
    backlogs = [point.backlog for point in points if point.backlog is not None]
    return replace(
        points[0],
        activity=sum([point.activity for point in points], Activity()),
        backlog=sum(backlogs) if backlogs else None,
    )


# JOINED The chart of the coming day.

HOURS = 24
MOST_PARTS = 10


def chart(
    overview: Overview, queue: str | None, cap: int | None, lists: Lists
) -> tuple[Chart, bool]:
    """For one queue or for all, and whether counting stopped at `cap` in some hour."""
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
            place: _count([rows.filter(during) for rows in parts], cap)
            for place, parts in tables.items()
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
) -> list[QuerySet[Any]]:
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


def _count(parts: list[QuerySet[Any]], cap: int | None) -> Count:
    total = Count()
    for rows in parts:
        if cap is None:
            total += Count(rows.count())
        elif not total.capped:
            total += count_up_to(rows, "scheduledAt", cap - total.value)
    return total
