"""A workflow's records and children, read without loading their results."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from django.db import models
from django.db.models import Q, QuerySet
from django.db.models.functions import Left

from ..models import Step
from ..status.counting import Count
from . import records

if TYPE_CHECKING:
    from .control import MessageRow


class Entry(NamedTuple):
    """A step, a wait, or an event that was sent."""

    id: str
    sort: str
    name: str
    occurrence: int
    startedAt: datetime
    finishedAt: datetime | None
    until: datetime | None
    gather: str | None
    has_result: bool
    is_matched: bool = False
    """For an event, whether it has been received. For a wait for one, whether it came in time."""

    def __str__(self) -> str:
        return self.name + (f" #{self.occurrence}" if self.occurrence > 1 else "")

    @property
    def waits_for(self) -> str:
        """What its message has in `waitsFor` during this wait."""
        return f"{self.sort}/{self.gather or self.name}"


def entries(row: MessageRow) -> list[Entry]:
    """A message's records, oldest first. The limits on steps and on events bound their number."""
    has_result = models.ExpressionWrapper(Q(result__isnull=False), models.BooleanField())
    stored = Step.objects.using(row._state.db).filter(workflow=row.workflow)
    stored = stored.annotate(has_result=has_result).order_by("position")
    found = [Entry(*values) for values in stored.values_list(*Entry._fields[:-1])]
    sent = {(e.name, e.occurrence): e.startedAt for e in found if e.sort == records.EVENT}
    taken = Counter(e.name for e in found if e.sort == records.RECEIVE and e.has_result)
    calls, events = [], []
    for each in found:
        if each.sort == records.EVENT:
            events.append(each._replace(is_matched=each.occurrence <= taken[each.name]))
        elif each.sort == records.RECEIVE and each.finishedAt is None:
            at = sent.get((each.name, taken[each.name] + 1))
            calls.append(each._replace(is_matched=at is not None and at <= (each.until or at)))
        else:
            calls.append(each._replace(is_matched=each.sort == records.RECEIVE and each.has_result))
    return list(heapq.merge(calls, events, key=lambda each: each.startedAt))


def result_starts(row: MessageRow, ids: Collection[str], length: int) -> dict[str, str]:
    """The first characters of these records' JSON. The database does the cutting."""
    found = Step.objects.using(row._state.db).filter(pk__in=ids)
    return dict(found.values_list("pk", Left("result", length)))


def error_summaries(row: MessageRow, ids: Collection[str]) -> dict[str, str]:
    """For these records of failures, the class and first line of each exception."""
    found = Step.objects.using(row._state.db).filter(pk__in=ids).values_list("pk", "result")
    return {id: described["summary"] for id, described in found}


def count_children(
    rows: QuerySet[Any], states: Mapping[str, Q], cap: int | None
) -> dict[str, Count]:
    """Count children by state. No index tells those apart, so a `cap` limits the rows read."""
    asked = {f"delayqueue_{name}": models.Count("pk", filter=q) for name, q in states.items()}
    found = (rows if cap is None else rows[: cap + 1]).aggregate(**asked)
    if cap is not None and sum(found.values()) > cap:
        return {name: Count(min(found[f"delayqueue_{name}"], cap), True) for name in states}
    return {name: Count(found[f"delayqueue_{name}"]) for name in states}
