"""A worker's runs, from their claim until their results are stored."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ..core import clock
from ..lifecycle import claim, consume
from ..lifecycle.claim import Claimed
from ..lifecycle.exits import RELEASED, Results
from ..lifecycle.lease import Lease
from .poller import QueuePoller
from .run import Run, split

# Claimed work that has not started after this many seconds is given back.
PATIENCE = 0.5
# A running handler's message is read this often, so that the handler hears of a cancel.
WATCH_EVERY = 0.5
# This many seconds after a pause was stored, nothing that was claimed before it is left.
PAUSE_MEMORY = 60.0


@dataclass(eq=False)
class Job(Run):
    """A run in a worker, which also has to be started in time, renewed and stored."""

    leases: list[Lease]
    results: Results
    poller: QueuePoller
    stale_at: float
    """If it has not started by then, another worker should have the chance."""
    renew_at: float
    to_store: Results = field(init=False)
    """Set when it is handed to the completer."""
    lane: "deque[Job] | None" = field(default=None, repr=False)
    """The jobs that have yet to follow in its place. They all share this one."""
    successor: "Job | None" = field(default=None, repr=False)
    """The one to which it has passed its place."""
    holds_up_since: float | None = None
    """Since when that has waited for this one's ack to commit, as it must in an ordered group."""
    is_hung = False
    has_returned = False
    """Whether its handler has gone after all, since it was abandoned."""

    def run(self, now: float) -> Results:
        """Call the handler, unless the job has waited too long. A pool calls this."""
        if now > self.stale_at:
            return self.give_back()
        results = self.poller.executor.run(self)
        self.poller.pace.ran(time.monotonic() - now)
        return results

    async def arun(self, now: float) -> Results:
        if now > self.stale_at:
            return self.give_back()
        results = await self.poller.executor.arun(self)
        self.poller.pace.ran(time.monotonic() - now)
        return results

    def __post_init__(self) -> None:
        self.pauses, self.informed_at = self.poller.pauses, self.poller.informed_at

    def note_pauses_stored(self) -> None:
        """Leave its pauses to the claims that begin from now on, and forget old ones."""
        now = time.monotonic()
        self.pauses.update(dict.fromkeys(self.has_paused, now))
        for group, stored_at in self.pauses.copy().items():
            if stored_at < now - PAUSE_MEMORY:
                self.pauses.pop(group, None)

    def give_back(self) -> Results:
        """Return the results that release its messages unrun."""
        self.poller.pace.forget()
        return dict.fromkeys(self.leases, RELEASED)

    def drop_errors(self) -> None:
        """Let go of its exceptions, whose tracebacks refer back to it.

        Otherwise both would wait for the garbage collector.
        """
        self.error = None
        self.results.clear()
        self.to_store.clear()

    def watched(self, now: float) -> list[Lease]:
        """Return the leases whose handler should hear of a cancel: none if it has just begun."""
        if not (self.attempting and now > self.began + WATCH_EVERY / 5):
            return []
        return [each for each in self.attempting if not (each.interruption or each.own_change)]

    def unsent_progress(self) -> list[Lease]:
        return [lease for lease in self.attempting if lease.unsent_progress is not None]


class LeasedJobs:
    """The jobs that are claimed and not yet stored. All the worker's threads share it."""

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

    def matching(self, matches: Callable[[Job], object]) -> list[Job]:
        with self._lock:
            return list(filter(matches, self._jobs))

    def needing_renewal(self) -> list[Job]:
        """Return those whose lease is a third gone, or that have progress to report."""
        now = time.monotonic()
        return self.matching(
            lambda job: job.renew_at <= now or (job.attempting and job.unsent_progress())
        )


def jobs_of(poller: QueuePoller, claimed: Claimed, asked_at: float) -> list[Job]:
    """Divide what a claim took into jobs, with their lanes. `asked_at` is when it began."""
    now, leases = time.monotonic(), claimed.leases
    stale_at = min(now + PATIENCE, latest_start(poller, asked_at))
    if claimed.start_by is not None:
        stale_at = min(stale_at, now + (claimed.start_by - clock.now_ms()) / 1000)
    renew_at = asked_at + poller.lease_ms / 3000
    parts = split(poller.store.spec, leases, 1 if claimed.met_suspect else poller.job_size)
    jobs = [Job(part, {}, poller, stale_at, renew_at) for part in parts]
    for job in jobs if claimed.followers else ():
        job.lane = lane = deque[Job]()
        for lease in claimed.followers.get(job.leases[0], ()):
            lease.leader, lease.has_place = job.leases[0], False
            lane.append(Job([lease], {}, poller, stale_at, renew_at, lane))
    return jobs


def unwanted_job(poller: QueuePoller, claimed: Claimed, asked_at: float) -> Job:
    """Return a job for the messages that a claim took but must not deliver."""
    return Job(claimed.unwanted, {}, poller, asked_at, asked_at + poller.lease_ms / 3000)


def latest_start(poller: QueuePoller, asked_at: float) -> float:
    """Return the time after which a claim's leases may have run out unrenewed."""
    return asked_at + max(poller.lease_ms / 1000, PATIENCE)


def renew_jobs(poller: QueuePoller, jobs: list[Job]) -> None:
    """Renew the leases that need it, and store progress. A locked row waits for the next time."""
    now = time.monotonic()
    if ageing := [job for job in jobs if job.renew_at <= now]:
        leases = [lease for job in ageing for lease in job.leases]
        renewed = claim.renew(poller.store, leases, clock.after(poller.lease_ms))
        for job in ageing:
            if all(lease.id in renewed for lease in job.leases):
                job.renew_at = now + poller.lease_ms / 3000
    for job in jobs:
        for lease in job.unsent_progress():
            consume.send_progress(lease)


def interrupt_lost_jobs(poller: QueuePoller, jobs: list[Job]) -> None:
    """Tell running handlers if their messages were cancelled, replaced or taken over."""
    now = time.monotonic()
    claim.interrupt_lost(poller.store, [lease for job in jobs for lease in job.watched(now)])
    for job in jobs:
        # A message that was only replaced or taken over leaves the choice to its handler.
        if {lease.interruption for lease in job.attempting} == {"cancelled"}:
            poller.pool.cancel(job)
