"""Keeping declared schedules installed: their coming ticks, downtime, and deploys."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING

from django.db.models import Q

from ..core import clock, registry
from ..core.clock import HOUR_MS
from ..db import app_models
from ..db.columns import chunks
from ..db.store import Store, by_table
from ..exceptions import ConfigurationError
from ..lifecycle import exits
from ..lifecycle.rows import write_in_middleware
from . import declaring, installing, ticks
from .declaring import Schedule
from .downtime import LEAST_GRACE_MS, Downtime, grace_ms, worth_knowing
from .installing import Install, is_new
from .rules import Generated
from .series import Series

if TYPE_CHECKING:
    from ..models import ScheduleState


logger = logging.getLogger("django_delayqueue")

# A removed schedule's state is kept this long, in case its worker was only restarting.
REMEMBER_MS = HOUR_MS
SCHEDULES_PER_TRANSACTION = 250
STAND_BY_MS = 8000
# A plan is made again if another worker changed the state first. If that keeps happening, the
# other worker is installing the same ticks, so this one can stop.
MOST_PLANS = 3


@dataclass(eq=False)
class Visit:
    """One refresh of one schedule, and its outcome."""

    store: Store
    schedule: Schedule
    next_run: int | None = None
    error: Exception | None = None
    stood_by: bool = False
    """It is paused, or a newer configuration is installed. Either may end at any time."""

    def next_at(self, now: int) -> int:
        """When to refresh next: at the next tick, or within a quarter of the period.

        Intervals are 250 ms times a power of two, so that many schedules refresh together.
        """
        quarter = self.schedule.rule.period_ms(now) // 4
        beat = 250 << ((quarter // 250).bit_length() - 1)
        if self.stood_by:
            beat = min(beat, STAND_BY_MS)
        return min(now - now % beat + beat, self.next_run or clock.LATEST)


def refresh(queues: Iterable[registry.QueueRef] | None = None) -> datetime | None:
    """Install the schedules of these queues, or of all, as a worker would at this moment.

    Returns when to call it next so as to miss nothing. An error is raised once the other schedules
    are installed.
    """
    stores = stores_of(queues)
    require_valid(stores)
    visits = [
        [Visit(store, schedule) for store in group for schedule in store.queue.schedules]
        for group in by_table(stores)
    ]
    for group in visits:
        visit(group)
    done = [each for group in visits for each in group]
    for each in done:
        if each.error:
            raise each.error
    times = [each.next_run for each in done if each.next_run]
    rules = [each.schedule.rule for each in done]
    times += [clock.after(rule.interval) for rule in rules if isinstance(rule, Generated)]
    return clock.to_datetime(min(times)) if times else None


def stores_of(queues: Iterable[registry.QueueRef] | None) -> list[Store]:
    """The stores of one queue, of several, or for None of all that workers serve."""
    if isinstance(queues, registry.Declaration | str):
        queues = [queues]
    return [Store.of(queue) for queue in (registry.served() if queues is None else queues)]


def require_valid(stores: Iterable[Store]) -> None:
    """Raise ConfigurationError if any schedule of these queues cannot run."""
    if found := list(declaring.problems(s for store in stores for s in store.queue.schedules)):
        raise ConfigurationError("\n".join(found))


def visit(visits: Sequence[Visit]) -> None:
    """Refresh schedules of one table. Only a failure of the database is raised."""
    for part in chunks(visits, SCHEDULES_PER_TRANSACTION):
        for _ in range(MOST_PLANS):
            if not (part and (installs := _plan(part))):
                break
            part = part[0].store.run(partial(_commit, part[0].store, installs))


def series_of(store: Store, schedule: Schedule) -> Series:
    return Series(store, schedule.name, schedule.config_hash, schedule.options)


def _plan(visits: Sequence[Visit]) -> dict[Visit, Install]:
    """Plan each visit, note its outcome in it, and return what has to be installed."""
    store = visits[0].store
    found = store.run(
        partial(ticks.read_states, [(each.store, each.schedule.name) for each in visits])
    )
    workers, installs = LiveWorkers(store), {}
    for each, state in zip(visits, found, strict=True):
        each.stood_by = state.paused or workers.overrule(each.schedule, state)
        if each.stood_by:
            continue
        try:
            plan = Plan(each.store, each.schedule, state, clock.now_ms())
        except Exception as error:
            each.error, now = error, clock.now_ms()
            # A worker is here, so the installed ticks that fall due meanwhile are not missed.
            passed = ticks.states_in(store).filter(pk=state.pk, nextRunAt__lte=now)
            store.run(partial(passed.update, nextRunAt=now + 1))
        else:
            if install := plan.install():
                installs[each] = install
            each.next_run, each.error = plan.next_run, plan.error
        summary = exits.summary_of(each.error) if each.error else ""
        summary = exits.class_in(summary) if each.store.spec.encrypted else summary
        if summary != state.error:
            store.run(partial(ticks.states_in(store).filter(pk=state.pk).update, error=summary))
    return installs


def _commit(store: Store, installs: dict[Visit, Install]) -> list[Visit]:
    """Install the plans, and return the visits whose state changed after it was read."""
    overtaken, current = [], []
    with store.table.transaction():
        locked = ticks.lock_states(store, [install.state for install in installs.values()])
        for each, install in installs.items():
            state = locked.get(install.state.pk)
            if state is None or state.revision != install.state.revision:
                overtaken.append(each)
                continue
            state.declared, state.description = True, each.schedule.rule.description
            if not state.history and state.resetAt is None:
                state.resetAt = install.now
            current.append(replace(install, state=state))
        installing.install_ticks(store, current)
        ticks.save_states(store, [install.state for install in current])
    return overtaken


class Plan:
    """Which ticks one schedule has to install now.

    The project's code runs while it is made, so nothing is locked until it is carried out.
    """

    def __init__(self, store: Store, schedule: Schedule, state: ScheduleState, now: int) -> None:
        self.schedule, self.state, self.now = schedule, state, now
        self.series = series_of(store, schedule)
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
            most=worth_knowing(schedule.options.missed),
        )
        self.new = [t for t in known if is_new(t.at, t.due, state.mark, self.reset_at)]
        if self.reset_at is not None and isinstance(schedule.rule, Generated):
            # Its mark can be old without any downtime, so ticks since then were not missed.
            seen_until = min(state.visitedAt or now, self.reset_at)
            self.new = [tick for tick in self.new if tick.due > seen_until]
        if self.series.skips:  # whether a tick is to run is not known until it is due
            self.new = [tick for tick in self.new if tick.due <= now]
        self.next_run = min((tick.due for tick in known if tick.due > now), default=None)
        self.downtime = self._downtime()
        self.error: Exception | None = None

    def _downtime(self) -> Downtime | None:
        late_before = self.now - grace_ms(self.schedule.rule.period_ms(self.now))
        overdue = [tick.due for tick in self.new if tick.due <= self.now]
        if min([self.state.nextRunAt or self.now, *overdue]) >= late_before:
            return None
        return Downtime(self.schedule.options.missed, self.now, late_before, overdue)

    def install(self) -> Install | None:
        """Build the ticks' rows, or return None if nothing has to change.

        If a payload fails, it stops there and sets `error`.
        """
        first_kept = self.downtime.first_kept() if self.downtime else 0
        rows = []
        try:
            for tick in self.new:
                if tick.due >= first_kept:
                    rows.append(self.series.row(self.schedule.filled(tick)))
        except Exception as error:
            self.error = error
        try:
            # Here and not around the write, which many schedules share, so that it fails only this.
            rows = write_in_middleware([self.series.store], rows, list)
        except Exception as error:
            rows, self.error = [], error
        if not (rows or self.is_change or self._has_moved_on()):
            return None
        return Install(self.series, self.state, rows, self.now, self.next_run, self.downtime)

    def _has_moved_on(self) -> bool:
        # A generated schedule records every call, to replay those missed during downtime.
        return self.state.nextRunAt != self.next_run or isinstance(self.schedule.rule, Generated)


def drop_missed(store: Store) -> None:
    """Delete a queue's ticks that must not run after downtime. It installs nothing."""
    ours = {schedule.name: schedule for schedule in store.queue.schedules}
    now = clock.now_ms()
    late = ticks.states_in(store).filter(queue=store.queue.name, nextRunAt__lt=now - LEAST_GRACE_MS)
    downtimes = {}
    for state in late:
        if state.name in ours:
            with suppress(Exception):  # `generate` has failed, which a visit reports
                if downtime := Plan(store, ours[state.name], state, now).downtime:
                    downtimes[state] = downtime
    for part in chunks(list(downtimes), SCHEDULES_PER_TRANSACTION):
        with store.table.transaction():
            locked = ticks.lock_states(store, part)
            unchanged = [s for s in part if s.pk in locked and locked[s.pk].revision == s.revision]
            found = ticks.find_and_lock(store, unchanged)
            missed = [installing.missed_among(found[s.pk], s, downtimes[s]) for s in unchanged]
            ticks.delete(store, chain.from_iterable(missed))


