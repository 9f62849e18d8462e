"""The rounds of groups that have one run at a time: ordered ones, and debounced ones."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from ...dialects import InLine, PerRow
from ...storage.states import bigint
from .. import blocking
from . import debounce, line, permits, positions
from .turns import Round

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
        latest = positions.DELAYED + self.query.now
        strays = [
            row
            for rows in self.by_group.values()
            for row in rows
            if row.groupPosition is None
            or latest < row.groupPosition < positions.BY_ID
            or (row.groupPosition == positions.BY_ID and row.scheduledAtInitially != row.createdAt)
        ]
        changes = (
            {"groupPosition": positions.delayed_in_sql(bigint("scheduledAt"))} if strays else {}
        )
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
        return int(min(row.groupPosition, positions.STARTED + index))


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
        if rows[0].workflow is not None and rows[0].groupPosition < positions.MERGED:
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
        self._merged_at |= {row.id: positions.MERGED + newest.id for row in others}
