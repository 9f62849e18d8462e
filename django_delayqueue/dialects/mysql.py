"""MySQL and MariaDB.

InnoDB locks every row that a statement passes, so the table is clustered on (pKind, pKey), rows
are addressed by that key, and each locking statement is told which index to use.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from django.core.checks import CheckMessage, Warning
from django.db import IntegrityError
from django.db.models import Field

from .. import conf
from ..offers import Outcome
from . import base
from .base.scout import ABOVE_EVERY_PRIORITY, PAUSED
from .base.sql import Sql, marks
from .base.upsert import RESETS, Names, Outcomes
from .rows import STATEMENT_BYTES, NewRow, Target, Wanted

_LOCK_ERRORS = (1020, 1205, 1213)
_CONNECTION_ERRORS = (1040, 1053, 1158, 1159, 1160, 1161, 1927, 2002, 2003, 2006, 2013, 2026, 4031)
_DUPLICATE, _OVERFLOW = 1062, 1690
_TAKEN = "Duplicate entry: another message has the same value in a unique column of %s"
_ISOLATION_HARM = "claims lock the gaps between rows and deadlock with offers"
_ISOLATION_HINT = 'Put "isolation_level": "read committed", the default, in its OPTIONS.'


def _is_mariadb(connection: Any) -> bool:
    return bool(connection.mysql_is_mariadb)


class Server(base.Server):
    # For IS NULL alone it would read and sort every match. The second half is never true.
    null_in_index = f"({{0}} IS NULL OR {{0}} < {1 - 2**63})"
    # UTC_TIMESTAMP, because UNIX_TIMESTAMP(NOW()) is ambiguous when the clocks go back.
    now_ms_sql = "SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000"

    @property
    def json_of_bytes(self) -> str:  # type: ignore[override]
        if _is_mariadb(self.connection):
            return "CONVERT({} USING utf8mb4) COLLATE utf8mb4_bin"
        return "CAST(CONVERT({} USING utf8mb4) AS JSON)"

    def exact_collation(self) -> str:
        # utf8mb4_bin would still ignore trailing spaces.
        return "utf8mb4_nopad_bin" if _is_mariadb(self.connection) else "utf8mb4_0900_bin"

    def unicode_collation(self) -> str:
        return "utf8mb4_general_ci"

    def cluster_sql(self, table: str, name: str, pk: str, *, undo: bool = False) -> str:
        if undo:
            return f"ALTER TABLE {table} DROP PRIMARY KEY, ADD PRIMARY KEY ({pk}), DROP KEY {name}"
        return (
            f"ALTER TABLE {table} DROP PRIMARY KEY, ADD PRIMARY KEY (`pKind`, `pKey`), "
            f"ADD KEY {name} ({pk})"
        )

    def _is_transient(self, cause: BaseException) -> bool:
        return bool(cause.args) and cause.args[0] in _LOCK_ERRORS + _CONNECTION_ERRORS

    def check_settings(self) -> Iterator[CheckMessage]:
        level = self.connection.settings_dict["OPTIONS"].get("isolation_level", "read committed")
        if level and level.lower() != "read committed":
            yield self._isolation_warning(level.upper(), _ISOLATION_HARM, _ISOLATION_HINT)

    def check_server(self) -> Iterator[CheckMessage]:
        yield from super().check_server()
        if not self.connection.settings_dict["OPTIONS"].get("isolation_level", True):
            name = "tx_isolation" if _is_mariadb(self.connection) else "transaction_isolation"
            level = self._scalar(f"SELECT @@{name}").replace("-", " ")
            if level != "READ COMMITTED":
                yield self._isolation_warning(level, _ISOLATION_HARM, _ISOLATION_HINT)
        needed = 2 * max(conf.options().MAX_PAYLOAD_BYTES, STATEMENT_BYTES) + 2**20
        if self._scalar("SELECT @@max_allowed_packet") < needed:
            yield Warning(
                f"Large offers would cut the connection to {self.connection.alias!r}.",
                hint=f"Raise the server's max_allowed_packet to {needed} or more.",
                id="delayqueue.W003",
            )


class Table(base.Table):
    def addressed(self) -> str:
        # Or MariaDB scans a small table, and waits for rows that are none of our business.
        return f"{self.name} FORCE INDEX (PRIMARY)"

    def address(self, kind: str, targets: Sequence[Target]) -> Sql:
        if not self.keyed:
            return super().address(kind, targets)
        keys = [target.key for target in targets]
        return self.sql(f"{{pKind}} = %s AND {{pKey}} IN ({marks(keys)})"), [kind, *keys]

    def mark(self, field: "Field[Any, Any]") -> str:
        return "_binary %s" if field.get_internal_type() == "BinaryField" else "%s"

    def constant(self, field: "Field[Any, Any]", value: Any) -> Sql:
        return ("NULL", []) if value is None else super().constant(field, value)

    def _delete(self, part: Sequence[Target]) -> Sql:
        # Only this form of DELETE takes an index hint, and even so it would scan a short queue
        # and wait for other people's rows. A join from the keys leaves it no such choice.
        if not self.keyed:
            return f"DELETE {self.name} FROM {self.addressed()}", []
        key = self.fields["pKey"].db_type(self.connection)
        key = f"{key} CHARACTER SET utf8mb4 COLLATE {Server(self.connection).exact_collation()}"
        keys = f"JSON_TABLE(%s, '$[*]' COLUMNS (listed {key} PATH '$'))"
        return (
            f"DELETE {self.name} FROM {keys} doomed "
            f"STRAIGHT_JOIN {self.addressed()} ON {self.column['pKey']} = doomed.listed"
        ), [json.dumps([target.key for target in part], ensure_ascii=False)]

    @cached_property
    def polled(self) -> str:
        """The table, as a statement names it when it must follow the poll index."""
        for index in self.model._meta.indexes:
            if "scheduledAt" in index.fields and "priority" in index.fields:
                return f"{self.name} FORCE INDEX ({self.quote(index.name)})"
        return self.name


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
        alias = "" if _is_mariadb(self.table.connection) else "AS new_row "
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
        return f"VALUES({column})" if _is_mariadb(self.table.connection) else f"new_row.{column}"

    def _same(self, compared: Sequence[str]) -> str:
        # BINARY, or a column of the project's own would be compared without regard to case.
        pairs = [(self._old(name), self._new(name)) for name in compared]
        return " AND ".join([f"CAST({a} AS BINARY) <=> CAST({b} AS BINARY)" for a, b in pairs])

    def _unless(self, condition: str, name: str, value: str) -> str:
        return f"{self._old(name)} = IF({condition}, {self._old(name)}, {value})"

    def _key_among(self, keys: Sequence[tuple[str, str]]) -> Sql:
        pair = f"({self._old('pKind')}, {self._old('pKey')})"
        return f"{pair} IN ({marks(keys, '(%s, %s)')})", [part for key in keys for part in key]


class Scout(base.Scout):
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
            fronts += [row[:3] for row in found]
            levels, also = {row[0]: row[3] for row in found if row[3] is not None}, []
        return fronts

    def _step(self, kind: str, level: int) -> Sql:
        """One priority's first due time, and the next priority below it."""
        of_kind = [kind] if self.table.keyed else []
        return self._step_sql, [kind, level, *of_kind, level, *of_kind, level]

    @cached_property
    def _step_sql(self) -> str:
        rows = f"{self.table.polled} WHERE " + ("{pKind} = %s AND" if self.table.keyed else "")
        return self.table.sql(
            f"SELECT %s, %s, (SELECT MIN({{scheduledAt}}) FROM {rows} {{priority}} = %s), "
            f"(SELECT MAX({{priority}}) FROM {rows} {{priority}} < %s)"
        )

    def kinds(self) -> list[str]:
        sql = self.table.sql(f"SELECT DISTINCT {{pKind}} FROM {self.table.polled} ORDER BY 1")
        return [kind for (kind,) in self.table.fetch(sql)]


class Claimer(base.Claimer):
    table: Table

    def _compile(self, wanted: Wanted) -> Sql:
        sql, params = super()._compile(wanted)
        return sql.replace(f"FROM {self.table.name}", f"FROM {self.table.polled}", 1), params
