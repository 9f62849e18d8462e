"""Reading the ends of groups' lines, without locking anything."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from ..rows import chunks
from .table import Table

# SQLite allows 500 SELECTs in one statement.
PROBES_PER_STATEMENT = 300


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


class GroupIndex:
    def __init__(self, table: Table) -> None:
        self.table = table

    def read(
        self,
        kinds: Sequence[str],
        groups: Sequence[str],
        ranges: Sequence[Positions],
        depth: int,
        *,
        from_back: bool = False,
    ) -> list[InLine]:
        """Up to `depth` rows from each range of each group, in no order, with one lookup each."""
        rows = self._read(kinds, groups, ranges, depth, "DESC" if from_back else "ASC")
        return [tuple.__new__(InLine, row) for row in rows]

    @cached_property
    def columns(self) -> str:
        """Those of an `InLine`."""
        return ", ".join([self.table.column[name] for name in InLine._fields])

    def _read(
        self,
        kinds: Sequence[str],
        groups: Sequence[str],
        ranges: Sequence[Positions],
        depth: int,
        direction: str,
    ) -> Sequence[Any]:
        probe = self._probe("%s", "%s", "%s", "%s", direction)
        probe = f"SELECT * FROM ({probe} LIMIT {depth}) probe"
        rows: list[Any] = []
        # All of one group in one statement, so that it is seen at one moment.
        for part in chunks(groups, max(PROBES_PER_STATEMENT // (len(kinds) * len(ranges)), 1)):
            probes = [(kind, group, *ends) for kind, group, ends in product(kinds, part, ranges)]
            params = [param for each in probes for param in each]
            rows += self.table.fetch(" UNION ALL ".join([probe] * len(probes)), params)
        return rows

    def _probe(self, kind: str, group: str, low: str, high: str, direction: str) -> str:
        # Left out are held rows, and delayed ones to which a plain INSERT gave no position.
        return self.table.sql(
            f"SELECT {self.columns} FROM {self._indexed} "
            f"WHERE {{pKind}} = {kind} AND {{group}} = {group} "
            f"AND {{groupPosition}} >= {low} AND {{groupPosition}} <= {high} "
            "AND {scheduledAt} + 0 IS NOT NULL "
            "AND ({groupPosition} + 0 <> 0 OR {scheduledAtInitially} = {createdAt}) "
            f"ORDER BY {{groupPosition}} {direction}, {{pk}} {direction}"
        )

    @property
    def _indexed(self) -> str:
        """The table, as a statement names it when it must follow the group index."""
        return self.table.name
