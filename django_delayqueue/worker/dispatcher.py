"""Claiming: which queue's turn it is, and how much it takes."""

import math
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from operator import attrgetter

from django.db import OperationalError
from django.db.models import Q

from ..core import clock, conf
from ..core.utils import grouped
from ..groups.claiming import awaits_limits, with_expiry
from ..lifecycle import limits
from ..lifecycle.claim import Claimed, claim_due
from ..lifecycle.exits import Deferred, Exits
from ..lifecycle.limits import paused_names
from .completer import LAST_LEASE, Completer
from .jobs import Job, jobs_of, latest_start, unwanted_job
from .log import ErrorBackoff
from .poller import QueuePoller
from .schedules import DowntimeCheck
from .supervision.watchdog import Watchdog
from .threads import Pool
from .wakeup import Wakeup

# JOINED Which of a pool's queues to look at next, at a cost that does not grow with their
# JOINED number.

# A round looks at this many of the queues in line. The pool is usually full before the last.
FRONT = 16


class Turns:
    """A queue is either in line, because it may have something due, or resting until `look_at`."""

    def __init__(self, pollers: Sequence[QueuePoller]) -> None:
        self._pollers = pollers
        self._numbers = {poller: number for number, poller in enumerate(pollers)}
        self._woken: set[QueuePoller] = set(pollers)
        self._resting = set(pollers)
        # Both are heaps, of a time and a poller's number.
        self._line: list[tuple[float, int]] = []
        self._alarms: list[tuple[float, int]] = []
        for poller in pollers:
            poller.wake_list = self._woken

    @property
    def in_line(self) -> int:
        return len(self._line)

    @property
    def look_at(self) -> float:
        return 0.0 if self._line or self._woken else self._first_alarm()

    def take(self, *, everywhere: bool) -> list[QueuePoller]:
        """The front of the line, and those whose rest is over. Each has to be put back."""
        now, rested = time.monotonic(), set(self._resting if everywhere else ())
        while self._first_alarm() <= now:
            rested.add(self._pollers[heappop(self._alarms)[1]])
        for _ in range(len(self._woken)):
            woken = self._woken.pop()
            woken.look_again()
            rested.add(woken)
        rested &= self._resting
        self._resting -= rested
        most = len(self._line) if everywhere else min(len(self._line), FRONT)
        front = [self._pollers[heappop(self._line)[1]] for _ in range(most)]
        return front + sorted(rested, key=self._numbers.__getitem__)

    def put_back(self, poller: QueuePoller) -> None:
        if poller.look_at <= time.monotonic() and poller.is_due():
            heappush(self._line, (poller.turn, self._numbers[poller]))
        else:
            self._resting.add(poller)
            heappush(self._alarms, (poller.look_at, self._numbers[poller]))

    def is_next(self, poller: QueuePoller) -> bool:
        """For one that has been taken: whether none that is still in line has waited longer."""
        return not self._line or poller.turn <= self._line[0][0]

    def _first_alarm(self) -> float:
        while self._alarms:
            look_at, number = self._alarms[0]
            if look_at == self._pollers[number].look_at:
                return look_at
            heappop(self._alarms)  # its queue was woken early
        return math.inf


TAKEOVER_CHECK_MS = 100


