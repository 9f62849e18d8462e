"""The pipeline's forecast, beside the chart of what falls due."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from django.utils import dateformat
from django.utils.translation import gettext, ngettext

from ...core import clock
from ...core.lateness import HOUR_MS, Hour, hour_of
from ...models import QueueForecast
from ...status import forecasts
from .. import display
from . import falling_due, wording
from .charts import Bar, Block, Chart

STALE_AFTER_MS = 2 * HOUR_MS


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
    computed: str | None
    is_stale: bool
    peaks: list[Peak]
    charts: list[Chart]


def outlook(urls: Mapping[str, str], queue: str | None) -> Outlook | None:
    """For the queues on a page, which come with their own pages' URLs. None if none has one."""
    found = list(QueueForecast.objects.filter(queue__in=urls).order_by("queue"))
    if not found:
        return None
    now, oldest = clock.now_ms(), min(forecast.computedAt for forecast in found)
    starts = range(hour_of(now), hour_of(now) + falling_due.HOURS * HOUR_MS, HOUR_MS)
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
    due, remarks = wording.whole(sum(hour.due for hour in hours)), list(forecasts.remarks(forecast))
    if forecast.source is None:
        return Peak(forecast.queue, url, due, remarks)
    busiest = max(hours, key=lambda hour: hour.needs or 0)
    worst = max(hour.lateness or 0 for hour in hours)
    facts = {
        "needs": wording.whole(busiest.needs or 0),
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
            Bar(start, show(value) if start < end else gettext("not forecast"), [Block(value)])
            for start, value in zip(starts, values, strict=True)
        ]

    needs, lateness = bars("needs", wording.whole), bars("lateness", _duration)
    charts = [
        Chart("running", gettext("Threads needed"), _aim(forecast), needs, wording.whole),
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
    return text % wording.whole(forecast.threads)


def _duration(ms: float) -> str:
    return wording.duration(ms / 1000)
