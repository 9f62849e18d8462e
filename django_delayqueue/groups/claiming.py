"""A claim on a queue with groups: rounds of due rows, until it has enough or none are left."""

import time
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from itertools import chain, takewhile, zip_longest
from typing import Any

from ..core import clock
from ..db import ClaimQuery, InLine, NextDue, PerRow
from ..db.columns import ClaimedRow
from ..db.store import Store, bigint
from ..lifecycle import blocking
from . import debounce, line, permits
from .options import Groups
from .permits import Permit
from .turns import Demand, Round

# JOINED The rounds of groups that have one run at a time: ordered ones, and debounced ones.

# A debounced group's line is first read this far, along with the others'. Most are shorter.
SHORT_LINE = 20


class OrderedRound(Round):
    _fronts: dict[str, InLine]

    def _look_at_groups(self) -> None:
        if not self.demand:  # no turn is given, so it does not matter which rows are in front
            super()._look_at_groups()
            return
        self._place_strays()
        # Lines before permits, or a message could become a dead letter between the two reads,
        # and neither would show it.
        self._fronts = {g: rows[0] for g, rows in line.read(self.store, self.by_group, 1).items()}
        super()._look_at_groups()
        open_groups = [group for group, room in self._rooms.items() if room]
        fronts = [self._fronts[group] for group in open_groups]
        self._wait_behind([front for front in fronts if not self._is_free(front)])

    def _place_strays(self) -> None:
        """A delayed row that a plain INSERT stored, or that SQL made due, is in no line yet."""
        latest = line.DELAYED + self.query.now
        strays = [
            row
            for rows in self.by_group.values()
            for row in rows
            if row.groupPosition is None
            or latest < row.groupPosition < line.BY_ID
            or (row.groupPosition == line.BY_ID and row.scheduledAtInitially != row.createdAt)
        ]
        changes = {"groupPosition": line.delayed_in_sql(bigint("scheduledAt"))} if strays else {}
        self.store.table.update(self.store.kind, line.refs(strays), changes)

    def _wait_behind(self, fronts: Sequence[InLine]) -> None:
        """These are running, retrying, locked, or for another consumer to take."""
        waiting = [front for front in fronts if line.is_waiting(front, self.query.now)]
        self.to_unblock += waiting
        others = [front for front in fronts if not line.is_waiting(front, self.query.now)]
        locked = line.lock_unchanged(self.store, others)
        permits.look_again_soon(self.store, [row.group for row in others if row.id not in locked])
        self._not_to_block |= locked
        self._rooms |= {front.group: 0 for front in fronts}

    def _slots_of_a_turn(self) -> int:
        return self.demand.batch or 1

    def _take(self, groups: Sequence[str]) -> None:
        lines = self._read_lines(groups)
        wanted = {group: self._wanted(group, rows) for group, rows in lines.items()}
        locked = self._lock([row for rows in wanted.values() for row in rows])
        fronts = []
        for group, rows in wanted.items():
            if run := list(takewhile(lambda row: row.id in locked, rows)):
                self._start(group, run)
                self.demand.messages -= len(self.runs[-1]) - 1  # one was reserved
            else:
                self.demand.slots += self._slots_of_a_turn()
                self.demand.messages += 1
                fronts.append(lines[group][0])
        self._wait_behind(fronts)

    def _read_lines(self, groups: Sequence[str]) -> line.Lines:
        if self._slots_of_a_turn() == 1:
            return {group: [self._fronts[group]] for group in groups}
        return line.read(self.store, groups, self._slots_of_a_turn())

    def _wanted(self, group: str, rows: list[InLine]) -> list[InLine]:
        return list(takewhile(self._is_free, rows[: self._rooms[group]]))

    def _start(self, group: str, rows: list[InLine]) -> None:
        self.runs.append(rows[: self.demand.messages + 1])

    def _position_when_blocked(self) -> dict[str, Any]:
        return {}

    def position_when_started(self, row: Any, index: int) -> int:
        return int(min(row.groupPosition, line.STARTED + index))


