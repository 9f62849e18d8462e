"""How each queue is doing: the counts of its messages, and its condition.

A `Condition` says whether a queue is getting better or worse. It counts no messages, so it suits
any number of them.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import timedelta
from enum import IntEnum, auto
from functools import cached_property
from typing import Self

from ..core import clock, registry, validation
from ..core.kinds import template_of
from ..db import NextDue
from ..db.store import Location, Store, by_table
from ..groups import blocked, status
from ..models import ArchivedMessage
from . import inventory, trends
from .counting import STATES, Count, Tally, count_dead, count_failed_rows, count_live
from .inventory import Whereabouts

KINDS_PER_PEEK = 100
# A busy queue's backlog goes up and down all the time. It matters once messages wait this long.
NOTICEABLE_WAIT = timedelta(seconds=10)
# A message that waits for its group is not due, so there the backlog is measured in work.
NOTICEABLE_MINUTES_OF_WORK = 5
# A queue is failing when at least this many of its recent attempts, and this share, have failed.
FAILING_ATTEMPTS, FAILING_SHARE = 3, 0.25


@dataclass(frozen=True)
class QueueStatus:
    """The counts of one queue name, over all its kinds, tables and databases."""

    name: str
    declared: bool
    due: Count
    scheduled: Count
    running: Count
    retrying: Count
    held: Count
    dead: Count
    """Dead letters, and the rows of a `Queued` model that have failed for good."""
    oldest_due_age: timedelta | None
    """The longest that a message has waited to start, due or blocked, whatever the cap.

    `blocked.waiting_since` says which blocked messages count, and from when.
    """
    paused: bool
    workers: int
    """The live worker processes that have a handler for it."""
    unserved_kinds: list[str]
    """The kinds that have live messages which no live worker would claim, unless polled."""
    blocked: Count = field(default_factory=Count)
    stopped_groups: Count = field(default_factory=Count)
    """The ordered groups that a dead letter has stopped."""
    polled: bool = False
    """Whether it is declared without a handler: people or the project's own code poll it."""
    locations: dict[Location, dict[str, Count]] = field(
        default_factory=dict, compare=False, repr=False
    )
    """The same counts for each table and database, since a list can show only one of them."""

    @property
    def counts(self) -> dict[str, Count]:
        return {state: getattr(self, state) for state in STATES}

    @property
    def capped(self) -> list[str]:
        """The names of the counts that stopped early."""
        counts = {**self.counts, "stopped_groups": self.stopped_groups}
        return [name for name, count in counts.items() if count.capped]


class Overview:
    """The queues that there are now. Finding them is cheap, and each is counted on request."""

    def __init__(self) -> None:
        self._found = inventory.find_queues()
        self.names = list(self._found)
        self.stores = [store for where in self._found.values() for store in where.stores.values()]

    def whereabouts(self, name: str) -> inventory.Whereabouts:
        return self._found.get(name) or inventory.Whereabouts()

    @cached_property
    def served(self) -> set[str]:
        """The queues that a worker is known to have served, now or in the past."""
        on_record = {name for name, where in self._found.items() if where.once_served}
        return on_record | trends.once_served()

    def is_temporary(self, name: str) -> bool:
        """Whether a queue was made on demand, as for a reply, so nobody is meant to watch it."""
        where = self.whereabouts(name)
        if name in self.served or any(registry.is_settled(kind) for kind, *_ in where.stores):
            return False
        if template_of(name) != name:
            return True
        return not where.declared and any(map(_starts_with_a_reply, where.stores.values()))

    def fronts(self, store: Store) -> list[NextDue]:
        """The earliest due time of each priority. The first call looks for all the queues."""
        return self._fronts.get((store.kind, store.location), [])

    @cached_property
    def _fronts(self) -> dict[tuple[str, Location], list[NextDue]]:
        found: dict[tuple[str, Location], list[NextDue]] = {}
        for same in by_table(self.stores):
            for start in range(0, len(same), KINDS_PER_PEEK):
                kinds = [store.kind for store in same[start : start + KINDS_PER_PEEK]]
                next_due = same[0].dialect.due_index.peek(kinds).next_due
                found |= {(kind, same[0].location): fronts for kind, fronts in next_due.items()}
        return found

    def of(self, name: str, *, cap: int | None = None) -> QueueStatus:
        """Count a queue's messages. With a `cap`, about that many rows are read for each state."""
        cap = None if cap is None else validation.count(cap, "cap")
        where = self.whereabouts(name)
        now, unserved = clock.now_ms(), set()
        locations: defaultdict[Location, Tally] = defaultdict(Tally)
        for store in where.stores.values():
            tally = count_live(store, now, cap)
            here = locations[store.location]
            here.add(tally)
            if store.shape.has_keys and tally.counts["blocked"]:
                here.add(Tally(oldest_due_at=blocked.waiting_since(store, now)))
            if any(tally.counts.values()) and where.lacks_a_worker(store):
                unserved.add(store.kind)
            if not store.shape.has_keys:
                here.counts["dead"] += count_failed_rows(store, cap)
        for dead in where.dead:
            locations[Location(ArchivedMessage, dead.db)].counts["dead"] += count_dead(dead, cap)
        total = Tally()
        for tally in locations.values():
            total.add(tally)
        stopped = [status.count_stopped(name, using, cap) for using in where.databases_with_dead]
        oldest = total.oldest_due_at
        return QueueStatus(
            name=name,
            declared=where.declared,
            oldest_due_age=None if oldest is None else (now - oldest) * clock.MILLISECOND,
            paused=where.paused,
            workers=len(set().union(*where.workers.values())),
            unserved_kinds=sorted(unserved),
            stopped_groups=sum(stopped, Count()),
            polled=where.is_polled,
            locations={location: tally.counts for location, tally in locations.items()},
            **total.counts,
        )


