from collections.abc import Sequence
from functools import cached_property
from typing import Any

from .. import base
from ..base.due_index import PAUSED
from .table import array_literal

_BELOW_EVERY_PRIORITY = -(2**15) - 1


class DueIndex(base.DueIndex):
    def _fronts(self, kinds: Sequence[str]) -> Sequence[Any]:
        return self.table.fetch(self._fronts_sql, [array_literal(kinds)])

    @cached_property
    def _fronts_sql(self) -> str:
        # Nulls sort last here, so one step upwards gives both a priority and its first due time.
        # The kinds are hidden in a subquery, and a condition that is always true is added, so that
        # the planner expects few steps. If it expected many, it would JIT-compile this every time.
        of_kind = self.table.shape.of_kind_sql("fronts.kind")
        return self.table.sql(
            f"""WITH RECURSIVE fronts (kind, level, due_at) AS (
                SELECT unnest((SELECT %s::text[])) COLLATE "C", {_BELOW_EVERY_PRIORITY}, NULL::int8
                UNION ALL
                SELECT fronts.kind, above.* FROM fronts, LATERAL (
                    SELECT m.{{priority}}, m.{{scheduledAt}} FROM {{table}} m
                    WHERE {of_kind} m.{{priority}} > fronts.level ORDER BY 1, 2 LIMIT 1
                ) above WHERE fronts.level + 0 = fronts.level
            )
            SELECT * FROM fronts WHERE level > {_BELOW_EVERY_PRIORITY}
            UNION ALL SELECT name, NULL, NULL FROM {PAUSED}"""
        )
