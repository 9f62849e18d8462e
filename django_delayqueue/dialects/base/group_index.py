"""Reading the ends of groups' lines, without locking anything."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from ..rows import chunks
from .table import Table

# SQLite allows 500 SELECTs in one statement.
LOOKUPS_PER_STATEMENT = 300


class Positions(NamedTuple):
    """A range of `groupPosition`, with both its ends."""

    low: int
    high: int


class InLine(NamedTuple):
    """What decides whose turn it is, of a row in a group."""

    id: int
    pKey: str
    pKind: str
    group: str
    groupPosition: int
    priority: int
    scheduledAt: int
    scheduledAtInitially: int
    createdAt: int
    attemptCount: int
    lockUuid: str | None
    workflow: str | None
    waitsFor: str | None


class Probe(NamedTuple):
    """What to read of each group: up to `depth` rows from one end of each range."""

    ranges: Sequence[Positions]
    depth: int
    from_back: bool = False
    with_held: bool = False


class GroupIndex:
    def __init__(self, table: Table) -> None:
        self.table = table

    def read(self, kinds: Sequence[str], groups: Sequence[str], probe: Probe) -> list[InLine]:
        """In no order, with one index lookup for each kind, group and range."""
        return [tuple.__new__(InLine, row) for row in self._read(kinds, groups, probe)]

    @cached_property
    def columns(self) -> str:
        """Those of an `InLine`."""
        return ", ".join([self.table.column[name] for name in InLine._fields])

    def _read(self, kinds: Sequence[str], groups: Sequence[str], probe: Probe) -> Sequence[Any]:
        lookup = f"SELECT * FROM ({self._lookup('%s', probe)}) found"
        rows: list[Any] = []
        # All of one group in one statement, so that it is seen at one moment.
        most = max(LOOKUPS_PER_STATEMENT // (len(kinds) * len(probe.ranges)), 1)
        for part in chunks(groups, most):
            each = [
                (kind, group, *ends) for kind, group, ends in product(kinds, part, probe.ranges)
            ]
            params = [param for some in each for param in some]
            rows += self.table.fetch(" UNION ALL ".join([lookup] * len(each)), params)
        return rows

    def _lookup(self, group: str, probe: Probe) -> str:
        """Its parameters are the kind, any in `group`, and the two ends of a range."""
        direction = "DESC" if probe.from_back else "ASC"
        # A delayed row from a plain INSERT has no position until it is due, and is left out.
        # Adding 0 keeps a planner from looking for an index for these conditions.
        return self.table.sql(
            f"SELECT {self.columns} FROM {self._indexed} WHERE {{pKind}} = %s "
            f"AND {{group}} = {group} AND {{groupPosition}} >= %s AND {{groupPosition}} <= %s "
            "AND ({groupPosition} + 0 <> 0 OR {scheduledAtInitially} = {createdAt}) "
            + ("" if probe.with_held else "AND {scheduledAt} + 0 IS NOT NULL ")
            + f"ORDER BY {{groupPosition}} {direction}, {{pk}} {direction} LIMIT {probe.depth}"
        )

    @property
    def _indexed(self) -> str:
        """The table, as a statement names it when it must follow the group index."""
        return self.table.name
