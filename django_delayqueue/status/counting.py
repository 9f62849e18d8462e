"""Counting one kind's messages: exactly, or only up to a cap, using the indexes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db import models
from django.db.models import Aggregate, Min, Model, Q, QuerySet

from ..core import clock
from ..db.bounded import OUTCOME_INDEX, POLL_INDEX, along, count_each
from ..db.columns import Shape
from ..db.store import Store, states_at

LIVE_STATES = Shape.states
STATES = (*LIVE_STATES, "dead")
AHEAD = ("scheduled", "running", "retrying")
FAILED_FOR_GOOD = Q(lastOutcome="failed", scheduledAt__isnull=True)
"""The dead letters of a `Queued` model, which stay in its own table."""
BLOCKED_RANGE = Q(scheduledAt__gte=clock.BLOCKED, scheduledAt__lte=clock.BLOCKED)
"""Given an equality, PostgreSQL would drop the column from the order, and then leave the index."""
QUEUED_ROWS_TO_READ = 10_000
SHORT_LEASE_MS = 10 * 60_000


@dataclass(frozen=True)
class Count:
    """A number of rows, which may be a lower bound."""

    value: int = 0
    capped: bool = False
    """If so, counting stopped early, and there may be more than `value`."""

    def __add__(self, other: "Count") -> "Count":
        return Count(self.value + other.value, self.capped or other.capped)

    def __bool__(self) -> bool:
        return self.value > 0 or self.capped

    def __str__(self) -> str:
        return f"{self.value:,}{'+' if self.capped else ''}"


@dataclass
class Tally:
    """A count for each state, and the earliest time at which one of the due messages fell due."""

    counts: dict[str, Count] = field(default_factory=lambda: dict.fromkeys(STATES, Count()))
    oldest_due_at: int | None = None

    def add(self, other: "Tally") -> None:
        for state, count in other.counts.items():
            self.counts[state] += count
        times = (self.oldest_due_at, other.oldest_due_at)
        self.oldest_due_at = min((time for time in times if time is not None), default=None)


def count_live(store: Store, now: int, cap: int | None) -> Tally:
    """Count a store's messages by state. With a `cap`, about that many are read for each."""
    states = {name: rule for name, rule in states_at(now).items() if name in store.shape.states}
    indexed = along(store.rows, POLL_INDEX)
    if cap is None or (store.shape.has_keys and _has_at_most(indexed, cap)):
        return _tally(store.rows, states)
    levels = store.dialect.due_index.levels(store.kind)
    overdue = [at for at in levels.values() if at is not None and at <= now]
    total = Tally(oldest_due_at=min(overdue, default=None))
    for level in [indexed.filter(priority=priority) for priority in levels]:
        # The index cannot tell running rows from waiting ones, so a limited number of rows are
        # read. Leases are short, so running rows come early among a priority's future ones.
        share = math.ceil(cap / len(levels))
        ahead = level.filter(ahead_of(now)).order_by("scheduledAt")
        total.add(_capped(ahead, {name: states[name] for name in AHEAD}, share))
        for name in states.keys() - AHEAD:
            if not total.counts[name].capped:
                rule = BLOCKED_RANGE if name == "blocked" else states[name]
                rows = level.filter(rule).order_by("scheduledAt")
                left = cap - total.counts[name].value
                total.counts[name] += count_up_to(rows, "scheduledAt", left)
    return total


def ahead_of(now: int) -> Q:
    """The range of the poll index with those in `AHEAD`. It ends before the blocked rows."""
    return Q(scheduledAt__gt=now, scheduledAt__lt=clock.BLOCKED)


def falling_due(start: int, end: int, now: int) -> Q:
    """The rows that wait for a time from `start` to `end`.

    A worker renews its lease, so the end of that is not a due time. Longer leases are left in,
    because telling them apart would mean reading every row, and not just the index.
    """
    during = Q(scheduledAt__gt=max(start - 1, now), scheduledAt__lt=end)
    return during & Q(lockUuid__isnull=True) if start < now + SHORT_LEASE_MS else during


def count_failed_rows(store: Store, cap: int | None) -> Count:
    """Count the rows of a `Queued` model that have failed for good.

    Unless the project has indexed `lastOutcome`, a `cap` reads only the rows added last.
    """
    failed = store.rows.filter(FAILED_FOR_GOOD).order_by()
    if cap is None:
        return Count(failed.count())
    if any(index.fields[:1] == ["lastOutcome"] for index in store.model._meta.indexes):
        return count_up_to(failed, "lastOutcome", cap)
    most = max(cap, QUEUED_ROWS_TO_READ)
    found = store.rows.order_by("-pk")[: most + 1].aggregate(
        delayqueue_read=models.Count("lastOutcome"),
        delayqueue_dead=models.Count("lastOutcome", filter=FAILED_FOR_GOOD),
    )
    dead = found["delayqueue_dead"]
    return Count(min(dead, cap), capped=dead > cap or found["delayqueue_read"] > most)


def count_dead(dead: QuerySet[Model], cap: int | None) -> Count:
    if cap is None:
        return Count(dead.count())
    return count_up_to(along(dead, OUTCOME_INDEX).order_by("finishedAt"), "finishedAt", cap)


def count_up_to(rows: QuerySet[Model], indexed_column: str, cap: int) -> Count:
    """Count rows, and stop at `cap`. Only the indexed column is read."""
    found = rows.values(indexed_column)[: cap + 1].count()
    return Count(min(found, cap), found > cap)


def count_each_up_to(querysets: Sequence[QuerySet[Any, Any]], cap: int | None) -> list[Count]:
    """Count many querysets of one database together. Each should select only indexed columns."""
    found = count_each([rows if cap is None else rows[: cap + 1] for rows in querysets])
    return [Count(n) if cap is None else Count(min(n, cap), n > cap) for n in found]


def distinct(rows: QuerySet[Model], column: str, *following: str) -> Iterator[Any]:
    """The distinct values of an indexed column, with one index lookup for each value.

    Naming the index's `following` columns keeps the planner from choosing another index.
    """
    values = rest = rows.order_by(column, *following).values_list(column, flat=True)
    while (value := rest.first()) is not None:
        yield value
        rest = values.filter(**{f"{column}__gt": value})


def _has_at_most(rows: QuerySet[Model], cap: int) -> bool:
    return not rows.order_by("priority", "scheduledAt").values_list("priority")[cap : cap + 1]


def _capped(rows: QuerySet[Model], states: dict[str, Q], cap: int) -> Tally:
    """Count rows that are each in one of `states`, reading no more than the cap needs."""
    tally = _tally(rows[: cap + 1], states)
    if sum(count.value for count in tally.counts.values()) > cap:
        tally.counts = {name: Count(min(n.value, cap), True) for name, n in tally.counts.items()}
    return tally


def _tally(rows: QuerySet[Model], states: dict[str, Q]) -> Tally:
    # The aliases are prefixed, because a table of the project's own may have a column called "due".
    asked: dict[str, Aggregate] = {
        f"delayqueue_{name}": models.Count("priority", filter=state)
        for name, state in states.items()
    }
    if "due" in states:
        asked["delayqueue_oldest"] = Min("scheduledAt", filter=states["due"])
    found = rows.aggregate(**asked)
    oldest = found.get("delayqueue_oldest")
    counts = {name: Count(found[f"delayqueue_{name}"]) for name in states}
    return Tally(counts, None if oldest is None else clock.to_ms(oldest))
