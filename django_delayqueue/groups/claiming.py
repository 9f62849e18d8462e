"""A claim on a queue with groups: rounds of due rows, until it has enough or none are left."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest

from ..control import earlier_runs
from ..core import clock, tokens
from ..core.utils import grouped
from ..core.validation import Rate
from ..db import ClaimQuery, NextDue, PerRow
from ..db.base.table import Changes
from ..db.columns import ClaimedRow
from ..db.store import Store
from ..lifecycle import blocking
from ..lifecycle.lease import Lease
from . import line, permits
from .options import Groups
from .permits import Permit
from .turns import DebouncedRound, Demand, OrderedRound, Round

EXPIRY = 2**15 - 1
"""The priority under which the next expiry of a permit is listed among a queue's due times."""

# A round reads this many rows more than it can take, or else, to find a backlog, this many in all.
LOOK_AHEAD, WIDE = 20, 4000
# Blocking a backlog goes on for this many seconds in one claim.
PATIENCE = 0.25
# A wide round that finds no backlog is not repeated for this many times as long as it took.
WIDE_PAUSE_FACTOR = 50

_next_wide_round: dict[tuple[str, str], float] = {}


def with_expiry(store: Store, fronts: list[NextDue]) -> list[NextDue]:
    """Add the next expiry of a permit to a queue's due times.

    Blocked rows are never due, so a consumer also has to come when a permit expires.
    """
    first = None if store.spec.groups is None else permits.next_expiry(store)
    return fronts if first is None else [NextDue(EXPIRY, first), *fronts]


def has_permits(fronts: Sequence[NextDue]) -> bool:
    """Whether `with_expiry` found any."""
    return bool(fronts) and fronts[0].priority == EXPIRY


def awaits_limits(store: Store) -> bool:
    """Whether some blocked messages only wait for a group's `rate` or `concurrency`, or a lock."""
    if store.spec.groups is None:
        return False
    limits = permits.of_queue(store).filter(expiresAt__lt=permits.NEVER)
    # A far timer is a debounce. A near one stands in for an unblocking that met a locked row.
    soon = clock.after(permits.LOCKED_RETRY_MS)
    limits = limits.exclude(holder__startswith=permits.TIMER, expiresAt__gt=soon)
    counted = limits.values_list("group", flat=True)
    held = permits.of_groups(store, set(counted[: permits.MOST_EXPIRED]))
    lines = line.read(store, [group for group in held if not permits.paused_until(held[group])], 2)
    return any(map(line.is_blocked, chain.from_iterable(lines.values())))


