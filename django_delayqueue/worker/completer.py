"""The thread that acks in batches and renews leases. It runs no code of the project's."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from .. import dialects
from ..core import conf
from ..core.iterables import grouped
from ..execution.completion import store_endings
from ..lifecycle import limits
from ..lifecycle.attempts import RELEASED, Succeeded
from ..lifecycle.events import wants_successes
from ..lifecycle.lease import Lease
from ..storage.transactions import close_if_broken
from .backoff import ErrorBackoff
from .connections.deadlines import Deadlines
from .connections.upkeep import ThreadConnections
from .jobs import Job
from .leases import LeasedJobs, by_poller, renew
from .log import logger
from .poller import QueuePoller

# How long finished work waits for company. A crash in that time means that it runs again.
LINGER = 0.01
LOCKED_RETRY = 0.05


class Completer:
    def __init__(
        self,
        announce: Callable[[list[Lease]], None],
        ring: Callable[[], None],
        deadlines: Deadlines,
    ) -> None:
        self.leases = LeasedJobs()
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

    def start(self, pollers: Sequence[QueuePoller]) -> None:
        self._tick = min([poller.lease_ms / 8000 for poller in pollers] + [1.0])
        for first, *others in grouped(pollers, lambda poller: poller.store.using).values():
            for poller in others:
                poller.database_outage = first.database_outage
        self.thread.start()

    def finish(self, job: Job) -> None:
        self._done.append(job)
        if not self._news.is_set():
            self._news.set()

    def is_behind(self, poller: QueuePoller) -> bool:
        """Whether an outage or a lock has held up renewals for so long that leases may lapse."""
        outages = (poller.renewal_outage, poller.database_outage)
        waited = time.monotonic() - min(self.turned_at, *[o.began_at or math.inf for o in outages])
        return waited > poller.lease_ms / 2000 and self.leases.any(lambda job: job.poller is poller)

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
        if few and not self._closing and not self._done[0].poller.is_urgent:
            time.sleep(LINGER)
        self._news.clear()
        self._unstored += [self._done.popleft() for _ in range(len(self._done))]

    def _renew_all(self) -> None:
        # With no backoff, since other workers wait only briefly for renewals after an outage.
        began = time.monotonic()
        for poller, jobs in by_poller(self.leases.needing_renewal()).items():
            if self._try(poller, poller.renewal_outage, partial(renew, poller, jobs)):
                poller.renewal_outage.ended()
        self.turned_at = began

    def _store_all(self) -> None:
        groups = by_poller(self._unstored)
        for poller, jobs in groups.items():
            if time.monotonic() >= max(poller.ack_outage.retry_at, poller.database_outage.retry_at):
                self._try(poller, poller.ack_outage, partial(self._store_or_drop, poller, jobs))
        self._unstored = self.leases.among(self._unstored)
        if groups:
            self._ring()

    def _try(self, poller: QueuePoller, backoff: ErrorBackoff, work: Callable[[], None]) -> bool:
        """A failure holds up nothing else, except on a connection that has been lost."""
        store = poller.store
        if store.using in self._unreachable:
            return False
        try:
            with poller.takeover.attempt():
                work()
        except Exception as error:
            close_if_broken(store.connection)
            if store.connection.connection is None:
                self._unreachable.add(store.using)
                backoff = poller.database_outage
            backoff.failed(error)
            return False
        poller.database_outage.ended()
        return True

    def _store_or_drop(self, poller: QueuePoller, jobs: list[Job]) -> None:
        try:
            self._store(poller, jobs)
            poller.ack_outage.ended()
        except Exception as error:
            if dialects.server(poller.store.connection).is_transient(error):
                raise
            if len(jobs) > 1:  # so that one that cannot be stored does not hold up the rest
                for job in jobs:
                    self._store_or_drop(poller, [job])
                return
            logger.exception("Could not store the end of %r. It will run again.", jobs[0].claims)
            poller.ack_outage.failed(error)
            self.leases.remove(jobs)

    def _store(self, poller: QueuePoller, jobs: list[Job]) -> None:
        """A job keeps its lease if it has to be tried again."""
        claims = [claim for job in jobs for claim in job.claims]
        limits.hand_back(poller.store, claims)
        acks = store_endings(poller.store, claims, wait=False)
        others = [claim for claim in acks.stored if type(claim.ending) is not Succeeded]
        news = acks.stored if wants_successes() else others
        if news := [claim for claim in news if claim.ending is not RELEASED]:
            self._announce(news)
        poller.woken |= bool(others) or poller.is_limited
        left = []
        if locked := set(acks.locked):
            for job in jobs:
                job.claims = [claim for claim in job.claims if claim in locked]
            left = [job for job in jobs if job.claims]
        self.leases.remove(set(jobs).difference(left))
