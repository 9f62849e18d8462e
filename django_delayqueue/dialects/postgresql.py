"""PostgreSQL does each operation in one statement, so a frozen process holds no row locks.

A queue's statistics are always stale, so the statements leave the planner no choice: they have
no joins, and they hide array sizes and limits in subqueries, which makes an index look best.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from django.core.checks import CheckMessage
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Field

from . import base
from .base.scout import PAUSED
from .base.sql import Sql
from .base.table import Changes, Statement
from .rows import OFFERED, NewRow, Target, Wanted

CHANNEL = "delayqueue"
_BELOW_EVERY_PRIORITY = -(2**15) - 1
_FEW_ROWS, _MANY_ROWS = 1000, 10_000
# Serialization failure, deadlock, too many connections, and the server stopping or starting.
_TRANSIENT_STATES = ("40001", "40P01", "53300", "57P01", "57P02", "57P03", "57P05", "08")
_ISOLATION_HARM = "claims and exactly-once handlers fail whenever their rows have changed"


class Listener:
    """Outside Django's connections and its pool, since it is held for as long as a worker runs."""

    def __init__(self, django: BaseDatabaseWrapper) -> None:
        self.errors = django.wrap_database_errors
        with self.errors:
            driver = django.Database  # type: ignore[attr-defined]
            self.line = driver.connect(**django.get_connection_params(), autocommit=True)

    def start(self) -> bool:
        with self.errors:
            # A pooler makes up the pid that it reports, and would pass our hints to other clients.
            (pid,) = self.line.execute("SELECT pg_backend_pid()").fetchone()
            if pid == self.line.info.backend_pid:
                self.line.execute(f"LISTEN {CHANNEL}")
                return True
        return False

    def fileno(self) -> int:
        return int(self.line.fileno())

    def heard(self) -> set[str]:
        with self.errors:
            return {notice.payload for notice in self.line.notifies(timeout=0)}

    def close(self) -> None:
        self.line.close()


class Server(base.Server):
    can_notify = True
    # Once a vacuum has found the table empty, every index looks as cheap as the primary key. The
    # planner would look for ids in the poll index, and read the whole of it for each.
    mistakes_indexes = True
    # jsonb refuses \u0000. Escaped backslashes go first, so that they cannot pass for one.
    json_of_bytes = (
        "replace(replace(convert_from({}, 'UTF8'), E'\\\\\\\\', E'\\\\u005c'), "
        "E'\\\\u0000', E'\\\\ufffd')::jsonb"
    )
    now_ms_sql = "SELECT extract(epoch FROM clock_timestamp()) * 1000"

    def exact_collation(self) -> str:
        return "C"

    def tuning_sql(self, table: str, unique_indexes: Sequence[str]) -> list[str]:
        return [
            # The default waits until a fifth of the table is dead, and every claim walks the dead.
            f"ALTER TABLE {table} SET (autovacuum_vacuum_scale_factor = 0.01, "
            "autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_limit = 2000)",
            # From a sample of one row it would take kinds for unique, and claim by the key's index.
            f'ALTER TABLE {table} ALTER "pKind" SET (n_distinct = 1)',
            # A claim adds a second entry beside each row's first, and would split every full page.
            *[f"ALTER INDEX {index} SET (fillfactor = 48)" for index in unique_indexes],
        ]

    def _is_transient(self, cause: BaseException) -> bool:
        state = getattr(cause, "sqlstate", None)
        return state is None or str(state).startswith(_TRANSIENT_STATES)

    @property
    def is_pooled(self) -> bool:
        return bool(self.connection.settings_dict["OPTIONS"].get("pool"))

    def notify(self, kind: str) -> None:
        # A hint and no query of the application's, so it goes past Django's query log.
        if self.connection.connection is not None:
            with self.connection.wrap_database_errors, self.connection.connection.cursor() as line:
                line.execute("SELECT pg_notify(%s, %s)", [CHANNEL, kind])

    def listen(self) -> Listener | None:
        if self.connection.Database.__name__ != "psycopg":  # type: ignore[attr-defined]
            return None
        listener, started = Listener(self.connection), False
        try:
            started = listener.start()
        finally:
            if not started:
                listener.close()
        return listener if started else None

    def check_settings(self) -> Iterator[CheckMessage]:
        level = self.connection.settings_dict["OPTIONS"].get("isolation_level")
        if isinstance(level, int) and level > 2:  # psycopg's IsolationLevel.READ_COMMITTED
            yield self._isolation_warning(
                "REPEATABLE READ" if level == 3 else "SERIALIZABLE",
                _ISOLATION_HARM,
                'Remove "isolation_level" from its OPTIONS, or give queues an alias without it.',
            )

    def check_server(self) -> Iterator[CheckMessage]:
        yield from super().check_server()
        level = self._scalar("SHOW default_transaction_isolation").upper()
        if not level.startswith("READ"):
            hint = "Set default_transaction_isolation to 'read committed' for this role."
            yield self._isolation_warning(level, _ISOLATION_HARM, hint)


def _array_literal(values: Sequence[Any]) -> str | list[Any]:
    """The commonest arrays as text, which is several times faster than leaving it to the driver."""
    types = set(map(type, values))
    if types == {int}:
        return "{" + ",".join(map(str, values)) + "}"
    if types == {bytes}:
        return r"{\\x" + r",\\x".join(map(bytes.hex, values)) + "}"
    if types == {str}:
        escaped = "\0".join(values).replace("\\", "\\\\").replace('"', '\\"')  # no value has a NUL
        return '{"' + escaped.replace("\0", '","') + '"}'
    return list(values)


