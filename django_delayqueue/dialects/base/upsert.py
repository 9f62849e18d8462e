"""Inserting or replacing messages."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

from ...offers import Outcome
from ..rows import CLEARED, COMPARED, OFFERED, ZEROED, NewRow, chunks
from .sql import Sql, marks
from .table import Table

Outcomes = dict[tuple[str, str], Outcome]

RESETS = (*((name, "0") for name in ZEROED), *((name, "NULL") for name in CLEARED))


class Upsert:
    rows_per_statement = 500
    differs = "IS DISTINCT FROM"

    def __init__(self, table: Table) -> None:
        self.table = table

    def offer(self, rows: Sequence[NewRow]) -> Outcomes:
        """Insert or replace rows with distinct keys. Those left out of the answer were ignored."""
        # Overlapping batches would deadlock if they did not all lock their keys in one order.
        ordered = sorted(rows, key=attrgetter("pKind", "pKey"))
        parts = chunks(ordered, self.rows_per_statement, _weight)
        outcomes = {}
        with self._atomically(len(parts)):
            for part in parts:
                outcomes.update(self._upsert(part))
        return outcomes

    def _atomically(self, parts: int) -> AbstractContextManager[None]:
        return self.table.together(parts)

    def _upsert(self, rows: Sequence[NewRow]) -> Outcomes:
        columns, compared = self._offered_columns(rows)
        source, params = self._source(rows, columns)
        kept, kept_params = self._kept(rows)
        changes = [
            f"{self.table.column[name]} = excluded.{self.table.column[name]}"
            for name in columns[2:]
        ]
        changes += [f"{self.table.column[name]} = {value}" for name, value in RESETS]
        old, new = (self._listed(compared, f"{side}.") for side in ("old_row", "excluded"))
        written = self.table.fetch(
            f"INSERT INTO {self.table.name} AS old_row ({self._listed(columns)}) {source} "
            f"ON CONFLICT ({self._listed(columns[:2])}) DO UPDATE SET {', '.join(changes)} "
            f"WHERE NOT ({kept}) AND ({old}) {self.differs} ({new}) "
            f"RETURNING {self._listed(columns[:2])}, {self._was_inserted()}",
            params + kept_params,
        )
        return {
            (kind, key): Outcome.CREATED if inserted else Outcome.UPDATED
            for kind, key, inserted in written
        }

    def _listed(self, names: Sequence[str], prefix: str = "") -> str:
        return ", ".join([prefix + self.table.column[name] for name in names])

    def _offered_columns(self, rows: Sequence[NewRow]) -> tuple[list[str], list[str]]:
        """The columns to write, and those among them that make an offer different."""
        if rows[0].own_columns is None:
            return list(OFFERED), list(COMPARED)
        given = sorted({name for row in rows for name in row.own_columns or ()})
        generated = sorted(set(rows[0].own_defaults or ()) - set(given))
        return [*OFFERED, *given, *generated], [*COMPARED, *given]

    def _source(self, rows: Sequence[NewRow], columns: Sequence[str]) -> Sql:
        fields = self.table.fields
        standard = ", ".join([self.table.mark(fields[name]) for name in OFFERED])
        tuples: list[str] = []
        params: list[Any] = []
        for row in rows:
            params += row[: len(OFFERED)]
            values = [standard]
            for name in columns[len(OFFERED) :]:
                own = {**(row.own_defaults or {}), **(row.own_columns or {})}
                sql, more = self.table.value(fields[name], own[name], ())
                values.append(sql)
                params += more
            tuples.append(f"({', '.join(values)})")
        return f"VALUES {', '.join(tuples)}", params

    def _kept(self, rows: Sequence[NewRow]) -> Sql:
        """True for a stored row whose offer came with `can_update=False`."""
        keys = [(row.pKind, row.pKey) for row in rows if not row.can_update]
        if len(keys) in (0, len(rows)):
            return "TRUE" if keys else "FALSE", []
        return self._key_among(keys)

    def _key_among(self, keys: Sequence[tuple[str, str]]) -> Sql:
        pair = self._listed(("pKind", "pKey"), "old_row.")
        return f"({pair}) IN (VALUES {marks(keys, '(%s, %s)')})", [p for key in keys for p in key]

    def _was_inserted(self) -> str:
        raise NotImplementedError


def _weight(row: NewRow) -> int:
    weight = len(row.payload) + 4 * len(row.headers or "")
    if row.own_columns:
        weight += sum(4 * len(str(value)) for value in row.own_columns.values())
    return weight
