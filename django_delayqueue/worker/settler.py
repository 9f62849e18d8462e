"""The thread that acks in batches and renews leases. It runs no code of the project's."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from .. import conf, dialects
from ..operations import announcing, permits
from ..operations.claim import Claim
from ..operations.endings import GIVEN_BACK, Succeeded
from .acking import store_endings
from .connections import ThreadConnections
from .jobs import Job
from .lanes import Lane
from .leases import Leases, by_lane
from .log import logger
from .outage import Outage

# How long finished work waits for company. A crash in that time means that it runs again.
LINGER = 0.01
LOCKED_RETRY = 0.05


class Settler:
    def __init__(self, announce: Callable[[list[Claim]], None], ring: Callable[[], None]) -> None:
        self.leases = Leases()
        self._announce = announce
        self._ring = ring
        self._done: deque[Job] = deque()
        self._unstored: list[Job] = []
        self._news = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="delayqueue-settler", daemon=True)

    def start(self, lanes: Sequence[Lane]) -> None:
        self._tick = min([lane.lease_ms / 8000 for lane in lanes] + [1.0])
        self._renewed_at = dict.fromkeys([lane.store.using for lane in lanes], time.monotonic())
        self._outages = {
            using: Outage(f"store acks and renew leases in {using!r}") for using in self._renewed_at
        }
        self._thread.start()

    def finish(self, job: Job) -> None:
        self._done.append(job)
        if not self._news.is_set():
            self._news.set()

    def is_behind(self, lane: Lane) -> bool:
        """Whether an outage or a lock has held up renewals for so long that leases may lapse."""
        waited = time.monotonic() - self._renewed_at[lane.store.using]
        return waited > lane.lease_ms / 2000 and self.leases.any(lambda job: job.lane is lane)

    def close(self, patience: Callable[[], bool]) -> bool:
        """Store what has finished, for as long as `patience` lasts. True if that was all of it."""
        self._closing = True
        self._news.set()
        while self._thread.is_alive() and patience():
            self._thread.join(0.05)
        return not self._thread.is_alive()

    def _run(self) -> None:
        connections = ThreadConnections()
        while not self._closing or self._done or self._unstored:
            self._gather()
            # Each database by itself, so that one that is down costs no lease in another.
            for using, outage in self._outages.items():
                if time.monotonic() >= outage.retry_at:
                    try:
                        self._renew(using)
                        self._store_all(using)
                        outage.ended()
                    except Exception as error:
                        outage.failed(error)
            # With a pool it keeps its connection, so that busy handlers cannot starve the leases.
            connections.after_queries(keep_pooled=True)
        connections.close()

    def _gather(self) -> None:
        self._news.wait(min(LOCKED_RETRY, self._tick) if self._unstored else self._tick)
        few = 0 < len(self._done) < conf.options().MAX_BATCH_SIZE // 2
        if few and not self._closing and not self._done[0].lane.is_urgent:
            time.sleep(LINGER)
        self._news.clear()
        self._unstored += [self._done.popleft() for _ in range(len(self._done))]

    def _renew(self, using: str) -> None:
        if (now := time.monotonic()) >= self._renewed_at[using] + self._tick:
            self.leases.renew(using)
            self.leases.send_progress(using)
            self._renewed_at[using] = now

    def _store_all(self, using: str) -> None:
        groups = by_lane(self._unstored)
        try:
            for lane, jobs in groups.items():
                if lane.store.using == using:
                    groups[lane] = self._store_or_drop(lane, jobs)
        finally:
            self._unstored = [job for jobs in groups.values() for job in jobs]
            if groups:
                self._ring()

    def _store_or_drop(self, lane: Lane, jobs: list[Job]) -> list[Job]:
        try:
            return self._store(lane, jobs)
        except Exception as error:
            if dialects.server(lane.store.connection).is_transient(error):
                raise
            if len(jobs) > 1:  # so that one that cannot be stored does not hold up the rest
                return [left for job in jobs for left in self._store_or_drop(lane, [job])]
            logger.exception("Could not store the end of %r. It will run again.", jobs[0].claims)
            self.leases.remove(jobs)
            return []

    def _store(self, lane: Lane, jobs: list[Job]) -> list[Job]:
        """Return the jobs that have to be tried again."""
        claims = [claim for job in jobs for claim in job.claims]
        permits.hand_back(lane.store, claims)
        acks = store_endings(lane.store, claims, wait=False)
        others = [claim for claim in acks.stored if type(claim.ending) is not Succeeded]
        news = acks.stored if announcing.wants_successes() else others
        if news := [claim for claim in news if claim.ending is not GIVEN_BACK]:
            self._announce(news)
        lane.woken |= bool(others) or lane.is_limited
        left = []
        if locked := set(acks.locked):
            for job in jobs:
                job.claims = [claim for claim in job.claims if claim in locked]
            left = [job for job in jobs if job.claims]
        self.leases.remove(set(jobs).difference(left))
        return left
