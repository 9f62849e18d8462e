"""The charts of the statistics that the Spark pipeline computes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.db.models import Max, Sum
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core import clock
from ...models import HourlyStatistic
from ...status import breakdowns
from .. import display
from ..lists.filters import HOUR
from . import wording
from .charts import Bar, Chart, simple_bars

HOURS = 24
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
    charts: list[Chart]
    tables: list[dict[str, Any]]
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

    def bars(column: str, show: Callable[[float], str]) -> list[Bar]:
        return simple_bars(starts, [int(hours.get(at, {}).get(column) or 0) for at in starts], show)

    done, dead = bars("done", wording.whole), bars("dead", wording.whole)
    uncounted = gettext("Queues that keep no successes (keep=0) are not counted.")
    charts = [
        Chart(
            "succeeded",
            gettext("Throughput"),
            gettext("%s succeeded") % wording.whole(sum(bar.value for bar in done)),
            done,
            wording.whole,
            note=uncounted if rows.filter(keepsSuccesses=False).exists() else "",
        ),
        Chart(
            "failed",
            gettext("Failures"),
            gettext("%s failed for good") % wording.whole(sum(bar.value for bar in dead)),
            dead,
            wording.whole,
        ),
        Chart(
            "retrying",
            gettext("Lateness"),
            gettext("95th percentile") if queue else gettext("95th percentile, worst queue"),
            bars("late", _duration),
            _duration,
        ),
    ]
    is_stale = clock.now_ms() - clock.to_ms(computed) > 2 * HOUR
    tables = [_table(name, totals) for name, totals in breakdowns.summary(queue).items() if totals]
    return History(charts, tables, display.when_exactly(computed), is_stale)


def _table(name: str, totals: list[breakdowns.Total]) -> dict[str, Any]:
    rows = []
    for label, queue, *counts, late in totals:
        cells = [*map(wording.whole, counts), "-" if late is None else _duration(late)]
        rows.append((label, queue, list(zip(FIGURES, cells, strict=True))))
    title, heading = TABLES[name]
    return {"id": name, "title": title, "heading": heading, "columns": FIGURES, "rows": rows}


def _duration(ms: float) -> str:
    return wording.duration(ms / 1000)
