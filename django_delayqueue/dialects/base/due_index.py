"""Finding out what is due, and what comes next, without locking anything."""

from collections.abc import Sequence
from typing import Any

from ..rows import NextDue, Peek
from .table import Table

ABOVE_EVERY_PRIORITY = 2**15
PAUSED = "delayed_queue_state WHERE paused"


class DueIndex:
    def __init__(self, table: Table) -> None:
        self.table = table

    def peek(self, kinds: Sequence[str]) -> Peek:
        """Find each priority's earliest due time, with one index lookup for each and no scan."""
        peek = Peek({kind: [] for kind in kinds}, set())
        for name, priority, due_at in self._fronts(kinds):
            if priority is None:
                peek.paused.add(name)
            elif due_at is not None:  # or all of this priority are held
                peek.next_due[name].append(NextDue(priority, due_at))
        for fronts in peek.next_due.values():
            fronts.sort(reverse=True)
        return peek

    def levels(self, kind: str) -> dict[int, int | None]:
        """Each priority that a kind has, with its first due time, or None if all of it is held."""
        fronts = self._fronts([kind])
        return {level: at for _, level, at in fronts if level is not None}

    def _fronts(self, kinds: Sequence[str]) -> Sequence[Any]:
        """Rows of kind, priority and first due time, and the name alone of each paused queue."""
        raise NotImplementedError

    def kinds(self) -> list[str]:
        """Every kind in the table, at one step through the index for each."""
        step = "(SELECT {pKind} FROM {table} WHERE {pKind} > %s ORDER BY {pKind} LIMIT 1)"
        first, later = step % "''", step % "kinds.kind"
        sql = f"""WITH RECURSIVE kinds (kind) AS (
            SELECT {first} UNION ALL SELECT {later} FROM kinds WHERE kind IS NOT NULL
        ) SELECT kind FROM kinds WHERE kind IS NOT NULL"""
        return [kind for (kind,) in self.table.fetch(self.table.sql(sql))]
