"""Counting each campaign's messages. The label has no index, so a full count reads whole tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from django.db import models
from django.db.models import Case, Model, QuerySet, Value, When

from ..core import clock
from ..core.kinds import queue_name_of
from ..core.utils import grouped
from ..db.bounded import by_id
from ..db.columns import shape_of
from ..db.store import Location, Store, states_at
from ..models import ArchivedMessage
from ..models.pipeline import KeyMemory
from ..status import inventory
from ..status.counting import LIVE_STATES, Count, count_each_up_to
from .memory import Memory

STATES = (*LIVE_STATES, *ArchivedMessage.Outcome.values)
"""The state of a live message, or the outcome of a finished one."""


@dataclass
class Campaign:
    """A campaign's queues, and how many messages it has."""

    name: str
    queues: set[str] = field(default_factory=set)
    counts: dict[str, dict[Location, Count]] = field(
        default_factory=lambda: {state: {} for state in STATES}
    )
    """By state, and then by the table that holds them."""

    def total(self, *states: str) -> int:
        return sum(count.value for state in states for count in self.counts[state].values())


def live_locations() -> list[Location]:
    """Return the tables whose messages can have a campaign."""
    return [Location(*table) for table in inventory.tables() if shape_of(table[0]).has_keys]


def locations() -> list[Location]:
    """Return those tables, and the archives."""
    archives = [Location(ArchivedMessage, using) for using in inventory.databases()]
    return [*live_locations(), *archives]


def count(tables: Iterable[QuerySet[Model]]) -> list[Campaign]:
    """Return the campaigns that have any of these rows, by name, with a query for each table."""
    found: dict[str, Campaign] = {}
    for rows in tables:
        location = Location(rows.model, rows.db)
        labelled = rows.filter(campaign__isnull=False).order_by()
        grouped = labelled.values_list("campaign", "pKind", _state(rows.model))
        for name, kind, state, number in grouped.annotate(delayqueue_count=models.Count("*")):
            campaign = found.setdefault(name, Campaign(name))
            campaign.queues.add(queue_name_of(kind))
            counts = campaign.counts[state]
            counts[location] = counts.get(location, Count()) + Count(number)
    return [found[name] for name in sorted(found)]


def newest(rows: QuerySet[Model], most: int) -> QuerySet[Model] | None:
    """Narrow rows to those among the `most` newest of their table. None if it has no more."""
    ids = by_id(rows.model._base_manager.using(rows.db)).order_by("-pk").values_list("pk")
    for (cut,) in ids[most : most + 1]:
        return by_id(rows).filter(pk__gt=cut)
    return None


def all_memories() -> list[Memory]:
    """Return every set of remembered keys, cancel lists too."""
    return [
        Memory(
            Store.of(row.queue, using=using),
            row.id,
            row.campaign or None,
            row.isCancelList,
            row.isHeld,
        )
        for using in inventory.databases()
        for row in KeyMemory.objects.using(using).order_by("queue")
    ]


def count_keys(memories: Sequence[Memory], cap: int | None) -> list[tuple[Memory, Count]]:
    """Count the keys of each memory, with one query for each database."""
    found: list[tuple[Memory, Count]] = []
    for same in grouped(memories, lambda memory: memory.store.using).values():
        counts = count_each_up_to([each.rows.order_by("pk").values("pk") for each in same], cap)
        found += zip(same, counts, strict=True)
    return found


def find(**by_name: str) -> list[Campaign]:
    """Return every campaign, or given `campaign=`, the one with that name.

    One that remembers keys is among them even when no message of its own is left.
    """
    tables = (model._base_manager.using(using).filter(**by_name) for model, using in locations())
    found = {campaign.name: campaign for campaign in count(tables)}
    for row in _memories(**by_name):
        found.setdefault(row.campaign, Campaign(row.campaign)).queues.add(row.queue)
    return [found[name] for name in sorted(found)]


def memories(name: str) -> list[Memory]:
    """Return the keys that a campaign has offered, in each of its queues."""
    stores = (Store.of(row.queue, using=row._state.db) for row in _memories(campaign=name))
    return [memory for store in stores for memory in Memory.of_offers(store, name)]


def _memories(**by_name: str) -> list[KeyMemory]:
    rows = KeyMemory.objects.filter(isCancelList=False, **by_name).exclude(campaign="")
    return [row for using in inventory.databases() for row in rows.using(using)]


def _state(model: type[Model]) -> str | Case:
    if issubclass(model, ArchivedMessage):
        return "outcome"
    states = states_at(clock.now_ms())
    return Case(*[When(rule, then=Value(name)) for name, rule in states.items()])
