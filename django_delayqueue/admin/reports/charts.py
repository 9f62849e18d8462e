"""The overview's charts: a bar for each of 24 hours, drawn as SVG by a template."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Max, Q, QuerySet, Sum
from django.utils import dateformat
from django.utils.translation import gettext

from ...core import clock
from ...models import HourlyStatistic
from ...status.counting import Count, count_up_to
from ...storage.store import Store, by_table
from .. import display
from ..lists import index_ranges
from ..lists.filters import HOUR

HOURS = 24
MOST_PARTS = 10


@dataclass(frozen=True)
class Bar:
    start: int
    value: int
    text: str
    url: str | None = None


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    summary: str
    bars: Sequence[Bar]
    note: str = ""

    @property
    def tallest(self) -> Bar:
        return max(self.bars, key=lambda bar: bar.value)

    def shapes(self) -> Iterator[dict[str, Any]]:
        """Percentages, formatted here because a template might localize the decimal point."""
        step, top = 100 / len(self.bars), self.tallest.value or 1
        for index, bar in enumerate(self.bars):
            height = max(100 * bar.value / top, 2) if bar.value else 0
            hour = dateformat.format(_local(bar.start), "H:i")
            yield {
                "x": f"{index * step:.2f}%",
                "y": f"{100 - height:.2f}%",
                "width": f"{step * 0.85:.2f}%",
                "height": f"{height:.2f}%",
                "label": f"{hour}: {bar.text}",
                "tick": hour if index % 6 == 0 else None,
                "url": bar.url if bar.value else None,
            }


def _local(ms: int) -> datetime:
    return display.local(clock.to_datetime(ms))


def falling_due(
    stores: Sequence[Store], cap: int | None, link: Callable[..., str | None]
) -> tuple[Chart, bool]:
    """The chart, and whether counting stopped at `cap` in some hour."""
    now, parts = clock.now_ms(), list(_waiting(stores, cap))
    first, bars, total = now - now % HOUR, [], Count()
    for start in range(first, first + HOURS * HOUR, HOUR):
        during = Q(scheduledAt__gt=max(start - 1, now), scheduledAt__lt=start + HOUR)
        count = _count([rows.filter(during) for rows in parts], cap)
        span = {"after": start, "before": start + HOUR}
        url = link(**{name: f"{_local(ms):%Y-%m-%dT%H:%M}" for name, ms in span.items()})
        bars.append(Bar(start, count.value, display.number(count), url))
        total += count
    summary = gettext("%s in the coming day") % display.number(total)
    return Chart("scheduled", gettext("Falling due"), summary, bars), total.capped


def _waiting(stores: Sequence[Store], cap: int | None) -> Iterator[QuerySet[Any]]:
    """The stores' rows, as querysets that are filtered and ordered to use the poll index."""
    for same in by_table(stores):
        model, using = same[0].place
        kinds = [store.kind for store in same] if same[0].shape.has_keys else None
        rows = model._base_manager.using(using).filter(Q(pKind__in=kinds) if kinds else Q())
        # The order keeps PostgreSQL from scanning the table in the hope of early matches.
        rows = rows.order_by(*(["pKind"] if kinds else []), "priority", "scheduledAt")
        levels = index_ranges.priorities(index_ranges.of_messages(rows, kinds))
        # Given several priorities, it reads every match before it stops at a limit.
        if cap and 1 < len(levels) <= MOST_PARTS and rows.values("priority")[HOURS * cap :][:1]:
            yield from (rows.filter(priority=level) for level in levels)
        else:
            yield rows.filter(priority__in=levels) if levels else rows


def _count(parts: list[QuerySet[Any]], cap: int | None) -> Count:
    total = Count()
    for rows in parts:
        if cap is None:
            total += Count(rows.count())
        elif not total.capped:
            total += count_up_to(rows, "scheduledAt", cap - total.value)
    return total


@dataclass(frozen=True)
class History:
    charts: list[Chart]
    computed: str | None
    is_stale: bool


def history(queue: str | None) -> History | None:
    """The last day that the pipeline has seen, or None if it has never run."""
    statistics = HourlyStatistic.objects.all()
    newest = statistics.order_by("-hour").values_list("hour", flat=True).first()
    if newest is None:
        return None
    computed = statistics.filter(hour=newest).aggregate(at=Max("computedAt"))["at"]
    last = max(clock.to_ms(newest), clock.to_ms(computed)) // HOUR * HOUR
    starts = range(last - (HOURS - 1) * HOUR, last + 1, HOUR)
    rows = statistics.filter(hour__gte=starts[0], **({"queue": queue} if queue else {}))
    totals = {"done": Sum("succeeded"), "dead": Sum("failed"), "late": Max("latenessP95")}
    found: Any = rows.values("hour").annotate(**totals)
    hours = {clock.to_ms(row["hour"]): row for row in found}

    def bars(column: str, show: Callable[[int], str]) -> list[Bar]:
        values = [int(hours.get(start, {}).get(column) or 0) for start in starts]
        return [Bar(start, n, show(n)) for start, n in zip(starts, values, strict=True)]

    done, dead, late = bars("done", _number), bars("dead", _number), bars("late", _duration)
    uncounted = gettext("Queues that keep no successes (keep=0) are not counted.")
    charts = [
        Chart(
            "succeeded",
            gettext("Throughput"),
            gettext("%s succeeded") % _number(sum(bar.value for bar in done)),
            done,
            uncounted if rows.filter(keepsSuccesses=False).exists() else "",
        ),
        Chart(
            "failed",
            gettext("Failures"),
            gettext("%s failed for good") % _number(sum(bar.value for bar in dead)),
            dead,
        ),
        Chart(
            "retrying",
            gettext("Lateness"),
            gettext("95th percentile") if queue else gettext("95th percentile, worst queue"),
            late,
        ),
    ]
    is_stale = clock.now_ms() - clock.to_ms(computed) > 2 * HOUR
    return History(charts, display.when_exactly(computed), is_stale)


def _number(value: int) -> str:
    return display.number(Count(value))


def _duration(ms: int) -> str:
    return gettext("%d ms") % ms if ms < 2000 else display.span(ms / 1000)
