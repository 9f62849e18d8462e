"""The charts and tables of what the Spark pipeline computes: statistics, and a forecast."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from django.db.models import Max, Sum
from django.utils import dateformat
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ...core import clock
from ...core.clock import HOUR_MS
from ...models import HourlyStatistic, QueueForecast
from ...models.metrics import Hour
from ...status import breakdowns, forecasts
from ...status.forecasts import hour_of
from .. import display
from ..base import Context
from ..display import duration, whole
from .charts import HOURS, Bar, Block, Chart, simple_bars

STALE_AFTER_MS = 2 * HOUR_MS
# Each table's title, and the heading of its first column.
TABLES = {
    "campaigns": (_("Newest campaigns"), _("Campaign")),
    "failing_groups": (_("Groups that failed most"), _("Group")),
    "late_groups": (_("Groups that ran latest"), _("Group")),
    "children": (_("Children of workflows"), _("Parent's queue")),
}
FIGURES = _("Succeeded"), _("Failed"), _("Cancelled"), _("Expired"), _("Retries"), _("Most late")


@dataclass(frozen=True)
class History:
    """The section of a page that shows the statistics."""

    charts: list[Chart]
    tables: list[Context]
    computed: str | None
    is_stale: bool


def history(queue: str | None) -> History | None:
    """The last day that the pipeline has seen, or None if it has never run."""
    statistics = HourlyStatistic.objects.all()
    newest = statistics.order_by("-hour").values_list("hour", flat=True).first()
    if newest is None:
        return None
    computed = statistics.filter(hour=newest).aggregate(at=Max("computedAt"))["at"]
    last = hour_of(max(clock.to_ms(newest), clock.to_ms(computed)))
    starts = range(last - (HOURS - 1) * HOUR_MS, last + 1, HOUR_MS)
    rows = statistics.filter(hour__gte=starts[0], **({"queue": queue} if queue else {}))
    totals = {"done": Sum("succeeded"), "dead": Sum("failed"), "late": Max("latenessP95")}
    found: Any = rows.values("hour").annotate(**totals)
    hours = {clock.to_ms(row["hour"]): row for row in found}

    def bars(column: str, show: Callable[[float], str]) -> list[Bar]:
        return simple_bars(starts, [int(hours.get(at, {}).get(column) or 0) for at in starts], show)

    done, dead = bars("done", whole), bars("dead", whole)
    late = [
        Bar(bar.start, gettext("not measured"), [])
        if hours.get(bar.start, {}).get("late") is None
        else bar
        for bar in bars("late", _duration)
    ]
    uncounted = gettext("Queues that keep no successes (keep=0) are not counted.")
    charts = [
        Chart(
            "succeeded",
            gettext("Throughput"),
            gettext("%s succeeded") % whole(sum(bar.value for bar in done)),
            done,
            whole,
            note=uncounted if rows.filter(keepsSuccesses=False).exists() else "",
        ),
        Chart(
            "failed",
            gettext("Failures"),
            gettext("%s failed for good") % whole(sum(bar.value for bar in dead)),
            dead,
            whole,
        ),
        Chart(
            "retrying",
            gettext("Lateness"),
            gettext("95th percentile") if queue else gettext("95th percentile, worst queue"),
            late,
            _duration,
        ),
    ]
    is_stale = clock.now_ms() - clock.to_ms(computed) > STALE_AFTER_MS
    tables = [_table(name, totals) for name, totals in breakdowns.summary(queue).items() if totals]
    return History(charts, tables, display.when_exactly(computed), is_stale)


def _table(name: str, totals: list[breakdowns.Total]) -> Context:
    rows = []
    for label, queue, *counts, late in totals:
        cells = [*map(whole, counts), "-" if late is None else _duration(late)]
        rows.append((label, queue, list(zip(FIGURES, cells, strict=True))))
    title, heading = TABLES[name]
    return {"id": name, "title": title, "heading": heading, "columns": FIGURES, "rows": rows}


@dataclass(frozen=True)
class Peak:
    """The worst of a queue's hours. What cannot be known without run times is empty."""

    queue: str
    url: str
    due: str
    remarks: list[str]
    needs: str = ""
    lateness: str = ""
    is_late: bool = False


