"""What an operator can do to a schedule, declared or stored."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator
from functools import partial, reduce
from operator import or_
from typing import TYPE_CHECKING, NoReturn

from django.db.models import ProtectedError, Q, QuerySet, RestrictedError

from ..core import clock, registry
from ..core.registry import QueueRef
from ..core.utils import grouped
from ..db import NewRow, app_models
from ..db.columns import chunks
from ..db.store import Store, states_at
from ..exceptions import ConfigurationError, InvalidArgument
from ..lifecycle import bulk, holds
from ..lifecycle.offer import offer_rows
from ..offers import OfferResult
from . import editing, installing, refreshing, ticks
from .declaring import Schedule, checked_name, declared_on
from .rules import Generated, Tick, tick_key
from .series import EXTRA, STORED, Series, unfinished
from .timetables import series_of

if TYPE_CHECKING:
    from ..models import AbstractDelayedMessage, ScheduleState, StoredSchedule


logger = logging.getLogger("django_delayqueue")


def pause(queue: QueueRef, name: str) -> None:
    """Delete the ticks that have not started, and install no more until `resume`."""
    if row := find_stored(queue, name):
        row.enabled = False
        row.save(update_fields=["enabled"])
        return
    store, _ = _find(queue, name)

    def change(state: ScheduleState) -> None:
        installing.withdraw(store, state, spare=lambda tick: tick.is_held)
        state.paused = True

    ticks.change_state(store, name, change)


def resume(queue: QueueRef, name: str) -> None:
    """Go on with the next tick. Those that fell within the pause never run."""
    if row := find_stored(queue, name):
        row.enabled = True
        row.save(update_fields=["enabled"])
        return
    store, schedule = _find(queue, name)

    def change(state: ScheduleState) -> None:
        if state.paused:
            state.paused = False
            state.resetAt = state.visitedAt = now = clock.now_ms()
            state.mark = max(state.mark or now, now)

    ticks.change_state(store, name, change)
    if schedule is not None:
        refreshing.visit([visit := refreshing.Visit(store, schedule)])
        if visit.error:
            logger.warning(
                "Leaving the %r for a worker to install.", schedule, exc_info=visit.error
            )


def run_now(queue: QueueRef, name: str) -> OfferResult:
    """Offer one extra message, due now, even if the schedule is paused, unless it would overlap."""
    if row := find_stored(queue, name):
        return run_stored_now(row)
    store, schedule = _find(queue, name)
    if schedule is None:
        raise InvalidArgument(f"The schedule {name!r} is not declared here, so it has no payload.")
    now = clock.now_ms()
    tick = Tick(now, now)
    if isinstance(schedule.rule, Generated):
        known = schedule.rule.ticks(now, since=now, visited_at=now, most=0)
        if not known:
            raise InvalidArgument(f"The {schedule} generates no message to run.")
        tick = next((each for each in known if each.due > now), known[-1])
    series = refreshing.series_of(store, schedule)
    extra = series.extra_row(schedule.filled(tick))

    def offer(state: ScheduleState) -> OfferResult | None:
        if result := _offer_extra(series, extra, state.history):
            state.lastRunAt = now
        return result

    return ticks.change_state(store, name, offer) or _refuse_overlap(name)


def run_stored_now(row: StoredSchedule) -> OfferResult:
    now, (series, payload), using = clock.now_ms(), series_of(row), str(row._state.db)
    extra = series.extra_row(Tick(now, now, payload))
    with editing.edit_transaction(using):
        editing.rows_in(using).filter(pk=row.pk).update(last_run_at=now)  # which locks it
        return _offer_extra(series, extra) or _refuse_overlap(row.name)


def remove(queue: QueueRef, name: str) -> int:
    """Delete a schedule that the code does not declare, and return how many ticks it had left."""
    if row := find_stored(queue, name):
        try:
            row.delete()
        except (ProtectedError, RestrictedError) as error:
            raise InvalidArgument(error.args[0]) from error
        return cancel_waiting([row])
    store, schedule = _find(queue, name)
    if schedule is not None:
        raise InvalidArgument(f"The {schedule} is declared: pause it, or take it out of the code.")
    return ticks.change_state(store, name, partial(installing.uninstall_ticks, store))


def waiting(rows: Iterable[StoredSchedule]) -> Iterator[QuerySet[AbstractDelayedMessage]]:
    """The messages of stored schedules that are neither running nor finished, part by part."""
    for queue, same in grouped(rows, lambda row: row.queue).items():
        for store in map(Store.of, registry.kinds_named(queue) or [queue]):
            for part in chunks(same, ticks.RANGES_PER_QUERY) if store.shape.has_keys else ():
                ranges = [
                    Q(pKey__range=(tick_key(row.name, each, 0), tick_key(row.name, each, ":")))
                    for row in part
                    for each in (STORED, EXTRA)
                ]
                running = states_at(clock.now_ms())["running"]
                yield store.messages.filter(reduce(or_, ranges)).exclude(running)


def cancel_waiting(rows: Iterable[StoredSchedule]) -> int:
    return sum(bulk.act(messages, holds.cancel) for messages in waiting(rows))


def find_stored(queue: QueueRef, name: str) -> StoredSchedule | None:
    """The `StoredSchedule` of this name, unless the code declares one."""
    store, name = Store.of(queue), checked_name(name)
    if any(schedule.name == name for schedule in declared_on(store.queue)):
        return None
    rows = store.related_table(app_models.StoredSchedule).filter(queue=store.queue.name, name=name)
    return store.run(rows.first)


def _find(queue: QueueRef, name: str) -> tuple[Store, Schedule | None]:
    """Look up a schedule that is not stored. It is None if only its state is in the database."""
    store, name = Store.of(queue), checked_name(name)
    for schedule in declared_on(store.queue):
        if schedule.name == name:
            if schedule.problem:
                raise ConfigurationError(schedule.problem)
            return Store.of(schedule.queue), schedule
    known = ticks.states_in(store).filter(queue=store.queue.name, name=name).exclude(configHash="")
    if not store.run(known.exists):
        raise InvalidArgument(f"The queue {store.queue.name!r} has no schedule {name!r}.")
    return store, None


def _offer_extra(series: Series, extra: NewRow, hashes: Collection[str] = ()) -> OfferResult | None:
    """Offer a run unless it would overlap. Call it with the schedule's row locked."""
    if series.skips and unfinished({series: hashes}):
        return None
    return offer_rows(series.store, [extra])[0]


def _refuse_overlap(name: str) -> NoReturn:
    raise InvalidArgument(f"The schedule {name!r} allows no overlap, and has an unfinished run.")
