"""Telling the outside world whether work moves, and whether the process is alive."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from django.db import Error

from ..core import clock, conf
from ..core.clock import HOUR_MS
from ..db.store import Store
from ..lifecycle import exits
from ..models.state import HEARTBEAT_SECONDS, SILENCE_MS, WorkerQuerySet, WorkerRecord
from .deadlines import Deadlines
from .isolation.pool import ProcessPool
from .log import ErrorBackoff
from .poller import QueuePoller

# A queue is stalled once its work has not moved for a lease, within these bounds.
SHORTEST_STALL, LONGEST_STALL = 5.0, 30.0
# Work that failed and has not been tried since is no stall: there is none to do.
FORGET_AFTER = 30.0
# A thread that has not come round for this many seconds is stuck.
ALIVE_WITHIN = 10.0
# The record of a worker that has been silent this long is deleted.
FORGET_SILENT_MS = HOUR_MS
# This many records of stopped workers stay for a day. They tell when backlogs were being sampled.
STOPPED_KEPT, FORGET_STOPPED_MS = 100, 25 * HOUR_MS


class Heartbeat:
    """Keeps this process's `WorkerRecord` current, in each database that it serves."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._host = socket.gethostname()[:150]
        self.name = f"{self._host}:{os.getpid()}:{secrets.token_hex(3)}"
        self._started_at: int | None = None
        self._stores = stores
        self._unbroken: dict[str, tuple[int, int]] = {}
        """By database, the first and the last of its heartbeats since the last silence."""
        self._kinds: dict[str, list[str]] = {}
        for store in stores:
            kinds = self._kinds.setdefault(store.using, [])
            kinds += [store.kind] if store.queue.handlers else []

    def beat(self, stalls: Mapping[str, str] | None = None, **facts: object) -> float:
        """Store that the worker lives. `stalls` is from `Health`, and `facts` are other columns."""
        now = clock.now_ms()
        self._started_at = self._started_at or now
        for alias, kinds in self._kinds.items():
            records = WorkerRecord.objects.using(alias)
            stalled = {kind: why for kind, why in (stalls or {}).items() if kind in kinds} or None
            since, last = self._unbroken.get(alias, (now, now))
            since = since if now - last <= SILENCE_MS else now
            facts["samplingSince"] = since if conf.options().METRICS else None
            if not records.filter(name=self.name).update(heartbeatAt=now, stalls=stalled, **facts):
                _forget_others(records, now)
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
            self._unbroken[alias] = since, now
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
                WorkerRecord.objects.using(alias).filter(name=self.name).update(
                    phase=WorkerRecord.Phase.STOPPED, heartbeatAt=clock.now_ms(), stalls=None
                )


def _forget_others(records: WorkerQuerySet, now: int) -> None:
    stopped = records.filter(phase=WorkerRecord.Phase.STOPPED).order_by("-heartbeatAt")
    too_many = stopped.values_list("heartbeatAt", flat=True)[STOPPED_KEPT : STOPPED_KEPT + 1]
    until = max([now - FORGET_STOPPED_MS, *map(clock.to_ms, too_many)])
    silent = records.on_record().filter(heartbeatAt__lt=now - FORGET_SILENT_MS)
    (silent | records.filter(heartbeatAt__lte=until)).delete()


class Loop(Protocol):
    """A thread that comes round regularly while all is well."""

    thread: threading.Thread
    turned_at: float
    """When it last came round."""


class Health:
    """Judges whether the worker's threads and queues are moving."""

    def __init__(
        self,
        pollers: Sequence[QueuePoller],
        dispatcher: Loop,
        completer: Loop,
        deadlines: Deadlines,
        liveness_file: str | None,
    ) -> None:
        self._liveness_file = liveness_file
        self._touch_at = 0.0
        self._touch_errors = ErrorBackoff("touch the liveness file")
        self._pollers = pollers
        self._loops = {"claimed": dispatcher, "acked or renewed": completer}
        self._deadlines = deadlines

    def stalls(self) -> dict[str, str]:
        """Say why work does not move, for each kind where it does not."""
        return {
            poller.store.kind: stall for poller in self._pollers if (stall := self._stall(poller))
        }

    def show_alive(self, *, is_stopping: bool = False) -> None:
        """Touch the liveness file, unless a loop is stuck.

        A loop that waits for a database does not count as stuck, since a restart would not help.
        """
        now = time.monotonic()
        if self._liveness_file is None or now < self._touch_at:
            return
        self._touch_at = now + 0.5
        if is_stopping or all(
            loop.turned_at > now - ALIVE_WITHIN or self._deadlines.is_waiting(loop.thread)
            for loop in self._loops.values()
            if loop.thread.ident is not None  # the others wait for the worker's first heartbeat
        ):
            try:
                Path(self._liveness_file).touch()
                self._touch_errors.ended()
            except OSError as error:
                self._touch_errors.failed(error)

    def _stall(self, poller: QueuePoller) -> str | None:
        now, lease = time.monotonic(), poller.lease_ms / 1000
        long_ago = now - min(max(lease, SHORTEST_STALL), LONGEST_STALL)
        for done, loop in self._loops.items():
            if loop.turned_at < long_ago:
                return f"has not {done} anything for {now - loop.turned_at:.0f} s"
        if now - poller.locked_out_for < long_ago:
            return "cannot claim, because another transaction keeps the queue's limits locked"
        claims: tuple[ErrorBackoff, ...] = (poller.table_errors, poller.claim_errors)
        if isinstance(pool := poller.pool, ProcessPool) and not pool.width:
            claims += (pool.errors,)
        for backoff in (*claims, poller.database_errors, poller.ack_errors, poller.renewal_errors):
            is_recent = backoff.failed_at > now - lease - FORGET_AFTER
            if (error := backoff.error) and is_recent and (backoff.began_at or now) < long_ago:
                return f"cannot {backoff.activity}: {exits.summary_of(error)}"
        return None
