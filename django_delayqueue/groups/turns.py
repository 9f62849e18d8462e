"""One round of a claim: which of some due rows' groups get a turn, and which rows are blocked.

A due row only brings its group to the claim. The turn goes to the front of the group's line, which
may be a blocked row. Afterwards each of these groups has one due row, or waits for something that
this transaction has locked or made.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import cast

from ..core.utils import grouped
from ..db import ClaimQuery, InLine, PerRow
from ..db.columns import ClaimedRow, chunks
from ..db.store import Store, bigint
from ..lifecycle import blocking
from . import debounce, line, permits
from .line import Row
from .options import Groups

# A debounced group's line is first read this far, along with the others'. Most are shorter.
SHORT_LINE = 20


@dataclass
class Demand:
    """What a claim can still take."""

    batch: int | None
    """The handler's batch size."""
    slots: int
    """In messages, where a run of an ordered or debounced group counts as a whole batch."""
    messages: int
    """What the queue's own limits allow."""
    most: int
    """In messages too, but no run is cut short to fit: it is left to the next claim."""
    may_be_overridden: bool = False
    """Whether the queue has any permits. If so, a group may be paused or have its own limits."""
    is_untouched: bool = True
    starts: Counter[str] = field(default_factory=Counter)
    """Those of earlier rounds, by group. They are stored when the claim ends."""

    def __bool__(self) -> bool:
        return self.slots > 0 and self.messages > 0 and self.most > 0

    def reserve(self, slots: int) -> bool:
        """Take room for a turn of `slots` and its first message, and say whether there was any.

        Only a claim's first turn makes do with less than a batch.
        """
        if not self or (slots > self.slots and not self.is_untouched):
            return False
        self.slots, self.messages, self.is_untouched = self.slots - slots, self.messages - 1, False
        self.most -= 1
        return True


