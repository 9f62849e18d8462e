"""One queue as a worker sees it: when to look at it next, and how much to take."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from django.db import transaction

from .. import clock, conf
from ..dialects import Head
from ..operations import pausing, permits
from ..operations.claim import Claim
from ..operations.store import Store
from .guarantees import runner_for
from .jobs import Job
from .keepalive import KeepAlive
from .outage import Outage
from .pool import Pool
from .takeover import Takeover

DEFAULT_LEASE_MS = 30_000
# A turn is this many seconds of the pool's time, or one message for each idle thread if longer.
TURN = 0.05
# Claimed work that has not started by then is given back.
PATIENCE = 0.5
FIRST_PAUSE = 0.002
# While an old snapshot keeps dead rows from vacuum, a survey has to step over them all.
SLOW_SURVEY = 0.02
# After a slow survey, claims go on from where they are for this many times as long as it took.
RESUME_FACTOR = 4


class Lane:
    def __init__(
        self, store: Store, threads: Pool[Job], loop: Pool[Job], keepalive: KeepAlive | None = None
    ) -> None:
        self.store = store
        self._keepalive = keepalive
        self.runner = runner_for(store)
        self.pool = loop if self.runner.handler.is_async else threads
        self.job_size = self.runner.handler.batch or 1
        self.lease_ms = store.queue.lease_ms or DEFAULT_LEASE_MS
        self.is_limited = permits.is_limited(store)
        self.heads: list[Head] = []
        self.turn = 0.0
        """When it last claimed. The lane that has waited longest goes first."""
        self.look_at = 0.0
        self.woken = False
        """Set by any thread that has reason to think that something is due."""
        self.expects_suspect = False
        self.outage = Outage(f"claim messages of {store.queue.name!r}")
        self.ack_outage = Outage(f"store the acks of {store.queue.name!r}")
        self.renewal_outage = Outage(f"renew the leases of {store.queue.name!r}")
        self.table_outage = Outage(f"claim messages from {store.place}")
        self.database_outage = Outage(f"store acks and renew leases in {store.using!r}")
        self.takeover = Takeover()
        self.locked_out_since: float | None = None
        """Since when each claim has found the queue's limits locked."""
        self._pause = FIRST_PAUSE
        self._pace = math.inf
        self._surveyed_at, self._survey_took, self._is_streaming = 0.0, 0.0, False
        self._busy, self._runs, self._last_jobs = 0.0, 0, 0

    @property
    def is_urgent(self) -> bool:
        """Whether the next claim is waiting for the last ack."""
        return self.is_limited or self.expects_suspect

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """For an exactly-once handler."""
        if self._keepalive is None or self.store.table.server.session_class is None:
            with transaction.atomic(self.store.using), self.store.table.transaction():
                yield
        else:
            with self._keepalive.transaction(self.store, self.lease_ms):
                yield

    # How much to take

    def ran(self, seconds: float) -> None:
        self._busy += seconds
        self._runs += 1

    def forget_pace(self) -> None:
        self._pace, self._busy, self._runs, self._last_jobs = math.inf, 0.0, 0, 0

    def jobs_ahead(self) -> int:
        """How many jobs are worth claiming before a thread is free, or 0 if they are too slow."""
        busy, runs = self._busy, self._runs
        if runs:
            self._pace, self._busy, self._runs = max(busy / runs, 1e-6), 0.0, 0
        width = self.pool.width
        jobs = int(width * TURN / self._pace)
        if jobs <= width or self.is_urgent:
            return 0
        most = max(conf.options().MAX_BATCH_SIZE // self.job_size, 1)
        # Growing by steps, because a few quick messages say little about the next thousand.
        return min(jobs, most, 4 * max(self._last_jobs, width))

    def jobs_of(self, claims: list[Claim], asked_at: float) -> list[Job]:
        lease, size = self.lease_ms / 1000, self.job_size
        stale_at = min(time.monotonic() + PATIENCE, asked_at + max(lease, PATIENCE))
        renew_at = asked_at + lease / 3
        jobs = [
            Job(self, claims[i : i + size], stale_at, renew_at) for i in range(0, len(claims), size)
        ]
        self._last_jobs = len(jobs)
        return jobs

    # Where to claim from

    def surveyed(self, heads: list[Head], took: float) -> None:
        self.heads, self._surveyed_at, self._survey_took = heads, time.monotonic(), took

    def claimed(self, claims: list[Claim], *, is_streaming: bool) -> None:
        """Move the heads past these. It is streaming if it claims ahead, and got all it asked."""
        reached = {claim.priority: claim.due_at for claim in claims}
        self.heads = [Head(level, reached.get(level, due_at)) for level, due_at in self.heads]
        self._is_streaming = is_streaming

    def may_resume(self, now: float) -> bool:
        """Whether to do without a survey, and so without what has turned up ahead of the heads."""
        if not self.is_due():
            return False
        if self._survey_took < SLOW_SURVEY:
            return self._is_streaming and now < self._surveyed_at + 2 * TURN
        is_recent = now < self._surveyed_at + RESUME_FACTOR * self._survey_took
        return is_recent and not pausing.is_paused(self.store)

    # When to look

    def is_due(self) -> bool:
        now = clock.now_ms()
        return any(head.due_at <= now for head in self.heads)

    def look_again(self) -> None:
        self.look_at, self._pause = 0.0, FIRST_PAUSE

    def rest(self, longest: float, also_at: Sequence[int] = ()) -> None:
        """Nothing can be claimed: wait for the next due time, or a pause that keeps doubling."""
        now, now_ms = time.monotonic(), clock.now_ms()
        pause = min(self._pause, longest)
        self._pause = pause * 2
        # On a shared beat, so that one query serves all the idle lanes.
        self.look_at = (now // pause + 1) * pause
        for due_at in (*[head.due_at for head in self.heads], *also_at):
            if due_at > now_ms:
                self.look_at = min(self.look_at, now + (due_at - now_ms) / 1000)