@dataclass(frozen=True)
class Outlook:
    """The section of a page that shows the forecast."""

    computed: str | None
    is_stale: bool
    peaks: list[Peak]
    charts: list[Chart]


def outlook(urls: Mapping[str, str], queue: str | None) -> Outlook | None:
    """The forecast for the queues whose pages' URLs are given by name, or None if none has one."""
    found = list(QueueForecast.objects.filter(queue__in=urls).order_by("queue"))
    if not found:
        return None
    now, oldest = clock.now_ms(), min(forecast.computedAt for forecast in found)
    starts = range(hour_of(now), hour_of(now) + HOURS * HOUR_MS, HOUR_MS)
    has_run_out = any(clock.to_ms(forecast.endsAt) <= now for forecast in found)
    peaks, charts = [], []
    for forecast in found:
        if hours := [hour for hour in forecast.hours if hour.start >= starts[0]]:
            peaks.append(_peak(forecast, hours, urls[forecast.queue]))
            if queue and forecast.source:
                charts = _charts(forecast, starts)
    is_stale = has_run_out or now - clock.to_ms(oldest) > STALE_AFTER_MS
    return Outlook(display.when_exactly(oldest), is_stale, peaks, charts)


def _peak(forecast: QueueForecast, hours: list[Hour], url: str) -> Peak:
    due, remarks = whole(sum(hour.due for hour in hours)), list(forecasts.remarks(forecast))
    if forecast.source is None:
        return Peak(forecast.queue, url, due, remarks)
    busiest = max(hours, key=lambda hour: hour.needs or 0)
    worst = max(hour.lateness or 0 for hour in hours)
    facts = {
        "needs": whole(busiest.needs or 0),
        "hour": dateformat.format(display.local(clock.to_datetime(busiest.start)), "D H:i"),
        "aim": _aim(forecast),
    }
    if busiest.is_limited:
        needs = gettext("%(needs)s on %(hour)s, at its limit")
    else:
        needs = gettext("%(needs)s on %(hour)s, %(aim)s")
    return Peak(
        forecast.queue,
        url,
        due,
        remarks,
        needs=needs % facts,
        lateness=f"{_duration(worst)} {_given(forecast)}",
        is_late=worst > forecast.within,
    )


def _charts(forecast: QueueForecast, starts: range) -> list[Chart]:
    hours = {hour.start: hour for hour in forecast.hours}
    end = clock.to_ms(forecast.endsAt)

    def bars(field: str, show: Callable[[float], str]) -> list[Bar]:
        values = [getattr(hours[start], field) if start in hours else 0 for start in starts]
        return [
            Bar(start, show(value), [Block(value)])
            if start < end
            else Bar(start, gettext("not forecast"), [], is_gap=True)
            for start, value in zip(starts, values, strict=True)
        ]

    needs, lateness = bars("needs", whole), bars("lateness", _duration)
    charts = [
        Chart("running", gettext("Threads needed"), _aim(forecast), needs, whole),
        Chart("retrying", gettext("Expected lateness"), _given(forecast), lateness, _duration),
    ]
    return [chart for chart in charts if chart.top]


def _aim(forecast: QueueForecast) -> str:
    return gettext("to start within %s") % _duration(forecast.within)


def _given(forecast: QueueForecast) -> str:
    if forecast.isAsync:
        text = ngettext("with %s coroutine", "with %s coroutines", forecast.threads)
    else:
        text = ngettext("with %s thread", "with %s threads", forecast.threads)
    return text % whole(forecast.threads)


def _duration(ms: float) -> str:
    return duration(ms / 1000)
