"""The list of workers, read from their heartbeats."""

from collections import defaultdict
from typing import Any

from django.http import HttpRequest, HttpResponse

from ...models import WorkerRecord
from ...status import Count, inventory
from .. import display
from ..base import COUNT_LIMIT, ReportAdmin
from ..lists import index_ranges

NAMED = 5


class WorkerAdmin(ReportAdmin):
    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def report(self, request: HttpRequest, context: dict[str, Any]) -> HttpResponse:
        leased, is_partial = self._leased(request)
        workers: dict[str, dict[str, Any]] = {}
        # A worker has a record in each database that it serves.
        for using in inventory.databases():
            records = WorkerRecord.objects.using(using)
            alive = set(records.alive().values_list("pk", flat=True))
            for record in records.order_by("-heartbeatAt")[:COUNT_LIMIT]:
                messages = leased[record.name]
                worker = workers.setdefault(record.name, {"record": record, "queues": []})
                worker |= {
                    "is_alive": record.name in alive or worker.get("is_alive", False),
                    "queues": sorted({*worker["queues"], *record.queues}),
                    "stalls": sorted({*worker.get("stalls", ()), *(record.stalls or {}).values()}),
                    "started": display.when(record.startedAt),
                    "heartbeat": display.when(record.heartbeatAt),
                    "count": display.number(Count(len(messages), is_partial)),
                    "named": [message for message in messages if message][:NAMED],
                }
        in_order = sorted(workers.values(), key=lambda w: (not w["is_alive"], w["record"].name))
        return self.render_page(request, "workers", workers=in_order, **context)

    def _leased(self, request: HttpRequest) -> tuple[dict[str, list[Any]], bool]:
        """By worker, each running message's name and URL, or None if the user may not view it."""
        leased: dict[str, list[Any]] = defaultdict(list)
        is_partial = False
        for model, using in inventory.tables():
            rows = model._default_manager.using(using)
            near, horizon = index_ranges.near_future(
                rows, index_ranges.of_messages(rows, index_ranges.kinds(rows))
            )
            is_partial |= bool(horizon)
            running = rows.running().order_by("scheduledAt").only("pKind", "pKey", "lockOwner")
            found = [row for part in near for row in running.filter(part)]
            visible = self.visible_urls(request, model, using, [row.pk for row in found])
            for row in found:
                url = visible.get(row.pk)
                leased[row.lockOwner].append(url and (f"{row.queue_name}: {row.pKey}", url))
        return leased, is_partial
