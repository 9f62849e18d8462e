"""Offering the ticks of stored schedules. A due row is offered and moved on in one transaction."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from django.db import connections
from django.db.models import Min, Q, QuerySet

from .. import db
from ..core import clock, registry
from ..core.utils import grouped
from ..db import NewRow, transactions
from ..db.store import Store
from ..exceptions import CannotDecrypt, DelayQueueError
from ..lifecycle.exits import MAX_SUMMARY_LENGTH, storable, summary_of
from ..lifecycle.offer import offer_rows
from . import editing
from .checking import PROGRESS, TIMING
from .refreshing import stores_of
from .rules import Tick
from .series import Series, count_skipped, may_run, unfinished
from .timetables import STORED_GRACE_MS, series_of, timetable_of

if TYPE_CHECKING:
    from ..models import StoredSchedule


logger = logging.getLogger("django_delayqueue")

ROWS_PER_TRANSACTION = 500
# After downtime, one row may have a thousand ticks to make up for.
TICKS_PER_TRANSACTION = 2000
SOONEST_RETRY_MS, LATEST_RETRY_MS = 2000, 60_000


def offer_stored(queues: Iterable[registry.QueueRef] | None = None) -> datetime | None:
    """Offer what is due of these queues' stored schedules, or of all, as a worker would.

    Returns when the next one is due.
    """
    now, found = clock.now_ms(), of_queues(queues)
    for schedules in found:
        schedules.offer_all()
    times = list(filter(None, [schedules.next_run(now) for schedules in found]))
    return clock.to_datetime(min(times)) if times else None


class StoredSchedules:
    """The stored schedules of some queues in one database, as a worker looks after them."""

    def __init__(self, using: str, queue_names: Collection[str]) -> None:
        self.using, self._names = using, sorted(queue_names)
        self._looked_at = self._watching_since = 0
        self._is_replanned = False

    @property
    def _rows(self) -> QuerySet[StoredSchedule]:
        return editing.rows_in(self.using).filter(queue__in=self._names)

    def first_looks(self, until: int) -> dict[str, int]:
        """By queue, when its first row has to be looked at. It reads only the index up to then."""
        firsts = self._rows.filter(look_at__lte=until).values_list("queue").annotate(Min("look_at"))
        found = transactions.run(connections[self.using], lambda: list(firsts.all()))
        self._note_look()
        return {name: clock.to_ms(at) for name, at in found}

    def next_run(self, after: int) -> int | None:
        """When the next one is due. A failing one is left out, or `drain` would stop for its
        retries.
        """
        coming = self._rows.filter(look_at__gt=after, error="")
        first = coming.aggregate(first=Min("look_at"))["first"]
        return None if first is None else clock.to_ms(first)

    def offer_all(self) -> None:
        """Offer all that is due now, but for rows that somebody else has locked."""
        if not self._is_replanned:
            list(self.replan())
            self._is_replanned = True
        now = clock.now_ms()
        for name in self.first_looks(now):
            while self.offer_some(name, now):
                pass

    def offer_some(self, queue_name: str, due_by: int) -> bool:
        """Offer one transaction's worth. False if each due row is locked, or there is none."""
        due = editing.rows_in(self.using).filter(queue=queue_name, look_at__lte=due_by)
        due = editing.locked(due.order_by("look_at"), skip=True)

        def attempt() -> bool:
            with editing.table(self.using).transaction():
                rows = list(due[:ROWS_PER_TRANSACTION])
                now = self._note_look()
                editing.save_progress(self.using, _fire(rows, now, self._watching_since))
            return bool(rows)

        return transactions.run(connections[self.using], attempt)

    def _note_look(self) -> int:
        """Note how long this worker has been looking without a break, and return the time."""
        now = clock.now_ms()
        if now - self._looked_at > STORED_GRACE_MS:
            self._watching_since = now
        self._looked_at = now
        return now

    def replan(self) -> Iterator[int]:
        """Correct each next run that no longer fits its row, and yield how many, chunk by chunk.

        That happens when TIME_ZONE changes, or when a migration or SQL edits the times.
        """
        idle = Q(next_run_at__gt=clock.now_ms()) | Q(look_at=None)
        rows = editing.rows_in(self.using).only(*TIMING, *PROGRESS, "queue").order_by("pk")
        connection, last = connections[self.using], 0

        def correct(ids: list[int]) -> int:
            with editing.table(self.using).transaction():
                locked = editing.locked(rows.filter(pk__in=ids), skip=True)
                changed = [row for row in locked if _replan(row)]
                editing.save_progress(self.using, changed)
            return len(changed)

        while True:
            # By id alone, or the database might sort all of a queue's rows for each chunk.
            chunk = rows.filter(idle, enabled=True, pk__gt=last)[:ROWS_PER_TRANSACTION]
            found: list[StoredSchedule] = transactions.run(connection, partial(list, chunk))
            if not found:
                return
            last = found[-1].pk
            stale = [row.pk for row in found if row.queue in self._names and _replan(row)]
            yield transactions.run(connection, partial(correct, stale)) if stale else 0


