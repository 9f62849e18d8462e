"""SQLite, which has one writer at a time, so that its write lock stands in for row locks."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from typing import Any

from django.core.checks import CheckMessage, Error, Warning
from django.db import DatabaseError

from . import base
from .base import Claimer
from .base.claimer import ABOVE_EVERY_PRIORITY, Probe
from .base.sql import in_our_transaction, marks
from .base.table import Statement
from .columns import Id, RawRow, RowRef

__all__ = ["Claimer", "DueIndex", "GroupIndex", "Server", "Table", "Upsert"]

# How many seconds to wait for the write lock. Django's five are too few beside a busy writer.
# A request has to be answered before its web server gives up on it, and a handler has more time.
SITE_TIMEOUT, WORKER_TIMEOUT = 20, 60


class Table(base.Table):
    @contextmanager
    def transaction(self, *, savepoint: bool = False, idle_ms: int | None = None) -> Iterator[None]:
        has_lock = in_our_transaction(self.connection)
        with super().transaction(savepoint=savepoint):
            if not has_lock:  # a transaction that has read cannot wait for it, so ask for it first
                self.write_nothing()
            yield

    def rows_per_lookup(self, wanted: int) -> int:
        """Fewer than usual, if SQLite would otherwise read the whole table for each statement.

        It does so when its statistics date from a time when the table was nearly empty.
        """
        size = min(wanted, self.rows_per_write)
        while size > 1 and self._would_scan_for(size):
            size //= 8
        return max(size, 1)

    def _would_scan_for(self, ids: int) -> bool:
        self.connection.ensure_connection()
        ask = f"EXPLAIN QUERY PLAN SELECT * FROM {self.name} WHERE {self.pk} IN ({'?,' * ids}?)"
        with self.connection.wrap_database_errors:  # it reads no row, and so takes no lock
            plan = self.connection.connection.execute(ask, [None] * (ids + 1)).fetchall()
        return any(step.startswith("SCAN") for *_, step in plan)

    def _write(
        self, kind: str, part: Sequence[RowRef], statement: Statement, wait: bool
    ) -> set[Id]:
        (sql, params), (fenced, more) = statement(part), self.fenced(kind, part)
        written = self.fetch(f"{sql} WHERE {fenced} RETURNING {self.pk}", params + more)
        return {id for (id,) in written}


class Upsert(base.Upsert):
    differs = "IS NOT"

    def _atomically(self, parts: int) -> AbstractContextManager[None]:
        return self.table.transaction()

    def _was_inserted(self) -> str:
        ((highest,),) = self.table.fetch(self.table.sql("SELECT MAX({pk}) FROM {table}"))
        return f"{self.table.pk} > {int(highest or 0)}"


class DueIndex(base.DueIndex):
    def _fronts(self, kinds: Sequence[str]) -> Sequence[RawRow]:
        listed = f"kinds (kind) AS (VALUES {marks(kinds, '(%s)')})"
        sql = f"WITH RECURSIVE {listed}, {self._fronts_sql}{self._controlled()}"
        return self.table.fetch(sql, kinds)

    @cached_property
    def _fronts_sql(self) -> str:
        rows = "{table} m WHERE " + self.table.shape.of_kind_sql("levels.kind")
        return self.table.sql(
            f"""levels (kind, level) AS (
                SELECT kind, {ABOVE_EVERY_PRIORITY} FROM kinds
                UNION ALL
                SELECT levels.kind, (
                    SELECT m.{{priority}} + 0 FROM {rows} m.{{priority}} < levels.level
                    ORDER BY m.{{priority}} DESC LIMIT 1
                ) FROM levels WHERE levels.level IS NOT NULL
            )
            SELECT levels.kind, levels.level, (
                SELECT m.{{scheduledAt}} FROM {rows} m.{{priority}} = levels.level
                AND m.{{scheduledAt}} IS NOT NULL ORDER BY m.{{scheduledAt}} LIMIT 1
            ) FROM levels WHERE levels.level < {ABOVE_EVERY_PRIORITY}
            UNION ALL SELECT name, NULL, NULL FROM """
        )


class GroupIndex(base.GroupIndex):
    def _read(self, kinds: Sequence[str], groups: Sequence[str], probe: Probe) -> Sequence[RawRow]:
        table, (ranges, params) = self.table, self._ranges(kinds, probe)
        # CROSS JOIN fixes the order of the loops.
        return table.fetch(
            f"SELECT {self.columns} FROM (SELECT value AS name FROM json_each(%s)) wanted_groups "
            f"CROSS JOIN {ranges} CROSS JOIN {table.name} WHERE {table.pk} IN "
            f"({self._lookup(table.pk, self._is_wanted, probe)} LIMIT {probe.depth})",
            [json.dumps(groups, ensure_ascii=False), *params],
        )


class Server(base.Server):
    single_writer = True
    json_of_bytes = "CAST({} AS TEXT)"
    now_ms_sql = "SELECT (julianday('now') - 2440587.5) * 86400000"

    def number_check(self, column: str) -> str:
        return f"typeof({self.connection.ops.quote_name(column)}) NOT IN ('text', 'blob')"

    def _is_transient(self, error: DatabaseError) -> bool:
        code = getattr(error.__cause__, "sqlite_errorcode", 0) & 0xFF
        return code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)

    def abandon(self) -> None:
        if self.connection.connection is not None:
            with suppress(sqlite3.Error):
                self.connection.connection.interrupt()
                # Or the thread, were it to wake, would go on writing outside its transaction.
                self.connection.needs_rollback = True
                self.connection.connection.rollback()

    def readers_block_writers(self) -> bool:
        return bool(self._scalar("PRAGMA journal_mode") != "wal")

    def worker_options(self) -> dict[str, object]:
        if self._sets_pragma("query_only"):  # it would refuse to begin an immediate transaction
            return {"timeout": WORKER_TIMEOUT}
        return {"transaction_mode": "IMMEDIATE", "timeout": WORKER_TIMEOUT}

    def missing_settings(self) -> list[str]:
        missing = self._missing_options()
        options = f'DATABASES["{self.connection.alias}"]["OPTIONS"]'
        if missing and not self._options:
            entries = [f'    "{name}": {json.dumps(value)},' for name, value in missing.items()]
            return [f"{options} = {{", *entries, "}"]
        # An init_command is added to and not repeated, since it may hold an encryption key.
        return [
            f'{options}["{name}"] += "; {value}"'
            if name in self._options
            else f'{options}["{name}"] = {json.dumps(value)}'
            for name, value in missing.items()
        ]

    def _missing_options(self) -> dict[str, object]:
        """The advised OPTIONS that the project has not set, to any value."""
        missing: dict[str, object] = {}
        if "transaction_mode" not in self._options:
            missing["transaction_mode"] = "IMMEDIATE"
        if "timeout" not in self._options and not self._sets_pragma("busy_timeout"):
            missing["timeout"] = SITE_TIMEOUT
        # WAL mode is kept in the file, so another program may have turned it on.
        if not self._sets_pragma("journal_mode") and self.readers_block_writers():
            missing["init_command"] = "PRAGMA journal_mode = WAL"
        return missing

    @property
    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = self.connection.settings_dict["OPTIONS"]
        return options

    def _sets_pragma(self, name: str) -> bool:
        return name in self._options.get("init_command", "").lower()

    def check_settings(self) -> Iterator[CheckMessage]:
        if sqlite3.sqlite_version_info < (3, 35):
            yield Error(
                f"SQLite {sqlite3.sqlite_version} has no RETURNING clause.",
                hint="Use a Python that is built with SQLite 3.35 or later.",
                id="delayqueue.E003",
            )

    def check_server(self) -> Iterator[CheckMessage]:
        yield from ()

    def check_deployment(self) -> Iterator[CheckMessage]:
        mode = self._options.get("transaction_mode") or ""
        if mode.upper() not in ("IMMEDIATE", "EXCLUSIVE"):
            yield Warning(
                f"On the SQLite database {self.connection.alias!r}, a transaction that reads and "
                "then writes fails with 'database is locked' if a worker is writing just then.",
                hint='Add "transaction_mode": "IMMEDIATE" to its OPTIONS, and it waits instead.',
                id="delayqueue.W002",
            )