class Round:
    """Locks some due rows and gives out turns, to groups that may run several messages at once."""

    def __init__(self, store: Store, options: Groups, query: ClaimQuery, demand: Demand) -> None:
        self.store, self.options, self.query, self.demand = store, options, query, demand
        rows = map(ClaimedRow._make, store.dialect.claimer.lock_due(query))
        self.due = {row.id: row for row in rows}
        self.by_group = grouped(self.due.values(), line.group_of)
        self.by_group.pop(None, None)
        self.runs: list[Sequence[Row]] = []
        """The rows to start, each list from one group or else a single row with none."""
        self.permits: permits.Permits = {}
        self.blocked_count = 0
        self.to_unblock: list[InLine] = []
        self._rooms: dict[str, int] = {}
        """How many more messages each group may start."""
        self._not_to_block: set[int] = set()

    def play(self) -> None:
        """Fill `runs`, which the caller has to stamp, and block the other rows."""
        self._look_at_groups()
        chosen = self._choose()
        if chosen:
            self._take(chosen)
            self.runs = sorted(filter(None, self.runs), key=self._turn_of)
        self._not_to_block |= {row.id for run in self.runs for row in run}
        self._block_the_rest()

    def _turn_of(self, run: Sequence[Row]) -> tuple[int, int]:
        row = run[0] if run[0].group is None else self.by_group[run[0].group][0]
        return row.scheduledAt, row.id

    def _look_at_groups(self) -> None:
        """Work out each group's room from its permits."""
        if self.options.has_places or self.options.rate or self.demand.may_be_overridden:
            self.permits = permits.of_groups(self.store, self.by_group)
        for group in self.by_group:
            held, starting = self.permits.get(group, ()), self.demand.starts.get(group, 0)
            self._rooms[group] = permits.room(self.options, held, starting)

    def _choose(self) -> list[str]:
        """Reserve one message for each group with room, in the order that their rows fell due."""
        chosen = []
        for row in self.due.values():
            is_first = row.group is not None and row is self.by_group[row.group][0]
            if row.group is not None and not (is_first and self._rooms[row.group]):
                continue
            if not self.demand.reserve(1 if row.group is None else self._slots_of_a_turn()):
                self._not_to_block.add(row.id)  # which keeps its group's turn among the groups
            elif row.group is None:
                self.runs.append([row])
            else:
                chosen.append(row.group)
        return chosen

    def _slots_of_a_turn(self) -> int:
        return 1

    def _take(self, groups: Sequence[str]) -> None:
        """Share the rest of the demand evenly among these groups, and fill `runs`."""
        spare = min(self.demand.slots, self.demand.messages)
        share = 1 - (-spare // len(groups))
        depth = min(share, max(self._rooms[group] for group in groups))
        lines = line.read(self.store, groups, depth + 1)
        wanted = {}
        for group in groups:
            beyond = [row for row in lines.get(group, ()) if row.id not in self.due]
            rows = sorted([*self.by_group[group], *beyond], key=_order_of_waiting)
            most = min(share, self._rooms[group], 1 + spare)
            lines[group], wanted[group] = rows, list(filter(self._may_overtake, rows))[:most]
            spare -= len(wanted[group]) - 1
        locked = self._lock([row for rows in wanted.values() for row in rows])
        for group, rows in wanted.items():
            run = [row for row in rows if row.id in locked]
            self.runs.append(run)
            self.demand.slots -= len(run) - 1
            self.demand.messages -= len(run) - 1
            self._rooms[group] -= len(run)
            taken = {row.id for row in run}
            if self._rooms[group] and (rest := [r for r in lines[group] if r.id not in taken]):
                self.to_unblock.append(self._as_in_line(rest[0]))  # it goes behind other groups

    def _may_overtake(self, row: Row) -> bool:
        """Whether it may start ahead of other groups' due rows."""
        if row.id in self.due:
            return True
        is_urgent = row.priority >= self.query.priority
        return self.query.where is None and is_urgent and self._is_free(cast(InLine, row))

    def _is_free(self, row: InLine) -> bool:
        """Whether a row is of this kind, is not leased, and waits for nothing but its turn."""
        now = self.query.now
        if row.pKind != self.store.kind:
            return False
        if row.lockUuid is not None:
            return row.scheduledAt <= min(now, self.query.lapsed_before)
        return row.scheduledAt <= now or line.is_waiting(row, now)

    def _lock(self, rows: Iterable[Row]) -> set[int]:
        """Lock the rows, and return the ids of all that this claim holds and may take."""
        others = [cast(InLine, row) for row in rows if row.id not in self.due]
        locked = line.lock_unchanged(self.store, others)
        if self.query.where is not None:
            matching = self.store.rows.filter(self.query.where).values_list("pk", flat=True)
            parts = chunks(list(locked), self.store.table.rows_per_write)
            locked = {id for part in parts for id in matching.filter(pk__in=part)}
        return locked | self.due.keys()

    def _as_in_line(self, row: Row) -> InLine:
        known = {"pKind": self.store.kind, "lockUuid": None, "waitsFor": None} | row._asdict()
        return InLine._make([known[name] for name in InLine._fields])

    def _block_the_rest(self) -> None:
        """Block the due rows that got no turn, and lock the permits that they wait for."""
        rest = [row for row in self.due.values() if row.id not in self._not_to_block]
        self.blocked_count = len(rest)
        if rest:
            blocking.block(self.store, line.refs(rest), **self._position_when_blocked())
        line.unblock(self.store, self.to_unblock)
        # A start or a timer needs no lock: only a claim deletes it, and claims take turns.
        awaited = [
            permit
            for group, room in self._rooms.items()
            if not room and group in self.permits
            for permit in self.permits[group]
            if permit.holder.startswith((permits.PLACE, permits.STOP))
        ]
        locked = permits.lock(self.store, [permit.holder for permit in awaited])
        permits.look_again_soon(self.store, {p.group for p in awaited if p.holder not in locked})

    def _position_when_blocked(self) -> dict[str, object]:
        return {"groupPosition": line.waiting_in_sql()}

    def position_when_started(self, row: Row, index: int) -> int:
        return line.BY_ID


def _order_of_waiting(row: Row) -> tuple[int, int]:
    has_waited = line.ALL_WAITING.covers(row.groupPosition or 0)
    return row.groupPosition if has_waited else line.waiting(row), row.id


class OrderedRound(Round):
    """A round for groups that have one run at a time, from the front of their lines."""

    _fronts: dict[str, InLine]

    def _look_at_groups(self) -> None:
        if not self.demand:  # no turn is given, so it does not matter which rows are in front
            super()._look_at_groups()
            return
        self._line_up_strays()
        # Lines before permits, or a message could become a dead letter between the two reads,
        # and neither would show it.
        self._fronts = {g: rows[0] for g, rows in line.read(self.store, self.by_group, 1).items()}
        super()._look_at_groups()
        open_groups = [group for group, room in self._rooms.items() if room]
        fronts = [self._fronts[group] for group in open_groups]
        self._wait_behind([front for front in fronts if not self._is_free(front)])

    def _line_up_strays(self) -> None:
        """Give a position to each delayed row that a plain INSERT stored, or that SQL made due."""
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
        """Close the groups whose fronts are running, retrying, locked or another consumer's."""
        waiting = [front for front in fronts if line.is_waiting(front, self.query.now)]
        self.to_unblock += waiting
        others = [front for front in fronts if not line.is_waiting(front, self.query.now)]
        self._not_to_block |= line.watch(self.store, others)
        self._rooms |= {front.group: 0 for front in fronts}

    def _slots_of_a_turn(self) -> int:
        return self.demand.batch or 1

    def _take(self, groups: Sequence[str]) -> None:
        wanted = self._next_runs(groups)
        self._not_to_block |= {self.by_group[group][0].id for group in groups - wanted.keys()}
        locked = self._lock([row for rows in wanted.values() for row in rows])
        fronts = []
        for group, rows in wanted.items():
            if run := list(takewhile(lambda row: row.id in locked, rows)):
                self._start(group, run)
                self.demand.messages -= len(self.runs[-1]) - 1  # one was reserved
            else:
                self.demand.slots += self._slots_of_a_turn()
                self.demand.messages += 1
                fronts.append(self._fronts[group])
        self._wait_behind(fronts)

    def _next_runs(self, groups: Sequence[str]) -> line.Lines:
        """The rows that each group would run, for as many groups as the claim can carry."""
        demand, runs = self.demand, line.Lines()
        demand.most += len(groups)  # one of each was reserved
        for group, rows in self._lines_of(groups):
            run = self._wanted(group, rows)
            demand.most -= len(run) if demand.batch else 1
            if demand.most >= 0 or not runs:
                runs[group] = run
            if demand.most <= 0:
                break
        return runs

    def _lines_of(self, groups: Sequence[str]) -> Iterator[tuple[str, list[InLine]]]:
        """Read lines as they are asked for. At first, it expects each to fill a batch."""
        count = max(self.demand.most // self._slots_of_a_turn(), 1)
        while groups:
            lines = self._read_lines(groups[:count])
            yield from ((group, lines[group]) for group in groups[:count] if group in lines)
            groups, count = groups[count:], 4 * count

    def _read_lines(self, groups: Sequence[str]) -> line.Lines:
        if self._slots_of_a_turn() == 1:
            return {group: [self._fronts[group]] for group in groups}
        return line.read(self.store, groups, self._slots_of_a_turn())

    def _wanted(self, group: str, rows: list[InLine]) -> list[InLine]:
        """The rows at the front of a line that would make its next run."""
        return list(takewhile(self._is_free, rows[: self._rooms[group]]))

    def _start(self, group: str, rows: list[InLine]) -> None:
        self.runs.append(rows[: self.demand.messages + 1])

    def _position_when_blocked(self) -> dict[str, object]:
        return {}

    def position_when_started(self, row: Row, index: int) -> int:
        return int(min(row.groupPosition, line.STARTED + index))


class DebouncedRound(OrderedRound):
    """A round in which a group runs only once it is quiet, with all that it has gathered."""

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