class Dispatcher:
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
        if allowance is not None:  # or the same queues would use it up in every process
            for poller in pollers:
                poller.turn = -random.random()
        by_pool = grouped(pollers, attrgetter("pool"))
        self._turns: dict[Pool[Job], Turns] = {pool: Turns(by_pool[pool]) for pool in by_pool}
        self.pools = list(by_pool)
        self.allowance = allowance
        """How many more messages this process may claim."""
        self._downtime = DowntimeCheck([poller.store for poller in pollers])
        self._owner = owner
        self._completer = completer
        self._wakeup = wakeup
        self._emit = emit
        self._watchdog = watchdog
        self.is_stopping = False
        self.claimed_from: set[str] = set()
        """The names of the queues that have had jobs here."""
        self._put_off_until = 0
        """When the last message is due that only waits a moment for an earlier run of its key."""
        self._has_suspects = False
        """Nothing more is claimed until all has ended, so that suspects run by themselves."""

    def dispatch(self, *, everywhere: bool = False) -> bool:
        """Give each queue that is worth a look one turn. False if none had anything to offer.

        A table that cannot be read, or a queue whose claim fails, holds up no other.
        """
        self._give_back_stale()
        if not self._may_claim():
            return True
        hungry = [turns for pool, turns in self._turns.items() if pool.is_hungry]
        pollers = [poller for turns in hungry for poller in turns.take(everywhere=everywhere)]
        try:
            found = self._give_turns(pollers, everywhere)
        finally:
            for poller in pollers:
                self._turns[poller.pool].put_back(poller)
        if found or not everywhere:
            return found
        return clock.now_ms() <= self._put_off_until or any(map(_awaits_group_limits, self.pollers))

    def _give_turns(self, pollers: list[QueuePoller], everywhere: bool) -> bool:
        due: list[QueuePoller] = []
        found = False
        for sharing in grouped(pollers, lambda poller: poller.store.location).values():
            try:
                with sharing[0].takeover.attempt():
                    due += self._peek(sharing, everywhere)
                sharing[0].table_errors.ended()
            except Exception as error:
                found = _put_off(sharing, sharing[0].table_errors, error)
        waiting = Counter(poller.pool for poller in due)
        for poller in sorted(due, key=attrgetter("turn")):
            pool, turns = poller.pool, self._turns[poller.pool]
            if pool.is_hungry and turns.is_next(poller) and self._may_claim():
                try:
                    found |= self._take_turn(poller, rivals=waiting[pool] + turns.in_line)
                    found = found or (everywhere and _awaits_takeover(poller))
                    poller.claim_errors.ended()
                except Exception as error:
                    found = _put_off([poller], poller.claim_errors, error)
            waiting[pool] -= 1
        return found

    def sleep_time(self) -> float:
        """How long nothing is left to do, unless somebody rings."""
        wake_at = math.inf
        for pool, turns in self._turns.items():
            pool.awaited = True  # before the test, or a thread that finishes now would not ring
            pool.awaited = is_full = not pool.is_hungry
            wake_at = min(wake_at, _stale_at(pool))
            if not is_full and self._may_claim():
                wake_at = min(wake_at, turns.look_at)
        return wake_at - time.monotonic()

    def _may_claim(self) -> bool:
        leased = len(self._completer.jobs)
        self._has_suspects &= leased > 0
        most = 3 * conf.options().MAX_BATCH_SIZE + sum(pool.width for pool in self.pools)
        return (
            not (self._has_suspects or self.is_stopping) and leased < most and self.allowance != 0
        )

    def _give_back_stale(self) -> None:
        for pool in self.pools:
            if _stale_at(pool) <= time.monotonic():
                for job in pool.take_back():
                    self._completer.add(job, job.give_back())

    def _peek(self, pollers: list[QueuePoller], afresh: bool) -> list[QueuePoller]:
        """Which of one table's queues are due. It takes one query, and one for each with groups."""
        began = time.monotonic()
        due = [] if afresh else [poller for poller in pollers if poller.may_resume(began)]
        if any(poller.has_slow_peeks for poller in due):  # a pause cannot wait for the next one
            names = paused_names(pollers[0].store)
            due = [poller for poller in due if poller.store.queue.name not in names]
        resuming = set(due)
        if unknown := [poller for poller in pollers if poller not in resuming]:
            peek = pollers[0].store.dialect.due_index.peek(
                [poller.store.kind for poller in unknown]
            )
            took = time.monotonic() - began
            for poller in unknown:
                paused = poller.store.queue.name in peek.paused
                fronts = peek.next_due[poller.store.kind]
                poller.peeked([] if paused else with_expiry(poller.store, fronts), took)
                if poller.is_due():
                    due.append(poller)
                else:
                    poller.claim_errors.ended()
                    poller.rest(self._wakeup.poll_interval(poller))
        return due

    def _take_turn(self, poller: QueuePoller, rivals: int) -> bool:
        pool, ahead = poller.pool, poller.jobs_ahead()
        idle = pool.idle
        # Under a limit, messages must not use up their share while others are queued before them.
        if idle <= 0 and (poller.is_limited or not ahead):
            pool.low_water = 0  # it keeps its turn, and quicker queues wait with it for a thread
            return True
        if self._completer.is_behind(poller):
            poller.rest(conf.options().POLL_INTERVAL)  # or it would take over its own running work
            return True
        jobs = min(ahead or math.ceil(idle / rivals), self._threads_left(poller))
        if jobs <= 0:
            poller.rest(conf.options().POLL_INTERVAL)  # its next ack wakes it
            return True
        if poller.was_limited and self._waits_for_limits(poller):
            return True
        limit = jobs * poller.job_size
        if poller.expects_suspect:
            spec = poller.store.spec
            limit = min(jobs, spec.suspects_at_once(spec.suspect_lapses))
        limit = min(limit, self.allowance or limit)
        with poller.takeover.attempt():
            self._downtime.before_claim(poller.store, poller.next_due)
        asked_at, is_alone = time.monotonic(), poller.store.spec.isolated
        with poller.takeover.attempt():
            claimed = claim_due(
                poller.store,
                poller.next_due,
                limit,
                lease_ms=poller.lease_ms,
                owner=self._owner,
                by_worker=True,
                where=poller.executor.handler.where,
                batch=poller.executor.handler.batch,
                ahead=max(limit - max(idle, 0) * poller.job_size, 0),
                wait=False,
                alone=is_alone or not self._completer.jobs,
                lapsed_before=poller.takeover.lapsed_before(poller.lease_ms),
                emit=self._emit,
            )
        if claimed.leases or claimed.discarded:
            poller.takeover.wrote()
        for exit in claimed.discarded.values():
            if isinstance(exit, Deferred) and exit.due_at <= clock.after(round(LAST_LEASE * 1000)):
                self._put_off_until = max(self._put_off_until, exit.due_at + TAKEOVER_CHECK_MS)
        if claimed.unwanted:
            self._completer.jobs.add([job := unwanted_job(poller, claimed, asked_at)])
            self._completer.add(job, job.give_back())
        poller.claim_took = took = time.monotonic() - asked_at
        poller.locked_out(claimed.was_locked_out)
        poller.was_limited = claimed.was_limited and poller.executor.handler.where is None
        poller.claimed(claimed.leases, is_streaming=bool(ahead) and len(claimed.leases) == limit)
        poller.expects_suspect = claimed.met_suspect
        self._has_suspects = claimed.met_suspect and not is_alone
        started = jobs_of(poller, claimed, asked_at)
        if started:
            is_ahead = ahead and not poller.is_limited
            # With rivals, several small claims make up a turn's work, and can share one peek.
            pool.low_water = min(len(started) * rivals, poller.jobs_in_a_turn) if is_ahead else 0
            self._start(poller, started)
        if claimed.leases or not claimed.met_suspect:  # one that waits to be alone keeps its turn
            poller.turn = asked_at
        if started and asked_at + took > latest_start(poller, asked_at):
            # Its jobs are given back. If every claim is this slow, nothing runs, so say why.
            raise OperationalError(f"A claim took {took:.1f} s, which is longer than the lease.")
        return self._plan_next_look(poller, claimed, limit)

    def _waits_for_limits(self, poller: QueuePoller) -> bool:
        """One query tells, where a claim would take several and keep other workers' claims out."""
        with poller.takeover.attempt():
            until = limits.full_until(poller.store) if poller.store.spec.is_limited else None
        if until is not None:
            poller.rest(self._wakeup.poll_interval(poller), [until])
        return until is not None

    def _threads_left(self, poller: QueuePoller) -> int:
        if poller.most_threads is None:
            return sys.maxsize
        name = poller.store.queue.name  # whose kinds share the limit
        taken = self._completer.jobs.matching(
            lambda job: job.poller.pool is poller.pool and job.poller.store.queue.name == name
        )
        return poller.most_threads - len(taken)

    def _plan_next_look(self, poller: QueuePoller, claimed: Claimed, limit: int) -> bool:
        """False if the queue has nothing due."""
        longest = self._wakeup.poll_interval(poller)
        is_second_look, poller.is_second_look = poller.is_second_look, False
        has_just_written = abs(clock.now_ms() - poller.takeover.wrote_at) < TAKEOVER_CHECK_MS
        has_more = claimed.discarded or claimed.met_suspect or claimed.has_changed
        if has_more or len(claimed.leases) == limit:
            poller.look_again()
        elif claimed.leases:
            # That was all, and a look right now would only keep the GIL from the handlers.
            poller.look_again()
            poller.rest(longest)
        elif not (is_second_look or has_just_written or claimed.was_locked_out):
            # What is due may be a lapsed lease, which is ours to take once a write has worked.
            with poller.takeover.attempt():
                poller.store.table.write_nothing()
            poller.takeover.wrote()
            poller.is_second_look = True
        else:
            reopens = limits.next_expiry(poller.store) if claimed.was_limited else None
            poller.rest(longest, [reopens] if reopens else [])
            return claimed.was_limited
        return True

    def _start(self, poller: QueuePoller, jobs: list[Job]) -> None:
        self._completer.jobs.add(jobs)
        self.claimed_from.add(poller.store.queue.name)
        if self.allowance is not None:
            self.allowance -= sum(len(job.leases) for job in jobs)
        self._watchdog.before_start(poller.store.spec)
        if self.is_stopping:
            for job in jobs:
                self._completer.add(job, job.give_back())
        else:
            poller.pool.submit(jobs)


def _awaits_takeover(poller: QueuePoller) -> bool:
    """Whether a lapsed lease is being left to its holder for now."""
    rows = poller.store.rows.filter(poller.executor.handler.where or Q())
    lapsed = rows.filter(scheduledAt__lte=clock.now_ms(), lockUuid__isnull=False)
    return poller.takeover.is_in_grace and lapsed.exists()


def _awaits_group_limits(poller: QueuePoller) -> bool:
    return bool(poller.next_due) and awaits_limits(poller.store)  # a paused queue has no fronts


def _put_off(pollers: list[QueuePoller], backoff: ErrorBackoff, error: Exception) -> bool:
    """Returns True, since they may have something due."""
    backoff.failed(error)
    for poller in pollers:
        poller.look_at = backoff.retry_at
    return True


def _stale_at(pool: Pool[Job]) -> float:
    try:
        return pool.waiting[0].stale_at
    except IndexError:
        return math.inf
