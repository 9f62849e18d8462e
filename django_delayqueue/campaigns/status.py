"""Counting each campaign's messages. The label has no index, so this reads whole tables."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from django.db import models
from django.db.models import Case, QuerySet, Value, When

from ..core import clock
from ..core.kinds import queue_name_of
from ..db.columns import shape_of
from ..db.store import Location, Store, states_at
from ..models import ArchivedMessage
from ..models.pipeline import KeyMemory
from ..status import inventory
from ..status.counting import LIVE_STATES, Count
from .memory import Memory

STATES = (*LIVE_STATES, *ArchivedMessage.Outcome.values)
"""The state of a live message, or the outcome of a finished one."""


@dataclass
class Campaign:
    name: str
    queues: set[str] = field(default_factory=set)
    counts: dict[str, dict[Location, Count]] = field(
        default_factory=lambda: {state: {} for state in STATES}
    )
    """By state, and then by the table that holds them."""

    def total(self, *states: str) -> int:
        return sum(count.value for state in states for count in self.counts[state].values())


def live_places() -> list[Location]:
    """The tables whose messages can have a campaign."""
    return [Location(*table) for table in inventory.tables() if shape_of(table[0]).has_keys]


def places() -> list[Location]:
    return [*live_places(), *[Location(ArchivedMessage, using) for using in inventory.databases()]]


def rows_of(place: Location) -> QuerySet[Any]:
    rows: QuerySet[Any] = place.model._base_manager.using(place.using)
    return rows


def count(tables: Iterable[QuerySet[Any]]) -> list[Campaign]:
    """Those that have any of these rows, by name. It takes one query for each table."""
    found: dict[str, Campaign] = {}
    for rows in tables:
        place = Location(rows.model, rows.db)
        labelled = rows.filter(campaign__isnull=False).order_by()
        grouped = labelled.values_list("campaign", "pKind", _state(rows.model))
        for name, kind, state, number in grouped.annotate(delayqueue_count=models.Count("*")):
            campaign = found.setdefault(name, Campaign(name))
            campaign.queues.add(queue_name_of(kind))
            counts = campaign.counts[state]
            counts[place] = counts.get(place, Count()) + Count(number)
    return [found[name] for name in sorted(found)]


def with_remembered(counted: Iterable[Campaign]) -> list[Campaign]:
    """Add those that remember keys, which they go on doing when no message of theirs is left."""
    found = {campaign.name: campaign for campaign in counted}
    for using in inventory.databases():
        for name, queue in _memories(using).values_list("campaign", "queue"):
            found.setdefault(name, Campaign(name)).queues.add(queue)
    return [found[name] for name in sorted(found)]


def memories(name: str) -> list[Memory]:
    """The keys that a campaign has offered, in each of its queues."""
    return [
        Memory(Store.of(row.queue, using=using), row.id, name, is_cancel_list=False)
        for using in inventory.databases()
        for row in _memories(using).filter(campaign=name)
    ]


def _memories(using: str) -> QuerySet[KeyMemory]:
    return KeyMemory.objects.using(using).filter(isCancelList=False).exclude(campaign="")


def _state(model: type[Any]) -> Any:
    if issubclass(model, ArchivedMessage):
        return "outcome"
    states = states_at(clock.now_ms())
    return Case(*[When(rule, then=Value(name)) for name, rule in states.items()])
