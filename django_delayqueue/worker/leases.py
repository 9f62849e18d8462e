"""Keeping hold of what has been claimed."""

import threading
import time
from collections.abc import Callable, Iterable
from operator import attrgetter

from ..core import clock
from ..core.iterables import grouped
from ..lifecycle import limits, lookup
from ..lifecycle.finish import renew_leases
from ..lifecycle.lease import Lease
from .jobs import Job
from .poller import QueuePoller


def by_poller(jobs: Iterable[Job]) -> dict[QueuePoller, list[Job]]:
    return grouped(jobs, attrgetter("lane"))


class LeasedJobs:
    """Every job from its claim until its ending is stored."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: set[Job] = set()

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            self._jobs.update(jobs)

    def remove(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            self._jobs.difference_update(jobs)

    def among(self, jobs: Iterable[Job]) -> list[Job]:
        with self._lock:
            return [job for job in jobs if job in self._jobs]

    def any(self, matches: Callable[[Job], bool]) -> bool:
        with self._lock:
            return any(map(matches, self._jobs))

    def needing_renewal(self) -> list[Job]:
        """Those whose lease is a third gone, or that have progress to report."""
        now = time.monotonic()
        with self._lock:
            return [job for job in self._jobs if job.renew_at <= now or _unsent(job)]


def renew(poller: QueuePoller, jobs: list[Job]) -> None:
    """A job whose row is locked stays in need of renewal."""
    now = time.monotonic()
    if ageing := [job for job in jobs if job.renew_at <= now]:
        claims = [claim for job in ageing for claim in job.claims]
        until = clock.after(poller.lease_ms)
        limits.extend(poller.store, claims, until)
        renewed = renew_leases(poller.store, claims, until)
        for job in ageing:
            if all(claim.id in renewed for claim in job.claims):
                job.renew_at = now + poller.lease_ms / 3000
    for job in jobs:
        for claim in _unsent(job):
            lookup.send_progress(claim)


def _unsent(job: Job) -> list[Lease]:
    return [claim for claim in job.attempting if claim.unsent_progress is not None]
