"""Keeping the declared schedules installed, offering the stored ones, and dropping stale ticks."""

from collections.abc import Sequence
from functools import partial

from ..core import clock
from ..cron import refreshing, stored
from ..cron.declaring import Schedule
from ..cron.downtime import LEAST_GRACE_MS
from ..cron.refreshing import Visit
from ..cron.timetables import LOOK_EVERY_MS
from ..db import NextDue
from ..db.store import Store, by_table
from .log import ErrorBackoff, logger
from .periodic import PeriodicTask, in_steps

SWEEP_EVERY_MS = 10_000
LOCKED_PAUSE_MS = 250
REPLAN_EVERY_SECONDS = 600


def tasks(stores: Sequence[Store], *, burst: bool = False) -> dict[str, PeriodicTask]:
    """Return periodic tasks for each table, so a database that is down holds up no other."""
    found: dict[str, PeriodicTask] = {
        f"install schedules in {group[0].location}": Installer(group) for group in by_table(stores)
    }
    for schedules in stored.of(stored.with_polled(stores)):
        where = f"stored schedules in {schedules.using!r}"
        found[f"replan the {where}"] = in_steps(schedules.replan, REPLAN_EVERY_SECONDS)
        found[f"offer the {where}"] = partial(_offer_all if burst else _offer_some, schedules)
        found[f"look for stranded {where}"] = partial(_report_stranded, schedules.using)
    return found


def _offer_some(schedules: stored.StoredSchedules) -> float:
    """Offer some ticks that are due, and return the seconds until the next look.

    Each queue gets one transaction, so that a crowd in one holds up no other, nor the heartbeat.
    """
    now = clock.now_ms()
    wake_at = now + LOOK_EVERY_MS
    for queue_name, first in schedules.first_looks(until=wake_at).items():
        if first > now:
            wake_at = min(wake_at, first)
        elif schedules.offer_some(queue_name, now):
            wake_at = now
        else:  # another worker has the rows that are due, or a view that is editing them
            wake_at = min(wake_at, now + LOCKED_PAUSE_MS)
    return max(wake_at - clock.now_ms(), 0) / 1000


def _offer_all(schedules: stored.StoredSchedules) -> float:
    """Offer every tick that is due. A burst ends once no message is, so none can be left."""
    schedules.offer_all()
    return LOOK_EVERY_MS / 1000


def _report_stranded(using: str) -> float:
    for name in stored.stranded_queues(using):
        logger.warning(
            "Stored schedules of %r are due, but no such queue is declared in %r.", name, using
        )
    return 300


class Installer:
    """Installs the ticks of one table's declared schedules, as a periodic task.

    It visits each schedule when that needs it, and in between costs one query in ten seconds.
    """

    def __init__(self, stores: Sequence[Store]) -> None:
        refreshing.require_valid(stores)
        self._stores = stores
        self._store_of = {each: store for store in stores for each in store.queue.schedules}
        self._visit_at = dict.fromkeys(self._store_of, 0)
        self._backoffs: dict[Schedule, ErrorBackoff] = {}
        self._swept_at = 0

    def __call__(self) -> float:
        now = clock.now_ms()
        if abs(now - self._swept_at) >= SWEEP_EVERY_MS:
            self._visit_at |= dict.fromkeys(refreshing.sweep(self._stores), 0)
            self._swept_at = now
        due = [
            Visit(self._store_of[each], each) for each, at in self._visit_at.items() if at <= now
        ]
        refreshing.visit(due)
        for visit in due:
            self._visit_at[visit.schedule] = self._next_visit(visit, now)
        wake_at = min([self._swept_at + SWEEP_EVERY_MS, *self._visit_at.values()])
        return max(wake_at - clock.now_ms(), 1) / 1000

    def _next_visit(self, visit: Visit, now: int) -> int:
        schedule = visit.schedule
        if visit.error is None:
            if backoff := self._backoffs.pop(schedule, None):
                backoff.ended()
            return visit.next_at(now)
        backoff = self._backoffs.setdefault(schedule, ErrorBackoff(f"install the {schedule}"))
        pause = backoff.failed(visit.error)
        return min(clock.after(int(pause * 1000)), visit.next_at(now))


class DowntimeCheck:
    """Drops the ticks that a schedule's `missed` rules out, before a claim can take them.

    After downtime the claim may come before the installer, and under --no-cron there is none.
    """

    def __init__(self, stores: Sequence[Store]) -> None:
        refreshing.require_valid(stores)
        self._checked_at = {store.kind: 0 for store in stores if store.queue.schedules}

    def before_claim(self, store: Store, next_due: Sequence[NextDue]) -> None:
        """Check a queue. That costs a query a second, and only while messages are overdue."""
        if store.kind not in self._checked_at:
            return
        now = clock.now_ms()
        overdue = any(front.due_at < now - LEAST_GRACE_MS for front in next_due)
        if overdue and abs(now - self._checked_at[store.kind]) >= 1000:
            store.run(lambda: refreshing.drop_missed(store))
            self._checked_at[store.kind] = now