class DebouncedRound(OrderedRound):
    def _look_at_groups(self) -> None:
        super()._look_at_groups()
        if not self.demand:
            return
        fronts = {group: self._fronts[group] for group, room in self._rooms.items() if room}
        timers = {}
        for group, ready_at in debounce.ready_times(self.store, self.options, fronts).items():
            if ready_at > self.query.now:
                self._rooms[group] = 0
                existing = permits.of_sort(permits.TIMER, self.permits.get(group, ()))
                if not any(timer.expiresAt <= ready_at for timer in existing):
                    timers[group] = ready_at
        permits.look_again(self.store, timers)

    def _take(self, groups: Sequence[str]) -> None:
        self._merged: list[InLine] = []
        self._merged_at = PerRow()
        super()._take(groups)
        if self._merged:
            blocking.block(self.store, line.refs(self._merged), groupPosition=self._merged_at)
            self._not_to_block |= self._merged_at.keys()

    def _read_lines(self, groups: Sequence[str]) -> line.Lines:
        most = self.demand.batch or debounce.MOST_MERGED
        lines, budget = line.read(self.store, groups, min(most, SHORT_LINE)), debounce.MOST_MERGED
        for group in [group for group, rows in lines.items() if len(rows) == SHORT_LINE]:
            if budget > 0:
                lines |= line.read(self.store, [group], most)
                budget -= len(lines[group])
            else:  # for the next claim
                del lines[group]
                self._not_to_block.add(self.by_group[group][0].id)
        return lines

    def _wanted(self, group: str, rows: list[InLine]) -> list[InLine]:
        if not self._is_free(rows[0]):
            return []
        if rows[0].workflow is not None and rows[0].groupPosition < line.MERGED:
            return rows[:1]  # its run goes on from its steps, so newer messages get the next one
        # The rest of a batch that failed goes with its first message, whatever their own delays.
        ours = [row for row in rows if row.pKind == self.store.kind]
        return list(takewhile(lambda row: row.lockUuid is None or self._is_free(row), ours))

    def _start(self, group: str, rows: list[InLine]) -> None:
        if self.demand.batch is not None:
            super()._start(group, rows)
            return
        newest, others = debounce.merge(self.store, rows)
        self.runs.append([newest])
        self._merged += others
        self._merged_at |= {row.id: line.MERGED + newest.id for row in others}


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
    """Blocked rows are never due, so a consumer also has to come when a permit expires."""
    first = None if store.spec.groups is None else permits.next_expiry(store)
    return fronts if first is None else [NextDue(EXPIRY, first), *fronts]


def awaits_limits(store: Store) -> bool:
    """Whether some blocked messages will run once a group's `rate` or `concurrency` allows it."""
    if store.spec.groups is None:
        return False
    limits = permits.of_queue(store).filter(expiresAt__lt=permits.NEVER)
    counted = limits.exclude(holder__startswith=permits.TIMER).values_list("group", flat=True)
    lines = line.read(store, set(counted[: permits.MOST_EXPIRED]), 2)
    rows = chain.from_iterable(lines.values())
    return any(row.scheduledAt == clock.BLOCKED and row.waitsFor is None for row in rows)


class GroupClaim:
    """The caller holds the queue's lock, so no other claim runs beside this one."""

    def __init__(
        self, store: Store, options: Groups, demand: Demand, stamp: Mapping[str, Any]
    ) -> None:
        self.store, self.options, self.demand, self.stamp = store, options, demand, stamp
        self.rows: list[ClaimedRow] = []
        self.has_changed = False
        """Whether rows were blocked or unblocked, so that another claim may find more."""
        self._starts: list[tuple[int, list[ClaimedRow]]] = []
        """The rows that count against their groups' `rate`, with the time until which they do."""
        self._ends = time.monotonic() + PATIENCE
        self._round: type[Round] = Round
        if options.is_serial:
            self._round = OrderedRound if options.ordered else DebouncedRound

    def take(self, fronts: Sequence[NextDue], query: ClaimQuery) -> None:
        """Each round fills in the priority, the times and the limit of `query`."""
        store = self.store
        if any(f.priority == EXPIRY and f.due_at <= clock.now_ms() for f in fronts):
            expired = permits.expire(store, query.lapsed_before)
            line.advance(store, expired)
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

    def count_only(self, delivered: Container[Any]) -> None:
        """Give the groups back the starts of the rows whose ids are not among these."""
        for until, rows in self._starts:
            used = self._starts_of([row for row in rows if row.id in delivered])
            if unused := self._starts_of(rows) - used:
                refunds = {group: -count for group, count in unused.items()}
                known = permits.of_groups(self.store, refunds)
                permits.count_starts(self.store, refunds, known, until)

    def _starts_of(self, rows: list[ClaimedRow]) -> Counter[str]:
        groups = [row.group for row in rows]
        return Counter(groups if self.options.debounce is None else set(groups))

    def _wanted(self) -> int:
        return max(min(self.demand.slots, self.demand.messages), 0)

    def _take_priority(self, query: ClaimQuery) -> None:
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

    def _start(self, played: Round, loaded: Mapping[Any, ClaimedRow], payloads: bool) -> None:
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
        claimed = [read.get(row.id) or loaded[row.id] for row in rows]
        self.rows += claimed
        started = PerRow()
        for run in runs:
            for index, row in enumerate(run):
                started[row.id] = played.position_when_started(row, index) if row.group else 0
        claimer.stamp(store.kind, line.refs(rows), {**self.stamp, "groupPosition": started})
        self._take_permits([row for row in claimed if row.group is not None], played.permits)

    def _take_permits(self, rows: list[ClaimedRow], known: permits.Permits) -> None:
        token, until, now = self.stamp["lockUuid"], self.stamp["scheduledAt"], clock.now_ms()
        if self.options.has_places:
            places = [Permit(permits.place_of(token, row.id), row.group, 1, until) for row in rows]
            permits.add(self.store, places)
        if (rate := self.options.rate_limit) is not None:
            live = [row for row in rows if row.expiresAt is None or row.expiresAt > now]
            self._starts.append((counted_until := rate.counts_until(now), live))
            permits.count_starts(self.store, self._starts_of(live), known, counted_until)
