"""What a stored schedule's row means: the times of its ticks, and the message that each is.

All times are epoch milliseconds.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING, Protocol

from django.conf import settings

from .. import serializers
from ..core import clock, encryption, registry, validation
from ..core.kinds import is_task
from ..core.registry import Declaration
from ..db.store import Store
from ..exceptions import InvalidArgument
from . import downtime
from .options import Missed, Options, ScheduleOptions, set_on
from .rules import Cron, Every, Recurrence
from .series import STORED, Series

if TYPE_CHECKING:
    from ..models import StoredSchedule


LOOK_EVERY_MS = 2500
"""How long a worker may take to notice a schedule that is new or has been edited."""
STORED_GRACE_MS = 2 * LOOK_EVERY_MS
"""The least grace of a stored schedule. A tick may be this late only because it was not noticed."""


class TaskSource(Protocol):
    """What stored schedules need of the task backend, which only some projects can import."""

    def registered(self) -> list[str]: ...
    def require_registered(self, path: str) -> None: ...
    def is_schedulable(self, path: str) -> bool: ...
    def task_at(self, path: str) -> object: ...
    def queue_of(self, path: str, queue_name: str) -> Declaration: ...
    def call_of(
        self, path: str, queue_name: str, arguments: object
    ) -> tuple[Declaration, object, ScheduleOptions]: ...


task_source: TaskSource | None = None
"""`task_backend` sets this when it is imported, which is before it declares any queue."""


class Timetable(Recurrence):
    """The ticks of a rule from one time to another, both included."""

    def __init__(self, rule: Recurrence, starts: int, ends: int) -> None:
        self._rule, self._starts, self._ends = rule, starts, ends
        self.description, self.zone = rule.description, rule.zone

    def after(self, moment: int) -> Iterator[int]:
        with suppress(OverflowError):  # the calendar has run past the year 9999
            # Most callers want only the first, which the rule may have kept.
            first = self._rule.first_after(max(moment, self._starts - 1))
            if first is not None and self.covers(first):
                yield first
                yield from takewhile(self.covers, self._rule.after(first))

    def period_ms(self, now: int) -> int:
        return self._rule.period_ms(now)

    def covers(self, at: int) -> bool:
        return self._starts <= at <= self._ends

    def is_missed(self, at: int, now: int) -> bool:
        """Whether a tick that has not been offered yet shows that there was downtime."""
        # The first test is nearly always enough, and spares working out the period.
        return now - at > STORED_GRACE_MS and now - at > self._grace_ms(now)

    def overdue(self, first: int, mark: int, missed: Missed, now: int) -> tuple[list[int], bool]:
        """Which of the tick `first` and those since are to run, and whether any is left out.

        Apart from `first`, none is at or before `mark`.
        """
        since = max(first, mark)
        if not self.is_missed(first, now):
            return [first, *takewhile(lambda at: at <= now, self.after(since))], False
        known, second = [first], self.first_after(since)
        if second is not None and second <= now:
            known += self.newest(since, now, downtime.worth_knowing(missed))
        first_kept = downtime.Downtime(missed, now, now - self._grace_ms(now), known).first_kept()
        return [at for at in known if at >= first_kept], first < first_kept

    def _grace_ms(self, now: int) -> int:
        return max(downtime.grace_ms(self.period_ms(now)), STORED_GRACE_MS)


@lru_cache(maxsize=8192)
def cron_of(expression: str, tz: str) -> Cron:
    """Parse an expression. It is cached, since thousands of schedules tend to share a few."""
    return Cron(expression, tz)


def timetable_of(row: StoredSchedule) -> Timetable:
    if bool(row.cron) == (row.every is not None):
        raise InvalidArgument("Give either a cron expression or a period.")
    zone = row.tz or settings.TIME_ZONE
    return Timetable(
        cron_of(row.cron, zone) if row.every is None else Every(row.every, row.starts_at),
        0 if row.starts_at is None else validation.moment_ms(row.starts_at, "The start"),
        clock.LATEST if row.ends_at is None else validation.moment_ms(row.ends_at, "The end"),
    )


def series_of(row: StoredSchedule) -> tuple[Series, object]:
    """What a row's ticks have in common, and their payload. A task gives the options' defaults."""
    encryption.require_readable(row.payload)
    if row.task:
        queue, payload, defaults = tasks().call_of(row.task, row.queue, row.payload)
    else:
        queue, payload, defaults = registry.named(row.queue), row.payload, {}
    store = Store.of(queue).require_keys()
    serializers.encode(store.spec.serializer, payload)
    return Series(store, row.name, STORED, Options(**{**defaults, **set_on(row)})), payload


def is_schedulable(path: str) -> bool:
    """Whether the task lets people who are not superusers run it. Nothing is imported."""
    return has_tasks() and tasks().is_schedulable(path)


def has_tasks() -> bool:
    """Whether the project has a DelayQueueBackend."""
    return task_source is not None and any(map(is_task, list(registry.kinds)))


def tasks() -> TaskSource:
    """The tasks that a row may name. Raises InvalidArgument in a project that has none."""
    if task_source is None or not has_tasks():
        raise InvalidArgument("No task can be scheduled: TASKS has no DelayQueueBackend.")
    return task_source
