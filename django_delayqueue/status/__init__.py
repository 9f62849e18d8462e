"""How each queue is doing, for the commands, the metrics and the admin."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta

from ..core import clock, registry, validation
from ..storage.store import Store
from . import blocked, groups, inventory
from .counting import LIVE_STATES, STATES, Count, Tally, count_dead, count_live

__all__ = ["LIVE_STATES", "STATES", "Count", "Overview", "QueueStatus", "of_queues"]


@dataclass(frozen=True)
class QueueStatus:
    """One queue name, over all its kinds, tables and databases."""

    name: str
    declared: bool
    due: Count
    scheduled: Count
    running: Count
    retrying: Count
    held: Count
    dead: Count
    oldest_due_age: timedelta | None
    """How long the message that has been due longest has waited, whatever the cap.

    A blocked message counts from when its group's debounce or rate would have let it start.
    """
    paused: bool
    workers: int
    """The live worker processes that have a handler for it."""
    unserved_kinds: list[str]
    """The kinds that have live messages which no live worker would claim."""
    blocked: Count = field(default_factory=Count)
    stopped_groups: Count = field(default_factory=Count)
    """The ordered groups that a dead letter has stopped."""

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
        self._found = inventory.take()
        self.names = list(self._found)
        self.declared = [name for name, where in self._found.items() if where.declared]

    def whereabouts(self, name: str) -> inventory.Whereabouts:
        return self._found.get(name) or inventory.Whereabouts()

    def of(self, name: str, *, cap: int | None = None) -> QueueStatus:
        """With a `cap`, about that many rows are read for each state."""
        cap = None if cap is None else validation.count(cap, "cap")
        where = self.whereabouts(name)
        now, total, unserved = clock.now_ms(), Tally(), set()
        for store in where.stores.values():
            tally = count_live(store, now, cap)
            total.add(tally)
            if store.shape.is_extended and tally.counts["blocked"]:
                total.add(Tally(oldest_due_at=blocked.overdue_since(store, now)))
            if any(tally.counts.values()) and not _is_served(store, where):
                unserved.add(store.kind)
        for dead in where.dead:
            total.counts["dead"] += count_dead(dead, cap)
        stopped = [groups.count_stopped(name, using, cap) for using in where.databases_with_dead]
        oldest = total.oldest_due_at
        return QueueStatus(
            name=name,
            declared=where.declared,
            oldest_due_age=None if oldest is None else (now - oldest) * clock.MILLISECOND,
            paused=where.paused,
            workers=len(set().union(*where.workers.values())),
            unserved_kinds=sorted(unserved),
            stopped_groups=sum(stopped, Count()),
            **total.counts,
        )


def of_queues(names: Iterable[str] | None = None, *, cap: int | None = None) -> list[QueueStatus]:
    """The status of these queues, or of all in order of name."""
    overview = Overview()
    return [overview.of(name, cap=cap) for name in (overview.names if names is None else names)]


def _is_served(store: Store, where: inventory.Whereabouts) -> bool:
    # A worker reads only the table that its declaration names.
    declared = registry.kinds.get(store.kind)
    in_place = declared is None or Store.of(declared).model is store.model
    return in_place and (store.kind, store.using) in where.workers
