"""Inserting and deleting ticks. Everything here runs with the schedule's state row locked."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async

from ..core import clock, registry, validation
from ..core.registry import QueueRef
from ..db import NewRow
from ..db.store import Store
from ..exceptions import InvalidArgument
from ..lifecycle.offer import write_rows
from ..lifecycle.rows import write_in_middleware
from . import declaring, ticks
from .declaring import CronMessage, Downtime, Generated, Schedule, checked_name, ticks_of
from .rules import Tick
from .ticks import Installed, State

logger = logging.getLogger("django_delayqueue")

HISTORY_LENGTH = 20
# Another machine, whose clock is ahead of ours by up to this, may have run a tick already.
SKEW_MS = 1000


@dataclass
class Install:
    store: Store
    state: State
    config_hash: str
    rows: list[NewRow]
    """In order of nominal time."""
    now: int
    """When the rows were made."""
    next_run: int | None
    downtime: Downtime | None = None


def is_new(at: int, due: int, mark: int | None, reset_at: int | None) -> bool:
    return (mark is not None and at > mark) or (reset_at is not None and due > reset_at)


def install_ticks(store: Store, installs: Sequence[Install]) -> int:
    """Carry out installs on one table, and return how many ticks are new."""
    # Most installs only add ticks, so the existing ones need not be read or locked.
    involved = [each.state for each in installs if each.downtime or _is_change(each)]
    locked = ticks.find_and_lock(store, involved)
    # Read the clock after locking, so that any tick that has run was due before `cut`.
    cut = clock.now_ms()
    removed: list[Installed] = []
    rows: list[NewRow] = []
    for each in installs:
        there = locked.get(each.state.pk, [])
        going = set(missed_among(there, each.state, each.downtime) if each.downtime else ())
        if _is_change(each):
            planned = dict(each.state.offered)
            going.update(tick for tick in there if _is_replaced(tick, each.store, planned, cut))
            _adopt(each, cut)
        awaited = [due for _, due in each.state.offered if due == each.state.nextRunAt]
        _forget(each.state, going)
        staying = [tick for tick in there if tick not in going]
        added = _advance(each, {tick.at for tick in staying})
        waiting = [tick.due for tick in staying if not tick.is_started]
        _note_runs(each, waiting if each.downtime else waiting + awaited, added)
        removed += going
        rows += added
    ticks.delete(store, removed)
    write_rows(store, rows)
    return len(rows)


def withdraw(
    store: Store,
    state: State,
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


def uninstall_ticks(store: Store, state: State, config_hash: str | None = None) -> int:
    """Withdraw the ticks, and end the schedule if they were those of its present configuration."""
    count = withdraw(store, state, config_hash)
    if config_hash in (None, state.configHash):
        state.configHash, state.paused = "", False
    return count


def is_backlog(tick: Installed, state: State) -> bool:
    """Whether a worker saw the tick fall due. From then on it only waits, like any message."""
    if tick.is_held or tick.due > clock.now_ms():
        return False
    return tick.due < (state.nextRunAt or (state.visitedAt or 0) + 1)


def missed_among(there: list[Installed], state: State, downtime: Downtime) -> list[Installed]:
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
    installed = install.state.configHash, install.state.kind
    return installed != (install.config_hash, install.store.kind)


def _is_replaced(tick: Installed, store: Store, planned: dict[int, int], cut: int) -> bool:
    """Whether a new configuration deletes the tick.

    It applies only from now, so a tick that is due stays. So does one that somebody held or moved.
    """
    if tick.is_started:
        return False
    if tick.kind != store.kind and all(q.kind != tick.kind for q in registry.served()):
        return True  # nobody could read it
    is_moved = planned.get(tick.at, tick.due) != tick.due
    return min(tick.at, tick.due) > cut and not (tick.is_held or is_moved)


def _forget(state: State, deleted: Iterable[Installed]) -> None:
    """Drop deleted and past ticks from `offered`, so the deleted can be installed again."""
    free, passed = {tick.at for tick in deleted}, clock.after(-SKEW_MS)
    state.offered = [each for each in state.offered if each[0] not in free and max(each) >= passed]


def _adopt(install: Install, cut: int) -> None:
    state = install.state
    state.configHash, state.kind = install.config_hash, install.store.kind
    state.resetAt = cut if state.resetAt is None else min(state.resetAt, cut)
    if install.config_hash not in state.history:
        state.history = [*state.history, install.config_hash][-HISTORY_LENGTH:]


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


def _note_runs(install: Install, installed: list[int], added: list[NewRow]) -> None:
    state = install.state
    runs = [*installed, *[row.scheduledAt for row in added]]
    if past := [at for at in runs if at <= install.now]:
        state.lastRunAt = max(*past, state.lastRunAt or 0)
    state.nextRunAt, state.visitedAt = install.next_run, install.now


# JOINED Working out which ticks to install. The project's code runs here, so nothing is locked.


class Plan:
    def __init__(self, store: Store, schedule: Schedule, state: State, now: int) -> None:
        self.store, self.schedule, self.state, self.now = store, schedule, state, now
        self.is_change = state.configHash != schedule.config_hash
        self.reset_at = state.resetAt
        if self.is_change and self.reset_at is None:
            self.reset_at = now  # provisional: `install` sets it once the old ticks are locked
        visited_at = state.visitedAt or now
        if state.resetAt is not None:
            # A deleted tick may have come from an earlier call of `generate`, so replay those.
            visited_at = min(visited_at, now - 2 * schedule.rule.period_ms(now))
        known = schedule.rule.ticks(
            now,
            since=min(at for at in (state.mark, self.reset_at, now) if at is not None),
            visited_at=visited_at,
            most=declaring.worth_knowing(schedule.missed),
        )
        self.new = [t for t in known if is_new(t.at, t.due, state.mark, self.reset_at)]
        if self.reset_at is not None and isinstance(schedule.rule, Generated):
            # Its mark can be old without any downtime, so ticks since then were not missed.
            seen_until = min(state.visitedAt or now, self.reset_at)
            self.new = [tick for tick in self.new if tick.due > seen_until]
        self.next_run = min((tick.due for tick in known if tick.due > now), default=None)
        self.downtime = self._downtime()
        self.error: Exception | None = None

    def _downtime(self) -> Downtime | None:
        late_before = self.now - declaring.grace_ms(self.schedule.rule.period_ms(self.now))
        overdue = [tick.due for tick in self.new if tick.due <= self.now]
        if min([self.state.nextRunAt or self.now, *overdue]) >= late_before:
            return None
        return Downtime(self.schedule.missed, self.now, late_before, overdue)

    def install(self) -> Install | None:
        """None if nothing has to change. If a payload fails, it stops there and sets `error`."""
        first_kept = self.downtime.first_kept() if self.downtime else 0
        rows = []
        try:
            for tick in self.new:
                if tick.due >= first_kept:
                    rows.append(self._row(tick))
        except Exception as error:
            self.error = error
        try:
            # Here and not around the write, which many schedules share, so that it fails only this.
            rows = write_in_middleware([self.store], rows, list)
        except Exception as error:
            rows, self.error = [], error
        if not (rows or self.is_change or self._has_moved_on()):
            return None
        config_hash = self.schedule.config_hash
        return Install(
            self.store, self.state, config_hash, rows, self.now, self.next_run, self.downtime
        )

    def _row(self, tick: Tick) -> NewRow:
        ours = self.schedule
        return ticks.row(self.store, ours.name, ours.config_hash, ours.filled(tick), ours.priority)

    def _has_moved_on(self) -> bool:
        # A generated schedule records every call, to replay those missed during downtime.
        return self.state.nextRunAt != self.next_run or isinstance(self.schedule.rule, Generated)


# JOINED Schedules that come from a project's own data, and that it installs itself.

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

    def install(rows: list[NewRow], state: ticks.State) -> int:
        if state.paused:
            return 0
        now = clock.now_ms()
        if state.mark is None and state.resetAt is None:
            state.resetAt = -1  # nothing has run yet, so even a past tick is new
        elif state.configHash != config_hash:
            state.mark, state.resetAt = max(state.mark or now, now), None
        state.declared, state.description = False, ""
        next_run = min((row.scheduledAt for row in rows if row.scheduledAt > now), default=None)
        return install_ticks(store, [Install(store, state, config_hash, rows, now, next_run)])

    def write(rows: Sequence[NewRow]) -> int:
        return ticks.change(store, name, partial(install, list(rows)), declared=False)

    return write_in_middleware([store], rows, write)


def uninstall_tick(queue: QueueRef, name: str, config_hash: str) -> int:
    """Delete this configuration's ticks that have not started, and return how many."""
    store, name, config_hash = _checked(queue, name, config_hash)
    if not store.run(ticks.table(store).filter(queue=store.queue.name, name=name).exists):
        return 0
    uninstall = partial(uninstall_ticks, store, config_hash=config_hash)
    return ticks.change(store, name, uninstall, declared=False)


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
