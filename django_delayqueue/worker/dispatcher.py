"""Claiming: which lane's turn it is, and how much it takes."""

import math
import time
from collections.abc import Callable, Sequence
from operator import attrgetter

from .. import conf
from ..operations import claiming, permits
from ..operations.claim import Claim
from .jobs import Job
from .lanes import Lane
from .pool import Pool
from .settler import Settler
from .ticking import Gate
from .wakeup import Wakeup


class Dispatcher:
    def __init__(
        self,
        lanes: Sequence[Lane],
        owner: str,
        settler: Settler,
        wakeup: Wakeup,
        announce: Callable[[list[Claim]], None],
        allowance: int | None,
    ) -> None:
        self.lanes = lanes
        self.pools = list({lane.pool: None for lane in lanes})
        self.allowance = allowance
        """How many more messages this process may claim."""
        self._gate = Gate([lane.store for lane in lanes])
        self._owner = owner
        self._settler = settler
        self._wakeup = wakeup
        self._announce = announce
        self._clearing_the_room = False

    def dispatch(self, *, everywhere: bool = False) -> bool:
        """Give each lane that is worth a look one turn. False if none had anything to offer."""
        self._give_back_stale()
        if not self._may_claim():
            return True
        due = sorted(self._survey(everywhere), key=attrgetter("turn"))
        found = False
        for position, lane in enumerate(due):
            rivals = sum(other.pool is lane.pool for other in due[position:])
            if self._may_claim() and lane.pool.is_hungry:
                found |= self._take_turn(lane, rivals)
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
        self._clearing_the_room &= held > 0
        most = 3 * conf.options().MAX_BATCH_SIZE + sum(pool.width for pool in self.pools)
        return not self._clearing_the_room and held < most and self.allowance != 0

    def _give_back_stale(self) -> None:
        for pool in self.pools:
            if _stale_at(pool) <= time.monotonic():
                for job in pool.take_back():
                    self._settler.finish(job.give_back())

    def _survey(self, everywhere: bool) -> list[Lane]:
        """Look at the lanes whose time has come, with one query a table, and return the due."""
        now = time.monotonic()
        due: list[Lane] = []
        tables: dict[object, list[Lane]] = {}
        for lane in self.lanes:
            if (everywhere or lane.woken or lane.look_at <= now) and lane.pool.is_hungry:
                if lane.woken:
                    lane.woken = False
                    lane.look_again()
                if not everywhere and lane.may_resume(now):
                    due.append(lane)
                else:
                    tables.setdefault(lane.store[1:], []).append(lane)
        for lanes in tables.values():
            began = time.monotonic()
            survey = lanes[0].store.dialect.scout.survey([lane.store.kind for lane in lanes])
            took = time.monotonic() - began
            for lane in lanes:
                paused = lane.store.queue.name in survey.paused
                lane.surveyed([] if paused else survey.heads[lane.store.kind], took)
                if lane.is_due():
                    due.append(lane)
                else:
                    lane.rest(self._wakeup.poll_interval(lane))
        return due

    def _take_turn(self, lane: Lane, rivals: int) -> bool:
        pool, ahead = lane.pool, lane.jobs_ahead()
        if lane.expects_suspect and len(self._settler.leases):
            self._clearing_the_room = True
            return True
        if not ahead and pool.idle <= 0:
            pool.low_water = 0  # it keeps its turn, and quicker lanes wait with it for a thread
            return True
        limit = (ahead or math.ceil(pool.idle / rivals)) * lane.job_size
        limit = 1 if lane.expects_suspect else min(limit, self.allowance or limit)
        self._gate.before_claim(lane.store, lane.heads)
        asked_at = time.monotonic()
        haul = claiming.claim(
            lane.store,
            lane.heads,
            limit,
            lease_ms=lane.lease_ms,
            owner=self._owner,
            where=lane.runner.handler.where,
            wait=False,
        )
        lane.claimed(haul.claims, is_streaming=bool(ahead) and len(haul.claims) == limit)
        if haul.discarded:
            self._announce(haul.discarded)
        lane.expects_suspect = bool(haul.claims) and claiming.is_suspect(haul.claims[0])
        if haul.claims:
            self._start(lane, haul.claims, asked_at, ahead=bool(ahead))
        else:
            lane.turn = asked_at
        if haul.claims or haul.discarded:
            lane.look_again()
            return True
        reopens = permits.next_expiry(lane.store) if haul.was_limited else None
        lane.rest(self._wakeup.poll_interval(lane), [reopens] if reopens else [])
        return haul.was_limited

    def _start(self, lane: Lane, claims: list[Claim], asked_at: float, *, ahead: bool) -> None:
        jobs, has_company = lane.jobs_of(claims, asked_at), len(self._settler.leases) > 0
        self._settler.leases.add(jobs)
        self._clearing_the_room = lane.expects_suspect
        if lane.expects_suspect and has_company:
            # If it kills the process, nothing else must be in it. It keeps its turn until then.
            self._settler.finish(jobs[0].give_back())
            return
        lane.turn = asked_at
        if self.allowance is not None:
            self.allowance -= len(claims)
        lane.pool.low_water = len(jobs) if ahead else 0
        lane.pool.submit(jobs)


def _stale_at(pool: Pool[Job]) -> float:
    try:
        return pool.waiting[0].stale_at
    except IndexError:
        return math.inf
