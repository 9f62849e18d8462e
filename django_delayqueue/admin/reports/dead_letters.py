"""Grouping dead letters by their error."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db import models
from django.db.models import Max, Min, QuerySet
from django.http import HttpRequest

from ...core.kinds import queue_name_of
from ...status import inventory
from ...status.counting import Count, count_failed_rows, distinct
from .. import display
from ..base import COUNT_LIMIT, Pages
from ..lists import index_ranges
from .links import Lists, Number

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
            counts = {store.place: count_failed_rows(store, cap)}
            found[store.queue.name] = lists.number(counts, state="dead")
    return [(name, number) for name, number in found.items() if number.parts]
