"""The thread that acks in batches and renews leases. It runs no code of the project's."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from .. import conf, dialects
from ..grouping import grouped
from ..operations import announcing, permits
from ..operations.claim import Claim
from ..operations.endings import GIVEN_BACK, Succeeded
from ..operations.transactions import close_if_broken
from .acking import store_endings
from .connections import ThreadConnections
from .deadlines import Deadlines
from .jobs import Job
from .lanes import Lane
from .leases import Leases, by_lane, renew
from .log import logger
from .outage import Outage

# How long finished work waits for company. A crash in that time means that it runs again.
LINGER = 0.01
LOCKED_RETRY = 0.05


class Settler:
    def __init__(
        self,
        announce: Callable[[list[Claim]], None],
        ring: Callable[[], None],
        deadlines: Deadlines,
    ) -> None:
        self.leases = Leases()
        self.thread = threading.Thread(target=self._run, name="delayqueue-settler", daemon=True)
        self.turned_at = time.monotonic()
        """When the last round of renewals began."""
        self._announce = announce
        self._ring = ring
        self._deadlines = deadlines
        self._done: deque[Job] = deque()
        self._unstored: list[Job] = []
        self._news = threading.Event()
        self._closing = False
        self._unreachable: set[str] = set()
        """The databases whose connection has been lost in this round."""

    def start(self, lanes: Sequence[Lane]) -> None:
        self._tick = min([lane.lease_ms / 8000 for lane in lanes] + [1.0])
        for first, *others in grouped(lanes, lambda lane: lane.store.using).values():
            for lane in others:
                lane.database_outage = first.database_outage
        self.thread.start()

    def finish(self, job: Job) -> None:
        self._done.append(job)
        if not self._news.is_set():
            self._news.set()

    def is_behind(self, lane: Lane) -> bool:
        """Whether an outage or a lock has held up renewals for so long that leases may lapse."""
        outages = (lane.renewal_outage, lane.database_outage)
        waited = time.monotonic() - min(self.turned_at, *[o.began_at or math.inf for o in outages])
        return waited > lane.lease_ms / 2000 and self.leases.any(lambda job: job.lane is lane)

    def close(self, patience: Callable[[], bool]) -> bool:
        """Store what has finished, for as long as `patience` lasts. True if that was all of it."""
        self._closing = True
        self._news.set()
        while self.thread.is_alive() and patience():
            self.thread.join(0.05)
        return not self.thread.is_alive()

    def _run(self) -> None:
        connections = ThreadConnections(self._deadlines)
        while not self._closing or self._done or self._unstored:
            self._gather()
            # With a pool it keeps its connection, so that busy handlers cannot starve the leases.
            connections.after_queries(keep_pooled=True)
            self._unreachable.clear()
            if time.monotonic() >= self.turned_at + self._tick:
                self._renew_all()
            self._store_all()
        connections.close()

    def _gather(self) -> None:
        until_renewal = self.turned_at + self._tick - time.monotonic()
        self._news.wait(min(LOCKED_RETRY, until_renewal) if self._unstored else until_renewal)
        few = 0 < len(self._done) < conf.options().MAX_BATCH_SIZE // 2
        if few and not self._closing and not self._done[0].lane.is_urgent:
            time.sleep(LINGER)
        self._news.clear()
        self._unstored += [self._done.popleft() for _ in range(len(self._done))]

    def _renew_all(self) -> None:
        # With no backoff, since other workers wait only briefly for renewals after an outage.
        began = time.monotonic()
        for lane, jobs in by_lane(self.leases.needing_renewal()).items():
            if self._try(lane, lane.renewal_outage, partial(renew, lane, jobs)):
                lane.renewal_outage.ended()
        self.turned_at = began

    def _store_all(self) -> None:
        groups = by_lane(self._unstored)
        for lane, jobs in groups.items():
            if time.monotonic() >= max(lane.ack_outage.retry_at, lane.database_outage.retry_at):
                self._try(lane, lane.ack_outage, partial(self._store_or_drop, lane, jobs))
        self._unstored = self.leases.among(self._unstored)
        if groups:
            self._ring()

    def _try(self, lane: Lane, outage: Outage, work: Callable[[], None]) -> bool:
        """A failure holds up nothing else, except on a connection that has been lost."""
        store = lane.store
        if store.using in self._unreachable:
            return False
        try:
            with lane.takeover.attempt():
                work()
        except Exception as error:
            close_if_broken(store.connection)
            if store.connection.connection is None:
                self._unreachable.add(store.using)
                outage = lane.database_outage
            outage.failed(error)
            return False
        lane.database_outage.ended()
        return True

    def _store_or_drop(self, lane: Lane, jobs: list[Job]) -> None:
        try:
            self._store(lane, jobs)
            lane.ack_outage.ended()
        except Exception as error:
            if dialects.server(lane.store.connection).is_transient(error):
                raise
            if len(jobs) > 1:  # so that one that cannot be stored does not hold up the rest
                for job in jobs:
                    self._store_or_drop(lane, [job])
                return
            logger.exception("Could not store the end of %r. It will run again.", jobs[0].claims)
            lane.ack_outage.failed(error)
            self.leases.remove(jobs)

    def _store(self, lane: Lane, jobs: list[Job]) -> None:
        """A job keeps its lease if it has to be tried again."""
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
