from collections.abc import Sequence
from functools import cached_property
from typing import Any

from .. import base
from ..base.due_index import ABOVE_EVERY_PRIORITY, PAUSED
from ..base.sql import Sql
from .table import Table


class DueIndex(base.DueIndex):
    table: Table

    def _fronts(self, kinds: Sequence[str]) -> Sequence[Any]:
        # A correlated subquery cannot use a range here, so each step down takes a round trip.
        fronts: list[Any] = []
        levels = dict.fromkeys(kinds, ABOVE_EVERY_PRIORITY)
        also: list[Sql] = [(f"SELECT name, NULL, NULL, NULL FROM {PAUSED}", [])]
        while levels:
            steps = [self._step(kind, level) for kind, level in levels.items()] + also
            params = [param for _, more in steps for param in more]
            found = self.table.fetch(" UNION ALL ".join([sql for sql, _ in steps]), params)
            fronts += [row[:3] for row in found if row[1] != ABOVE_EVERY_PRIORITY]
            levels, also = {row[0]: row[3] for row in found if row[3] is not None}, []
        return fronts

    def _step(self, kind: str, level: int) -> Sql:
        """One priority's first due time, and the next priority below it."""
        of_kind = self.table.shape.of_kind(kind).values()
        return self._step_sql, [kind, level, *of_kind, level, *of_kind, level]

    @cached_property
    def _step_sql(self) -> str:
        rows = f"{self.table.polled} WHERE {self.table.shape.of_kind_sql('%s')}"
        return self.table.sql(
            f"SELECT %s, %s, (SELECT MIN({{scheduledAt}}) FROM {rows} {{priority}} = %s), "
            f"(SELECT MAX({{priority}}) FROM {rows} {{priority}} < %s)"
        )

    def kinds(self) -> list[str]:
        sql = self.table.sql(f"SELECT DISTINCT {{pKind}} FROM {self.table.polled} ORDER BY 1")
        return [kind for (kind,) in self.table.fetch(sql)]
