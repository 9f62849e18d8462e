"""Inserting and deleting ticks ahead of their time, with the schedule's state row locked.

Workers do so for declared schedules. A project calls `install_tick` for those in its own data.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from asgiref.sync import sync_to_async

from ..core import clock, registry, validation
from ..core.registry import QueueRef
from ..db import NewRow
from ..db.store import Store
from ..exceptions import InvalidArgument
from ..lifecycle.offer import write_rows
from ..lifecycle.rows import write_in_middleware
from . import ticks
from .declaring import checked_name
from .downtime import Downtime
from .options import Options
from .rules import CronMessage, ticks_of
from .series import SKEW_MS, Series, count_skipped, may_run, unfinished
from .ticks import Installed

if TYPE_CHECKING:
    from ..models import ScheduleState


logger = logging.getLogger("django_delayqueue")

HISTORY_LENGTH = 20
MAX_HASH_LENGTH = 80


@dataclass
class Install:
    """The ticks to add for one schedule, and what to note in its state."""

    series: Series
    state: ScheduleState
    rows: list[NewRow]
    """In order of nominal time."""
    now: int
    """When the rows were made."""
    next_run: int | None
    downtime: Downtime | None = None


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
    series = Series(store, name, config_hash, Options(group=group))
    rows = list(map(series.row, ticks_of(messages)))

    def install(rows: list[NewRow], state: ScheduleState) -> int:
        if state.paused:
            return 0
        now = clock.now_ms()
        if state.mark is None and state.resetAt is None:
            state.resetAt = -1  # nothing has run yet, so even a past tick is new
        elif state.configHash != config_hash:
            state.mark, state.resetAt = max(state.mark or now, now), None
        state.declared, state.description = False, ""
        next_run = min((row.scheduledAt for row in rows if row.scheduledAt > now), default=None)
        return install_ticks(store, [Install(series, state, rows, now, next_run)])

    def write(rows: Sequence[NewRow]) -> int:
        return ticks.change_state(store, name, partial(install, list(rows)), declared=False)

    return write_in_middleware([store], rows, write)


def uninstall_tick(queue: QueueRef, name: str, config_hash: str) -> int:
    """Delete this configuration's ticks that have not started, and return how many."""
    store, name, config_hash = _checked(queue, name, config_hash)
    if not store.run(ticks.states_in(store).filter(queue=store.queue.name, name=name).exists):
        return 0
    uninstall = partial(uninstall_ticks, store, config_hash=config_hash)
    return ticks.change_state(store, name, uninstall, declared=False)


ainstall_tick = sync_to_async(install_tick)
auninstall_tick = sync_to_async(uninstall_tick)


def install_ticks(store: Store, installs: Sequence[Install]) -> int:
    """Carry out installs on one table, and return how many ticks are new."""
    # Most installs only add ticks, so the existing ones need not be read or locked.
    involved = [each.state for each in installs if each.downtime or _is_change(each)]
    locked = ticks.find_and_lock(store, involved)
    # Read the clock after locking, so that any tick that has run was due before `cut`.
    cut = clock.now_ms()
    removed: list[Installed] = []
    new: list[tuple[Install, list[NewRow], list[int]]] = []
    for each in installs:
        there = locked.get(each.state.pk, [])
        going = set(missed_among(there, each.state, each.downtime) if each.downtime else ())
        if _is_change(each):
            planned = dict(each.state.offered)
            going.update(tick for tick in there if _is_replaced(tick, each.series, planned, cut))
            _adopt(each, cut)
        awaited = [due for _, due in each.state.offered if due == each.state.nextRunAt]
        _forget(each.state, going)
        staying = [tick for tick in there if tick not in going]
        added = _advance(each, {tick.at for tick in staying})
        waiting = [tick.due for tick in staying if not tick.is_started]
        new.append((each, added, waiting if each.downtime else waiting + awaited))
        removed += going
    ticks.delete(store, removed)
    busy = unfinished(
        {each.series: each.state.history for each, added, _ in new if added and each.series.skips}
    )
    rows: list[NewRow] = []
    for each, added, installed in new:
        _note_times(each, installed, added)
        offered = may_run(each.series, added, busy)
        count_skipped(each.state, added[len(offered) :])
        rows += offered
    write_rows(store, rows)
    return len(rows)


def withdraw(
    store: Store,
    state: ScheduleState,
    config_hash: str | None = None,
    *,
    spare: Callable[[Installed], bool] = lambda tick: False,
) -> int:
    """Delete the ticks that have not started, of one configuration or of all."""
    locked = ticks.find_and_lock(store, [state])[state.pk]
    there = [t for t in locked if not spare(t)]
    removed = [t for t in there if not t.is_started and config_hash in (None, t.config_hash)]
    ticks.delete(store, removed)
    _forget(state, removed)
    if config_hash in (None, state.configHash):
        # If the schedule is installed again soon, it resumes at the first tick that has not run.
        now = clock.now_ms()
        unseen = [t.due - 1 for t in removed if t.due >= (state.nextRunAt or now) and not t.is_held]
        state.resetAt = min(now, state.resetAt or now, *unseen)
        state.nextRunAt, state.visitedAt = None, now
    return len(removed)