def _starts_with_a_reply(store: Store) -> bool:
    headers = store.messages.order_by("pKey").values_list("headers", flat=True).first()
    return isinstance(headers, dict) and "in_reply_to" in headers


class Finding(IntEnum):
    """Something to report about a queue. The worst come first."""

    NO_WORKER = auto()
    STALLED = auto()
    FALLING_BEHIND = auto()
    FAILING = auto()
    BEHIND = auto()
    """Messages are late, and the backlog is unchanged or has not been measured."""
    STOPPED_GROUPS = auto()
    UNDECLARED = auto()
    """It has messages, and neither this code nor any worker's knows it. They may be leftovers."""
    DEAD_LETTERS = auto()
    PAUSED = auto()
    CATCHING_UP = auto()
    POLLED = auto()
    KEEPING_UP = auto()

    @property
    def needs_attention(self) -> bool:
        return self < Finding.PAUSED


@dataclass(frozen=True)
class Condition:
    """A queue's health, as far as it is known without counting its messages."""

    name: str
    where: Whereabouts
    recent: trends.Point
    unserved: list[Store]
    """The stores that need a worker which is not there."""
    waited: timedelta
    """How long its oldest due message has been due."""
    has_stopped_groups: bool
    has_dead: bool
    has_backlog: bool = True
    """False once counting has found none, whatever the workers' last sample says."""

    def knowing(self, counted: QueueStatus) -> Self:
        """Add what only counting finds: overdue blocked messages, and failed `Queued` rows."""
        # The wait behind a dead letter is no matter of pace, and has a finding of its own.
        waited = self.waited if self.has_stopped_groups else counted.oldest_due_age or timedelta()
        has_dead, has_backlog = counted.dead.value > 0, bool(counted.due or counted.blocked)
        return replace(self, waited=waited, has_dead=has_dead, has_backlog=has_backlog)

    @property
    def findings(self) -> list[Finding]:
        """The queue's findings, worst first. There is always at least one."""
        activity, is_known = self.recent.activity, self.where.declared or self.where.once_served
        enough_failures = max(FAILING_ATTEMPTS, FAILING_SHARE * activity.went_out)
        holds = {
            Finding.NO_WORKER if is_known else Finding.UNDECLARED: bool(self.unserved),
            Finding.STALLED: bool(self.where.stalls),
            Finding.FAILING: activity.failures >= enough_failures,
            Finding.STOPPED_GROUPS: self.has_stopped_groups,
            Finding.PAUSED: self.where.paused,
            Finding.POLLED: self._is_polled,
        }
        found = [finding for finding, applies in holds.items() if applies]
        found = [*found, *self._pace] or [Finding.KEEPING_UP]
        return sorted([*found, Finding.DEAD_LETTERS] if self.has_dead else found)

    @property
    def rank(self) -> tuple[Finding, timedelta, str]:
        """Sorts the worst first. The mild cases go by name, so a refresh does not shuffle them."""
        worst = self.findings[0]
        is_mild = worst is Finding.DEAD_LETTERS or worst >= Finding.POLLED
        return min(worst, Finding.POLLED), timedelta() if is_mild else -self.waited, self.name

    @property
    def _is_polled(self) -> bool:
        """Whether people take its messages, or those that a handler with `where` leaves."""
        handlers = [each for store in self.where.stores.values() for each in store.queue.handlers]
        return self.where.is_polled or any(each.where is not None for each in handlers)

    @property
    def _has_long_lines(self) -> bool:
        """Whether its groups have minutes of work waiting, other than for a debounce or a pause.

        Those gather messages on purpose, and the backlog does not say how many.
        """
        noticeable = NOTICEABLE_MINUTES_OF_WORK * self.recent.out_per_minute
        if not (self.has_backlog and 0 < noticeable <= (self.recent.backlog or 0)):
            return False
        return any(
            options is not None and options.debounce is None and not status.has_paused(store)
            for store in self.where.stores.values()
            for options in [store.spec.groups]
        )

    @property
    def _pace(self) -> list[Finding]:
        """How a late queue's backlog is going. Nothing if no worker should or can empty it."""
        where, recent = self.where, self.recent
        if where.paused or self._is_polled or (self.unserved and not where.workers):
            return []
        if self.waited < NOTICEABLE_WAIT and not self._has_long_lines:
            return []
        if recent.growth_per_minute > 0:
            return [Finding.FALLING_BEHIND]
        return [Finding.CATCHING_UP if recent.time_to_drain else Finding.BEHIND]


def worst_first(overview: Overview, names: list[str]) -> list[Condition]:
    """The conditions of these queues, worst first.

    It takes a few queries for each table and database, and one for each queue with dead letters.
    """
    now, recent = clock.now_ms(), trends.rates(names)
    found = []
    for name in names:
        where = overview.whereabouts(name)
        stores = where.stores.values()
        due_times = [front.due_at for store in stores for front in overview.fronts(store)]
        occupied = [
            s for s in stores if overview.fronts(s) or (s.kind, s.location) in where.occupied
        ]
        # An empty queue whose handler nobody runs is not keeping up either.
        in_need = occupied or [s for s in stores if s.queue.handlers and not where.workers]
        found.append(
            Condition(
                name=name,
                where=where,
                recent=recent[name],
                unserved=[store for store in in_need if where.lacks_a_worker(store)],
                waited=(now - min([now, *due_times])) * clock.MILLISECOND,
                has_stopped_groups=any(
                    status.count_stopped(name, using, 1) for using in where.databases_with_dead
                ),
                has_dead=bool(where.dead),
            )
        )
    return sorted(found, key=lambda condition: condition.rank)
