from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from django.db import IntegrityError

from ...offers import Outcome
from .. import base
from ..base.sql import Sql, marks
from ..base.upsert import RESETS, Names, Outcomes
from ..rows import NewRow, Target
from .server import is_mariadb

_DUPLICATE, _OVERFLOW = 1062, 1690
_TAKEN = "Duplicate entry: another message has the same value in a unique column of %s"


class Upsert(base.Upsert):
    # The columns are assigned from left to right, and each assignment sees those before it.

    rows_per_statement = 1000

    def offer(self, rows: Sequence[NewRow]) -> Outcomes:
        return self._upsert_one(rows[0]) if len(rows) == 1 else super().offer(rows)

    def load(self, rows: Sequence[NewRow]) -> None:
        self.offer(rows)  # the notes that tell the outcomes also decide which rows change

    def _atomically(self, parts: int) -> AbstractContextManager[None]:
        return self.table.transaction()

    def _upsert_one(self, row: NewRow) -> Outcomes:
        columns, compared = self._offered_columns([row])
        same = self._same(compared) if row.can_update else "TRUE"
        changes = [*RESETS, *[(name, self._new(name)) for name in columns[2:]]]
        # Compared columns go last. Once they match what was offered, there is nothing left to do.
        changes.sort(key=lambda change: change[0] in compared)
        sets = [self._unless(same, name, value) for name, value in changes]
        count, new_id = self._insert([row], columns, sets, [])
        if count == 1 and not new_id:
            return {}
        return {(row.pKind, row.pKey): Outcome.CREATED if count == 1 else Outcome.UPDATED}

    def _upsert(self, rows: Sequence[NewRow]) -> Outcomes:
        # There is no RETURNING, so each row that was there already notes its outcome in a negative
        # lapseCount: -1 if updated, else -2 minus the count. It is put right before the commit.
        columns, compared = self._offered_columns(rows)
        kept, params = self._kept(rows)
        note = self._old("lapseCount")
        changes = [*RESETS, *[(name, self._new(name)) for name in columns[2:]]]
        sets = [f"{note} = IF({kept} OR {self._same(compared)}, -2 - {note}, -1)"]
        sets += [self._unless(f"{note} < -1", *each) for each in changes if each[0] != "lapseCount"]
        count, _ = self._insert(rows, columns, sets, params)
        outcomes = {(row.pKind, row.pKey): Outcome.CREATED for row in rows}
        if count > len(rows):
            self._collect_notes(outcomes)
        return outcomes

    def _collect_notes(self, outcomes: Outcomes) -> None:
        by_kind: dict[str, list[Target]] = {}
        for kind, key in outcomes:
            by_kind.setdefault(kind, []).append(Target(None, key, None))
        addresses = [self.table.address(kind, targets) for kind, targets in by_kind.items()]
        params = [param for _, more in addresses for param in more]
        note, table = self._old("lapseCount"), self.table.addressed()
        noted = f"WHERE ({' OR '.join(sql for sql, _ in addresses)}) AND {note} < 0"
        columns = self._listed(("pKind", "pKey", "lapseCount"))
        for kind, key, value in self.table.fetch(f"SELECT {columns} FROM {table} {noted}", params):
            if value == -1:
                outcomes[kind, key] = Outcome.UPDATED
            else:
                del outcomes[kind, key]
        self.table.execute(f"UPDATE {table} SET {note} = GREATEST(-2 - {note}, 0) {noted}", params)

    def _insert(
        self, rows: Sequence[NewRow], columns: Names, sets: list[str], params: list[Any]
    ) -> tuple[int, int]:
        """Return the row count, in which a changed row counts twice, and the first new id."""
        source, values = self._source(rows, columns)
        alias = "" if is_mariadb(self.table.connection) else "AS new_row "
        if rows[0].own_columns is not None:
            sets = [self._refuse_other_keys(), *sets]
        sql = f"{self._into(columns)} {source} {alias}ON DUPLICATE KEY UPDATE {', '.join(sets)}"
        with self.table.connection.cursor() as cursor:
            try:
                cursor.execute(sql, values + params)
            except IntegrityError as error:
                if error.args[0] == _OVERFLOW:
                    raise IntegrityError(_DUPLICATE, _TAKEN % self.table.name) from None
                raise
            return cursor.rowcount, cursor.lastrowid

    def _refuse_other_keys(self) -> str:
        # Any unique column may cause the conflict, and then the row is another message's. Overflow
        # is the one error that an expression can raise in every SQL mode.
        count = self._old("attemptCount")
        return f"{count} = IF({self._same(('pKind', 'pKey'))}, {count}, ~0 + {self._old('id')})"

    def _old(self, name: str) -> str:
        return f"{self.table.name}.{self.table.column[name]}"

    def _new(self, name: str) -> str:
        column = self.table.column[name]
        return f"VALUES({column})" if is_mariadb(self.table.connection) else f"new_row.{column}"

    def _same(self, compared: Sequence[str]) -> str:
        # BINARY, or a column of the project's own would be compared without regard to case.
        pairs = [(self._old(name), self._new(name)) for name in compared]
        return " AND ".join([f"CAST({a} AS BINARY) <=> CAST({b} AS BINARY)" for a, b in pairs])

    def _unless(self, condition: str, name: str, value: str) -> str:
        return f"{self._old(name)} = IF({condition}, {self._old(name)}, {value})"

    def _key_among(self, keys: Sequence[tuple[str, str]]) -> Sql:
        pair = f"({self._old('pKind')}, {self._old('pKey')})"
        return f"{pair} IN ({marks(keys, '(%s, %s)')})", [part for key in keys for part in key]
