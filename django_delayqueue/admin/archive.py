"""Finished messages: the history, and the dead letters among it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.contrib import admin
from django.db import models
from django.db.models import Max, Min, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ..core import clock
from ..core.kinds import queue_name_of
from ..db.store import database_of
from ..models import ArchivedMessage, DelayedMessage
from ..queues import Queue
from ..status import inventory
from ..status.counting import Count, count_failed_rows, distinct
from . import actions, display, facts, filters, index_ranges
from .base import COUNT_LIMIT, Pages, db_parameter, require
from .reports.links import Lists, Number
from .stored import StoredMessageAdmin

# JOINED Grouping dead letters by their error.

MAX_GROUPS = 100


@dataclass(frozen=True)
class Group:
    using: str
    queue: str
    error: str
    """Empty if none was recorded."""
    count: Count
    first: datetime
    last: datetime

    def __add__(self, other: "Group") -> "Group":
        first, last = min(self.first, other.first), max(self.last, other.last)
        return Group(self.using, self.queue, self.error, self.count + other.count, first, last)

    @property
    def cells(self) -> dict[str, Any]:
        times = {"first": display.when(self.first), "last": display.when(self.last)}
        return {"count": display.number(self.count), **times}


def by_error(archives: Iterable[QuerySet[Any]], queue: str | None, is_exact: bool) -> list[Group]:
    """Largest group first. Unless exact, only about `COUNT_LIMIT` rows of each kind are read."""
    merged: dict[tuple[str, str, str], Group] = {}
    for archive in archives:
        dead = archive.filter(outcome="failed")
        for kind in distinct(index_ranges.whole_table(dead).filter(outcome="failed"), "pKind"):
            if queue in (None, queue_name_of(kind)):
                for group in _of_kind(dead.filter(pKind=kind), kind, is_exact):
                    same = (group.using, group.queue, group.error)
                    merged[same] = merged[same] + group if same in merged else group
    return sorted(merged.values(), key=lambda group: (-group.count.value, group.queue))


def _of_kind(dead: QuerySet[Any], kind: str, is_exact: bool) -> Iterator[Group]:
    times = dead.order_by("-finishedAt").values_list("finishedAt", flat=True)
    cut = None if is_exact else next(iter(times[COUNT_LIMIT : COUNT_LIMIT + 1]), None)
    recent = dead.filter(finishedAt__gte=cut) if cut else dead
    totals = models.Count("pk"), Min("finishedAt"), Max("finishedAt")
    for error, count, *span in recent.order_by().values_list("errorSummary").annotate(*totals):
        yield Group(dead.db, queue_name_of(kind), error or "", Count(count, bool(cut)), *span)


def in_queued_models(
    pages: Pages, request: HttpRequest, queue: str | None
) -> list[tuple[str, Number]]:
    """By queue, the rows that failed for good. They are not in the archive, and not grouped."""
    lists, cap, found = Lists(pages, request), None if "all" in request.GET else COUNT_LIMIT, {}
    for store in inventory.declared_stores():
        is_wanted = queue in (None, store.queue.name) and not store.shape.has_keys
        if is_wanted and pages.may_view(request, store.model):
            counts = {store.location: count_failed_rows(store, cap)}
            found[store.queue.name] = lists.number(counts, state="dead")
    return [(name, number) for name, number in found.items() if number.parts]


class ArchiveAdmin(StoredMessageAdmin):
    list_display = ["key", "queue", "ending", "finished", "attemptCount", "error"]
    list_filter = [
        filters.DatabaseFilter,
        filters.CampaignFilter,
        filters.ErrorFilter,
        filters.OutcomeFilter,
        filters.QueueFilter,
        filters.FinishedFilter,
    ]
    actions = [actions.retry, actions.skip, actions.send_again, actions.discard]
    index_ordering = ("-finishedAt", "-pk")
    appeared_at = "finishedAt"

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def too_late(self, count: int) -> str:
        note = ngettext(
            "Too late for %d message: it had been retried or removed already.",
            "Too late for %d messages: they had been retried or removed already.",
            count,
        )
        return note % count

    def databases(self) -> list[str]:
        return list(dict.fromkeys([database_of(None, self.model), *inventory.databases()]))

    def get_index_ranges(self, rows: QuerySet[Any], params: Mapping[str, Any]) -> list[Q]:
        outcomes = [params["outcome"]] if params.get("outcome") else ArchivedMessage.Outcome.values
        return index_ranges.of_archive(
            rows, index_ranges.kinds(rows, params.get("queue") or None), outcomes
        )

    def for_list(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        return super().for_list(rows).defer("result", "source")

    def list_links(self, request: HttpRequest) -> list[tuple[str, str | None]]:
        url = self.page_url("errors", queue=request.GET.get("queue"))
        campaigns = self.campaigns_page_url(request)
        return [(gettext("Dead letters by error"), url), (gettext("Campaigns"), campaigns)]

    def get_urls(self) -> list[URLPattern]:
        return [self.page_path("errors/", self.errors_view, "errors"), *super().get_urls()]

    def errors_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_view_or_change_permission(request))
        seen, queue = str(clock.now_ms()), request.GET.get("queue") or None
        rows, is_exact = self.get_queryset(request), "all" in request.GET
        groups = by_error(map(rows.using, self.databases()), queue, is_exact)
        allowed = self.get_actions(request)
        return self.render_page(
            request,
            "dead_letters",
            title=gettext("Dead letters by error"),
            subtitle=queue,
            original=gettext("Dead letters by error"),
            groups=[(group, self._group_url(group)) for group in groups[:MAX_GROUPS]],
            left_out=len(groups[MAX_GROUPS:]),
            exact_url=any(group.count.capped for group in groups)
            and self.page_url("errors", queue=queue, all=1),
            buttons=[a for a in (actions.retry, actions.discard) if a.name in allowed],
            seen=seen,
            in_queued_models=in_queued_models(self, request, queue),
        )

    def _group_url(self, group: Group) -> str | None:
        db = db_parameter(group.using)
        return self.page_url(
            "changelist", outcome="failed", queue=group.queue, error=group.error, db=db
        )

    def describe(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        same_key = self.same_key(row)
        table = Queue.of_kind(row.pKind).model or DelayedMessage
        live, group = self.list_url(request, table, **same_key), self.group_link(row)
        return {
            "notes": list(facts.of_dead_letter(row)),
            "facts": [
                (gettext("Outcome"), self.ending(row)),
                (gettext("Queue"), row.queue_name),
                *([(gettext("Group"), group)] if group else []),
                *self.campaign_facts(row),
                *facts.of_fields(row, "errorSummary", "finishedAt", "startedAt"),
                *facts.shared(row),
                *facts.of_fields(row, "exportedAt"),
                facts.format_of(row),
            ],
            "links": [
                (gettext("Live with this key"), live),
                (gettext("Finished with this key"), self.page_url("changelist", **same_key)),
                (
                    gettext("Live in this group"),
                    group and self.list_url(request, table, **self.same_group(row)),
                ),
            ],
        }

    @admin.display(description=_("outcome"), ordering="outcome")
    def ending(self, row: Any) -> str:
        return display.outcome_badge(row)

    @admin.display(description=_("finished"), ordering="finishedAt")
    def finished(self, row: Any) -> str | None:
        return display.when(row.finishedAt)

    @admin.display(description=_("error"), ordering="errorSummary")
    def error(self, row: Any) -> str | None:
        return display.error_cell(row.errorSummary)
