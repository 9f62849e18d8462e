"""A workflow's records and children, for people. It reads the same number of rows of any."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from django.db import models
from django.db.models import Q, QuerySet
from django.db.models.functions import Left

from ..core import encryption
from ..db.store import Store
from ..exceptions import CannotDecrypt
from ..models import Step
from ..status.counting import Count
from . import gathers, records, waits
from .events import Inbox
from .records import CANCELLED, END, EVENT, EVENTS, FAILURES, RECEIVE, STEP, Record

WAITS_AROUND = 100
"""How many waits before a page, and from its start on, are searched for its events' receivers."""


class Cursor(NamedTuple):
    """A place among a workflow's records: a position among its calls, and one among its events."""

    calls: int
    events: int


FIRST, LAST = Cursor(0, 0), Cursor(END, END)


class Page(NamedTuple):
    """Some records, oldest first and without their results, and the places on either side."""

    records: list[Record]
    start: Cursor
    end: Cursor


def page(store: Store, workflow: str, at: Cursor, count: int) -> Page:
    """So many records from a place on, or before it if the count is negative."""
    is_backwards, size = count < 0, abs(count)

    def read(sorts: Iterable[str], start: int) -> list[Record]:
        more = -size - 1 if is_backwards else size + 1
        found = [e for sort in sorts for e in records.stretch(store, workflow, sort, start, more)]
        return sorted(found, key=attrgetter("position"), reverse=is_backwards)

    lines = [read([STEP, *FAILURES, CANCELLED, *waits.KINDS], at.calls), read(EVENTS, at.events)]
    lines = lines[::-1] if is_backwards else lines  # so that a wait is always before its event
    merged = list(heapq.merge(*lines, key=attrgetter("startedAt"), reverse=is_backwards))
    shown, beyond = merged[:size], at
    for each in shown:
        position = each.position if is_backwards else each.position + 1
        beyond = beyond._replace(**{"events" if each.sort in EVENTS else "calls": position})
    if len(merged) <= size:
        beyond = FIRST if is_backwards else LAST
    return Page(shown[::-1], beyond, at) if is_backwards else Page(shown, at, beyond)


def received(store: Store, workflow: str, shown: Page) -> dict[str, bool | None]:
    """Whether each of a page's events has been received. None if the waits nearby do not tell."""
    if not (sent := [each for each in shown.records if each.sort == EVENT]):
        return {}
    before, after = (
        records.stretch(store, workflow, RECEIVE, shown.start.calls, count, results=True)
        for count in (-WAITS_AROUND, WAITS_AROUND)
    )
    takers = Inbox(sent).takers([*before, *after])
    # An event that the earliest of these waits had not seen was not received before it.
    unseen_from = before[-1].detail("start", END) if len(before) == WAITS_AROUND else 0
    is_known = {e.id: e.position >= unseen_from and len(after) < WAITS_AROUND for e in sent}
    return {id: id in takers or (False if is_known[id] else None) for id in is_known}


def result_starts(store: Store, ids: Collection[str], length: int) -> dict[str, str]:
    """The first characters of these records' JSON. The database does the cutting."""
    found = store.related_table(Step).filter(pk__in=ids)
    starts = {id: start or "" for id, start in found.values_list("pk", Left("result", length))}
    for id in [id for id, start in starts.items() if encryption.is_encrypted(start)]:
        # One at a time, since each has to be read whole.
        starts |= {each.id: (each.result or "")[:length] for each in readable(store, [id])}
    return starts


def readable(store: Store, ids: Sequence[str]) -> list[records.Record]:
    """These records with their results, or none if a key is missing."""
    try:
        return records.by_id(store, ids)
    except CannotDecrypt:
        return []


def unended(store: Store, gather: gathers.Gather, cap: int) -> int:
    """How many of its children have not ended.

    That is `pending`, less those that were cancelled with their parent: a requeue brings them back.
    """
    if not gather.pending:
        return 0
    try:
        rows = [own.rows.filter(gathers.keys_of(gather.id)) for own in gather.child_stores(store)]
    except LookupError:  # this program does not know their table
        return gather.pending
    live = sum(each.order_by("pKey")[: cap + 1].count() for each in rows)
    return gather.pending if live > cap else min(live, gather.pending)


def count_children(
    rows: QuerySet[Any], states: Mapping[str, Q], cap: int | None
) -> dict[str, Count]:
    """Count children by state. No index tells those apart, so a `cap` limits the rows read."""
    asked = {f"delayqueue_{name}": models.Count("pk", filter=q) for name, q in states.items()}
    found = (rows if cap is None else rows[: cap + 1]).aggregate(**asked)
    if cap is not None and sum(found.values()) > cap:
        return {name: Count(min(found[f"delayqueue_{name}"], cap), True) for name in states}
    return {name: Count(found[f"delayqueue_{name}"]) for name in states}