class Table(base.Table):
    rows_per_write = 1000
    json_as_text = "{}::text"

    def array(self, field: "Field[Any, Any]", values: Sequence[Any]) -> Sql:
        return f"%s::{self._type(field)}[]", [_array_literal(values)]

    def among(self, ids: Sequence[Any]) -> Sql:
        array, params = self.array(self.model._meta.pk, ids)
        return f"{self.pk} = ANY({array})", params

    def address(self, kind: str, targets: Sequence[Target]) -> Sql:
        if len(targets) == 1:
            return f"{self.pk} = %s", [targets[0].id]
        array, params = self.array(self.model._meta.pk, [target.id for target in targets])
        return f"{self.pk} = ANY(ARRAY(SELECT unnest({array})))", params

    def constant(self, field: "Field[Any, Any]", value: Any) -> Sql:
        return f"%s::{self._type(field)}", [value]

    def analyse_if_underestimated(self) -> bool:
        # Without pages, or before the first analysis, the planner goes by the table's size.
        ((is_wrong,),) = self.fetch(
            f"SELECT CASE WHEN relpages > 0 AND reltuples BETWEEN 0 AND {_FEW_ROWS} "
            f"AND pg_has_role(relowner, 'USAGE') "
            f"THEN EXISTS (SELECT FROM {self.name} OFFSET {_MANY_ROWS}) END "
            "FROM pg_class WHERE oid = %s::text::regclass",
            [self.name],
        )
        if is_wrong:
            self.execute(f"ANALYZE (SKIP_LOCKED) {self.name}")
        return bool(is_wrong)

    def _type(self, field: "Field[Any, Any]") -> str:
        # Without its length, since a cast would cut a longer value short where a column refuses it.
        return re.sub(r"^varchar\(\d+\)", "varchar", str(field.cast_db_type(self.connection)))

    def _locking(self, lock: str | None) -> str:
        order = self.column["pKey"] if self.keyed else self.pk
        return (f" ORDER BY {order}" if lock == "wait" else "") + super()._locking(lock)

    def _locked(self, kind: str, part: Sequence[Target], wait: bool) -> Sql:
        fenced, params = self.fenced(kind, part)
        if wait and len(part) == 1:
            return fenced, params
        locking = self._locking("wait" if wait else "skip")
        rows = f"SELECT {self.pk} FROM {self.name} WHERE {fenced}{locking}"
        return f"{self.pk} = ANY(ARRAY({rows}))", params

    def _write(
        self, kind: str, part: Sequence[Target], statement: Statement, wait: bool
    ) -> set[Any]:
        (sql, params), (locked, more) = statement(part), self._locked(kind, part, wait)
        return {
            id for (id,) in self.fetch(f"{sql} WHERE {locked} RETURNING {self.pk}", params + more)
        }

    def _move(self, kind: str, part: Sequence[Target], copy: Statement, wait: bool) -> set[Any]:
        (locked, params), (sql, more) = self._locked(kind, part, wait), copy(part)
        moved = self.fetch(
            f"WITH gone AS (DELETE FROM {self.name} WHERE {locked} RETURNING *), "
            f"copied AS ({sql} FROM gone) SELECT {self.pk} FROM gone",
            params + more,
        )
        return {id for (id,) in moved}


class Upsert(base.Upsert):
    table: Table
    rows_per_statement = 2500  # with a table's own columns, still under 65,535 parameters

    def _source(self, rows: Sequence[NewRow], columns: Sequence[str]) -> Sql:
        if len(rows) == 1 or len(columns) > len(OFFERED):  # a column of arrays cannot be unnested
            return super()._source(rows, columns)
        selected, params = [], []
        for name, values in zip(OFFERED, zip(*rows, strict=True), strict=False):
            field = self.table.fields[name]
            if values.count(values[0]) == len(values):
                sql, more = self.table.constant(field, values[0])
                selected.append(sql)
            else:
                sql, more = self.table.array(field, values)
                selected.append(f"unnest({sql})")
            params += more
        return f"SELECT {', '.join(selected)}", params

    def _key_among(self, keys: Sequence[tuple[str, str]]) -> Sql:
        joined = self.table.sql("(old_row.{pKind} || '|' || old_row.{pKey})")
        return f"{joined} = ANY(%s::text[])", [[f"{kind}|{key}" for kind, key in keys]]

    def _was_inserted(self) -> str:
        return "xmax = 0"


class Scout(base.Scout):
    def _fronts(self, kinds: Sequence[str]) -> Sequence[Any]:
        return self.table.fetch(self._fronts_sql, [_array_literal(kinds)])

    @cached_property
    def _fronts_sql(self) -> str:
        # Nulls sort last here, so one step upwards gives both a priority and its first due time.
        # The hidden count of kinds and the condition that always holds make the planner expect few
        # steps. Or, with many kinds or a once large index, the JIT would compile every survey.
        of_kind = "m.{pKind} = fronts.kind AND" if self.table.keyed else ""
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


class Claimer(base.Claimer):
    limit_sql = "LIMIT (SELECT %s::bigint)"
    byte_length = "octet_length"

    def claim(self, wanted: Wanted, stamp: Changes) -> Sequence[Any]:
        due, params = self._due(wanted)
        changes, more = self._stamp(stamp)
        table, pk = self.table.name, self.table.pk
        # Without MATERIALIZED the subquery may run again for each row, and pass its limit.
        rows = self.table.fetch(
            f"WITH due AS MATERIALIZED ({due}), stamped AS (UPDATE {table} SET {changes} "
            f"WHERE {pk} = ANY(ARRAY(SELECT {pk} FROM due))) SELECT * FROM due",
            params + more,
        )
        # A filter that joins can give a row more than once.
        return rows if wanted.where is None else list({row[0]: row for row in rows}.values())
