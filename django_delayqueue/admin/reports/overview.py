"""The overview of all queues, and each queue's own page."""

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _

from ...core import conf
from ...db.store import Location
from ...models import ArchivedMessage, WorkerRecord
from ...status.overview import Condition, Finding, Overview, QueueStatus, worst_first
from .. import display
from ..base import COUNT_LIMIT, Context, Pages
from . import charts, conditions, controls, pipeline
from .charts import SPANS, LiveCharts
from .links import Lists

QUEUES_PER_PAGE = 50
COLUMNS = {**display.STATES, "dead": _("dead")}
NOT_MEASURED = "\N{EN DASH}"
RATES = {"in": _("in / min"), "out": _("out / min"), "failed": _("failures / min")}


def render(pages: Pages, request: HttpRequest, context: Context) -> HttpResponse:
    """Draw the page of the queue that the request names, or else the overview."""
    # The name is a parameter because a path could not hold every name, such as "..".
    overview, name = Overview(), request.GET.get("queue")
    drawn = _QueuePages(pages, request, overview)
    if name and name in overview.names:
        return drawn.of_one(name, context)
    return drawn.of_all(context | {"is_unknown_queue": bool(name)})


class _QueuePages:
    def __init__(self, pages: Pages, request: HttpRequest, overview: Overview) -> None:
        self.pages, self.request, self.overview = pages, request, overview
        self.lists = Lists(pages, request)
        self.cap = None if "all" in request.GET else COUNT_LIMIT

    def of_all(self, context: Context) -> HttpResponse:
        """Draw the overview. All the queues are ranked, and only those on the page are counted."""
        ranked = worst_first(self.overview, self.overview.names)
        page = Paginator(ranked, QUEUES_PER_PAGE).get_page(self.request.GET.get("p"))
        rows = sorted(map(self._row, page), key=lambda row: row["condition"].rank)
        ranked[page.start_index() - 1 : page.end_index()] = [row["condition"] for row in rows]
        span = SPANS.get(self.request.GET.get("span", ""), SPANS["hour"])
        live = LiveCharts([row["condition"] for row in rows], span)
        return self._render(
            "overview",
            None,
            [row | {"sparkline": live.sparkline(row["queue"].name)} for row in rows],
            page=page,
            headline=conditions.headline(ranked),
            is_troubled=any(each.findings[0].needs_attention for each in ranked),
            live=live,
            spans=[(name, each.title, each is span) for name, each in SPANS.items()],
            columns=COLUMNS.values(),
            **context,
        )

    def of_one(self, name: str, context: Context) -> HttpResponse:
        [row] = map(self._row, worst_first(self.overview, [name]))
        locations = [store.location for store in self.overview.whereabouts(name).stores.values()]
        return self._render(
            "queue",
            name,
            [row],
            row=row,
            controls=controls.panel(controls.stores_of(self.overview, name)[0]),
            periods=[LiveCharts([row["condition"]], span) for span in SPANS.values()],
            messages_url=locations and self.lists.url(locations[0], name),
            finished_url=locations
            and self.lists.url(Location(ArchivedMessage, locations[0].using), name),
            **context | {"title": name, "original": name},
        )

    def _render(
        self, template: str, queue: str | None, rows: list[Context], **context: object
    ) -> HttpResponse:
        coming, is_capped = charts.falling_due_chart(self.overview, queue, self.cap, self.lists)
        return self.pages.render_page(
            self.request,
            template,
            rows=rows,
            is_capped=is_capped or any(row["queue"].capped for row in rows),
            falling_due=coming,
            forecast=pipeline.outlook({row["queue"].name: row["url"] for row in rows}, queue),
            history=pipeline.history(queue),
            has_metrics=conf.options().METRICS,
            errors_url=self._errors_url(queue),
            groups_url=self.pages.page_url("groups", queue=queue),
            campaigns_url=self.pages.page_url("campaigns"),
            **context,
        )

    def _errors_url(self, queue: str | None) -> str | None:
        if not self.pages.may_view(self.request, ArchivedMessage):
            return None
        return self.pages.page_url("errors", model=ArchivedMessage, queue=queue)

    def _row(self, condition: Condition) -> Context:
        queue = self.overview.of(condition.name, cap=self.cap)
        condition, recent = condition.knowing(queue), condition.recent
        age, drain = queue.oldest_due_age, recent.time_to_drain
        links = {
            Finding.STOPPED_GROUPS: self.pages.page_url("groups", queue=queue.name),
            Finding.DEAD_LETTERS: self._errors_url(queue.name),
        }
        remarks = conditions.remarks(condition, queue)
        return {
            "queue": queue,
            "condition": condition,
            "url": self.pages.page_url("changelist", queue=queue.name),
            "remarks": [(remark, links.get(remark.finding)) for remark in remarks],
            "rates": [
                {
                    "label": label,
                    "state": state,
                    "is_some": bool(value),
                    "number": NOT_MEASURED if value is None else display.rate(value),
                }
                for (state, label), value in zip(RATES.items(), recent.measured_rates, strict=True)
            ],
            "cells": [self._cell(queue, state) for state in COLUMNS],
            "window": recent.is_watched and display.duration(recent.minutes * 60),
            "workers_url": queue.workers
            and self.pages.list_url(self.request, WorkerRecord, queue=queue.name),
            "oldest": None if age is None else display.short_span(age.total_seconds()),
            "drain": display.short_span(drain.total_seconds()) if drain else None,
        }

    def _cell(self, queue: QueueStatus, state: str) -> Context:
        counts = {location: counts[state] for location, counts in queue.locations.items()}
        number = self.lists.number(counts, queue=queue.name, state=state)
        return {
            "label": COLUMNS[state],
            "state": state,
            "is_some": queue.counts[state].value > 0,
            "number": number,
            "url": number.url,
        }
