"""The page that groups dead letters by their error."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from django.db import models
from django.db.models import Max, Min, Model, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.translation import gettext

from ...core import clock
from ...core.kinds import queue_name_of
from ...db.bounded import OUTCOME_INDEX, along
from ...status import inventory
from ...status.counting import Count, count_failed_rows
from .. import actions, display, index_ranges
from ..base import COUNT_LIMIT, Context, Pages, db_parameter, may_see_payloads
from ..detail import DetailPages
from .links import Lists, Number

MAX_GROUPS = 100


@dataclass(frozen=True)
class Group:
    """The dead letters of one queue and database that have the same error."""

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
    def cells(self) -> Context:
        times = {"first": display.when(self.first), "last": display.when(self.last)}
        if self.count.capped:
            times["first"] = format_html(gettext("{} or earlier"), times["first"])
        return {"count": display.number(self.count), **times}


def render(pages: DetailPages, request: HttpRequest) -> HttpResponse:
    seen, queue = str(clock.now_ms()), request.GET.get("queue") or None
    rows, is_exact = pages.get_queryset(request), "all" in request.GET
    by_class = not may_see_payloads(request)
    groups = _by_error(map(rows.using, pages.databases()), queue, is_exact, by_class)
    allowed = pages.get_actions(request)
    return pages.render_page(
        request,
        "dead_letters",
        title=gettext("Dead letters by error"),
        subtitle=queue,
        original=gettext("Dead letters by error"),
        groups=[(group, _group_url(pages, group, by_class)) for group in groups[:MAX_GROUPS]],
        left_out=len(groups[MAX_GROUPS:]),
        exact_url=any(group.count.capped for group in groups)
        and pages.page_url("errors", queue=queue, all=1),
        buttons=[a for a in (actions.retry, actions.discard) if a.name in allowed],
        seen=seen,
        in_queued_models=_in_queued_models(pages, request, queue),
    )


def _group_url(pages: DetailPages, group: Group, by_class: bool) -> str | None:
    error = {"error_class" if by_class and group.error else "error": group.error}
    db = db_parameter(group.using)
    query: Context = {"outcome": "failed", "queue": group.queue, **error, "db": db}
    return pages.page_url("changelist", **query)


def _by_error(
    archives: Iterable[QuerySet[Model]], queue: str | None, is_exact: bool, by_class: bool
) -> list[Group]:
    """Group dead letters, largest group first.

    Unless `is_exact`, only about `COUNT_LIMIT` rows of each kind are read.
    """
    merged: dict[tuple[str, str, str], Group] = {}
    for archive in archives:
        dead = archive.filter(outcome="failed")
        for kind in index_ranges.kinds_with_outcome(dead, "failed"):
            if queue in (None, queue_name_of(kind)):
                of_kind = along(dead, OUTCOME_INDEX).filter(pKind=kind)
                for group in _of_kind(of_kind, kind, is_exact, by_class):
                    same = (group.using, group.queue, group.error)
                    merged[same] = merged[same] + group if same in merged else group
    return sorted(merged.values(), key=lambda group: (-group.count.value, group.queue))


def _of_kind(dead: QuerySet[Model], kind: str, is_exact: bool, by_class: bool) -> Iterator[Group]:
    dead = index_ranges.in_order(dead)
    if is_exact:
        totals = models.Count("pk"), Min("finishedAt"), Max("finishedAt")
        found = list(dead.order_by().values_list("errorSummary").annotate(*totals))
    else:
        newest = dead.order_by("-finishedAt").values_list("errorSummary", "finishedAt")
        found = [(error, 1, at, at) for error, at in newest[: COUNT_LIMIT + 1]]
    is_cut = not is_exact and len(found) > COUNT_LIMIT
    for error, count, *span in found:
        shown = display.error_class(error) if by_class else error
        yield Group(dead.db, queue_name_of(kind), shown or "", Count(count, is_cut), *span)


def _in_queued_models(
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
