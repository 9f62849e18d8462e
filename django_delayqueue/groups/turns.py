"""One round of a claim: which of some due rows' groups get a turn, and which rows are blocked.

A due row only brings its group to the claim. The turn goes to the front of the group's line, which
may be a blocked row. Afterwards each of these groups has one due row, or waits for something that
this transaction has locked or made.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.utils import grouped
from ..db import ClaimQuery, InLine
from ..db.columns import ClaimedRow, chunks
from ..db.store import Store
from ..lifecycle import blocking
from . import line, permits
from .options import Groups


@dataclass
class Demand:
    """What a claim can still take."""

    batch: int | None
    slots: int
    """In messages, where a run of an ordered or debounced group counts as a whole batch."""
    messages: int
    """What the queue's own limits allow."""
    is_untouched: bool = True

    def __bool__(self) -> bool:
        return self.slots > 0 and self.messages > 0

    def reserve(self, slots: int) -> bool:
        """One message of a turn. Only a claim's first turn makes do with less than a batch."""
        if not self or (slots > self.slots and not self.is_untouched):
            return False
        self.slots, self.messages, self.is_untouched = self.slots - slots, self.messages - 1, False
        return True


class Round:
    """For groups in which several messages may run at once."""

    def __init__(self, store: Store, options: Groups, query: ClaimQuery, demand: Demand) -> None:
        self.store, self.options, self.query, self.demand = store, options, query, demand
        rows = map(ClaimedRow._make, store.dialect.claimer.lock_due(query))
        self.due = {row.id: row for row in rows}
        self.by_group = grouped(self.due.values(), line.group_of)
        self.by_group.pop(None, None)
        self.runs: list[list[Any]] = []
        """The rows to start, each list from one group or else a single row with none."""
        self.permits: permits.Permits = {}
        self.blocked_count = 0
        self.to_unblock: list[InLine] = []
        self._rooms: dict[str, int] = {}
        self._not_to_block: set[Any] = set()

    def play(self) -> None:
        """Fill `runs`, which the caller has to stamp, and block the other rows."""
        self._look_at_groups()
        chosen = self._choose()
        if chosen:
            self._take(chosen)
            self.runs = sorted(filter(None, self.runs), key=self._turn_of)
        self._not_to_block |= {row.id for run in self.runs for row in run}
        self._block_the_rest()

    def _turn_of(self, run: list[Any]) -> tuple[int, int]:
        row = run[0] if run[0].group is None else self.by_group[run[0].group][0]
        return row.scheduledAt, row.id

    def _look_at_groups(self) -> None:
        if self.options.has_places or self.options.rate is not None:
            self.permits = permits.of_groups(self.store, self.by_group)
        for group in self.by_group:
            self._rooms[group] = permits.room(self.options, self.permits.get(group, ()))

    def _choose(self) -> list[str]:
        """One message for each group with room, in the order that their rows fell due."""
        chosen = []
        for row in self.due.values():
            is_first = row.group is not None and row is self.by_group[row.group][0]
            if row.group is not None and not (is_first and self._rooms[row.group]):
                continue
            if not self.demand.reserve(1 if row.group is None else self._slots_of_a_turn()):
                self._not_to_block.add(row.id)  # which keeps its group's place among the groups
            elif row.group is None:
                self.runs.append([row])
            else:
                chosen.append(row.group)
        return chosen

    def _slots_of_a_turn(self) -> int:
        return 1

    def _take(self, groups: Sequence[str]) -> None:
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

    def _may_overtake(self, row: Any) -> bool:
        """Whether it may start ahead of other groups' due rows."""
        return row.id in self.due or (
            self.query.where is None and row.priority >= self.query.priority and self._is_free(row)
        )

    def _is_free(self, row: InLine) -> bool:
        now = self.query.now
        if row.pKind != self.store.kind:
            return False
        if row.lockUuid is not None:
            return row.scheduledAt <= min(now, self.query.lapsed_before)
        return row.scheduledAt <= now or line.is_waiting(row, now)

    def _lock(self, rows: Iterable[Any]) -> set[Any]:
        """The ids of the rows that this claim holds and may take."""
        others = [row for row in rows if row.id not in self.due]
        locked = line.lock_unchanged(self.store, others)
        if self.query.where is not None:
            matching = self.store.rows.filter(self.query.where).values_list("pk", flat=True)
            parts = chunks(list(locked), self.store.table.rows_per_write)
            locked = {id for part in parts for id in matching.filter(pk__in=part)}
        return locked | self.due.keys()

    def _as_in_line(self, row: Any) -> InLine:
        known = {"pKind": self.store.kind, "lockUuid": None, "waitsFor": None} | row._asdict()
        return InLine._make([known[name] for name in InLine._fields])

    def _block_the_rest(self) -> None:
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

    def _position_when_blocked(self) -> dict[str, Any]:
        return {"groupPosition": line.waiting_in_sql()}

    def position_when_started(self, row: Any, index: int) -> int:
        return line.BY_ID


def _order_of_waiting(row: Any) -> tuple[int, int]:
    low, high = line.ALL_WAITING
    has_waited = low <= (row.groupPosition or 0) <= high
    return row.groupPosition if has_waited else line.waiting(row), row.id
