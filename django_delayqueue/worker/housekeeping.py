"""The periodic tasks of every worker."""

import os
import secrets
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import Any

from django.db import Error, connections
from django.db.models import Exists, OuterRef, Q, QuerySet

from .. import db
from ..campaigns import staging
from ..campaigns.staging import finish_stalled
from ..core import clock, conf, registry
from ..core.kinds import queue_name_of
from ..db.store import Store, by_table
from ..groups.permits import NEVER
from ..groups.repair import sweep
from ..lifecycle import bulk
from ..lifecycle.prune import clear_expired, prune_history
from ..models import (
    ArchivedMessage,
    DelayedMessage,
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
    WorkerRecord,
)
from ..models.messages import message_tables
from ..models.metrics import ALL_TIME, HOUR, MINUTE
from ..models.state import HEARTBEAT_SECONDS
from ..steps.repair import sweep_workflows
from .options import logger
from .periodic import PeriodicTask, in_steps

# JOINED Pruning the small tables that describe queues, so that none of them grows for ever.  The
# JOINED archive is pruned by `maintenance.prune`. Workers' records and the admin's submissions
# JOINED are pruned as new ones are written, and a workflow's records go with its message.

DAY, MONTH = timedelta(days=1), timedelta(days=31)
MINUTE_METRICS_KEPT = timedelta(hours=25)
LOGGED_KEYS_KEPT = timedelta(days=90)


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
    yield Permit.objects.filter(expiresAt__lt=_ago(DAY))
    # A lapsed key lease tells `result()` that the runs archived before it were not the last.
    same_key = ArchivedMessage.objects.filter(pKind=OuterRef("pKind"), pKey=OuterRef("pKey"))
    earlier_run = same_key.filter(finishedAt__lte=OuterRef("expiresAt"))
    yield KeyLease.objects.filter(~Exists(earlier_run), expiresAt__lt=_ago(DAY))
    yield QueueForecast.objects.filter(endsAt__lt=_ago(MONTH))
    if (first_hour := HourlyStatistic.first_hour_kept(using)) is not None:
        old = Q(dimension__in=HourlyBreakdown.Dimension.values, hour__lt=first_hour)
        yield HourlyBreakdown.objects.filter(old)
        yield HourlyStatistic.objects.filter(hour__lt=first_hour)


def _of_queues() -> Iterator[tuple[QuerySet[Any], str]]:
    """Rows that can go once their queue is out of use, each with the column that names it."""
    recent = QueueMetric.objects.filter(period=HOUR).values("queue")
    yield QueueMetric.objects.filter(period=ALL_TIME).exclude(queue__in=recent), "queue"
    yield QueueState.objects.filter(paused=False), "name"
    letter = ArchivedMessage.objects.filter(pk=OuterRef("deadLetter"))
    is_over = Q(expiresAt__lt=_ago(DAY)) | Q(~Exists(letter), expiresAt=NEVER)
    yield GroupPermit.objects.filter(is_over), "queue"
    # A pause has to outlast its schedule, and the mark of `install_tick` is the program's own.
    idle = ScheduleState.objects.filter(paused=False, visitedAt__lt=_ago(MONTH))
    yield idle.filter(Q(declared=True) | Q(configHash="")), "queue"


def _in_use(using: str) -> set[str]:
    """The queues that are declared, or have messages or a worker on record."""
    kinds = set(registry.kinds)
    for served in WorkerRecord.objects.using(using).values_list("kinds", flat=True):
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


FORGET_WORKERS_MS = 3_600_000


class Heartbeat:
    def __init__(self, stores: Sequence[Store]) -> None:
        self._host = socket.gethostname()[:150]
        self.name = f"{self._host}:{os.getpid()}:{secrets.token_hex(3)}"
        self._started_at: int | None = None
        self._stores = stores
        self._kinds: dict[str, list[str]] = {}
        for store in stores:
            kinds = self._kinds.setdefault(store.using, [])
            kinds += [store.kind] if store.queue.handlers else []

    def beat(self, stalls: Mapping[str, str] | None = None, **facts: object) -> float:
        """`stalls` says why work does not move, by kind. `facts` are other columns."""
        now = clock.now_ms()
        self._started_at = self._started_at or now
        for alias, kinds in self._kinds.items():
            records = WorkerRecord.objects.using(alias)
            stalled = {kind: why for kind, why in (stalls or {}).items() if kind in kinds} or None
            if not records.filter(name=self.name).update(heartbeatAt=now, stalls=stalled, **facts):
                records.filter(heartbeatAt__lt=now - FORGET_WORKERS_MS).delete()
                records.create(
                    name=self.name,
                    host=self._host,
                    pid=os.getpid(),
                    kinds=kinds,
                    schedules=self._schedules(alias),
                    startedAt=self._started_at,
                    heartbeatAt=now,
                    stalls=stalled,
                    **facts,
                )
        return HEARTBEAT_SECONDS

    def _schedules(self, alias: str) -> dict[str, dict[str, str]]:
        declared: dict[str, dict[str, str]] = {}
        for store in self._stores:
            for schedule in store.queue.schedules if store.using == alias else ():
                declared.setdefault(store.queue.name, {})[schedule.name] = schedule.config_hash
        return declared

    def close(self) -> None:
        for alias in self._kinds:
            with suppress(Error):  # it will be seen to have gone silent
                WorkerRecord.objects.using(alias).filter(name=self.name).delete()


def tasks(stores: Sequence[Store]) -> dict[str, PeriodicTask]:
    databases = sorted({store.using for store in stores})
    # A polled queue has no worker of its own to prune its history.
    polled = [Store.of(q) for q in registry.kinds.values() if q.spec.keep_ms and not q.handlers]
    kept = [*stores, *[store for store in polled if store.using in databases]]
    keeps = [store.spec.keep_ms / 1000 for store in kept if store.spec.keep_ms]
    tables = {store.place for store in stores} | {(DelayedMessage, store.using) for store in stores}
    every: dict[str, PeriodicTask] = {
        "prune history": in_steps(lambda: prune_history(kept), every=max(min([*keeps, 60]), 2)),
        "clear expired messages": in_steps(
            lambda: chain.from_iterable(clear_expired(*table) for table in tables), every=5
        ),
        "finish stalled writes": in_steps(
            lambda: chain.from_iterable(map(finish_stalled, databases)), every=5
        ),
        "prune leftovers": in_steps(
            lambda: chain.from_iterable(map(prune_leftovers, databases)), every=3600
        ),
        "look for unreadable messages": lambda: _report_unreadable(stores),
    }
    if (interval := conf.options().SWEEP_INTERVAL) is not None:
        every["sweep blocked messages"] = in_steps(lambda: sweep(stores), every=interval)
        sample = partial(sweep_workflows, stores, whole=False)
        every["sweep workflows"] = in_steps(sample, every=interval)
    return every


def _report_unreadable(stores: Sequence[Store]) -> float:
    for served in by_table(
        store for store in stores if store.shape.has_keys and store.queue.handlers
    ):
        names, kinds = {store.queue.name for store in served}, {store.kind for store in served}
        for kind in served[0].dialect.due_index.kinds():
            if kind not in kinds and queue_name_of(kind) in names:
                logger.warning("Leaving messages of kind %r alone: no handler here reads it.", kind)
    return 300
