"""The two threads that follow the handlers: one acks and renews, and one announces the exits."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Sequence
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from ..core import clock, conf
from ..core.utils import grouped
from ..db.transactions import close_if_broken
from ..lifecycle import announce
from ..lifecycle.claim import let_lapse
from ..lifecycle.exits import NO_RESULT, Exits, Results, Succeeded
from ..lifecycle.lease import Lease
from .connections import ThreadConnections
from .deadlines import Deadlines
from .jobs import WATCH_EVERY, Job, LeasedJobs, interrupt_lost_jobs, renew_jobs
from .lanes import Lanes
from .log import ErrorBackoff, logger
from .poller import QueuePoller
from .results import complete
from .run import Session
from .threads import ThreadPool

# Acks are delayed by this many seconds so that they can be written in one batch.
LINGER = 0.01
# An ack whose row is locked is tried again after this many seconds.
LOCKED_RETRY = 0.05
# A stuck handler ends only with its process, which cannot write afterwards. So the process's last
# act is to cut that handler's lease down to this many seconds.
LAST_LEASE = 1.0

_poller_of = attrgetter("poller")


class Completer:
    """Stores the results of jobs in batches, and renews the leases of those that have none yet.

    It runs none of the project's code, and waits for no locked row, since either could cost a
    lease.
    """

    def __init__(
        self, emit: Callable[[Exits], None], ring: Callable[[], None], deadlines: Deadlines
    ) -> None:
        self.jobs = LeasedJobs()
        self.lanes = Lanes(self.give_back)
        self.thread = threading.Thread(target=self._run, name="delayqueue-completer", daemon=True)
        self.turned_at = time.monotonic()
        """When the last round of renewals began."""
        self._emit = emit
        self._ring = ring
        self._deadlines = deadlines
        self._done: deque[Job] = deque()
        """Handed over by the pools, and not yet seen by this thread."""
        self._unstored: dict[Job, None] = {}
        """Seen, and waiting to be stored. It is a set that keeps its order."""
        self._stuck: set[Job] = set()
        """Abandoned jobs whose results are stored. They keep their keys and their places."""
        self._has_stored_all = self._lets_go = False
        self._news = threading.Event()
        self._hurry = threading.Event()
        """Set when other messages wait for an ack, which should then not wait to fill a batch."""
        self._closing = False
        self._unreachable: set[str] = set()
        """The databases whose connection has been lost in this round."""

    def start(self, pollers: Sequence[QueuePoller]) -> None:
        self._pollers = pollers
        self._tick = min([poller.lease_ms / 8000 for poller in pollers] + [WATCH_EVERY])
        self._watched_at = self.turned_at
        self.thread.start()

    def add(self, job: Job, results: Results | None) -> None:
        """Take a job that has ended. `results` is None if an error in the worker cut it short."""
        if job.is_abandoned:
            job.has_returned = True
        else:
            job.to_store = results or dict.fromkeys(job.leases, NO_RESULT) | job.results
            if job.lane:
                self.lanes.pass_on(job, job.lane)
            self._done.append(job)
            is_awaited = job.holds_up_since if job.successor else job.poller.is_urgent
            if (is_awaited or job.has_paused) and not self._hurry.is_set():
                self._hurry.set()
        if not self._news.is_set():
            self._news.set()

    def give_back(self, jobs: Sequence[Job]) -> None:
        """Release the messages of jobs that have not started."""
        for job in jobs:
            self.add(job, job.give_back())

    def abandon(self, job: Job, *, may_be_victim: bool) -> None:
        """Store the end of a job whose handler goes on. It keeps its key and place meanwhile."""
        job.to_store = job.poller.executor.abandon(job, may_be_victim=may_be_victim)
        job.has_returned |= job not in job.poller.pool.running
        self._done.append(job)
        self._news.set()

    def is_behind(self, poller: QueuePoller) -> bool:
        """Whether an outage or a lock has held up renewals for so long that leases may lapse."""
        failures = [
            each.began_at or math.inf for each in (poller.renewal_errors, poller.database_errors)
        ]
        waited = time.monotonic() - min(self.turned_at, *failures)
        return waited > poller.lease_ms / 2000 and self.jobs.any(lambda job: job.poller is poller)

    def close(self, patience: Callable[[], bool]) -> bool:
        """Store what has finished, for as long as `patience` lasts. True if that was all of it.

        The thread goes on renewing the leases of stuck handlers, until they end or `let_go`.
        """
        self._closing = True
        self._news.set()
        while self.thread.is_alive() and not self._has_stored_all and patience():
            self.thread.join(0.05)
        return self._has_stored_all or not self.thread.is_alive()

    def let_go(self, patience: float) -> None:
        """Cut stuck handlers' leases short, as the process exits. Failing that, they lapse."""
        self._lets_go = True
        self._news.set()
        if self.thread.is_alive():
            self.thread.join(patience)

    def _run(self) -> None:
        connections = ThreadConnections(self._deadlines)
        while not self._lets_go and (
            not self._closing or self._done or self._unstored or self._stuck
        ):
            self._gather()
            with connections.in_use:
                # It keeps a pooled connection, so that busy handlers cannot starve the leases.
                connections.after_queries(keep_pooled=True)
                self._unreachable.clear()
                if time.monotonic() >= self.turned_at + self._tick:
                    self._renew_all()
                self._store_all()
            if self._closing and self._stuck:
                self._has_stored_all = not (self._done or self._unstored)
        for poller, jobs in grouped(self._stuck, _poller_of).items():
            leases = [lease for job in jobs for lease in job.leases]
            ends = clock.after(round(LAST_LEASE * 1000))
            self._try(poller, poller.renewal_errors, partial(let_lapse, poller.store, leases, ends))
        connections.close()

    def _gather(self) -> None:
        """Wait for jobs to end, or for the next renewals, and let a small batch fill up."""
        until_renewal = self.turned_at + self._tick - time.monotonic()
        self._news.wait(min(LOCKED_RETRY, until_renewal) if self._unstored else until_renewal)
        few = 0 < len(self._done) < conf.options().MAX_BATCH_SIZE // 2
        if few and not self._closing:
            self._hurry.wait(LINGER)
        self._news.clear()
        self._hurry.clear()
        self._unstored |= dict.fromkeys([self._done.popleft() for _ in range(len(self._done))])
        for job in [job for job in self._stuck if job.has_returned]:
            self._stuck.remove(job)
            job.to_store, self._unstored[job] = dict.fromkeys(job.leases, NO_RESULT), None

    def _renew_all(self) -> None:
        # With no backoff, since other workers wait only briefly for renewals after an outage.
        began = time.monotonic()
        needing = grouped(self.jobs.needing_renewal(), _poller_of)
        for poller in self._pollers:
            jobs, errors = needing.get(poller), poller.renewal_errors
            if not jobs or self._try(poller, errors, partial(renew_jobs, poller, jobs)):
                errors.ended()
        if began >= self._watched_at + 0.8 * WATCH_EVERY:  # the ticks are not that regular
            self._watch_all(began)
        self.turned_at = began

    def _watch_all(self, now: float) -> None:
        """Read the rows of running jobs, so that their handlers hear of a cancel."""
        self._watched_at = now
        running = self.jobs.matching(lambda job: job.attempting and job.watched(now))
        for poller, jobs in grouped(running, _poller_of).items():
            if poller.store.shape.has_keys:
                self._try(poller, poller.renewal_errors, partial(interrupt_lost_jobs, poller, jobs))

    def _store_all(self) -> None:
        for poller, jobs in grouped(self._unstored, _poller_of).items():
            if time.monotonic() >= max(poller.ack_errors.retry_at, poller.database_errors.retry_at):
                self._try(poller, poller.ack_errors, partial(self._store_or_drop, poller, jobs))
                if not all(job.holds_up_since for job in jobs):
                    self._ring()

    def _try(self, poller: QueuePoller, errors: ErrorBackoff, work: Callable[[], None]) -> bool:
        """Do some work for a queue, and return whether it worked.

        A failure holds up nothing else, except on a connection that has been lost.
        """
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
                errors = poller.database_errors
            errors.failed(error)
            return False
        poller.database_errors.ended()
        return True

    def _store_or_drop(self, poller: QueuePoller, jobs: list[Job]) -> None:
        """Store these jobs, and give up on any whose error would only come again."""
        try:
            self._store(poller, jobs)
            poller.ack_errors.ended()
        except Exception as error:
            if poller.store.table.server.is_transient(error):
                raise
            if len(jobs) > 1:  # so that one that cannot be stored does not hold up the rest
                for job in jobs:
                    self._store_or_drop(poller, [job])
                return
            logger.exception("Could not store the end of %r. It will run again.", jobs[0].leases)
            poller.ack_errors.failed(error)
            self._forget(jobs, acked=())

    def _store(self, poller: QueuePoller, jobs: list[Job]) -> None:
        """Store these jobs' results. One with a locked row stays, to be tried again."""
        results: Results = {}
        for job in jobs:
            if job.is_abandoned and not job.has_returned:
                self._store_stuck(job)
                jobs = [each for each in jobs if each is not job]
            else:
                results |= job.to_store
        completed = complete(poller.store, results, wait=False, emit=self._emit)
        is_due_again = not set(map(type, completed.stored.values())) <= {Succeeded}
        has_made_room = poller.is_urgent and not all(job.successor for job in jobs)
        if is_due_again or has_made_room or completed.lost:
            poller.wake()
        again = {lease: results[lease] for lease in completed.locked}
        if again := again | dict.fromkeys(completed.unreleased, NO_RESULT):
            for job in jobs:
                job.leases = [lease for lease in job.leases if lease in again]
                job.to_store = {lease: again[lease] for lease in job.leases}
            jobs = [job for job in jobs if not job.leases]
        self._forget(jobs, completed.stored)

    def _store_stuck(self, job: Job) -> None:
        """Store the result of a job whose handler has not returned, and go on renewing it."""
        store, results = job.poller.store, job.to_store
        completed = complete(store, results, wait=False, runs_are_over=False, emit=self._emit)
        job.to_store = {lease: results[lease] for lease in completed.locked}
        if not job.to_store:
            self._stuck.add(job)
            self._unstored.pop(job, None)

    def _forget(self, jobs: list[Job], acked: Container[Lease]) -> None:
        for job in jobs:
            self._unstored.pop(job, None)
            if job.has_paused:
                job.note_pauses_stored()
            if job.error is not None and not job.is_abandoned:
                job.drop_errors()
        self.jobs.remove(jobs)
        self.lanes.go_on(jobs, acked)


@dataclass(eq=False)
class _Batch:
    """Exits that wait to be announced."""

    exits: Exits
    announcer: "Announcer"
    session: Session | None = None

    def run(self, now: float) -> None:
        for lease, exit in self.exits.items():
            Context().run(announce.emit, {lease: exit})  # so that no hook inherits from another
            if self.session:
                self.session.renew()
            self.announcer.moved_at = time.monotonic()


class Announcer(ThreadPool[_Batch]):
    """Runs logs, signals and hooks on a thread of its own, so a slow receiver costs no lease."""

    def __init__(self, ring: Callable[[], None], deadlines: Deadlines) -> None:
        super().__init__(1, lambda *_: ring(), ring, deadlines)
        self.moved_at = 0.0
        """When the receivers last got through a message."""

    def emit(self, exits: Exits) -> None:
        if wanted := announce.of_interest(exits):
            self.submit([_Batch(wanted, self)])

    @property
    def is_behind(self) -> bool:
        """Whether so many exits are waiting that claims should pause."""
        return (
            sum(len(batch.exits) for batch in self.waiting.copy()) > conf.options().MAX_BATCH_SIZE
        )
