"""Claiming messages, and handing them to the pools that run them.

The claiming thread calls `dispatch` and sleeps for `sleep_time`, over and over. Each call is a
*round*:

1. For each pool that wants work, `Turns` picks the queues that are worth a look.
2. One peek for each table tells which of them have something due. The others rest.
3. Those that do get a *turn* each, and the one that has waited longest goes first. A turn decides
   how many messages to take, claims them, submits them as jobs, and plans the queue's next look.

What is remembered of a queue from one round to the next is in its `QueuePoller`.
"""

import math
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter

from django.db import OperationalError
from django.db.models import Q

from ..core import clock, conf
from ..core.utils import grouped
from ..db.columns import NO_CONTROLS
from ..groups.claiming import awaits_limits
from ..lifecycle import limits
from ..lifecycle.claim import Claimed, claim_due, seen_in
from ..lifecycle.exits import Deferred, Exits
from .completer import LAST_LEASE, Completer
from .jobs import Job, jobs_of, latest_start, unwanted_job
from .log import ErrorBackoff
from .poller import QueuePoller, Turns
from .schedules import DowntimeCheck
from .supervision.watchdog import Watchdog
from .threads import Pool
from .wakeup import Wakeup

# A write this recent is proof enough that the holders of leases could write too.
TAKEOVER_CHECK_MS = 100


