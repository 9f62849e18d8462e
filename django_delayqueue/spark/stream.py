"""`spark.readStream`: an offset names a batch of leases, acked when Spark asks for the next.

`commit` would not do, because Spark calls it only once another batch has been built.
"""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby, islice
from typing import Any

import pyarrow as pa
from django.db import Error
from django.db.models import F, Q, QuerySet, Value
from django.db.models.functions import Replace
from pyspark.sql.datasource import DataSourceStreamReader, InputPartition

from .. import db
from ..core import clock, conf, encryption
from ..core.utils import grouped
from ..db import RowRef
from ..db.columns import chunks
from ..db.store import Store
from ..db.timekeeper import Timekeeper
from ..exceptions import CannotDecrypt, ConfigurationError
from ..groups.claiming import awaits_limits
from ..lifecycle import bulk, claim, consume, exits, prune
from ..lifecycle.blocking import IS_BLOCKED
from ..lifecycle.claim import Claimed, claim_due, look
from ..lifecycle.consume import DEFAULT_LEASE_MS
from ..lifecycle.encrypting import payload_head
from ..lifecycle.lease import Lease
from ..lifecycle.prune import prune_history
from .decryption import decrypt_batch
from .options import Options, PipelineError
from .project import Project, closing_connections
from .reader import Column, read_batches
from .versions import ReadAllAvailable, ReadLimit, ReadMaxRows, SupportsTriggerAvailableNow

UNREAD = " (unread)"
"""Ends the owner of a claimed message, until the executor that has read its partition removes it.

Because it is stored in the row, the driver can see it, even after a restart. The next claim
overwrites it.
"""
PLAIN_OWNER = Replace("lockOwner", Value(UNREAD))

DEFAULT_LIMIT = 10_000
ROWS_PER_PARTITION = 2500
IDS_PER_QUERY = 500
MOST_COUNTED = 100_000
OWNER_START = "spark@"

logger = logging.getLogger("django_delayqueue")

Offset = dict[str, Any]
"""The leases' `token`, its `ids` as ranges such as "1-500,502", and when it was `taken`."""


