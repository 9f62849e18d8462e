"""Pausing a queue or a group, for good or until a time, by a call or by a handler's `Retry`.

No pause shortens another, so a handler's minute of rest cannot undo an operator's pause.
"""

from collections.abc import Collection, Mapping
from datetime import datetime

from ..core import clock, validation
from ..core.clock import Duration
from ..db import app_models
from ..db.store import Store
from ..exceptions import InvalidArgument
from ..groups import permits
from ..lifecycle import limits
from ..lifecycle.exits import Exits, Failed, Snoozed
from ..lifecycle.lease import Lease
from . import scope

FOR_GOOD = permits.NEVER

Pauses = Mapping[str | None, int]
"""When each ends, by group. None stands for the whole queue."""


def pause(
    store: Store,
    group: str | None = None,
    duration: Duration | None = None,
    until: datetime | None = None,
) -> None:
    if group is not None:
        scope.groups_of(store, group)
    ends = _end(duration, until)

    def write() -> None:
        with store.table.transaction():
            if group is None:
                limits.lock(store, wait=True)
            add(store, {group: ends})

    store.run(write)


def resume(store: Store, group: str | None = None) -> None:
    def write() -> None:
        if group is None:
            state = store.related_table(app_models.QueueState).filter(name=store.queue.name)
            state.update(paused=False, pausedUntil=None)
            return
        with store.table.transaction():
            held = permits.of_groups(store, [group]).get(group, ())
            if paused := permits.of_sort(permits.PAUSE, held):
                permits.end(store, [each.holder for each in paused])
                permits.look_again(store, {group: 0})

    if group is not None:
        scope.groups_of(store, group)
    store.run(write)
    scope.wake(store)


def paused_until(store: Store, group: str | None = None) -> int | None:
    """When the pause of the queue, or the group's own, ends. None if there is none."""
    if group is None:
        controls = store.run(lambda: limits.controls(store))
        return controls.paused_until if controls.is_paused else None
    scope.groups_of(store, group)
    return permits.paused_until(store.run(lambda: permits.of_groups(store, [group])).get(group, ()))


def is_paused(store: Store, group: str | None = None) -> bool:
    return paused_until(store, group) is not None


def _end(duration: Duration | None, until: datetime | None) -> int:
    if duration is not None and until is not None:
        raise InvalidArgument("Give either duration or until, not both.")
    if until is not None:
        return validation.moment_ms(until, "until")
    if duration is not None:
        return clock.after(validation.duration_ms(duration, "duration"))
    return FOR_GOOD


def add(store: Store, pauses: Pauses) -> None:
    """Store pauses in the open transaction, which must have the queue's lock to pause the queue."""
    if (ends := pauses.get(None)) is not None:
        state = store.related_table(app_models.QueueState).filter(name=store.queue.name)
        if ends == FOR_GOOD:
            state.update(paused=True)
        elif ends > limits.controls(store).paused_until:
            state.update(pausedUntil=ends)
    of_groups = {group: ends for group, ends in pauses.items() if group is not None}
    held = permits.of_groups(store, of_groups)
    for group, ends in sorted(of_groups.items()):
        earlier = permits.of_sort(permits.PAUSE, held.get(group, ()))
        if all(each.expiresAt < ends for each in earlier):
            permits.pause(store, group, ends, instead_of=earlier)


# A handler's part


def asked_by(exits: Exits) -> dict[Lease, tuple[str | None, int]]:
    """The leases whose results ask for a pause, each with its group and its end."""
    if {Snoozed, Failed}.isdisjoint(map(type, exits.values())):  # the common case, with no loop
        return {}
    return {
        row: row.pause
        for row, exit in exits.items()
        if isinstance(exit, Snoozed | Failed) and row.pause is not None
    }


def lock_first(store: Store, exits: Exits, asking: Collection[Lease], wait: bool) -> Exits:
    """Take the queue's lock if it is to be paused. Return the exits that can be stored now."""
    of_queue = {lease for lease in asking if lease.pause and lease.pause[0] is None}
    if not of_queue or limits.lock(store, wait=wait):
        return exits
    return {row: exit for row, exit in exits.items() if row not in of_queue}


def react(store: Store, stored: Exits) -> None:
    """Store the pauses that these exits ask for. Of a group's, the longest counts."""
    add(store, dict(sorted(asked_by(stored).values(), key=lambda pause: pause[1])))