def of(stores: Iterable[Store]) -> list[StoredSchedules]:
    """The stored schedules of these queues, for each database."""
    by_database = grouped(stores, lambda store: store.using)
    return [
        StoredSchedules(using, {store.queue.name for store in same})
        for using, same in by_database.items()
    ]


def of_queues(queues: Iterable[registry.QueueRef] | None) -> list[StoredSchedules]:
    """The stored schedules of these queues, or for None of all that workers look after."""
    stores = stores_of(queues)
    return of(with_polled(stores) if queues is None else stores)


def with_polled(stores: Sequence[Store]) -> list[Store]:
    """Add the queues in the same databases that have no handler, and so no worker of their own."""
    served = {queue.name for queue in registry.served()}
    polled = [Store.of(queue) for queue in registry.kinds.values() if queue.name not in served]
    databases = {store.using for store in stores or polled}
    return [*stores, *[store for store in polled if store.using in databases]]


def stranded_queues(using: str) -> list[str]:
    """The queues with schedules that are due, and that no worker with this code would offer."""
    stores = map(Store.of, list(registry.kinds.values()))
    declared = {store.queue.name for store in stores if store.using == using}
    due = editing.rows_in(using).filter(look_at__lte=clock.now_ms()).exclude(queue__in=declared)
    return sorted(due.values_list("queue", flat=True).distinct())


@dataclass(eq=False)
class Firing:
    """The ticks that one row is about to offer."""

    row: StoredSchedule
    series: Series
    ticks: list[NewRow]
    leaves_out: bool
    next_run: int | None
    offered: Sequence[NewRow] = ()
    """The first of those, or all. The others are skipped."""


def _replan(row: StoredSchedule) -> bool:
    """Set the next run by the row's times, unless it is due. Returns whether that changed it."""
    now, planned = clock.now_ms(), row.next_run_at and clock.to_ms(row.next_run_at)
    if row.enabled and (planned is None or planned > now):
        with suppress(DelayQueueError):  # it is reported when it falls due
            if (first := timetable_of(row).first_after(max(row.mark or 0, now))) != planned:
                editing.move_on(row, first)
                return True
    return False


def _fire(rows: Sequence[StoredSchedule], now: int, watching_since: int) -> list[StoredSchedule]:
    """Offer the ticks of locked rows and move those on. Returns the rows that it got to."""
    firings: list[Firing] = []
    errors: dict[StoredSchedule, Exception] = {}
    reached, ticks = [], 0
    for row in rows:
        if ticks >= TICKS_PER_TRANSACTION:
            break
        reached.append(row)
        try:
            if firing := _plan(row, now, watching_since):
                firings.append(firing)
                ticks += len(firing.ticks)
        except Exception as error:
            errors[row] = error
    busy = unfinished({each.series: () for each in firings if each.ticks and each.series.skips})
    for firing in firings:
        firing.offered = may_run(firing.series, firing.ticks, busy)
    for _, same in sorted(grouped(firings, lambda firing: firing.series.store.kind).items()):
        errors |= _offer(same)
    _move_on([firing for firing in firings if firing.row not in errors])
    _put_off(errors, now)
    return reached


