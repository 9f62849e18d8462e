"""Running several quick messages one after another, in one place under a limit.

A claim for each message would cost such a handler far more than its own work. So a claim may fill
a *lane*: a leader, which gets a place as usual, and followers, which get none. Each is an ordinary
job. Only one of them is in a pool at a time, and it passes the place on as its handler returns. In
an ordered group, the next one then waits until that ack has committed.

The followers that are left are given back if the lane is held up, or cannot go on.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Sequence

from ..lifecycle import claim
from ..lifecycle.exits import NoResult, Released, Succeeded
from ..lifecycle.lease import Lease
from .jobs import Job


class Lanes:
    """The followers that wait in a worker. All its threads share it."""

    def __init__(self, give_back: Callable[[Sequence[Job]], None]) -> None:
        self._give_back = give_back
        self._lock = threading.RLock()
        self._open: list[deque[Job]] = []
        self._is_closed = False

    def open(self, leaders: Sequence[Job]) -> None:
        with self._lock:
            self._open += [job.lane for job in leaders if job.lane]

    def close(self) -> None:
        """Give back all followers, and start no more."""
        with self._lock:
            self._is_closed = True
            for lane in self._open:
                self._cut(lane)

    @property
    def stale_at(self) -> float:
        """When `cut_stale` will next have something to do."""
        with self._lock:
            return min((lane[0].stale_at for lane in self._open if lane), default=math.inf)

    def cut_stale(self) -> None:
        """Give back the followers that have waited too long, so that other places can have them."""
        with self._lock:
            now = time.monotonic()
            for lane in self._open:
                if lane and lane[0].stale_at <= now:
                    self._cut(lane)
            self._open = list(filter(None, self._open))

    def pass_on(self, job: Job, lane: deque[Job]) -> None:
        """Give the place of a job that has ended to the next in its lane, or else end the lane."""
        with self._lock:
            if not (lane and _lets_the_next_run(job)):
                self._cut(lane)
                return
            job.successor = successor = lane.popleft()
            job.leases[0].has_place, successor.leases[0].has_place = False, True
            if job.poller.store.spec.is_ordered(job.leases[0].group):
                job.holds_up_since = time.monotonic()
            else:
                job.poller.pool.submit_next(successor)

    def go_on(self, jobs: Sequence[Job], acked: Container[Lease]) -> None:
        """Start what has waited for these jobs of one queue, unless that would break the order."""
        waiting: list[Job] = []
        free: dict[Lease, Job] = {}
        since = math.inf
        for job in jobs:
            if job.successor and job.holds_up_since:
                waiting.append(job.successor)
                if job.has_committed or any(lease in acked for lease in job.leases):
                    free[job.successor.leases[0]] = job.successor
                job.successor, since = None, min(since, job.holds_up_since)
        if not waiting:
            return
        poller, ready = waiting[0].poller, []
        try:
            # One that has been cancelled, replaced or held has lost its turn.
            ready = [free[lease] for lease in claim.still_leased(poller.store, list(free))]
            poller.pace.waited(time.monotonic() - since)
        finally:
            with self._lock:
                ready = [] if self._is_closed else ready
                if ready:
                    poller.pool.submit(ready)
                self._give_back(list(set(waiting).difference(ready)))

    def _cut(self, lane: deque[Job]) -> None:
        followers = list(lane)
        lane.clear()
        self._give_back(followers)


def _lets_the_next_run(job: Job) -> bool:
    lease = job.leases[0]
    result = job.to_store[lease]
    is_ordered = job.poller.store.spec.is_ordered(lease.group)
    if job.has_committed:  # exactly once, which has stored its own result
        return not (is_ordered and lease.is_put_off)
    if is_ordered:
        return isinstance(result, Succeeded)
    # With no result, an isolated process may have stored one and freed the place.
    return lease.started_at is not None and not isinstance(result, Released | NoResult)
