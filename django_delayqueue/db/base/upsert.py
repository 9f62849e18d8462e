"""Inserting or replacing messages."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property
from operator import attrgetter

from ...offers import Outcome
from .. import json_values
from ..columns import (
    COMPARED,
    OFFERED,
    RESETS,
    STATEMENT_PARAMETERS,
    WORKER_TOKEN,
    NewRow,
    Sql,
    chunks,
)
from .sql import marks
from .table import Table

Names = tuple[str, ...]
Outcomes = dict[tuple[str, str], Outcome]

_UNLINKED = OFFERED[: OFFERED.index("group")]
_links_of = attrgetter("group", "context", "campaign")


class Upsert:
    """The statements of an offer, as PostgreSQL and SQLite write them."""

    rows_per_statement = 500
    differs = "IS DISTINCT FROM"

    def __init__(self, table: Table) -> None:
        self.table = table
        # These depend on the columns alone, and would be a tenth of the cost of a single offer.
        self._into = cache(self._into_sql)
        self._marks = cache(self._marks_sql)
        self._on_conflict = cache(self._on_conflict_sql)

    def offer(self, rows: Sequence[NewRow], *, spare_busy: bool = False) -> Outcomes:
        """Insert or replace rows with distinct keys. Those left out of the answer were ignored.

        With `spare_busy`, so is any whose stored message has step records, or a worker's lease.
        """
        parts, outcomes = self._in_lock_order(rows), {}
        with self._atomically(len(parts)):
            for part in parts:
                outcomes.update(self._upsert(part, spare_busy))
        return outcomes

    def insert(self, rows: Sequence[NewRow]) -> None:
        """Store rows whose keys are new, which spares the database all the work of an upsert."""
        parts = self._parts(rows) if len(rows) > 1 else [rows]
        with self.table.atomic_if(len(parts) > 1):
            for part in parts:
                # The defaults of the last columns suit most rows, and cost nothing to send.
                has_more = any(map(any, map(_links_of, part)))
                is_plain = part[0].own_columns is None and not has_more
                columns = _UNLINKED if is_plain else self._offered_columns(part)[0]
                source, params = self._source(part, columns)
                self.table.execute(f"{self._into(columns)} {source}", params)

    def _atomically(self, parts: int) -> AbstractContextManager[None]:
        return self.table.atomic_if(parts > 1)

    def _in_lock_order(self, rows: Sequence[NewRow]) -> list[Sequence[NewRow]]:
        # Overlapping batches would deadlock if they did not all lock their keys in one order.
        ordered = sorted(rows, key=attrgetter("pKey"))
        ordered.sort(key=attrgetter("pKind"))
        return self._parts(ordered)

    def _parts(self, rows: Sequence[NewRow]) -> list[Sequence[NewRow]]:
        most = self.rows_per_statement
        if rows and rows[0].own_columns is not None:
            most = min(most, STATEMENT_PARAMETERS // self._parameters_per_row)
        return chunks(rows, most, _weight)

    @cached_property
    def _parameters_per_row(self) -> int:
        """The most that a row needs: one for each column or part of a default, two for `_kept`."""
        defaults = [self.table.value(f, f.db_default, ()) for f in self.table.fields.values()]
        return sum([max(len(params), 1) for _, params in defaults]) + 2

    def _statement(self, rows: Sequence[NewRow], spare_busy: bool) -> Sql:
        columns, compared = self._offered_columns(rows)
        (source, params), (kept, more) = self._source(rows, columns), self._kept(rows)
        if spare_busy:
            kept += f" OR {self._is_busy('old_row')}"
        return (
            f"{self._into(columns, 'AS old_row')} {source} {self._on_conflict(columns, compared)} "
            f"AND NOT ({kept})"
        ), params + more

    def _upsert(self, rows: Sequence[NewRow], spare_busy: bool) -> Outcomes:
        sql, params = self._statement(rows, spare_busy)
        returned = f"{self._listed(OFFERED[:2])}, {self._was_inserted()}"
        written = self.table.fetch(f"{sql} RETURNING {returned}", params)
        return {
            (kind, key): Outcome.CREATED if inserted else Outcome.UPDATED
            for kind, key, inserted in written
        }

    def _is_busy(self, row: str) -> str:
        workflow, token = self.table.column["workflow"], self.table.column["lockUuid"]
        start = f"SUBSTR(COALESCE({row}.{token}, ''), 1, {len(WORKER_TOKEN)})"
        return f"{row}.{workflow} IS NOT NULL OR {start} = '{WORKER_TOKEN}'"

    def _into_sql(self, columns: Names, alias: str = "") -> str:
        return f"INSERT INTO {self.table.name} {alias} ({self._listed(columns)})"

    def _on_conflict_sql(self, columns: Names, compared: Names) -> str:
        column = self.table.column
        changes = [f"{column[name]} = excluded.{column[name]}" for name in columns[2:]]
        changes += [f"{column[name]} = {value}" for name, value in RESETS]
        differences = []
        for name in compared:
            old, new = f"old_row.{column[name]}", f"excluded.{column[name]}"
            same = self._same_json(name, old, new)
            differences.append(f"{old} {self.differs} {new}" + (f" AND NOT {same}" if same else ""))
        return (
            f"ON CONFLICT ({self._listed(columns[:2])}) DO UPDATE SET {', '.join(changes)} "
            f"WHERE ({' OR '.join(differences)})"
        )

    def _same_json(self, name: str, old: str, new: str) -> str | None:
        """SQL to compare a JSON column by value, if it is kept as text and may be respelled."""
        if self.table.fields[name].get_internal_type() != "JSONField":
            return None
        return json_values.of(self.table.connection).same(old, new)

    def _listed(self, names: Sequence[str], prefix: str = "") -> str:
        return ", ".join([prefix + self.table.column[name] for name in names])

    def _offered_columns(self, rows: Sequence[NewRow]) -> tuple[Names, Names]:
        """The columns to write, and those among them that make an offer different."""
        if rows[0].own_columns is None:
            return OFFERED, COMPARED
        given = sorted({name for row in rows for name in row.own_columns or ()})
        generated = sorted(set(rows[0].own_defaults or ()) - set(given))
        return (*OFFERED, *given, *generated), (*COMPARED, *given)

    def _marks_sql(self, columns: Names) -> str:
        return ", ".join([self.table.mark(self.table.fields[name]) for name in columns])

    def _source(self, rows: Sequence[NewRow], columns: Sequence[str]) -> Sql:
        fields = self.table.fields
        tuples: list[str] = []
        params: list[object] = []
        offered = OFFERED[: len(columns)]
        for row in rows:
            params += row[: len(offered)]
            values = [self._marks(offered)]
            own = {**(row.own_defaults or {}), **(row.own_columns or {})}
            for name in columns[len(offered) :]:
                sql, more = self.table.value(fields[name], own[name], ())
                values.append(sql)
                params += more
            tuples.append(f"({', '.join(values)})")
        return f"VALUES {', '.join(tuples)}", params

    def _kept(self, rows: Sequence[NewRow]) -> Sql:
        """SQL that is true for a stored row whose offer came with `can_update=False`."""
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
    weight = len(row.payload) + 4 * (len(row.headers or "") + len(row.context or ""))
    if row.own_columns:
        weight += sum(4 * len(str(value)) for value in row.own_columns.values())
    return weight
