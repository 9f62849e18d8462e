"""The filters beside the list of stored schedules."""

from typing import Any

from django.db.models import Q
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from ...core import clock, registry, validation
from ...maintenance.stored_schedules.checking import problems_for_workers
from ...schedules.downtime import MOST_GRACE_MS
from ..editing.fields import as_validation_error
from ..lists.filters import MAX_CHOICES, Filter

MOST_CHECKED = 1000

_GOING_ON = Q(enabled=True, look_at__isnull=False)


class QueueFilter(Filter):
    title = _("queue")
    parameter_name = "queue"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        declared = sorted({queue.name for queue in list(registry.kinds.values())})
        return [
            (name, name) for name in sorted({*declared[:MAX_CHOICES], self.value() or ""} - {""})
        ]

    def narrow(self, rows: Any, value: str) -> Any:
        with as_validation_error():
            return rows.filter(queue=validation.name(value))


class StatusFilter(Filter):
    title = _("status")
    parameter_name = "status"
    options = {
        "active": _("active"),
        "paused": _("paused"),
        "failing": _("failing or invalid"),
        "overdue": _("overdue"),
        "ended": _("ended"),
    }

    def narrow(self, rows: Any, value: str) -> Any:
        if value in ("active", "failing"):
            cannot_run = _cannot_run(rows)
            return rows.filter(_GOING_ON, cannot_run if value == "failing" else ~cannot_run)
        conditions = {
            "paused": Q(enabled=False),
            "overdue": Q(next_run_at__lt=clock.after(-MOST_GRACE_MS)),
            "ended": Q(enabled=True, look_at__isnull=True),
        }
        return rows.filter(conditions[value])


def _cannot_run(rows: Any) -> Q:
    """SQL cannot tell whether a task is gone or a payload fits, so the next to run are checked."""
    declared = {queue.name for queue in list(registry.kinds.values())}
    known = ~Q(error="") | ~Q(queue__in=declared)
    others = rows.filter(_GOING_ON, ~known).order_by("look_at")[:MOST_CHECKED]
    return known | Q(pk__in=[row.pk for row in others if problems_for_workers(row).stop_workers])