def uninstall_ticks(store: Store, state: ScheduleState, config_hash: str | None = None) -> int:
    """Withdraw the ticks, and end the schedule if they were those of its present configuration."""
    count = withdraw(store, state, config_hash)
    if config_hash in (None, state.configHash):
        state.configHash, state.paused = "", False
    return count


def is_new(at: int, due: int, mark: int | None, reset_at: int | None) -> bool:
    """Whether a tick may be installed: it is past the mark, or it was deleted by a reset."""
    return (mark is not None and at > mark) or (reset_at is not None and due > reset_at)


def is_backlog(tick: Installed, state: ScheduleState) -> bool:
    """Whether a worker saw the tick fall due. From then on it only waits, like any message."""
    if tick.is_held or tick.due > clock.now_ms():
        return False
    return tick.due < (state.nextRunAt or (state.visitedAt or 0) + 1)


def missed_among(
    there: list[Installed], state: ScheduleState, downtime: Downtime
) -> list[Installed]:
    """Those that fell due while no worker ran, and that the schedule's `missed` leaves out."""
    waiting = [t for t in there if not (t.is_started or t.is_held or is_backlog(t, state))]
    first_kept = downtime.first_kept(tick.due for tick in waiting)
    missed = [tick for tick in waiting if tick.due < first_kept]
    if missed or any(due < first_kept for due in downtime.uninstalled):
        text = "The schedule %r of %r leaves out ticks that were due before %s (missed=%r)."
        until = clock.to_datetime(first_kept)
        logger.warning(text, state.name, state.queue, until, downtime.missed)
    return missed


def _is_change(install: Install) -> bool:
    """Whether it replaces the configuration that is installed."""
    installed = install.state.configHash, install.state.kind
    return installed != (install.series.config_hash, install.series.store.kind)


def _is_replaced(tick: Installed, series: Series, planned: dict[int, int], cut: int) -> bool:
    """Whether a new configuration deletes the tick.

    It applies only from now, so a tick that is due stays. So does one that somebody held or moved.
    """
    if tick.is_started:
        return False
    if tick.kind != series.store.kind and all(q.kind != tick.kind for q in registry.served()):
        return True  # nobody could read it
    is_moved = planned.get(tick.at, tick.due) != tick.due
    return min(tick.at, tick.due) > cut and not (tick.is_held or is_moved)


def _forget(state: ScheduleState, deleted: Iterable[Installed]) -> None:
    """Drop deleted and past ticks from `offered`, so the deleted can be installed again."""
    free, passed = {tick.at for tick in deleted}, clock.after(-SKEW_MS)
    state.offered = [each for each in state.offered if each[0] not in free and max(each) >= passed]


def _adopt(install: Install, cut: int) -> None:
    """Record the install's configuration in the state, as in force from `cut` on."""
    state = install.state
    state.configHash, state.kind = install.series.config_hash, install.series.store.kind
    state.resetAt = cut if state.resetAt is None else min(state.resetAt, cut)
    if state.configHash not in state.history:
        state.history = [*state.history, state.configHash][-HISTORY_LENGTH:]


def _advance(install: Install, taken: set[int]) -> list[NewRow]:
    """Move the mark past the rows that are new, and return those whose time has no tick yet."""
    state = install.state
    new = [
        row
        for row in install.rows
        if is_new(row.scheduledAtInitially, row.scheduledAt, state.mark, state.resetAt)
    ]
    if new:
        # After a reset the mark may go back, but not over a tick that may have run.
        least = min(state.mark or 0, state.resetAt or 0)
        state.mark, state.resetAt = max(new[-1].scheduledAtInitially, least), None
    taken = taken | {at for at, _ in state.offered}
    added = [row for row in new if row.scheduledAtInitially not in taken]
    state.offered = [*state.offered, *[[r.scheduledAtInitially, r.scheduledAt] for r in added]]
    return added


def _note_times(install: Install, installed: list[int], added: list[NewRow]) -> None:
    """Note in the state when a tick last fell due, and when the next one will."""
    state = install.state
    runs = [*installed, *[row.scheduledAt for row in added]]
    if past := [at for at in runs if at <= install.now]:
        state.lastRunAt = max(*past, state.lastRunAt or 0)
    state.nextRunAt, state.visitedAt = install.next_run, install.now


def _checked(queue: QueueRef, name: str, config_hash: str) -> tuple[Store, str, str]:
    store, name = Store.of(queue), checked_name(name)
    config_hash = validation.text(config_hash, "configuration hash", MAX_HASH_LENGTH)
    if "/" in config_hash:
        raise InvalidArgument(f"The configuration hash {config_hash!r} contains '/'.")
    if any(schedule.name == name for schedule in store.queue.schedules):
        raise InvalidArgument(f"{store.queue.name!r} declares {name!r}, so its workers install it.")
    return store, name, config_hash
