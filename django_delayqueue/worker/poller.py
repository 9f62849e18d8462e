"""What the dispatcher knows of each queue: when to look at it next, and how much to take.

A *peek* reads when the first message of each priority is due, and locks nothing. A *job* is what
one thread takes at a time: a message, or a batch handler's list. Times called `..._at` are in
seconds of `time.monotonic()`, except for due times, which are in milliseconds of the queue's clock.
"""

import math
import sys
import time
from collections.abc import Sequence
from functools import partial
from heapq import heappop, heappush
from typing import TYPE_CHECKING

from ..core import clock, conf, tokens
from ..core.registry import Handler
from ..core.spec import QueueSpec
from ..core.utils import grouped
from ..db import NextDue
from ..db.columns import Controls
from ..db.store import Store
from ..groups.claiming import has_permits
from ..lifecycle import limits
from ..lifecycle.claim import NO_LANES, Claimed, LaneSize, Look
from .exactly_once import KeepAlive, executor_for
from .log import ErrorBackoff
from .run import RecentPauses
from .takeover import Takeover
from .threads import QUICK, Pool

if TYPE_CHECKING:
    from .jobs import Job

# One claim takes this many seconds of work for the pool, or else one job for each idle thread.
TURN = 0.05
# Claiming ahead grows by this factor, because a few quick messages say little about the next.
GROWTH = 64
# A lane holds this many seconds of work.
LANE = 0.1
# Lanes begin once this many jobs have run with none given back, and each further job allows for
# this many followers. So a queue whose lanes keep ending early claims little in vain.
LANE_TRIAL, LANE_GROWTH = 3, 8
# About what the worker spends on a message outside its handler, in seconds.
OVERHEAD = 0.00003
# A queue that has run empty rests for this many seconds, and then twice as long each time.
FIRST_PAUSE = 0.002
# A peek takes longer than this when an old snapshot keeps dead rows from vacuum.
SLOW_PEEK = 0.02
# After a slow peek, claims go on without another for this many times as long as it took.
RESUME_FACTOR = 4
# A claim says nothing of whether a lock is still there this many seconds later.
LOCK_MEMORY = 3.0
# A round looks at this many of the queues in line. The pool is usually full before the last.
FRONT = 16