def _plan(row: StoredSchedule, now: int, watching_since: int) -> Firing | None:
    """Work out which ticks a due row offers, and its next run.

    A row from SQL or a data migration may be paused though it is due, or have no next run.
    """
    if not row.enabled:
        editing.move_on(row, None)
        return None
    timetable, (series, payload) = timetable_of(row), series_of(row)
    mark = row.mark or 0
    if row.next_run_at is None:
        return Firing(row, series, [], False, timetable.first_after(max(mark, now)))
    first = clock.to_ms(row.next_run_at)
    # Ticks that are late only because we were busy with other rows have not been missed.
    is_backlog = first >= watching_since and not editing.is_put_off(row)
    missed = "all" if is_backlog else series.options.missed
    times, leaves_out = timetable.overdue(first, mark, missed, now)
    ticks = [series.row(Tick(at, at, payload)) for at in times]
    next_run = timetable.first_after(max(first, mark, now))
    return Firing(row, series, ticks, leaves_out, next_run)


def _offer(firings: Sequence[Firing]) -> dict[StoredSchedule, Exception]:
    """Offer ticks of one kind, and return the errors by row.

    They go in one batch. If that is refused, they go by halves, until the rows at fault are found.
    """
    store = firings[0].series.store
    try:
        with store.table.transaction(savepoint=True):
            offer_rows(store, [tick for firing in firings for tick in firing.offered])
    except Exception as error:
        if db.server(store.connection).is_transient(error) or store.connection.needs_rollback:
            raise
        if len(firings) == 1:
            return {firings[0].row: error}
        half = len(firings) // 2
        return _offer(firings[:half]) | _offer(firings[half:])
    return {}


def _move_on(firings: Sequence[Firing]) -> None:
    for firing in firings:
        row = firing.row
        if firing.ticks:
            row.mark = max(firing.ticks[-1].scheduledAt, row.mark or 0)
        if firing.offered:
            row.last_run_at = clock.to_datetime(firing.offered[-1].scheduledAt)
        count_skipped(row, firing.ticks[len(firing.offered) :])
        row.error = ""
        editing.move_on(row, firing.next_run)
    if behind := [firing.row for firing in firings if firing.leaves_out]:
        logger.warning("After downtime, `missed` leaves out ticks of %s.", _named(behind))


def _put_off(errors: dict[StoredSchedule, Exception], now: int) -> None:
    """Note each row's error, and have it looked at again later.

    Its ticks stay due: during a deploy, the next worker may have the code that we lack.
    """
    news: dict[str, list[StoredSchedule]] = {}
    for row, error in errors.items():
        is_ours = isinstance(error, DelayQueueError)
        text = storable(str(error), MAX_SUMMARY_LENGTH) if is_ours else summary_of(error)
        is_secret = row._is_secret and not isinstance(error, CannotDecrypt)
        stored = type(error).__name__ if is_secret else text
        if stored != row.error:
            news.setdefault(text, []).append(row)
        late = now - clock.to_ms(row.next_run_at) if row.next_run_at else LATEST_RETRY_MS
        row.error = stored
        row.look_at = clock.to_datetime(now + min(max(late, SOONEST_RETRY_MS), LATEST_RETRY_MS))
    for text, rows in news.items():
        error = errors[rows[0]]
        trace = None if isinstance(error, DelayQueueError) else error
        logger.error("Cannot run %s, and will keep trying: %s", _named(rows), text, exc_info=trace)


def _named(rows: Sequence[StoredSchedule]) -> str:
    first = f"the stored schedule {rows[0].name!r} of {rows[0].queue!r}"
    return first if len(rows) == 1 else f"{first} and {len(rows) - 1} more"