class GroupClaim:
    """Plays rounds until the demand is met, and stamps the rows that win them.

    The caller holds the queue's lock, so no other claim runs beside this one.
    """

    def __init__(self, store: Store, options: Groups, demand: Demand, stamp: Changes) -> None:
        self.store, self.options, self.demand, self.stamp = store, options, demand, stamp
        self.rows: list[ClaimedRow] = []
        self.has_changed = False
        """Whether rows were blocked or unblocked, so that another claim may find more."""
        self.overridden: dict[str, Groups] = {}
        """The options of those of the rows' groups that have limits of their own."""
        self._permits: permits.Permits = {}
        self._ends = time.monotonic() + PATIENCE
        self._round: type[Round] = Round
        if options.is_serial:
            self._round = OrderedRound if options.ordered else DebouncedRound

    def take(self, fronts: Sequence[NextDue], query: ClaimQuery) -> None:
        """Fill `rows`. Each round fills in the priority, the times and the limit of `query`."""
        store = self.store
        if any(f.priority == EXPIRY and f.due_at <= clock.now_ms() for f in fronts):
            expired = permits.expire(store, query.lapsed_before)
            earlier_runs.recount_in_groups(store, expired)
            line.advance(store, set(expired.values()))
            self.has_changed = len(expired) > 0
            fronts = store.dialect.due_index.peek([store.kind]).next_due[store.kind]
        for priority, due_at in fronts:
            if self.demand and priority != EXPIRY and due_at <= clock.now_ms():
                self._take_priority(query._replace(priority=priority, since=due_at))
            if self.demand and query.where is not None and not self.options.is_serial:
                # Its group's one due row may not match, and so would hide a blocked row that does.
                blocked = query._replace(priority=priority, since=clock.BLOCKED, now=clock.BLOCKED)
                where, limit = query.where & blocking.BY_ITS_GROUP, self._wanted() + LOOK_AHEAD
                self._play(blocked._replace(where=where, limit=limit), query.payloads)
        if not self.options.has_places and any(o.has_places for o in self.overridden.values()):
            # An ack goes by the token, which they all share, so they all need places.
            self.stamp = {**self.stamp, "lockUuid": tokens.with_group_place(self.token)}
            store.table.update(store.kind, line.refs(self.rows), {"lockUuid": self.token})
            self._give_places(self.rows)

    @property
    def token(self) -> str:
        return str(self.stamp["lockUuid"])

    @property
    def own_rates(self) -> dict[str, Rate]:
        """The rates of those of the rows' groups that have overrides."""
        return {group: o.rate_limit for group, o in self.overridden.items() if o.rate_limit}

    def count_starts(self, delivered: Sequence[Lease], start_by: int) -> None:
        """Count the messages that are delivered against their groups' `rate`."""
        rates = self.own_rates
        if (declared := self.options.rate_limit) is not None:
            rates = dict.fromkeys(self.demand.starts, declared) | rates
        if not rates:
            return
        counted = [lease for lease in delivered if lease.group in rates]
        if self.options.debounce is not None:  # a whole run is one start
            counted = [run[0] for run in grouped(counted, line.group_of).values()]
        ends = {group: rate.counts_until(start_by) for group, rate in rates.items()}
        for lease in counted:
            lease.counts_until = ends[line.group_of(lease)]
        starts = Counter(map(line.group_of, counted))
        by_end = {(group, ends[group]): count for group, count in starts.items()}
        permits.count_starts(self.store, by_end, self._permits)
        # Rows may have been blocked behind a start that has not come about.
        unused = [group for group in self.demand.starts - starts if group in rates]
        permits.look_again(self.store, dict.fromkeys(unused, 0))

    def _wanted(self) -> int:
        return max(min(self.demand.slots, self.demand.messages, self.demand.most), 0)

    def _take_priority(self, query: ClaimQuery) -> None:
        """Play rounds at one priority. A wide one blocks a backlog that hides other groups."""
        key, is_wide = (self.store.using, self.store.kind), False
        while True:
            began, size = time.monotonic(), self._wanted() + LOOK_AHEAD
            asked = query._replace(now=clock.now_ms(), limit=size)
            if is_wide:
                asked = asked._replace(limit=max(size, WIDE), payloads=False)
            played = self._play(asked, query.payloads)
            now, is_full = time.monotonic(), len(played.due) == asked.limit
            has_backlog = is_full and 2 * played.blocked_count > asked.limit
            if is_wide and not has_backlog:
                _next_wide_round[key] = now + WIDE_PAUSE_FACTOR * (now - began)
            self.has_changed |= played.blocked_count > 0
            is_wide = has_backlog or (is_full and now >= _next_wide_round.get(key, 0))
            has_moved = played.blocked_count or played.runs
            has_more = has_moved and (is_full or played.to_unblock)
            if now > self._ends or not (is_wide or (self.demand and has_more)):
                return

    def _play(self, query: ClaimQuery, payloads: bool) -> Round:
        played = self._round(self.store, self.options, query, self.demand)
        if played.due:
            played.play()
        if played.runs:
            is_whole = query.payloads == payloads and query.since != clock.BLOCKED
            self._start(played, played.due if is_whole else {}, payloads)
        return played

    def _start(self, played: Round, loaded: Mapping[int, ClaimedRow], payloads: bool) -> None:
        """Stamp a round's runs and take their permits. Rows that are not `loaded` are read."""
        store, claimer, now = self.store, self.store.dialect.claimer, clock.now_ms()
        runs = played.runs
        # Handlers get them in this order, so that groups take turns within a claim too.
        turns = runs if self.options.is_serial else zip_longest(*runs)
        rows = [row for row in chain.from_iterable(turns) if row is not None]
        missing = line.refs([row for row in rows if row.id not in loaded])
        columns = claimer.claimed_columns(stamped=False, payloads=payloads)
        # A row that is given back becomes due at this time again.
        read = {
            row.id: row._replace(scheduledAt=min(row.scheduledAt, now))
            for row in map(ClaimedRow._make, store.table.select(store.kind, missing, columns))
        }
        self.rows += [read.get(row.id) or loaded[row.id] for row in rows]
        started = PerRow()
        for run in runs:
            for index, row in enumerate(run):
                started[row.id] = played.position_when_started(row, index) if row.group else 0
        claimer.stamp(store.kind, line.refs(rows), {**self.stamp, "groupPosition": started})
        self._permits |= played.permits
        groups = [row.group for row in rows if row.group is not None]
        self.demand.starts.update(groups if self.options.debounce is None else set(groups))
        for group in played.permits.keys() & set(groups):
            if (own := permits.in_force(self.options, played.permits[group])) is not self.options:
                self.overridden[group] = own
        if self.options.has_places:
            self._give_places(rows)

    def _give_places(self, rows: Sequence[line.Row]) -> None:
        token, until = self.token, self.stamp["scheduledAt"]
        places = {permits.place_of(token, row.id): row.group for row in rows if row.group}
        permits.add(self.store, [Permit(place, group, 1, until) for place, group in places.items()])