class LiveWorkers:
    """The schedules that a database's live workers declare, read only when needed.

    During a deploy, workers run different code. Each one's heartbeat lists its schedules.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    @cached_property
    def _declared(self) -> list[dict[str, dict[str, str]]]:
        records = app_models.WorkerRecord.objects.using(self._store.using)
        return list(records.alive().values_list("schedules", flat=True))

    def hashes_of(self, queue: str, name: str) -> set[str]:
        return {each[queue][name] for each in self._declared if name in each.get(queue, ())}

    def overrule(self, schedule: Schedule, state: ScheduleState) -> bool:
        """Whether the installed configuration is newer than ours, and still has a worker."""
        ours, theirs, history = schedule.config_hash, state.configHash, state.history
        is_older = ours in history and theirs in history[history.index(ours) + 1 :]
        return is_older and theirs in self.hashes_of(state.queue, state.name)


def sweep(stores: Sequence[Store]) -> list[Schedule]:
    """Remove what no live worker declares from these queues, which are of one table.

    Returns this process's schedules that are missing, or installed with another configuration.
    """
    by_name = {store.queue.name: store for store in stores}
    ours = {(s.queue.name, s.name): s for store in stores for s in store.queue.schedules}
    rows = ticks.states_in(stores[0]).filter(queue__in=by_name)
    columns = ("queue", "name", "configHash", "visitedAt", "revision")
    workers, long_ago = LiveWorkers(stores[0]), clock.now_ms() - REMEMBER_MS
    for row in rows.filter(Q(declared=True) | Q(configHash="")).values_list(*columns):
        queue, name, config_hash, visited_at, revision = row
        if (queue, name) in ours:
            if ours[queue, name].config_hash == config_hash:
                del ours[queue, name]
        elif config_hash:
            if not workers.hashes_of(queue, name):
                store = by_name[queue]
                ticks.change_state(store, name, partial(_retire, store, revision))
        elif visited_at and visited_at < long_ago and not workers.hashes_of(queue, name):
            rows.filter(queue=queue, name=name, revision=revision).delete()
    return list(ours.values())


def _retire(store: Store, revision: int, state: ScheduleState) -> None:
    if state.revision == revision:  # or somebody has just installed it
        logger.info("Removing the schedule %r of %r: no worker has it.", state.name, state.queue)
        installing.withdraw(store, state, spare=lambda tick: installing.is_backlog(tick, state))
        state.configHash = ""
