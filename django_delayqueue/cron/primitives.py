"""Schedules that come from a project's own data, and that it installs itself."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async

from ..core import clock, validation
from ..core.registry import QueueRef
from ..dialects import NewRow
from ..exceptions import InvalidArgument
from ..lifecycle.context import write_in_middleware
from ..schedules.generated import CronMessage, ticks_of
from ..schedules.schedule import checked_name
from ..storage.store import Store
from . import installing, states, ticks
from .installing import Install

MAX_HASH_LENGTH = 80


def install_tick(
    queue: QueueRef,
    name: str,
    config_hash: str,
    messages: Iterable[CronMessage[Any]],
    *,
    group: str | None = None,
) -> int:
    """Replace the name's ticks of other configurations with these, and return how many are new.

    `group` is for the messages that have none of their own.
    """
    store, name, config_hash = _checked(queue, name, config_hash)
    rows = [
        ticks.row(store, name, config_hash, tick._replace(group=tick.group or group))
        for tick in ticks_of(messages)
    ]

    def install(rows: list[NewRow], state: states.State) -> int:
        if state.paused:
            return 0
        now = clock.now_ms()
        if state.mark is None and state.resetAt is None:
            state.resetAt = -1  # nothing has run yet, so even a past tick is new
        elif state.configHash != config_hash:
            state.mark, state.resetAt = max(state.mark or now, now), None
        state.declared, state.description = False, ""
        next_run = min((row.scheduledAt for row in rows if row.scheduledAt > now), default=None)
        return installing.install(store, [Install(store, state, config_hash, rows, now, next_run)])

    def write(rows: Sequence[NewRow]) -> int:
        return states.change(store, name, partial(install, list(rows)), declared=False)

    return write_in_middleware([store], rows, write)


def uninstall_tick(queue: QueueRef, name: str, config_hash: str) -> int:
    """Delete this configuration's ticks that have not started, and return how many."""
    store, name, config_hash = _checked(queue, name, config_hash)
    if not store.run(states.table(store).filter(queue=store.queue.name, name=name).exists):
        return 0
    uninstall = partial(installing.uninstall, store, config_hash=config_hash)
    return states.change(store, name, uninstall, declared=False)


ainstall_tick = sync_to_async(install_tick)
auninstall_tick = sync_to_async(uninstall_tick)


def _checked(queue: QueueRef, name: str, config_hash: str) -> tuple[Store, str, str]:
    store, name = Store.of(queue), checked_name(name)
    config_hash = validation.text(config_hash, "configuration hash", MAX_HASH_LENGTH)
    if "/" in config_hash:
        raise InvalidArgument(f"The configuration hash {config_hash!r} contains '/'.")
    if any(schedule.name == name for schedule in store.queue.schedules):
        raise InvalidArgument(f"{store.queue.name!r} declares {name!r}, so its workers install it.")
    return store, name, config_hash