class StreamReader(DataSourceStreamReader, SupportsTriggerAvailableNow):
    """Claims a batch of messages for each micro-batch, and acks the one before.

    `read` runs on the executors, and the rest in one process that lasts as long as the query.
    """

    def __init__(self, project: Project, given: Mapping[str, str], columns: list[Column]) -> None:
        options = Options(given, "queue", "limit", "lease", "columns", "partitions")
        self.project, self.columns = project, columns
        self.queue = project.require_plain(options.queue())
        queue = project.store(self.queue).spec
        if queue.delivery != "at-least-once":
            raise ConfigurationError(
                f"A stream delivers at least once, but {queue.name!r} is {queue.delivery}."
            )
        self.limit = options.count("limit") or DEFAULT_LIMIT
        self.lease_ms = options.duration_ms("lease") or queue.lease_ms or DEFAULT_LEASE_MS
        self.partition_count = options.count("partitions")
        self.cut_off: int | None = None
        self.latest: tuple[str, list[Lease]] = ("", [])
        self.met_suspect = False
        self.has_started = False
        self.set_aside: list[int] = []
        """The ids of a message that has just failed alone, and is to let the others go first."""
        self.batch_has_ended: threading.Event | None = None

    @cached_property
    def store(self) -> Store:
        store = self.project.store(self.queue)
        # As in the worker: a fast clock must not deliver early, or take others' leases.
        store.run(Timekeeper(store.using, enabled=True).keep_time)
        # Its acks go to the archive whatever `keep` is. `prune.Retention` says for how long.
        return store._replace(spec=replace(store.spec, keep=None))

    def getDefaultReadLimit(self) -> ReadLimit:
        return ReadMaxRows(self.limit)

    def reportLatestOffset(self) -> dict[str, int]:
        """Count the due messages. Spark shows that as `latestOffset` in the query's progress."""
        store, now, backlog = self.store, clock.now_ms(), 0
        for priority in store.run(lambda: store.dialect.due_index.levels(store.kind)):
            due = store.rows.filter(priority=priority, scheduledAt__lte=now).order_by()
            backlog += store.run(due[: MOST_COUNTED - backlog].count)
        return {"backlog": backlog}

    def stop(self) -> None:
        if self.batch_has_ended is not None:
            self.batch_has_ended.set()

    def initialOffset(self) -> Offset:
        return {"token": "", "ids": "", "taken": 0}

    def prepareForTriggerAvailableNow(self) -> None:
        self.cut_off = self.store.run(db.server(self.store.connection).now_ms)

    def latestOffset(self, start: Offset, limit: ReadLimit) -> Offset:
        """Ack the batch that `start` names, and claim the next. With none due, return `start`."""
        if isinstance(limit, ReadAllAvailable):  # Spark asks so only for a query's one batch
            raise ConfigurationError(
                "With trigger(once=True), Spark never calls back, so nothing could be acked. "
                "Use trigger(availableNow=True)."
            )
        finished = self._leases(start)
        self.latest = start["token"], []
        self.stop()
        self._ack(finished)
        if not self.has_started:
            self.has_started = True
            self._take_back_lapsed()
        leases = self._take()
        if not leases:
            if self.cut_off is None:  # or Spark would ask 50 times a second
                time.sleep(conf.options().POLL_INTERVAL)
            return start
        token, now = str(leases[0].token), clock.now_ms()
        for lease in leases:
            lease.started_at = now
        self.latest = token, leases
        return {"token": token, "ids": pack(lease.id for lease in leases), "taken": now}

    def partitions(self, start: Offset, end: Offset) -> Sequence[InputPartition]:
        if self.latest[0] != end["token"]:
            self.latest = end["token"], self._replay(self._leases(end), end["taken"])
        self._keep_renewing(self._leases(end))
        ids = sorted(lease.id for lease in self._leases(end))
        count = self.partition_count or math.ceil(len(ids) / ROWS_PER_PARTITION)
        parts = chunks(ids, math.ceil(len(ids) / count)) if ids else [[]]
        return [InputPartition((end["token"], part)) for part in parts]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        store, (token, ids) = self.project.store(self.queue), partition.value
        columns = [
            c._replace(field="plain_owner") if c.name == "owner" else c for c in self.columns
        ]
        with closing_connections():
            parts = _leased(store, token, ids)
            for rows in parts:
                batches = read_batches(rows.annotate(plain_owner=PLAIN_OWNER), columns)
                yield from map(decrypt_batch, batches)
            # Last, so that a task which stops part of the way leaves its partition unread.
            for rows in parts:
                _mark_read(store, token, rows)

    def _keep_renewing(self, leases: list[Lease]) -> None:
        """Renew until the ack, which a slow sink or a long trigger interval may put off."""
        self.stop()
        has_ended = self.batch_has_ended = threading.Event()
        store, lease_ms = self.store, self.lease_ms

        def keep_renewing() -> None:
            while not has_ended.wait(lease_ms / 3000):
                with closing_connections():
                    try:
                        store.run(lambda: claim.renew(store, leases, clock.after(lease_ms)))
                    except Error as error:
                        logger.warning("Could not renew the leases of a micro-batch: %s", error)

        if leases:  # The thread ends with its process, which Spark ends with the query.
            threading.Thread(target=keep_renewing, name="delayqueue-renewal", daemon=True).start()

    def _ack(self, leases: list[Lease]) -> None:
        """Ack a batch that has been read. Release one that the sink has skipped, and raise."""
        if not leases:
            return
        store, missed = self.store, _count_unread(self.store, leases)
        if not missed:
            mark = partial(prune.mark, store.using, prune.STREAM_ACKED + store.kind)
            mark()  # before, so that nothing is pruned at once, and after, so that none is early
            consume.end(leases, lambda _: exits.SUCCEEDED)
            mark()
            # A queue that only a stream consumes may have no worker to do this.
            pruning = prune_history([self.project.store(self.queue)])
            sum(islice(pruning, len(leases) // bulk.CHUNK + 2))
            return
        for lease in leases:
            lease.started_at = None  # so that no attempt is counted
        consume.end(leases, lambda _: exits.RELEASED)
        raise PipelineError(
            f"The sink finished a batch without reading {missed:,} of its {len(leases):,} "
            f"messages, so none was acked, and all are due again in {self.queue!r}. A file sink "
            "skips the batch numbers that its folder has seen, so a new checkpoint needs a new "
            "output folder. A foreachBatch function must read every row, which show(), take() "
            "and isEmpty() do not."
        )

    def _take(self) -> list[Lease]:
        """Claim a batch. If due messages are only held up by a limit, wait for them."""
        while True:
            # Before the claim, or a group that is let go between the two would show in neither.
            has_blocked_work = self.store.run(self._awaits_group_limits)
            set_aside = self.set_aside
            claimed = self.store.run(self._claim)
            self.set_aside = []
            unreadable = self._put_off_unreadable(claimed.leases)
            claimed.leases = [lease for lease in claimed.leases if lease not in unreadable]
            may_find_more = claimed.discarded or claimed.has_changed or set_aside or unreadable
            # An empty answer would end `availableNow` with work left.
            has_to_wait = has_blocked_work or (claimed.was_limited and self.cut_off)
            if claimed.leases or not (may_find_more or has_to_wait):
                self.met_suspect = claimed.met_suspect
                return claimed.leases
            if not may_find_more:
                time.sleep(conf.options().POLL_INTERVAL)

    def _put_off_unreadable(self, leases: list[Lease]) -> exits.Results:
        """Give back the messages whose keys are missing, or they would fail the whole batch."""
        results: exits.Results = {}
        if not (leases and self.store.spec.encrypted):
            return results
        by_id = {lease.id: lease for lease in leases}
        for rows in _leased(self.store, str(leases[0].token), list(by_id)):
            found: list[Any] = self.store.run(partial(list, rows.values_list("pk", payload_head())))
            for id, start in found:
                try:
                    if encryption.is_encrypted(start):
                        encryption.key_for(start)
                except CannotDecrypt as error:
                    results[by_id[id]] = exits.unreadable(by_id[id], error)
        consume.end(results, results.__getitem__)
        return results

    def _awaits_group_limits(self) -> bool:
        if self.cut_off is None or not awaits_limits(self.store):
            return False
        return self.store.rows.filter(self._available(), IS_BLOCKED).exists()

    def _available(self) -> Q:
        """The messages that `availableNow` has to take, once they are due."""
        available = Q(scheduledAt__lte=self.cut_off)
        if self.store.spec.groups is not None:
            # Blocking overwrites the due time, and unblocking sets it to that later moment.
            is_older = Q(createdAt__lte=self.cut_off) | Q(scheduledAtInitially__lte=self.cut_off)
            available |= Q(group__isnull=False) & is_older
        return available

    def _claim(self) -> Claimed:
        (store, due), where = look(self.store), None
        if self.cut_off is not None:
            where = self._available()
            if self.store.spec.groups is None:
                due = [each for each in due if each.due_at <= self.cut_off]
        if self.set_aside:
            where = (where or Q()) & ~Q(pk__in=self.set_aside)
        # A message suspected of crashing its consumer runs alone, and is often followed by more.
        # Claiming a full batch would only release most of it again.
        limit = 1 if self.met_suspect else self.limit
        owner = f"{OWNER_START}{socket.gethostname()[:150]}:{os.getpid()}{UNREAD}"
        return claim_due(
            store,
            due,
            limit,
            lease_ms=self.lease_ms,
            owner=owner,
            where=where,
            payloads=False,
        )

    def _leases(self, offset: Offset) -> list[Lease]:
        if self.latest[0] != offset["token"]:
            self.latest = offset["token"], self.store.run(partial(self._recover, offset))
        return self.latest[1]

    def _replay(self, leases: list[Lease], taken: int) -> list[Lease]:
        """Count a lapse for a batch that runs again. If it is now suspect, release it instead."""
        store = self.store
        if any(store.spec.is_suspect(lease.row.lapseCount + 1) for lease in leases):
            self._give_back(leases, taken)
            return []
        changes = {name: F(name) + 1 for name in ("lapseCount", "attemptCount")}
        store.run(lambda: store.table.update(store.kind, leases, changes))
        for lease in leases:
            lease.attempt += 1
        return leases

    def _give_back(self, leases: list[Lease], due_at: int) -> None:
        """Release a batch that has failed, and count a lapse for those that may be to blame.

        A suspect is to blame only if the sink works, which is known if it has finished a batch
        since its last failure. Otherwise a sink that is down would make dead letters of them all.
        """
        store, marks = self.store, prune.marks(self.store.using)
        acked, failed = prune.STREAM_ACKED + store.kind, prune.STREAM_FAILED + store.kind
        may_blame = len(leases) == 1 and marks.get(acked, 0) > marks.get(failed, 0)
        counted = [x for x in leases if may_blame or not store.spec.is_suspect(x.row.lapseCount)]
        prune.mark(store.using, failed)
        changes = {"lapseCount": F("lapseCount") + 1}
        store.run(lambda: store.table.update(store.kind, counted, changes))
        consume.end(leases, lambda _: exits.Snoozed(due_at))
        self.set_aside = [] if may_blame or len(leases) > 1 else [leases[0].id]

    def _take_back_lapsed(self) -> None:
        """Give back other checkpoints' lapsed batches, for which the claim would count a lapse."""
        store, now = self.store, clock.now_ms()
        for priority in store.run(lambda: store.dialect.due_index.levels(store.kind)):
            due = store.rows.filter(priority=priority, scheduledAt__lte=now)
            lapsed = due.filter(lockUuid__isnull=False, lockOwner__startswith=OWNER_START)
            rows: list[Any] = store.run(
                partial(list, lapsed.values_list("lockUuid", "pk", "lastAttemptAt"))
            )
            for token, same in grouped(rows, lambda row: row[0]).items():
                taken = clock.to_ms(same[0][2])
                offset = {"token": token, "ids": pack(row[1] for row in same), "taken": taken}
                if leases := store.run(partial(self._recover, offset)):
                    self._give_back(leases, taken)

    def _recover(self, offset: Offset) -> list[Lease]:
        """After a restart, take up again whatever no other consumer has claimed since."""
        store, token = self.store, offset["token"]
        columns = store.dialect.claimer.claimed_columns(stamped=True, payloads=False)
        leases = [
            Lease(store, token, None, row)
            for rows in _leased(store, token, unpack(offset["ids"]))
            for row in store.table.fetch(*store.table.compile(rows, columns))
        ]
        for lease in leases:
            # The stored due time is the lease's end. A released message must be due sooner.
            lease.row = lease.row._replace(scheduledAt=offset["taken"])
            lease.started_at = offset["taken"]
        if leases:
            claim.extend(store, leases, clock.after(self.lease_ms))
        return leases


def _leased(store: Store, token: str, ids: Sequence[int]) -> list[QuerySet[Any]]:
    """Select those of the ids that are still leased under the token, in parts."""
    rows = store.model._base_manager.using(store.using).filter(lockUuid=token)
    return [rows.filter(pk__in=part) for part in chunks(ids, IDS_PER_QUERY)]


def _mark_read(store: Store, token: str, rows: QuerySet[Any]) -> None:
    def mark() -> None:
        # A frame that is read a second time finds none, and so waits for no lock.
        found = store.table.refs(rows.filter(lockOwner__endswith=UNREAD))
        leased = [RowRef(ref.id, ref.key, token) for ref in found]
        store.table.update(store.kind, leased, {"lockOwner": PLAIN_OWNER})

    store.run(mark)


def _count_unread(store: Store, leases: Sequence[RowRef]) -> int:
    """Count the unread rows that are still leased. Any others could not be acked anyway."""
    owners = store.run(lambda: store.table.read(store.kind, leases, "lockOwner"))
    return sum(owner.endswith(UNREAD) for owner in owners.values())


def pack(ids: Iterable[int]) -> str:
    """Write ids as ranges, such as "1-500,502"."""
    runs = groupby(enumerate(sorted(ids)), key=lambda pair: pair[1] - pair[0])
    spans = ([id for _, id in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def unpack(text: str) -> list[int]:
    spans = (span.split("-") for span in text.split(",") if span)
    return [id for ends in spans for id in range(int(ends[0]), int(ends[-1]) + 1)]
