"""Keeping hold of what has been claimed."""

import threading
import time
from collections.abc import Callable, Iterable
from operator import attrgetter

from .. import clock
from ..grouping import grouped
from ..operations import permits, results, settling
from .jobs import Job
from .lanes import Lane


def by_lane(jobs: Iterable[Job]) -> dict[Lane, list[Job]]:
    return grouped(jobs, attrgetter("lane"))


class Leases:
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

    def any(self, matches: Callable[[Job], bool]) -> bool:
        with self._lock:
            return any(map(matches, self._jobs))

    def renew(self, using: str) -> None:
        """Renew those that are a third gone. One whose row is locked is tried at the next call."""
        now = time.monotonic()
        with self._lock:
            ageing = [job for job in self._jobs if job.renew_at <= now]
        for lane, jobs in by_lane(job for job in ageing if job.lane.store.using == using).items():
            claims = [claim for job in jobs for claim in job.claims]
            until = clock.after(lane.lease_ms)
            permits.extend(lane.store, claims, until)
            renewed = settling.renew(lane.store, claims, until)
            for job in jobs:
                if all(claim.id in renewed for claim in job.claims):
                    job.renew_at = now + lane.lease_ms / 3000

    def send_progress(self, using: str) -> None:
        with self._lock:
            claims = [claim for job in self._jobs for claim in job.attempting]
        for claim in claims:
            if claim.unsent_progress is not None and claim.store.using == using:
                results.send_progress(claim)
