"""The Workers page: each worker's heartbeat, and the messages that it is running."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from django.contrib.admin.utils import quote
from django.http import HttpRequest, HttpResponse
from django.utils.text import capfirst
from django.utils.translation import gettext

from ...core import clock
from ...core.clock import HOUR_MS
from ...core.kinds import is_celery
from ...db.bounded import POLL_INDEX, along, read_each
from ...db.store import Location, Store, by_table
from ...models import QueueState, WorkerRecord
from ...models.columns import Claimable
from ...status import inventory
from ...status.counting import Count, ahead_of
from ...status.overview import Overview
from .. import display
from ..base import COUNT_LIMIT, Context, Pages
from .links import Lists

NAMED = 5
# Running messages are looked for among this many of each queue and priority, and of a whole table.
LOOKAHEAD, MOST_READ = 1000, 200_000
QUEUES_SHOWN = 12
STOPPED_SHOWN, STOPPED_SHOWN_MS = 10, HOUR_MS


@dataclass
class Worker:
    """One worker, put together from its record in each database that it serves."""

    record: WorkerRecord
    is_alive: bool = False
    queues: set[str] = field(default_factory=set)
    stalls: set[str] = field(default_factory=set)

    @property
    def has_stopped(self) -> bool:
        return self.record.phase == WorkerRecord.Phase.STOPPED

    @property
    def is_celerys(self) -> bool:
        return any(map(is_celery, self.record.kinds))

    def condition(self) -> tuple[str, list[str]]:
        """Its badge, and the sentences beneath that."""
        if self.has_stopped:
            return display.badge("paused", self.record.get_phase_display()), []
        if not self.is_alive:
            note = gettext("It was killed, or cannot reach the database.")
            return display.badge("failed", gettext("silent")), [note]
        if self.stalls:
            notes = [str(capfirst(why)) for why in sorted(self.stalls)]
            return display.badge("failed", gettext("stalled")), notes
        if self.record.phase:
            note = gettext("It claims nothing, and exits when its handlers have finished.")
            return display.badge("retrying", self.record.get_phase_display()), [note]
        return display.badge("succeeded", gettext("alive")), []


@dataclass
class Running:
    ids: dict[str, list[object]]
    """By their holder."""
    is_partial: bool


def render(pages: Pages, request: HttpRequest, context: Context) -> HttpResponse:
    queue = request.GET.get("queue") or None
    workers, lists = _workers(queue), Lists(pages, request)
    overview = Overview()
    running = {same[0].location: _running(overview, same) for same in by_table(overview.stores)}
    names = _names(pages, request, running, workers)
    rows = []
    for worker in workers:
        name = worker.record.name
        counts = {
            location: Count(len(table.ids[name]), table.is_partial and not worker.has_stopped)
            for location, table in running.items()
        }
        queues, (badge, notes) = sorted(worker.queues), worker.condition()
        rows.append(
            {
                "record": worker.record,
                "badge": badge,
                "notes": notes,
                "is_celerys": worker.is_celerys,
                "queues": [
                    (each, pages.list_url(request, QueueState, queue=each))
                    for each in queues[:QUEUES_SHOWN]
                ],
                "more_queues": queues[QUEUES_SHOWN:],
                "started": display.when(worker.record.startedAt),
                "heartbeat": display.when(worker.record.heartbeatAt),
                "count": lists.number(counts, state="running", lease_holder=name),
                "named": names[name][:NAMED],
            }
        )
    is_any_alive = any(worker.is_alive for worker in workers)
    context |= {"workers": rows, "subtitle": queue, "is_any_alive": is_any_alive}
    return pages.render_page(request, "workers", **context)


def _names(
    pages: Pages, request: HttpRequest, running: dict[Location, Running], workers: list[Worker]
) -> dict[str, list[tuple[str, str | None]]]:
    """By worker, the name and URL of a few running messages that the user may view."""
    found = defaultdict(list)
    for location, table in running.items():
        ids = [pk for worker in workers for pk in table.ids[worker.record.name][:NAMED]]
        for row, name, url in _visible(pages, request, location, ids):
            found[row.lockOwner].append((name, url))
    return found


def _visible(
    pages: Pages, request: HttpRequest, location: Location, ids: list[object]
) -> Iterator[tuple[Claimable, str, str | None]]:
    """Each of these rows that the user may view, with its name and URL."""
    if not (ids and pages.may_view(request, location.model)):
        return
    owner: Any = pages.admin_site.get_model_admin(location.model)
    rows = owner.get_queryset(request).using(location.using)
    if hasattr(owner, "row_url"):
        for row in owner.for_list(rows).filter(pk__in=ids).order_by("pk"):
            yield row, str(row), owner.row_url(row)
    else:
        for pk, row in rows.in_bulk(ids).items():
            name = f"{location.model._meta.verbose_name}: {row}"
            yield row, name, pages.page_url("change", quote(str(pk)), model=location.model)


def _workers(queue: str | None) -> list[Worker]:
    """The live workers, the silent and the lately stopped; or just those that serve a queue."""
    found: dict[str, Worker] = {}
    serving = set()
    for using in inventory.databases():
        records = WorkerRecord.objects.using(using).order_by("-heartbeatAt")
        alive = set(records.alive().values_list("pk", flat=True))
        lately = records.filter(heartbeatAt__gte=clock.now_ms() - STOPPED_SHOWN_MS)
        stopped = lately.filter(phase=WorkerRecord.Phase.STOPPED)[:STOPPED_SHOWN]
        for record in [*records.on_record()[:COUNT_LIMIT], *stopped]:
            worker = found.setdefault(record.name, Worker(record))
            worker.is_alive |= record.name in alive
            worker.queues.update(record.queues)
            worker.stalls.update((record.stalls or {}).values())
        if queue is not None:
            serving |= {record.name for record in records.serving() if queue in record.queues}
    chosen = [worker for name, worker in found.items() if queue is None or name in serving]
    return sorted(chosen, key=lambda each: (not each.is_alive, each.has_stopped, each.record.name))


def _running(overview: Overview, stores: list[Store]) -> Running:
    """Find the running messages in the table that these stores share.

    No index holds them, so the next due times are read.
    """
    now, is_partial = clock.now_ms(), False
    rows = along(stores[0].model._base_manager.using(stores[0].using), POLL_INDEX)
    ahead = rows.filter(ahead_of(now)).order_by("scheduledAt")
    parts = [
        ahead.filter(**store.shape.of_kind(store.kind), priority=front.priority)
        for store in stores
        for front in overview.fronts(store)
    ]
    # Workers keep their leases short by renewing them, so those come first.
    most = max(min(LOOKAHEAD, MOST_READ // max(len(parts), 1)), 1)
    ids, to_python = defaultdict(list), stores[0].model._meta.pk.to_python
    for part in read_each(
        [each.values_list("pk", "lockOwner", "lockUuid")[:most] for each in parts]
    ):
        is_partial |= len(part) == most
        for pk, holder, token in part:
            if token is not None:
                ids[holder].append(to_python(pk))
    return Running(ids, is_partial)
