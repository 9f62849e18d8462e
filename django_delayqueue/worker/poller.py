"""One queue as a worker sees it: when to look at it next, and how much to take."""

import math
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..core import clock, conf
from ..core.utils import grouped
from ..db import NextDue
from ..db.store import Store
from ..lifecycle.lease import Lease
from .exactly_once import KeepAlive, executor_for
from .log import ErrorBackoff
from .threads import QUICK, Pool

# JOINED Deciding when a lease that has run out may be taken over.  A lease also runs out when
# JOINED its holder is alive but could not write, because the table was locked or the database
# JOINED was down. So a worker takes over only leases that had already ended when it last wrote
# JOINED to the table itself, and after any trouble it first gives the holders time to renew.

# A statement that takes longer than this many seconds was probably waiting for a lock.
HELD_UP = 0.25
# The holders get as long as the trouble lasted, within these bounds, after their next retry.
SHORTEST_GRACE, LONGEST_GRACE = 1.0, 10.0


class Takeover:
    """For one table. The threads that claim and renew both report to it."""

    def __init__(self) -> None:
        self.wrote_at = 0
        self._lock = threading.Lock()
        self._troubled_since: int | None = None
        self._grace_ends: dict[int, float] = {}
        """By the time at which each spell of trouble began."""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Wrap a use of the table, to notice if it fails or is held up."""
        began, has_failed = time.monotonic(), True
        try:
            yield
            has_failed = False
        finally:
            if (took := time.monotonic() - began) > HELD_UP or has_failed:
                self._troubled(took)

    def wrote(self) -> None:
        with self._lock:
            self.wrote_at, self._troubled_since = clock.now_ms(), None

    def lapsed_before(self, lease_ms: int) -> int:
        with self._lock:
            now = time.monotonic()
            self._grace_ends = {since: end for since, end in self._grace_ends.items() if end > now}
            # The holders' trouble may have begun up to a lease before we met it.
            return min([self.wrote_at, *[since - lease_ms for since in self._grace_ends]])

    @property
    def is_in_grace(self) -> bool:
        return bool(self._grace_ends)

    def _troubled(self, took: float) -> None:
        with self._lock:
            since = self._troubled_since = self._troubled_since or clock.after(-int(took * 1000))
            grace = min(max((clock.now_ms() - since) / 1000, SHORTEST_GRACE), LONGEST_GRACE)
            self._grace_ends[since] = time.monotonic() + conf.options().DB_RETRY_MAX_DELAY + grace


# One claim takes this many seconds of work for the pool, or else one message for each idle thread.
TURN = 0.05
# Claiming ahead grows by this factor, because a few quick messages say little about the next.
GROWTH = 64
# About what the worker spends on a message outside its handler, in seconds.
OVERHEAD = 0.00003
FIRST_PAUSE = 0.002
# While an old snapshot keeps dead rows from vacuum, a peek has to step over them all.
SLOW_PEEK = 0.02
# After a slow peek, claims go on from where they are for this many times as long as it took.
RESUME_FACTOR = 4
# A claim says nothing of whether a lock is still there this many seconds later.
LOCK_MEMORY = 3.0


class QueuePoller:
    def __init__(self, store: Store, pool: Pool[Any], keepalive: KeepAlive) -> None:
        self.store = store
        self.executor = executor_for(store, partial(keepalive.transaction, store))
        self.pool = pool
        self.job_size = self.executor.handler.batch or 1
        self.lease_ms = store.spec.worker_lease_ms
        self.groups = groups = store.spec.groups
        self.most_threads = None if pool.shares_a_thread else store.spec.threads
        has_group_rate = groups is not None and groups.rate is not None
        self._starts_at_once = has_group_rate or self.most_threads is not None
        """Whether each message has to start as soon as it is claimed."""
        self.is_limited = store.spec.is_limited or self._starts_at_once
        self.was_limited = False
        """Whether its `concurrency` or `rate` kept messages back from the last claim."""
        self.jobs_in_a_turn = 0
        """The most that it would claim ahead at its present pace."""
        self.next_due: list[NextDue] = []
        self.turn = 0.0
        """When it last claimed. The queue that has waited longest goes first."""
        self.claim_took = 0.0
        self.look_at = 0.0
        self.wake_list: set[QueuePoller] = set()
        """Shared by the queues of its pool, and emptied by their `Turns`."""
        self.expects_suspect = False
        self.is_second_look = False
        """Whether this look follows a test write, and so may take over lapsed leases."""
        self._locked_out_since = self._locked_out_at = -math.inf
        name = store.queue.name
        self.claim_errors = ErrorBackoff(f"claim messages of {name!r}")
        self.ack_errors = ErrorBackoff(f"store the acks of {name!r}")
        self.renewal_errors = ErrorBackoff(f"renew the leases of {name!r}")
        # `share_tables` makes these three the same objects for all the queues that they concern.
        self.table_errors = ErrorBackoff(f"claim messages from {store.location}")
        self.database_errors = ErrorBackoff(f"store acks and renew leases in {store.using!r}")
        self.takeover = Takeover()
        self.run_times: list[float] | None = None
        """Those that the worker's `Meter` has yet to count, if it has one."""
        self._pause = FIRST_PAUSE
        self._pace = math.inf
        self._peeked_at, self._peek_took, self._is_streaming = 0.0, 0.0, False
        self._busy, self._runs, self._last_jobs = 0.0, 0, 0

    @property
    def is_urgent(self) -> bool:
        """Whether the next claim is waiting for the last ack."""
        lacks_places = self.store.spec.concurrency is not None and not self._is_streaming
        has_group_places = self.groups is not None and self.groups.has_places
        return self._starts_at_once or self.expects_suspect or lacks_places or has_group_places

    def locked_out(self, was_it: bool) -> None:
        """Note whether a claim found the queue's limits locked by another consumer."""
        now = time.monotonic()
        if now > self._locked_out_at + LOCK_MEMORY:
            self._locked_out_since = now
        self._locked_out_at = now if was_it else -math.inf

    @property
    def locked_out_for(self) -> float:
        """For how many seconds every claim has found that."""
        is_recent = time.monotonic() < self._locked_out_at + LOCK_MEMORY
        return self._locked_out_at - self._locked_out_since if is_recent else 0

    # How much to take

    def ran(self, seconds: float) -> None:
        self._busy += seconds
        self._runs += 1
        if self.run_times is not None:
            self.run_times.append(seconds)

    def forget_pace(self) -> None:
        self._pace, self._busy, self._runs, self._last_jobs = math.inf, 0.0, 0, 0

    def jobs_ahead(self) -> int:
        """How many jobs are worth claiming before a thread is free, or 0 if they are too slow."""
        busy, runs = self._busy, self._runs
        if runs:
            self._pace, self._busy, self._runs = max(busy / runs, 1e-6), 0.0, 0
        width = self.pool.width
        jobs = min(int(width * TURN / self._pace), self._most_within_limits())
        if jobs <= width or self._starts_at_once or self.expects_suspect:
            return 0
        self.jobs_in_a_turn = min(jobs, max(conf.options().MAX_BATCH_SIZE // self.job_size, 1))
        return min(self.jobs_in_a_turn, GROWTH * max(self._last_jobs, width))

    def _most_within_limits(self) -> int:
        spec, most = self.store.spec, sys.maxsize
        if spec.concurrency is not None:
            most = spec.concurrency // 2 // self.job_size
        if (rate := spec.rate_limit) is not None:
            # A start that is not used in time is lost, so take only what is sure to be.
            threads = 1 if self._pace < QUICK else self.pool.width
            by_pace = self._pace / threads + OVERHEAD * self.job_size
            by_rate = rate.period_ms / 1000 / rate.starts * self.job_size
            margin = rate.ahead_ms / 1000 - self.claim_took
            most = min(most, int(margin / 3 / max(by_pace, by_rate)))
        return most

    # Where to claim from

    def peeked(self, next_due: list[NextDue], took: float) -> None:
        self.next_due, self._peeked_at, self._peek_took = next_due, time.monotonic(), took

    def claimed(self, leases: list[Lease], *, is_streaming: bool) -> None:
        """Move `next_due` past these. It is streaming if it claims ahead and gets a full batch."""
        # A group's turn may go to a row from anywhere in its line, which marks no progress.
        in_order = [] if self.groups else leases
        reached = {lease.row.priority: lease.row.scheduledAt for lease in in_order}
        self.next_due = [
            NextDue(level, reached.get(level, due_at)) for level, due_at in self.next_due
        ]
        self._is_streaming = is_streaming
        self._last_jobs = math.ceil(len(leases) / self.job_size) or self._last_jobs

    def may_resume(self, now: float) -> bool:
        """Whether to do without a peek, and so miss for now what has turned up further ahead."""
        if self.groups or not self.is_due():
            return False
        if self.has_slow_peeks:
            return now < self._peeked_at + RESUME_FACTOR * self._peek_took
        return self._is_streaming and now < self._peeked_at + 2 * TURN

    @property
    def has_slow_peeks(self) -> bool:
        return self._peek_took >= SLOW_PEEK

    # When to look

    def is_due(self) -> bool:
        now = clock.now_ms()
        return any(front.due_at <= now for front in self.next_due)

    def wake(self) -> None:
        """For any thread that has reason to think that something is due."""
        self.wake_list.add(self)

    def look_again(self) -> None:
        self.look_at, self._pause = 0.0, FIRST_PAUSE

    def rest(self, longest: float, also_at: Sequence[int] = ()) -> None:
        """Nothing can be claimed: wait for the next due time, or a pause that keeps doubling."""
        now, now_ms = time.monotonic(), clock.now_ms()
        pause = min(self._pause, longest)
        self._pause = pause * 2
        # Rounded to a multiple of the pause, so that idle queues look together, in one query.
        self.look_at = (now // pause + 1) * pause
        for due_at in (*[front.due_at for front in self.next_due], *also_at):
            if due_at > now_ms:
                self.look_at = min(self.look_at, now + (due_at - now_ms) / 1000)


def share_tables(pollers: Sequence[QueuePoller]) -> None:
    for first, *others in grouped(pollers, lambda poller: poller.store.location).values():
        for poller in others:
            poller.table_errors, poller.takeover = first.table_errors, first.takeover
    for first, *others in grouped(pollers, lambda poller: poller.store.using).values():
        for poller in others:
            poller.database_errors = first.database_errors
