"""How campaigns, groups and workflows' children have done, from the pipeline's statistics."""

from typing import Any, NamedTuple

from django.db.models import Max, Sum

from ..core import clock
from ..models import HourlyBreakdown, HourlyStatistic

ROWS = 10
HOURS = 24
COUNTS = ("succeeded", "failed", "cancelled", "expired", "retries")


class Total(NamedTuple):
    name: str
    queue: str
    succeeded: int
    failed: int
    cancelled: int
    expired: int
    retries: int
    lateness_max_ms: int | None


def summary(queue: str | None = None) -> dict[str, list[Total]]:
    """The newest campaigns, whole, and the rest for the last day in which anything finished."""
    newest = HourlyStatistic.objects.aggregate(hour=Max("hour"))["hour"]
    rows = HourlyBreakdown.objects.filter(**({"queue": queue} if queue else {}))
    last_day = rows.filter(hour__gt=clock.to_ms(newest or clock.EPOCH) - HOURS * 3_600_000)
    groups = _totals(last_day, "group")
    return {
        "campaigns": _first(_totals(rows, "campaign").alias(last=Max("hour")), "-last"),
        "failing_groups": _first(groups.filter(all_failed__gt=0), "-all_failed"),
        "late_groups": _first(groups.filter(worst__gt=0), "-worst"),
        "children": _first(_totals(last_day, "parent_queue"), "-all_failed", "-all_succeeded"),
    }


def _totals(rows: Any, dimension: str) -> Any:
    sums = {f"all_{name}": Sum(name) for name in COUNTS}
    parts = rows.filter(dimension=dimension).values_list("name", "queue")
    return parts.annotate(**sums, worst=Max("latenessMax"))


def _first(totals: Any, *order: str) -> list[Total]:
    return list(map(Total._make, totals.order_by(*order, "name", "queue")[:ROWS]))
