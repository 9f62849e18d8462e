"""Pruning the small tables that describe queues, so that none of them grows for ever.

The archive is pruned by `prune.py`. Workers' records and the admin's submissions are pruned as new
ones are written, and a workflow's records go with its message.
"""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from django.db import connections
from django.db.models import Exists, OuterRef, Q, QuerySet

from .. import db
from ..campaigns import staging
from ..core import clock, registry
from ..core.kinds import queue_name_of
from ..groups.permits import NEVER
from ..models import (
    ArchivedMessage,
    GroupPermit,
    HourlyBreakdown,
    HourlyStatistic,
    KeyLease,
    LoggedKeys,
    Permit,
    QueueForecast,
    QueueMetric,
    QueueState,
    ScheduleState,
    StoredSchedule,
    WorkerRecord,
)
from ..models.celery import CeleryRevocation
from ..models.messages import message_tables
from ..models.metrics import ALL_TIME, HOUR, MINUTE
from ..models.schedules import ScheduleRun
from . import bulk

DAY, MONTH = timedelta(days=1), timedelta(days=31)
MINUTE_METRICS_KEPT = timedelta(hours=25)
LOGGED_KEYS_KEPT = timedelta(days=90)
REVOCATIONS_KEPT = timedelta(days=366)


def prune_leftovers(using: str) -> Iterator[int]:
    """Delete what nothing needs any more from one database. Yields each chunk's count."""
    # Those stored by version 0.2 have no time, so theirs starts now.
    LoggedKeys.objects.using(using).filter(createdAt=None).update(createdAt=clock.now_ms())
    for rows in _too_old(using):
        yield from _delete(rows.using(using))
    yield from staging.prune(using)
    for rows, column in _of_queues():
        rows = rows.using(using)
        names = set(rows.order_by().values_list(column, flat=True).distinct())
        gone = sorted(names - _in_use(using)) if names else []
        for start in range(0, len(gone), bulk.CHUNK):
            yield from _delete(rows.filter(**{f"{column}__in": gone[start : start + bulk.CHUNK]}))


def _too_old(using: str) -> Iterator[QuerySet[Any]]:
    yield QueueMetric.objects.filter(period=MINUTE, startsAt__lt=_ago(MINUTE_METRICS_KEPT))
    yield QueueMetric.objects.filter(period=HOUR, startsAt__lt=_ago(MONTH))
    yield LoggedKeys.objects.filter(createdAt__lt=_ago(LOGGED_KEYS_KEPT))
    yield CeleryRevocation.objects.filter(revokedAt__lt=_ago(REVOCATIONS_KEPT))
    yield Permit.objects.filter(expiresAt__lt=_ago(DAY))
    # A lapsed key lease tells `result()` that the runs archived before it were not the last.
    same_key = ArchivedMessage.objects.filter(pKind=OuterRef("pKind"), pKey=OuterRef("pKey"))
    earlier_run = same_key.filter(finishedAt__lte=OuterRef("expiresAt"))
    yield KeyLease.objects.filter(~Exists(earlier_run), expiresAt__lt=_ago(DAY))
    same = Q(queue=OuterRef("queue"), name=OuterRef("name"))
    has_none = [~Exists(model.objects.filter(same)) for model in (ScheduleState, StoredSchedule)]
    yield ScheduleRun.objects.filter(*has_none)
    yield QueueForecast.objects.filter(endsAt__lt=_ago(MONTH))
    if (first_hour := HourlyStatistic.first_hour_kept(using)) is not None:
        old = Q(dimension__in=HourlyBreakdown.Dimension.values, hour__lt=first_hour)
        yield HourlyBreakdown.objects.filter(old)
        yield HourlyStatistic.objects.filter(hour__lt=first_hour)


def _of_queues() -> Iterator[tuple[QuerySet[Any], str]]:
    """Rows that can go once their queue is out of use, each with the column that names it."""
    recent = QueueMetric.objects.filter(period=HOUR).values("queue")
    yield QueueMetric.objects.filter(period=ALL_TIME).exclude(queue__in=recent), "queue"
    # Celery's queue looks unused whenever it is empty and has no worker, so overrides last a while.
    unpaused = QueueState.objects.filter(paused=False).exclude(pausedUntil__gt=clock.now_ms())
    yield unpaused.exclude(limitsSetAt__gt=_ago(MONTH)), "name"
    letter = ArchivedMessage.objects.filter(pk=OuterRef("deadLetter"))
    is_over = Q(expiresAt__lt=_ago(DAY)) | Q(~Exists(letter), expiresAt=NEVER)
    yield GroupPermit.objects.filter(is_over).exclude(setAt__gt=_ago(MONTH)), "queue"
    # A pause has to outlast its schedule, and the mark of `install_tick` is the program's own.
    idle = ScheduleState.objects.filter(paused=False, visitedAt__lt=_ago(MONTH))
    yield idle.filter(Q(declared=True) | Q(configHash="")), "queue"


def _in_use(using: str) -> set[str]:
    """The queues that are declared, or have messages or a worker on record."""
    kinds = set(registry.kinds)
    for served in WorkerRecord.objects.using(using).on_record().values_list("kinds", flat=True):
        kinds.update(served)
    for model, database in message_tables():
        if database == using:
            kinds.update(db.of(connections[using], model).due_index.kinds())
    return set(map(queue_name_of, kinds))


def _delete(rows: QuerySet[Any]) -> Iterator[int]:
    """Each chunk is checked again under lock, since a queue may have been paused meanwhile."""
    table = db.of(connections[rows.db], rows.model).table
    while ids := list(rows.values_list("pk", flat=True)[: bulk.CHUNK]):
        with table.transaction():
            locked = rows.filter(pk__in=ids).select_for_update(skip_locked=True)
            same = rows.model.objects.using(rows.db)
            count, _ = same.filter(pk__in=list(locked.values_list("pk", flat=True))).delete()
        if not count:
            return
        yield count


def _ago(age: timedelta) -> int:
    return clock.now_ms() - age // clock.MILLISECOND
