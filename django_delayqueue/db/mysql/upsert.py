"""Offers on MySQL and MariaDB."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache

from django.db import IntegrityError

from ...offers import Outcome
from .. import base
from ..base.upsert import Names, Outcomes
from ..columns import (
    RESETS,
    NewRow,
    RowRef,
)
from .server import is_mariadb

_DUPLICATE, _OVERFLOW = 1062, 1690
# The notes of a batch. An ignored row's is `_IGNORED` minus its lapseCount.
_UPDATED, _INSERT_ONLY, _IGNORED = -1, -2, -3
_TAKEN = "Duplicate entry: another message has the same value in a unique column of %s"


class Upsert(base.Upsert):
    """Offers by INSERT ... ON DUPLICATE KEY UPDATE, which has no WHERE and no RETURNING.

    The first assignment decides whether the offer is ignored, and the others go by that.
    """

    rows_per_statement = 1000

    def __init__(self, table: base.Table) -> None:
        super().__init__(table)
        self._sets_of_one = cache(self._sets_of_one_sql)

    def offer(self, rows: Sequence[NewRow], *, spare_busy: bool = False) -> Outcomes:
        if len(rows) == 1:
            return self._upsert_one(rows[0], spare_busy)
        return super().offer(rows, spare_busy=spare_busy)

    def _atomically(self, parts: int) -> AbstractContextManager[None]:
        return self.table.transaction()

    def _upsert_one(self, row: NewRow, spare_busy: bool) -> Outcomes:
        columns, compared = self._offered_columns([row])
        sets = self._sets_of_one(columns, compared, spare_busy, row.can_update)
        count, new_id = self._insert([row], columns, sets)
        if count == 1 and not new_id:
            return {}
        return {(row.pKind, row.pKey): Outcome.CREATED if count == 1 else Outcome.UPDATED}

    def _sets_of_one_sql(
        self, columns: Names, compared: Names, spare_busy: bool, can_update: bool
    ) -> list[str]:
        note = self._old("lapseCount")
        if not can_update:
            return [f"{note} = {note}"]
        ignored = self._ignored(compared, spare_busy)
        if is_mariadb(self.table.connection):
            return self._sets(columns, ignored, note, "0")
        return [*self._noting(columns, ignored), f"{note} = {self._unnoted}"]

    def _upsert(self, rows: Sequence[NewRow], spare_busy: bool) -> Outcomes:
        # There is no RETURNING, so each row that was there already notes its outcome in a negative
        # lapseCount. It is put right before the commit.
        columns, compared = self._offered_columns(rows)
        may_update = any(row.can_update for row in rows)
        ignored = self._ignored(compared, spare_busy) if may_update else "TRUE"
        is_mixed = len({row.can_update for row in rows}) > 1
        if is_mixed:
            # Each row says whether it may update. A list of keys would be repeated for each column.
            rows = [_with_note(row) for row in rows]
            ignored = f"{self._new('lapseCount')} = {_INSERT_ONLY} OR {ignored}"
        given = (*columns, "lapseCount") if is_mixed else columns
        count, _ = self._insert(rows, given, self._noting(columns, ignored))
        outcomes = {(row.pKind, row.pKey): Outcome.CREATED for row in rows}
        if count > len(rows) or is_mixed:
            self._collect_notes(outcomes)
        return outcomes

    def _noting(self, columns: Names, ignored: str) -> list[str]:
        return self._sets(
            columns, ignored, f"{_IGNORED} - {self._old('lapseCount')}", str(_UPDATED)
        )

    @property
    def _unnoted(self) -> str:
        return f"GREATEST({_IGNORED} - {self._old('lapseCount')}, 0)"

    def _sets(self, columns: Names, ignored: str, if_ignored: str, if_not: str) -> list[str]:
        """The assignments. The first sets lapseCount to one of the last two arguments."""
        note = self._old("lapseCount")
        if is_mariadb(self.table.connection):
            # Under SIMULTANEOUS_ASSIGNMENT, no assignment would see the note.
            ignored, was_ignored = f"@delayqueue_ignored := ({ignored})", "@delayqueue_ignored"
        else:
            was_ignored = f"{note} <= {_IGNORED}"
        # Headers may be the same in another spelling. They go last, because MariaDB garbles
        # VALUES() of a text column once it has assigned other text to that column.
        names = sorted(columns[2:], key=lambda name: name == "headers")
        changes = [*RESETS, *[(name, self._new(name)) for name in names]]
        others = [self._unless(was_ignored, *each) for each in changes if each[0] != "lapseCount"]
        return [f"{note} = IF({ignored}, {if_ignored}, {if_not})", *others]

    def _collect_notes(self, outcomes: Outcomes) -> None:
        by_kind: dict[str, list[RowRef]] = {}
        for kind, key in outcomes:
            by_kind.setdefault(kind, []).append(RowRef(None, key, None))
        addresses = [self.table.address(kind, refs) for kind, refs in by_kind.items()]
        params = [param for _, more in addresses for param in more]
        note, table = self._old("lapseCount"), self.table.addressed()
        noted = f"WHERE ({' OR '.join(sql for sql, _ in addresses)}) AND {note} < 0"
        columns = self._listed(("pKind", "pKey", "lapseCount"))
        for kind, key, value in self.table.fetch(f"SELECT {columns} FROM {table} {noted}", params):
            if value == _UPDATED:
                outcomes[kind, key] = Outcome.UPDATED
            elif value <= _IGNORED:
                del outcomes[kind, key]
        self.table.execute(f"UPDATE {table} SET {note} = {self._unnoted} {noted}", params)

    def _insert(self, rows: Sequence[NewRow], columns: Names, sets: list[str]) -> tuple[int, int]:
        """Return the row count, in which a changed row counts twice, and the first new id."""
        source, values = self._source(rows, columns)
        alias = "" if is_mariadb(self.table.connection) else "AS new_row "
        if rows[0].own_columns is not None:
            sets = [self._refuse_other_keys(), *sets]
        sql = f"{self._into(columns)} {source} {alias}ON DUPLICATE KEY UPDATE {', '.join(sets)}"
        with self.table.connection.cursor() as cursor:
            try:
                cursor.execute(sql, values)
            except IntegrityError as error:
                if error.args[0] == _OVERFLOW:
                    raise IntegrityError(_DUPLICATE, _TAKEN % self.table.name) from None
                raise
            return cursor.rowcount, cursor.lastrowid

    def _refuse_other_keys(self) -> str:
        # Any unique column may cause the conflict, and then the row is another message's. Overflow
        # is the one error that an expression can raise in every SQL mode. It is assigned to a
        # column that nothing else sets, since MariaDB may keep only the first of two assignments.
        return self._unless(self._same(("pKind", "pKey")), "pKind", f"~0 + {self._old('id')}")

    def _old(self, name: str) -> str:
        return f"{self.table.name}.{self.table.column[name]}"

    def _new(self, name: str) -> str:
        column = self.table.column[name]
        return f"VALUES({column})" if is_mariadb(self.table.connection) else f"new_row.{column}"

    def _ignored(self, compared: Sequence[str], spare_busy: bool) -> str:
        spared = f" OR {self._is_busy(self.table.name)}" if spare_busy else ""
        return f"({self._same(compared)}{spared})"

    def _same(self, compared: Sequence[str]) -> str:
        # BINARY, or a column of the project's own would be compared without regard to case.
        tests = []
        for name in compared:
            old, new = self._old(name), self._new(name)
            test = f"CAST({old} AS BINARY) <=> CAST({new} AS BINARY)"
            same_json = self._same_json(name, old, new) if name == "headers" else None
            tests.append(f"({test} OR {same_json})" if same_json else test)
        return " AND ".join(tests)

    def _unless(self, condition: str, name: str, value: str) -> str:
        return f"{self._old(name)} = IF({condition}, {self._old(name)}, {value})"


def _with_note(row: NewRow) -> NewRow:
    note = 0 if row.can_update else _INSERT_ONLY
    return row._replace(own_defaults={**(row.own_defaults or {}), "lapseCount": note})
