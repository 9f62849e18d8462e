"""What the overview and a queue's own page show."""

from typing import Any

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext_lazy as _

from ... import status
from ...core import conf
from ...models import ArchivedMessage, WorkerRecord
from ...status import conditions
from ...status.conditions import Condition
from ...storage.store import Place
from .. import display
from ..base import COUNT_LIMIT, Pages
from . import falling_due, forecast, pipeline, refreshing, wording
from .links import Lists
from .live_charts import SPANS, LiveCharts

QUEUES_PER_PAGE = 50
COLUMNS = {**display.STATES, "dead": _("dead")}
RATES = {"in": _("in / min"), "out": _("out / min"), "failed": _("failures / min")}

Row = dict[str, Any]


class QueuePages:
    def __init__(self, pages: Pages, request: HttpRequest, overview: status.Overview) -> None:
        self.pages, self.request, self.overview = pages, request, overview
        self.lists = Lists(pages, request)
        self.cap = None if "all" in request.GET else COUNT_LIMIT

    def of_all(self, context: dict[str, Any]) -> HttpResponse:
        """All the queues are ranked, and only those on the page are counted."""
        ranked = conditions.worst_first(self.overview, self.overview.names)
        page = Paginator(ranked, QUEUES_PER_PAGE).get_page(self.request.GET.get("p"))
        rows = sorted(map(self._row, page), key=lambda row: row["condition"].rank)
        ranked[page.start_index() - 1 : page.end_index()] = [row["condition"] for row in rows]
        span = SPANS.get(self.request.GET.get("span", ""), SPANS["hour"])
        live = LiveCharts([row["queue"].name for row in rows], span)
        return self._render(
            "overview",
            None,
            [row | {"sparkline": live.sparkline(row["queue"].name)} for row in rows],
            page=page,
            headline=wording.headline(ranked),
            is_troubled=any(each.findings[0].needs_attention for each in ranked),
            live=live,
            spans=[(name, each.title, each is span) for name, each in SPANS.items()],
            columns=COLUMNS.values(),
            **context,
        )

    def of_one(self, name: str, context: dict[str, Any]) -> HttpResponse:
        [row] = map(self._row, conditions.worst_first(self.overview, [name]))
        places = [store.place for store in self.overview.whereabouts(name).stores.values()]
        return self._render(
            "queue",
            name,
            [row],
            row=row,
            periods=[LiveCharts([name], span) for span in SPANS.values()],
            messages_url=places and self.lists.url(places[0], name),
            finished_url=places and self.lists.url(Place(ArchivedMessage, places[0].using), name),
            **context | {"title": name, "original": name},
        )

    def _render(
        self, template: str, queue: str | None, rows: list[Row], **context: Any
    ) -> HttpResponse:
        coming, is_capped = falling_due.chart(self.overview, queue, self.cap, self.lists)
        return self.pages.render_page(
            self.request,
            template,
            rows=rows,
            is_capped=is_capped or any(row["queue"].capped for row in rows),
            falling_due=coming,
            forecast=forecast.outlook({row["queue"].name: row["url"] for row in rows}, queue),
            history=pipeline.history(queue),
            has_metrics=conf.options().METRICS,
            errors_url=self.pages.may_view(self.request, ArchivedMessage)
            and self.pages.page_url("errors", model=ArchivedMessage, queue=queue),
            groups_url=self.pages.page_url("groups", queue=queue),
            campaigns_url=self.pages.page_url("campaigns"),
            **refreshing.context(self.request),
            **context,
        )

    def _row(self, condition: Condition) -> Row:
        queue = self.overview.of(condition.name, cap=self.cap)
        condition, recent = condition.knowing(queue), condition.recent
        age, drain = queue.oldest_due_age, recent.time_to_drain
        rates = [recent.in_per_minute, recent.out_per_minute, recent.failures_per_minute]
        return {
            "queue": queue,
            "condition": condition,
            "url": self.pages.page_url("changelist", queue=queue.name),
            "remarks": wording.remarks(condition),
            "rates": [
                {
                    "label": label,
                    "state": state,
                    "is_some": value > 0,
                    "number": wording.rate(value),
                }
                for (state, label), value in zip(RATES.items(), rates, strict=True)
            ],
            "cells": [self._cell(queue, state) for state in COLUMNS],
            "stopped": display.number(queue.stopped_groups),
            "groups_url": self.pages.page_url("groups", queue=queue.name),
            "workers_url": queue.workers
            and self.pages.list_url(self.request, WorkerRecord, queue=queue.name),
            "oldest": None if age is None else wording.short_span(age.total_seconds()),
            "drain": wording.short_span(drain.total_seconds()) if drain else None,
        }

    def _cell(self, queue: status.QueueStatus, state: str) -> Row:
        counts = {place: counts[state] for place, counts in queue.places.items()}
        number = self.lists.number(counts, queue=queue.name, state=state)
        return {
            "label": COLUMNS[state],
            "state": state,
            "is_some": bool(queue.counts[state]),
            "number": number,
            "url": number.url,
        }
