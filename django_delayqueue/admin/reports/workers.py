"""The Workers page: each worker's heartbeat, and the messages that it is running."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from django.contrib.admin.utils import quote
from django.db.models import Q
from django.http import HttpRequest, HttpResponse

from ...core import clock
from ...db.store import Location, Store, by_table
from ...models import QueueState, WorkerRecord
from ...models.columns import Claimable
from ...models.querysets import in_state
from ...status import inventory
from ...status.counting import SHORT_LEASE_MS, Count
from ...status.overview import Overview
from .. import display, index_ranges
from ..base import COUNT_LIMIT, Context, Pages
from .links import Lists

NAMED = 5
QUEUES_SHOWN = 12


@dataclass
class Worker:
    """One worker, put together from its record in each database that it serves."""

    record: WorkerRecord
    is_alive: bool = False
    queues: set[str] = field(default_factory=set)
    stalls: set[str] = field(default_factory=set)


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
        counts = {p: Count(len(r.ids[name]), r.is_partial) for p, r in running.items()}
        queues = sorted(worker.queues)
        rows.append(
            {
                "record": worker.record,
                "is_alive": worker.is_alive,
                "stalls": sorted(worker.stalls),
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
    context |= {"workers": rows, "subtitle": queue}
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
    """All workers, the live ones first; or just the live ones that serve a queue."""
    found: dict[str, Worker] = {}
    serving = set()
    for using in inventory.databases():
        records = WorkerRecord.objects.using(using)
        alive = set(records.alive().values_list("pk", flat=True))
        for record in records.order_by("-heartbeatAt")[:COUNT_LIMIT]:
            worker = found.setdefault(record.name, Worker(record))
            worker.is_alive |= record.name in alive
            worker.queues.update(record.queues)
            worker.stalls.update((record.stalls or {}).values())
            if record.name in alive and queue in record.queues:
                serving.add(record.name)
    chosen = [worker for name, worker in found.items() if queue is None or name in serving]
    return sorted(chosen, key=lambda worker: (not worker.is_alive, worker.record.name))


def _running(overview: Overview, stores: list[Store]) -> Running:
    """Find the running messages in the table that these stores share.

    No index holds them, so the next due times are read.
    """
    model, using = stores[0].location
    rows, now = model._base_manager.using(using), clock.now_ms()
    ranges = [
        Q(**store.shape.of_kind(store.kind), priority=front.priority)
        for store in stores
        for front in overview.fronts(store)
    ]
    if len(ranges) <= index_ranges.MAX_RANGES:
        near, horizon = index_ranges.near_future(rows, ranges)
        is_partial = horizon is not None
    else:  # one query for all, which finds the leases that workers keep short by renewing
        levels = {front.priority for store in stores for front in overview.fronts(store)}
        soon = Q(priority__in=sorted(levels), scheduledAt__lt=now + SHORT_LEASE_MS)
        kinds = Q(pKind__in=[store.kind for store in stores]) if stores[0].shape.has_keys else Q()
        near, is_partial = [kinds & soon], True
    leases = rows.filter(in_state("running")).order_by("scheduledAt").values_list("lockOwner", "pk")
    ids = defaultdict(list)
    for part in near:
        for holder, pk in leases.filter(part):
            ids[holder].append(pk)
    return Running(ids, is_partial)
