"""What an installed schedule has in the database: its ticks, and its `ScheduleState` row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import or_
from typing import TYPE_CHECKING, TypeVar

from django.db.models import Q, QuerySet

from ..core import clock
from ..core.utils import grouped
from ..db import RowRef, app_models
from ..db.columns import chunks
from ..db.store import Store
from ..db.upserts import upsert
from ..groups import line
from ..lifecycle import trail
from ..lifecycle.exits import Removal
from ..lifecycle.finish import finish
from .rules import tick_key

if TYPE_CHECKING:
    from ..models import ScheduleState


R = TypeVar("R")

RANGES_PER_QUERY = 100
_IS_STARTED = (
    Q(attemptCount__gt=0) | Q(groupPosition__range=line.ALL_MERGED) | Q(workflow__isnull=False)
)
"""Matches the ticks that have started. So has one with any entry in its trail but a hold."""


@dataclass(slots=True, eq=False)
class Installed(RowRef):
    """A tick that is in the table of messages."""

    kind: str
    config_hash: str
    at: int
    due: int
    """For a held tick, its nominal time. For one that its group made wait, when it fell due."""
    is_held: bool
    is_started: bool
    """Running, retrying, waiting, lapsed, requeued or merged. It is never deleted or replaced."""


def find(
    store: Store, states: Sequence[ScheduleState], *, backlog: bool = True
) -> dict[int, list[Installed]]:
    """The ticks of each state, by its id, in order of time. Without `backlog`, the coming ones.

    A key counts only if it has the name, a hash that the schedule has had, and the row's own time.
    """
    owners = {
        (state.kind, state.name, config_hash): state.pk
        for state in states
        for config_hash in state.history
    }
    found: dict[int, list[Installed]] = {state.pk: [] for state in states}
    rows = store.all_messages.values_list(
        *("pk", "pKind", "pKey", "scheduledAtInitially", "scheduledAt", "group", "groupPosition"),
        _IS_STARTED,  # type: ignore[arg-type]
        "trail",
    )
    since = {state.pk: "" if backlog else _first_coming(state) - 1 for state in states}
    # Ranges, because `startswith` ignores case on SQLite. ":" follows the digits.
    ranges = [
        Q(
            pKind=kind,
            pKey__gt=tick_key(name, config_hash, since[owner]),
            pKey__lt=tick_key(name, config_hash, ":"),
        )
        for (kind, name, config_hash), owner in owners.items()
    ]
    for part in chunks(ranges, RANGES_PER_QUERY):
        for id, kind, key, nominal, due, group, position, is_started, events in rows.filter(
            reduce(or_, part)
        ):
            name, config_hash, tail = key.rsplit("/", 2)
            at, owner = clock.to_ms(nominal), owners.get((kind, name, config_hash))
            if owner is not None and tail == str(at):
                tick = Installed(
                    id,
                    key,
                    token=None,
                    group=group,
                    kind=kind,
                    config_hash=config_hash,
                    at=at,
                    due=at if due is None else _due(at, clock.to_ms(due), position),
                    is_held=due is None,
                    is_started=bool(is_started or trail.without_due_time(events)),
                )
                found[owner].append(tick)
    return {id: sorted(ticks, key=lambda tick: tick.at) for id, ticks in found.items()}


def find_and_lock(store: Store, states: Sequence[ScheduleState]) -> dict[int, list[Installed]]:
    """Like `find`, but those that have not started cannot start until the transaction ends."""
    waiting = [t for ticks in find(store, states).values() for t in ticks if not t.is_started]
    locked = {id for kind, ticks in _by_kind(waiting) for id in store.table.lock(kind, ticks)}
    found = find(store, states)
    for tick in chain.from_iterable(found.values()):
        tick.is_started |= tick.id not in locked  # it was released between the two reads
    return found


def delete(store: Store, locked: Iterable[Installed]) -> None:
    """Delete ticks that `find_and_lock` has returned."""
    for kind, ticks in _by_kind(locked):
        finish(Store.of_kind(kind, *store.location), dict.fromkeys(ticks, Removal.DELETED))


def states_in(store: Store) -> QuerySet[ScheduleState]:
    return store.related_table(app_models.ScheduleState)


def read_states(
    named: Sequence[tuple[Store, str]], *, declared: bool = True
) -> list[ScheduleState]:
    """Read the states of schedules in one database, given by queue and name, in that order.

    Those that are missing are created.
    """
    store, keys = named[0][0], [(store.queue.name, name) for store, name in named]
    rows = states_in(store).filter(
        queue__in={queue for queue, _ in keys}, name__in={name for _, name in keys}
    )
    found = {(state.queue, state.name): state for state in rows}
    missing = {
        key: store.kind for key, (store, _) in zip(keys, named, strict=True) if key not in found
    }
    if missing:
        blanks = [
            rows.model(queue=queue, name=name, kind=kind, declared=declared)
            for (queue, name), kind in sorted(missing.items())
        ]
        rows.bulk_create(blanks, ignore_conflicts=True)
        found |= {(state.queue, state.name): state for state in rows.all()}
    return [found[key] for key in keys]


def lock_states(store: Store, states: Iterable[ScheduleState]) -> dict[int, ScheduleState]:
    """Lock these states, and return them as they are now, by id. Call it in a transaction."""
    rows = states_in(store).filter(pk__in=[state.pk for state in states])
    return {state.pk: state for state in rows.order_by("pk").select_for_update()}


def save_states(store: Store, states: Sequence[ScheduleState]) -> None:
    """Write locked states."""
    for state in states:
        state.revision += 1
    upsert(states_in(store), states, ["id"])


def change_state(
    store: Store, name: str, action: Callable[[ScheduleState], R], *, declared: bool = True
) -> R:
    """Pass one schedule's state to `action`, and save it, in a transaction."""

    def attempt() -> R:
        while True:
            # Created outside the transaction, where concurrent inserts would deadlock InnoDB.
            found = read_states([(store, name)], declared=declared)
            with store.table.transaction():
                # There is none if it has just been deleted.
                for state in lock_states(store, found).values():
                    result = action(state)
                    save_states(store, [state])
                    return result

    return store.run(attempt)


def _first_coming(state: ScheduleState) -> int:
    """No tick with an earlier nominal time is still to fall due."""
    now = clock.now_ms()
    return min([now, *[at for at, due in state.offered if due > now]])


def _due(at: int, scheduled_at: int, position: int | None) -> int:
    """When a tick is or was due, even if its group has made it wait.

    Blocking overwrites `scheduledAt`, and unblocking sets it to that moment.
    """
    now = clock.now_ms()
    if now < scheduled_at < clock.BLOCKED:
        return scheduled_at
    if position is not None and line.is_delayed(position):
        return min(position - line.DELAYED, scheduled_at, now)
    has_waited = scheduled_at == clock.BLOCKED or (position or 0) < line.DELAYED
    return min(at, scheduled_at, now) if has_waited else scheduled_at


def _by_kind(ticks: Iterable[Installed]) -> list[tuple[str, list[Installed]]]:
    return sorted(grouped(ticks, lambda tick: tick.kind).items())
