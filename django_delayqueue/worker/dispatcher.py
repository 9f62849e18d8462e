"""Claiming: which lane's turn it is, and how much it takes."""

import math
import time
from collections.abc import Callable, Sequence
from operator import attrgetter

from .. import clock, conf
from ..grouping import grouped
from ..operations import claiming, permits
from ..operations.claim import Claim
from ..operations.store import Place
from .jobs import Job
from .lanes import Lane
from .outage import Outage
from .pool import Pool
from .settler import Settler
from .ticking import DowntimeCheck
from .wakeup import Wakeup
from .watchdog import Watchdog

TAKEOVER_CHECK_MS = 100


class Dispatcher:
    def __init__(
        self,
        lanes: Sequence[Lane],
        owner: str,
        settler: Settler,
        wakeup: Wakeup,
        watchdog: Watchdog,
        announce: Callable[[list[Claim]], None],
        allowance: int | None,
    ) -> None:
        self.lanes = lanes
        self.pools = list({lane.pool: None for lane in lanes})
        self.allowance = allowance
        """How many more messages this process may claim."""
        self._downtime = DowntimeCheck([lane.store for lane in lanes])
        self._owner = owner
        self._settler = settler
        self._wakeup = wakeup
        self._announce = announce
        self._watchdog = watchdog
        self.is_stopping = False
        for first, *others in grouped(lanes, lambda lane: lane.store.place).values():
            for lane in others:
                lane.table_outage, lane.takeover = first.table_outage, first.takeover
        self._is_isolating = False
        """Nothing more is claimed until all has ended, so that a suspect runs alone."""

    def dispatch(self, *, everywhere: bool = False) -> bool:
        """Give each lane that is worth a look one turn. False if none had anything to offer.

        A table that cannot be read, or a lane whose claim fails, holds up no other.
        """
        self._give_back_stale()
        if not self._may_claim():
            return True
        due: list[Lane] = []
        found = False
        for lanes in self._worth_a_look(everywhere).values():
            try:
                with lanes[0].takeover.attempt():
                    due += self._survey(lanes, everywhere)
                lanes[0].table_outage.ended()
            except Exception as error:
                found = _put_off(lanes, lanes[0].table_outage, error)
        due.sort(key=attrgetter("turn"))
        for position, lane in enumerate(due):
            rivals = sum(other.pool is lane.pool for other in due[position:])
            if self._may_claim() and lane.pool.is_hungry:
                try:
                    found |= self._take_turn(lane, rivals)
                    lane.outage.ended()
                except Exception as error:
                    found = _put_off([lane], lane.outage, error)
        return found

    def sleep_time(self) -> float:
        """How long nothing is left to do, unless somebody rings."""
        wake_at = math.inf
        for pool in self.pools:
            pool.awaited = True  # before the test, or a thread that finishes now would not ring
            pool.awaited = not pool.is_hungry
            wake_at = min(wake_at, _stale_at(pool))
        if self._may_claim():
            hungry = [pool for pool in self.pools if not pool.awaited]
            looks = [
                0 if lane.woken else lane.look_at for lane in self.lanes if lane.pool in hungry
            ]
            wake_at = min([wake_at, *looks])
        return wake_at - time.monotonic()

    def _may_claim(self) -> bool:
        held = len(self._settler.leases)
        self._is_isolating &= held > 0
        most = 3 * conf.options().MAX_BATCH_SIZE + sum(pool.width for pool in self.pools)
        return not (self._is_isolating or self.is_stopping) and held < most and self.allowance != 0

    def _give_back_stale(self) -> None:
        for pool in self.pools:
            if _stale_at(pool) <= time.monotonic():
                for job in pool.take_back():
                    self._settler.finish(job.give_back())

    def _worth_a_look(self, everywhere: bool) -> dict[Place, list[Lane]]:
        """The lanes whose time has come, by table."""
        now = time.monotonic()
        tables: dict[Place, list[Lane]] = {}
        for lane in self.lanes:
            if (everywhere or lane.woken or lane.look_at <= now) and lane.pool.is_hungry:
                if lane.woken:
                    lane.woken = False
                    lane.look_again()
                tables.setdefault(lane.store.place, []).append(lane)
        return tables

    def _survey(self, lanes: list[Lane], afresh: bool) -> list[Lane]:
        """Which of one table's lanes are due. It takes at most one query."""
        began = time.monotonic()
        due = [] if afresh else [lane for lane in lanes if lane.may_resume(began)]
        if unknown := [lane for lane in lanes if lane not in due]:
            survey = lanes[0].store.dialect.scout.survey([lane.store.kind for lane in unknown])
            took = time.monotonic() - began
            for lane in unknown:
                paused = lane.store.queue.name in survey.paused
                lane.surveyed([] if paused else survey.heads[lane.store.kind], took)
                if lane.is_due():
                    due.append(lane)
                else:
                    lane.locked_out_since = None
                    lane.rest(self._wakeup.poll_interval(lane))
        return due

    def _take_turn(self, lane: Lane, rivals: int) -> bool:
        pool, ahead = lane.pool, lane.jobs_ahead()
        if not ahead and pool.idle <= 0:
            pool.low_water = 0  # it keeps its turn, and quicker lanes wait with it for a thread
            return True
        if self._settler.is_behind(lane):
            lane.rest(conf.options().POLL_INTERVAL)  # or it would take over its own running work
            return True
        limit = (ahead or math.ceil(pool.idle / rivals)) * lane.job_size
        limit = 1 if lane.expects_suspect else min(limit, self.allowance or limit)
        with lane.takeover.attempt():
            self._downtime.before_claim(lane.store, lane.heads)
        asked_at = time.monotonic()
        with lane.takeover.attempt():
            claimed = claiming.claim(
                lane.store,
                lane.heads,
                limit,
                lease_ms=lane.lease_ms,
                owner=self._owner,
                where=lane.runner.handler.where,
                wait=False,
                alone=not self._settler.leases,
                lapsed_before=lane.takeover.lapsed_before(lane.lease_ms),
            )
        if claimed.claims or claimed.discarded:
            lane.takeover.wrote()
        locked_out_since = lane.locked_out_since or asked_at
        lane.locked_out_since = locked_out_since if claimed.was_locked_out else None
        lane.claimed(claimed.claims, is_streaming=bool(ahead) and len(claimed.claims) == limit)
        if claimed.discarded:
            self._announce(claimed.discarded)
        lane.expects_suspect = self._is_isolating = claimed.met_suspect
        if claimed.claims:
            self._start(lane, claimed.claims, asked_at, ahead=bool(ahead))
        if claimed.claims or not claimed.met_suspect:  # one that waits to be alone keeps its turn
            lane.turn = asked_at
        return self._plan_next_look(lane, claimed, limit)

    def _plan_next_look(self, lane: Lane, claimed: claiming.Claimed, limit: int) -> bool:
        """False if the lane has nothing due."""
        longest = self._wakeup.poll_interval(lane)
        if claimed.discarded or claimed.met_suspect or len(claimed.claims) == limit:
            lane.look_again()
        elif claimed.claims:
            # That was all, and a look right now would only keep the GIL from the handlers.
            lane.look_again()
            lane.rest(longest)
        elif abs(clock.now_ms() - lane.takeover.wrote_at) > TAKEOVER_CHECK_MS:
            # What is due may be a lapsed lease, which is ours to take once a write has worked.
            with lane.takeover.attempt():
                lane.store.table.write_nothing()
            lane.takeover.wrote()
        else:
            reopens = permits.next_expiry(lane.store) if claimed.was_limited else None
            lane.rest(longest, [reopens] if reopens else [])
            return claimed.was_limited or lane.takeover.is_in_grace
        return True

    def _start(self, lane: Lane, claims: list[Claim], asked_at: float, *, ahead: bool) -> None:
        jobs = lane.jobs_of(claims, asked_at)
        self._settler.leases.add(jobs)
        if self.allowance is not None:
            self.allowance -= len(claims)
        lane.pool.low_water = len(jobs) if ahead else 0
        self._watchdog.before_start(lane.store.queue)
        if self.is_stopping:
            for job in jobs:
                self._settler.finish(job.give_back())
        else:
            lane.pool.submit(jobs)


def _put_off(lanes: list[Lane], outage: Outage, error: Exception) -> bool:
    """Returns True, since they may have something due."""
    outage.failed(error)
    for lane in lanes:
        lane.look_at = outage.retry_at
    return True


def _stale_at(pool: Pool[Job]) -> float:
    try:
        return pool.waiting[0].stale_at
    except IndexError:
        return math.inf