class Dispatcher:
    """Decides which queue claims next, and how much."""

    def __init__(
        self,
        pollers: Sequence[QueuePoller],
        owner: str,
        completer: Completer,
        wakeup: Wakeup,
        watchdog: Watchdog,
        emit: Callable[[Exits], None],
        allowance: int | None,
    ) -> None:
        self.pollers = pollers
        self._owner, self._emit = owner, emit
        self._completer, self._wakeup, self._watchdog = completer, wakeup, watchdog
        self.allowance = allowance
        """How many more messages this process may claim, under --max-messages."""
        if allowance is not None:
            for poller in pollers:  # or the same queues would use it up in every process
                poller.claimed_at = -random.random()
        by_pool = grouped(pollers, attrgetter("pool"))
        self._turns: dict[Pool[Job], Turns] = {pool: Turns(by_pool[pool]) for pool in by_pool}
        self._downtime = DowntimeCheck([poller.store for poller in pollers])
        self.is_stopping = False
        self.claimed_from: set[str] = set()
        """The names of the queues that have had jobs here."""
        self._keys_free_at = 0
        """When the last message is due that only waits a moment for an earlier run of its key."""
        self._has_suspects = False
        """Whether claims wait for all jobs to end, so that a suspect crashes nothing else."""

    def dispatch(self, *, everywhere: bool = False) -> bool:
        """Run one round. Return False if it found no work, and none that is only held back.

        With `everywhere`, peek at the resting queues too. A burst does so before it ends.
        """
        self._give_back_stale_jobs()
        if not self._may_claim():
            return True
        hungry = [turns for pool, turns in self._turns.items() if pool.is_hungry]
        pollers = [poller for turns in hungry for poller in turns.take(everywhere=everywhere)]
        try:
            due, has_failed = self._find_due(pollers, everywhere)
            found = self._give_turns(due, everywhere) or has_failed
        finally:
            for poller in pollers:
                self._turns[poller.pool].put_back(poller)
        return found or (everywhere and self._is_work_held_back())

    def sleep_time(self) -> float:
        """Return the seconds until the next round. A full pool is asked to ring sooner."""
        wake_at = self._completer.lanes.stale_at
        for pool, turns in self._turns.items():
            pool.awaited = True  # before the test, or a thread that finishes now would not ring
            pool.awaited = is_full = not pool.is_hungry
            wake_at = min(wake_at, _stale_at(pool))
            if not is_full and self._may_claim():
                wake_at = min(wake_at, turns.look_at)
        return wake_at - time.monotonic()

    def _may_claim(self) -> bool:
        leased = len(self._completer.jobs)
        if not leased:
            self._has_suspects = False
        if self._has_suspects or self.is_stopping or self.allowance == 0:
            return False
        # Jobs count until their acks are stored, so claims cannot run away from the completer.
        return leased < 3 * conf.options().MAX_BATCH_SIZE + sum(pool.width for pool in self._turns)

    def _give_back_stale_jobs(self) -> None:
        """Release the jobs that have waited too long for a thread, so another worker can try."""
        self._completer.lanes.cut_stale()
        for pool in self._turns:
            if _stale_at(pool) <= time.monotonic():
                self._completer.give_back(pool.take_back())

    def _is_work_held_back(self) -> bool:
        """Whether some messages only wait for a key to be free, or for a group's limits."""
        unpaused = (poller for poller in self.pollers if poller.next_due)
        is_key_taken = clock.now_ms() <= self._keys_free_at
        return is_key_taken or any(awaits_limits(poller.store) for poller in unpaused)

    # Which queues have something due

    def _find_due(self, pollers: list[QueuePoller], afresh: bool) -> tuple[list[QueuePoller], bool]:
        """Return those that are due, and whether a table failed, which holds up no other."""
        due, has_failed = [], False
        for sharing in grouped(pollers, lambda poller: poller.store.location).values():
            try:
                with sharing[0].takeover.attempt():
                    due += self._due_in_table(sharing, afresh)
                sharing[0].table_errors.ended()
            except Exception as error:
                _back_off(sharing, sharing[0].table_errors, error)
                has_failed = True
        return due, has_failed

    def _due_in_table(self, pollers: list[QueuePoller], afresh: bool) -> list[QueuePoller]:
        """Peek at those that need it, with one query, and one more for each queue with groups."""
        began, store = time.monotonic(), pollers[0].store
        due = [] if afresh else [poller for poller in pollers if poller.may_skip_peek(began)]
        # A peek tells of a pause or a new limit, and after a slow one the next is long in coming.
        if any(poller.has_slow_peeks for poller in due):
            found = store.dialect.due_index.controls()
            due = [
                p for p in due if p.is_as_peeked(found.get(p.store.queue.name, NO_CONTROLS), began)
            ]
        skipping = set(due)
        if not (unknown := [poller for poller in pollers if poller not in skipping]):
            return due
        peek = store.dialect.due_index.peek([poller.store.kind for poller in unknown])
        took = time.monotonic() - began
        for poller in unknown:
            poller.note_peek(seen_in(peek, poller.store), began, took)
            if poller.is_due():
                due.append(poller)
            else:
                poller.claim_errors.ended()
                resumes = peek.controls.get(poller.store.queue.name, NO_CONTROLS).paused_until
                poller.rest(self._wakeup.poll_interval(poller), [resumes])
        return due

    # Their turns

    def _give_turns(self, due: list[QueuePoller], everywhere: bool) -> bool:
        """Return whether any may have work. A queue whose claim fails holds up no other."""
        found = False
        still_to_come = Counter(poller.pool for poller in due)
        for poller in sorted(due, key=attrgetter("claimed_at")):
            pool, turns = poller.pool, self._turns[poller.pool]
            if pool.is_hungry and turns.is_next(poller) and self._may_claim():
                try:
                    found |= self._take_turn(poller, rivals=still_to_come[pool] + turns.in_line)
                    found = found or (everywhere and _awaits_takeover(poller))
                    poller.claim_errors.ended()
                except Exception as error:
                    _back_off([poller], poller.claim_errors, error)
                    found = True
            still_to_come[pool] -= 1
        return found

    def _take_turn(self, poller: QueuePoller, rivals: int) -> bool:
        """Claim for one queue, and start what it got. Return False if it has nothing to run.

        `rivals` is the number of queues that want the same pool, this one included.
        """
        pool, ahead = poller.pool, poller.jobs_ahead()
        idle = pool.idle
        # Under a limit, a message must not hold its share while other jobs are queued before it.
        if idle <= 0 and (poller.is_limited or not ahead):
            pool.low_water = 0  # it keeps its turn, and quicker queues wait with it for a thread
            return True
        limit = self._limit(poller, jobs=ahead or math.ceil(idle / rivals))
        if not limit:
            return True
        with poller.takeover.attempt():
            self._downtime.before_claim(poller.store, poller.next_due)

        asked_at = time.monotonic()
        claimed = self._claim(poller, limit, idle)
        took = time.monotonic() - asked_at
        self._set_aside(poller, claimed, asked_at)
        is_full = len(claimed.leases) == limit
        poller.note_claim(claimed, is_in_full_flow=is_full and ahead > 0)
        if claimed.leases or not claimed.met_suspect:  # one that waits to be alone keeps its turn
            poller.claimed_at = asked_at

        if jobs := jobs_of(poller, claimed, asked_at):
            # Claim again before the pool runs dry. With rivals, several small claims make up a
            # turn's work, and can share one peek.
            stock = min(len(jobs) * rivals, poller.pace.jobs_in_a_turn)
            pool.low_water = stock if ahead and not poller.is_limited else 0
            self._start(poller, jobs)
            if asked_at + took > latest_start(poller, asked_at):
                # Its jobs are given back. If every claim is this slow, nothing runs, so say why.
                raise OperationalError(
                    f"A claim took {took:.1f} s, which is longer than the lease."
                )
        return self._plan_next_look(poller, claimed, is_full)

    def _limit(self, poller: QueuePoller, jobs: int) -> int:
        """Return how many messages to claim for up to `jobs` jobs. With 0, the queue now rests."""
        spec = poller.in_force.spec
        jobs = min(jobs, self._threads_left(poller))
        # With no thread left, its next ack wakes it. With its renewals behind, a claim would take
        # over the work that is running here.
        if jobs <= 0 or self._completer.is_behind(poller):
            poller.rest(conf.options().POLL_INTERVAL)
            return 0
        if poller.was_limited and spec.is_limited:
            # One query tells, where a claim would take several and keep other workers' claims out.
            with poller.takeover.attempt():
                full_until = limits.full_until(poller.in_force)
            if full_until is not None:
                poller.rest(self._wakeup.poll_interval(poller), [full_until])
                return 0
        if poller.expects_suspect:  # each is a job by itself
            limit = min(jobs, spec.suspects_at_once(spec.suspect_lapses))
        else:
            limit = jobs * poller.job_size
        return min(limit, self.allowance or limit)

    def _threads_left(self, poller: QueuePoller) -> int:
        """Return how many more jobs the queue's `threads` option allows."""
        if poller.most_threads is None:
            return sys.maxsize
        name = poller.store.queue.name  # whose kinds share the limit
        taken = self._completer.jobs.matching(
            lambda job: job.poller.pool is poller.pool and job.poller.store.queue.name == name
        )
        lanes = {id(job if job.lane is None else job.lane) for job in taken}  # each counts once
        return poller.most_threads - len(lanes)

    def _claim(self, poller: QueuePoller, limit: int, idle: int) -> Claimed:
        store, handler = poller.in_force, poller.executor.handler
        lanes = poller.lane_size()
        with poller.takeover.attempt():
            return claim_due(
                store,
                poller.next_due,
                limit,
                lease_ms=poller.lease_ms,
                owner=self._owner,
                by_worker=True,
                where=handler.where,
                batch=handler.batch,
                ahead=max(limit - max(idle, 0) * poller.job_size, 0),
                lanes=lanes._replace(total=min(lanes.total, self.allowance or lanes.total)),
                wait=False,
                alone=store.spec.isolated or not self._completer.jobs,
                lapsed_before=poller.takeover.lapsed_before(poller.lease_ms),
                emit=self._emit,
            )

    def _set_aside(self, poller: QueuePoller, claimed: Claimed, asked_at: float) -> None:
        """See to what a claim met that is not to run in the ordinary way."""
        self._has_suspects = claimed.met_suspect and not poller.store.spec.isolated
        for exit in claimed.discarded.values():
            # A key that is free this soon may be that of a process which has just handed over.
            if isinstance(exit, Deferred) and exit.due_at <= clock.after(round(LAST_LEASE * 1000)):
                self._keys_free_at = max(self._keys_free_at, exit.due_at + TAKEOVER_CHECK_MS)
        if claimed.unwanted:
            jobs = [unwanted_job(poller, claimed, asked_at)]
            self._completer.jobs.add(jobs)
            self._completer.give_back(jobs)

    def _start(self, poller: QueuePoller, jobs: list[Job]) -> None:
        with_followers = jobs + [follower for job in jobs if job.lane for follower in job.lane]
        self._completer.jobs.add(with_followers)  # from here on, their leases are renewed
        self._completer.lanes.open(jobs)
        self.claimed_from.add(poller.store.queue.name)
        if self.allowance is not None:
            self.allowance -= sum(len(job.leases) for job in with_followers)
        self._watchdog.before_start(poller.store.spec)
        if self.is_stopping:
            self._completer.give_back(jobs)
        else:
            poller.pool.submit(jobs)

    def _plan_next_look(self, poller: QueuePoller, claimed: Claimed, is_full: bool) -> bool:
        """Set when to look at the queue after this claim. Return False if it has nothing to run."""
        longest = self._wakeup.poll_interval(poller)
        was_second_look, poller.is_second_look = poller.is_second_look, False
        has_just_written = abs(clock.now_ms() - poller.takeover.wrote_at) < TAKEOVER_CHECK_MS
        if is_full or claimed.discarded or claimed.met_suspect or claimed.has_changed:
            poller.look_again()  # there may be more
        elif claimed.leases:
            # That was all, and a look right now would only keep the GIL from the handlers.
            poller.look_again()
            poller.rest(longest)
        elif not (was_second_look or has_just_written or claimed.was_locked_out):
            # The peek saw something that the claim did not take. It may be a lapsed lease, which
            # is ours to take once a write has worked (see takeover.py).
            with poller.takeover.attempt():
                poller.store.table.write_nothing()
            poller.takeover.wrote()
            poller.is_second_look = True
        else:
            reopens = limits.next_expiry(poller.store) if claimed.was_limited else None
            poller.rest(longest, [reopens] if reopens else [])
            return claimed.was_limited
        return True


def _awaits_takeover(poller: QueuePoller) -> bool:
    """Whether a lapsed lease is being left to its holder for now."""
    rows = poller.store.rows.filter(poller.executor.handler.where or Q())
    lapsed = rows.filter(scheduledAt__lte=clock.now_ms(), lockUuid__isnull=False)
    return poller.takeover.is_in_grace and lapsed.exists()


def _back_off(pollers: list[QueuePoller], backoff: ErrorBackoff, error: Exception) -> None:
    backoff.failed(error)
    for poller in pollers:
        poller.look_at = backoff.retry_at


def _stale_at(pool: Pool[Job]) -> float:
    """Return when the job that has waited longest for a thread is to be given back."""
    try:
        return pool.waiting[0].stale_at
    except IndexError:  # a test for emptiness would race with the pool's threads
        return math.inf
