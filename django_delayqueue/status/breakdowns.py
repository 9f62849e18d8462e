"""Reading the pipeline's statistics: how campaigns, groups and workflows' children have done."""

from typing import Any, NamedTuple

from django.db.models import Max, QuerySet, Sum

from ..core import clock, registry
from ..core.clock import HOUR_MS
from ..models import HourlyBreakdown, HourlyStatistic

ROWS = 10
HOURS = 24
COUNTS = ("succeeded", "failed", "cancelled", "expired", "retries")


_Totals = QuerySet[Any, Any]


class Total(NamedTuple):
    """The sums for one campaign, group or parent's queue, within one queue."""

    name: str
    queue: str
    succeeded: int
    failed: int
    cancelled: int
    expired: int
    retries: int
    lateness_max_ms: int | None


def summary(queue: str | None = None) -> dict[str, list[Total]]:
    """Sum up the newest campaigns, whole, and the rest for the last day with any statistics."""
    newest = HourlyStatistic.objects.aggregate(hour=Max("hour"))["hour"]
    rows = HourlyBreakdown.objects.filter(**({"queue": queue} if queue else {}))
    last_day = rows.filter(hour__gt=clock.to_ms(newest or clock.EPOCH) - HOURS * HOUR_MS)
    groups = _totals(last_day, "group")
    return {
        "campaigns": _first(_totals(rows, "campaign").alias(last=Max("hour")), "-last"),
        "failing_groups": _first(groups.filter(all_failed__gt=0), "-all_failed"),
        "late_groups": _first(groups.filter(worst__gt=0), "-worst"),
        "children": _first(_totals(last_day, "parent_queue"), "-all_failed", "-all_succeeded"),
    }


def newest_hours(count: int) -> list[HourlyStatistic]:
    """Return the latest statistics of any queues, the oldest first."""
    return list(HourlyStatistic.objects.order_by("-hour", "-queue")[:count])[::-1]


def keeping_no_successes(statistics: list[HourlyStatistic]) -> list[str]:
    """Name the queues whose successes are not counted, by their options or by these statistics."""
    declared = {queue.name for queue in registry.declared.values() if queue.spec.keep_ms == 0}
    return sorted(declared | {row.queue for row in statistics if not row.keepsSuccesses})


def _totals(rows: QuerySet[HourlyBreakdown], dimension: str) -> _Totals:
    sums = {f"all_{name}": Sum(name) for name in COUNTS}
    parts = rows.filter(dimension=dimension).values_list("name", "queue")
    return parts.annotate(**sums, worst=Max("latenessMax"))


def _first(totals: _Totals, *order: str) -> list[Total]:
    return list(map(Total._make, totals.order_by(*order, "name", "queue")[:ROWS]))