class QueuePoller:
    """One queue in one worker: its executor, its pool, and what the last peek and claim found."""

    def __init__(self, store: Store, pool: "Pool[Job]", keepalive: KeepAlive) -> None:
        spec, name = store.spec, store.queue.name
        self.store, self.pool = store, pool
        self.executor = executor_for(store, partial(keepalive.transaction, store))
        self.job_size = self.executor.handler.batch or 1
        self.lease_ms = spec.worker_lease_ms
        self.pace = Pace(spec, pool, self.job_size)

        # What limits it
        self.most_threads = None if pool.shares_a_thread else spec.threads
        self._starts_at_once = self.most_threads is not None
        """Whether each message has to start as soon as it is claimed."""
        self._keep_to(store)
        self.pauses: RecentPauses = {}
        """`share_tables` shares them among the kinds of a name."""
        self._has_own_places = False
        """Whether a claim has met a group with a `concurrency` of its own."""
        self.is_urgent = True
        """Whether the next claim waits for an ack."""

        # When to look at it
        self.look_at = 0.0
        self._pause = FIRST_PAUSE
        self.woken: set[QueuePoller] = set()
        """Where `wake` leaves it. `Turns` shares one set among the queues of a pool."""

        # What the last peek found
        self.next_due: list[NextDue] = []
        """For each priority, the due time from which the next claim reads."""
        self._peeked_at = self._peek_took = 0.0
        self.informed_at = 0.0
        """Its claims know of every pause that had committed by then."""

        # What the last claim found
        self.claimed_at = 0.0
        """The queue that has waited longest for a claim goes first."""
        self.was_limited = False
        """Whether `concurrency` or `rate` kept messages back."""
        self.expects_suspect = False
        """Whether a suspect was first in line: a message that may be what crashes its workers."""
        self.is_second_look = False
        """Whether it found nothing, so that the next claim is for leases that have lapsed."""
        self._is_in_full_flow = False
        """Whether it claimed ahead, and got all that it asked for."""
        self._locked_out_since = self._locked_out_at = -math.inf

        # What is failing. `share_tables` shares the last three among the queues that they concern.
        self.claim_errors = ErrorBackoff(f"claim messages of {name!r}")
        self.ack_errors = ErrorBackoff(f"store the acks of {name!r}")
        self.renewal_errors = ErrorBackoff(f"renew the leases of {name!r}")
        self.table_errors = ErrorBackoff(f"claim messages from {store.location}")
        self.database_errors = ErrorBackoff(f"store acks and renew leases in {store.using!r}")
        self.takeover = Takeover()

    def _keep_to(self, in_force: Store) -> None:
        self.in_force = in_force
        """The store to claim from, whose options have the limits that were set at run time."""
        spec = self.pace.spec = in_force.spec
        self.is_limited = spec.is_limited or self._starts_at_once or spec.ahead_ms is not None
        gains = _gains_from_lanes(spec, self.executor.handler, self.most_threads)
        self._has_lanes = gains and self.pool.takes_lanes

    # When to look

    def is_due(self) -> bool:
        """Whether a message is due now, going by the last peek."""
        now = clock.now_ms()
        return any(front.due_at <= now for front in self.next_due)

    def wake(self) -> None:
        """End its rest, because something may be due. Any thread may call this."""
        self.woken.add(self)

    def look_again(self) -> None:
        """Have it looked at in the next round, and let its pauses start short again."""
        self.look_at, self._pause = 0.0, FIRST_PAUSE

    def rest(self, longest: float, also_at: Sequence[int] = ()) -> None:
        """Put off the next look for a pause that doubles each time, up to `longest` seconds.

        The rest ends sooner if a message falls due, or at one of the due times in `also_at`.
        """
        now, now_ms = time.monotonic(), clock.now_ms()
        pause = min(self._pause, longest)
        self._pause = pause * 2
        # Rounded to a multiple of the pause, so that idle queues look together, in one query.
        self.look_at = (now // pause + 1) * pause
        for due_at in (*[front.due_at for front in self.next_due], *also_at):
            if due_at > now_ms:
                self.look_at = min(self.look_at, now + (due_at - now_ms) / 1000)

    # Peeks

    def note_peek(self, look: Look, began: float, took: float) -> None:
        self.next_due, self._peeked_at, self._peek_took = look.fronts, time.monotonic(), took
        self.informed_at = began
        self._has_own_places &= has_permits(look.fronts)
        if look.store.spec is not self.in_force.spec:
            self._keep_to(look.store)

    def is_as_peeked(self, controls: Controls, read_at: float) -> bool:
        """Whether the queue is still unpaused and has the same limits, and so needs no peek."""
        self.informed_at = read_at
        in_force = limits.under(self.store, controls)
        return not controls.is_paused and in_force.spec is self.in_force.spec

    def may_skip_peek(self, now: float) -> bool:
        """Whether the next claim may simply go on from where the last one ended.

        That saves a query, but misses for a moment any message that has turned up further ahead.
        """
        if self.store.spec.groups or not self.is_due():
            return False
        if self.has_slow_peeks:
            return now < self._peeked_at + RESUME_FACTOR * self._peek_took
        return self._is_in_full_flow and now < self._peeked_at + 2 * TURN

    @property
    def has_slow_peeks(self) -> bool:
        return self._peek_took >= SLOW_PEEK

    # Claims

    def jobs_ahead(self) -> int:
        """Return how many jobs to claim whether or not threads are free for them, or 0 for none."""
        jobs = self.pace.jobs_ahead()
        return 0 if self._starts_at_once or self.expects_suspect else jobs

    def lane_size(self) -> LaneSize:
        """Return how many messages may share each place. Call it after `jobs_ahead`."""
        has_lanes = self._has_lanes and not (self.expects_suspect or self._has_own_places)
        return self.pace.lane_size() if has_lanes else NO_LANES

    def note_claim(self, claimed: Claimed, *, is_in_full_flow: bool) -> None:
        """Remember what a claim found, and move `next_due` past the messages that it took."""
        self.pace.note_claim(claimed)
        if claimed.leases or claimed.discarded:
            self.takeover.wrote()
        self.was_limited = claimed.was_limited and self.executor.handler.where is None
        self.expects_suspect, self._is_in_full_flow = claimed.met_suspect, is_in_full_flow
        self._has_own_places |= any(tokens.has_group_place(x.token) for x in claimed.leases[:1])
        self.is_urgent = bool(claimed.followers) or self._waits_for_acks()
        now = time.monotonic()
        if now > self._locked_out_at + LOCK_MEMORY:
            self._locked_out_since = now
        self._locked_out_at = now if claimed.was_locked_out else -math.inf
        # A group's turn may go to a row from anywhere in its line, which marks no progress.
        in_order = [] if self.store.spec.groups else claimed.leases
        reached = {lease.row.priority: lease.row.scheduledAt for lease in in_order}
        self.next_due = [
            NextDue(priority, reached.get(priority, due_at)) for priority, due_at in self.next_due
        ]

    @property
    def locked_out_for(self) -> float:
        """For how many seconds every claim has found the queue's limits locked by another."""
        is_recent = time.monotonic() < self._locked_out_at + LOCK_MEMORY
        return self._locked_out_at - self._locked_out_since if is_recent else 0

    def _waits_for_acks(self) -> bool:
        spec = self.in_force.spec
        lacks_places = spec.concurrency is not None and not self._is_in_full_flow
        has_group_places = self._has_own_places or bool(spec.groups and spec.groups.has_places)
        return self._starts_at_once or self.expects_suspect or lacks_places or has_group_places


def _gains_from_lanes(spec: QueueSpec, handler: Handler, most_threads: int | None) -> bool:
    """Whether messages are taken one for each place, and may start whenever a place is free."""
    is_paced = spec.rate is not None or (spec.groups is not None and spec.groups.is_paced)
    takes_any_one = handler.batch is None and handler.where is None
    return (spec.has_places or most_threads is not None) and takes_any_one and not is_paced


def share_tables(pollers: Sequence[QueuePoller]) -> None:
    """Let the queues of one table, or of one database, notice its trouble and back off together."""
    for first, *others in grouped(pollers, lambda poller: poller.store.location).values():
        for poller in others:
            poller.table_errors, poller.takeover = first.table_errors, first.takeover
    for first, *others in grouped(pollers, lambda poller: poller.store.using).values():
        for poller in others:
            poller.database_errors = first.database_errors
    for first, *others in grouped(pollers, lambda p: (p.store.using, p.store.queue.name)).values():
        for poller in others:
            poller.pauses = first.pauses


class Pace:
    """Measures how long a queue's jobs take, and from that how many to claim ahead.

    One claim for each free thread would cost a quick handler far more than its own work. But slow
    jobs that waited here for a thread would be kept from other workers that are idle.
    """

    def __init__(self, spec: QueueSpec, pool: "Pool[Job]", job_size: int) -> None:
        self.spec, self._pool, self._job_size = spec, pool, job_size
        self.run_times: list[float] | None = None
        """Those that the worker's `Meter` has yet to count, if it has one."""
        self.jobs_in_a_turn = 0
        """The most that `jobs_ahead` would grow to at the present pace."""
        self._lag = 0.0
        """The seconds for each job from when a claim counts its starts until it has committed."""
        self._between_jobs = OVERHEAD
        """The seconds that a lane spends between two handlers."""
        self.forget()

    def forget(self) -> None:
        """Take the jobs to be slow again, until some more have run."""
        self._seconds_per_job, self._last_claimed = math.inf, 0
        self._busy, self._runs, self._streak = 0.0, 0, 0

    def ran(self, seconds: float) -> None:
        """Note how long a job took. The handlers' threads call this."""
        self._busy += seconds
        self._runs += 1
        if self.run_times is not None:
            self.run_times.append(seconds)

    def waited(self, seconds: float) -> None:
        """Note how long a lane of an ordered group waited for an ack."""
        self._between_jobs += (min(seconds, LANE / 4) - self._between_jobs) / 8

    def note_claim(self, claimed: Claimed) -> None:
        jobs = math.ceil(len(claimed.leases) / self._job_size)
        self._last_claimed = jobs or self._last_claimed
        if jobs and claimed.counted_at is not None:
            self._lag = max(clock.now_ms() - claimed.counted_at, 0) / 1000 / jobs

    def jobs_ahead(self) -> int:
        """Return how many jobs fill a `TURN`, or 0 if that is no more than one for each thread."""
        busy, runs = self._busy, self._runs
        if runs:
            self._seconds_per_job, self._busy, self._runs = max(busy / runs, 1e-6), 0.0, 0
            self._streak += runs
        width = self._pool.width
        jobs = min(int(width * TURN / self._seconds_per_job), self._most_within_limits())
        if jobs <= width:
            return 0
        # An ordered or debounced group's run may be short, so its claim keeps to the maximum.
        size = 1 if self.spec.groups and self.spec.groups.is_serial else self._job_size
        self.jobs_in_a_turn = min(jobs, max(conf.options().MAX_BATCH_SIZE // size, 1))
        return min(self.jobs_in_a_turn, GROWTH * max(self._last_claimed, width))

    def lane_size(self) -> LaneSize:
        seconds, proven = self._seconds_per_job, LANE_GROWTH * (self._streak - LANE_TRIAL)
        each = min(int(LANE / (seconds + self._between_jobs)), proven)
        total = min(int(self._pool.width * LANE / seconds), conf.options().MAX_BATCH_SIZE)
        return LaneSize(each, total)

    def _most_within_limits(self) -> int:
        most = sys.maxsize
        if (concurrency := self.spec.concurrency) is not None:
            # A message holds a place while it waits for a thread. Half are left for other workers.
            most = concurrency // 2 // self._job_size
        if (ahead_ms := self.spec.ahead_ms) is not None:
            # A start that is not used in time is lost, so take only what is sure to be.
            threads = 1 if self._seconds_per_job < QUICK else self._pool.width
            by_pace = self._seconds_per_job / threads + OVERHEAD * self._job_size
            rate = self.spec.rate_limit
            by_rate = rate.period_ms / 1000 / rate.starts * self._job_size if rate else 0
            most = min(most, int(ahead_ms / 1000 / (3 * max(by_pace, by_rate) + 2 * self._lag)))
        return most


class Turns:
    """Picks which of a pool's queues to look at next, at a cost that does not grow with them.

    A queue is either in line, because it may have something due, or resting until its `look_at`.
    """

    def __init__(self, pollers: Sequence[QueuePoller]) -> None:
        self._pollers = pollers
        self._numbers = {poller: number for number, poller in enumerate(pollers)}
        self._woken, self._resting = set(pollers), set(pollers)
        self._line: list[tuple[float, int]] = []
        """A heap of `claimed_at` and number, for each queue in line."""
        self._alarms: list[tuple[float, int]] = []
        """A heap of `look_at` and number, for each queue that rests."""
        for poller in pollers:
            poller.woken = self._woken

    @property
    def in_line(self) -> int:
        return len(self._line)

    @property
    def look_at(self) -> float:
        """When `take` will next have a queue to give."""
        return 0.0 if self._line or self._woken else self._first_alarm()

    def take(self, *, everywhere: bool) -> list[QueuePoller]:
        """Take out the front of the line and the queues whose rest is over, or else all of them.

        Each has to be put back.
        """
        now, rested = time.monotonic(), set(self._resting if everywhere else ())
        while self._first_alarm() <= now:
            rested.add(self._pollers[heappop(self._alarms)[1]])
        for _ in range(len(self._woken)):  # other threads may be adding to it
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
            heappush(self._line, (poller.claimed_at, self._numbers[poller]))
        else:
            self._resting.add(poller)
            heappush(self._alarms, (poller.look_at, self._numbers[poller]))

    def is_next(self, taken: QueuePoller) -> bool:
        """Whether no queue that is still in line has waited longer than this one."""
        return not self._line or taken.claimed_at <= self._line[0][0]

    def _first_alarm(self) -> float:
        while self._alarms:
            look_at, number = self._alarms[0]
            if look_at == self._pollers[number].look_at:
                return look_at
            heappop(self._alarms)  # its queue was woken early
        return math.inf
