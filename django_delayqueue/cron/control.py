"""What an operator can do to a schedule, declared or stored."""

from __future__ import annotations

import logging
import secrets
from functools import partial
from typing import TYPE_CHECKING

from django.db.models import ProtectedError, RestrictedError

from ..core import clock
from ..core.registry import QueueRef
from ..db import app_models
from ..db.store import Store
from ..exceptions import ConfigurationError, InvalidArgument
from ..lifecycle.offer import offer_batch
from ..offers import Offer, OfferResult
from . import editing, installing, refreshing, ticks
from .declaring import Schedule, checked_name, declared_on
from .rules import Generated, Tick, tick_key
from .timetables import message_of

if TYPE_CHECKING:
    from ..models import ScheduleState, StoredSchedule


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
    """Offer one extra message, due now, even if the schedule is paused."""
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
    tick = schedule.filled(tick)
    offer = Offer(
        tick.payload, key=_extra_key(name, now), priority=schedule.priority, group=tick.group
    )
    (result,) = offer_batch(store, [offer])
    ticks.change_state(store, name, lambda state: setattr(state, "lastRunAt", now))
    return result


def run_stored_now(row: StoredSchedule) -> OfferResult:
    now, (store, offer) = clock.now_ms(), message_of(row)
    offer.key = _extra_key(row.name, now)
    (result,) = offer_batch(store, [offer])
    editing.rows_in(str(row._state.db)).filter(pk=row.pk).update(last_run_at=now)
    return result


def remove(queue: QueueRef, name: str) -> int:
    """Delete a schedule that the code does not declare, and return how many ticks it had left."""
    if row := find_stored(queue, name):
        try:
            row.delete()
        except (ProtectedError, RestrictedError) as error:
            raise InvalidArgument(error.args[0]) from error
        return 0
    store, schedule = _find(queue, name)
    if schedule is not None:
        raise InvalidArgument(f"The {schedule} is declared: pause it, or take it out of the code.")
    return ticks.change_state(store, name, partial(installing.uninstall_ticks, store))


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


def _extra_key(name: str, now: int) -> str:
    return tick_key(name, "now", f"{now}-{secrets.token_hex(4)}")
