"""A PostgreSQL server and its sessions: what they can do, and how they fail."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from django.core.checks import CheckMessage
from django.db import DatabaseError, OperationalError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Index, Model

from ..._compat import begin_left_to_us
from .. import base
from ..base import Activity

_ACTIVE, _IN_TRANSACTION, _IN_FAILED_TRANSACTION = 1, 2, 3  # libpq's, the same in both drivers

_OF_ONE_SESSION = """
    SELECT state IS NOT NULL AND wait_event_type IS DISTINCT FROM 'Client',
        wait_event = 'ClientRead' AND state_change < now() - make_interval(secs => %s)
    FROM pg_stat_activity WHERE pid = %s"""
_ANY_LONG_STATEMENT = """
    SELECT 1 FROM pg_stat_activity
    WHERE usename = session_user AND datname = current_database() AND state = 'active'
        AND wait_event_type IS DISTINCT FROM 'Client'
        AND query_start BETWEEN now() - make_interval(secs => %s) AND now() - interval '1 s'"""


def is_behind_pooler(driver: Any) -> bool:
    """Whether a pooler such as PgBouncer has made up the pid that the driver was told."""
    with driver.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return bool(cursor.fetchone()[0] != driver.info.backend_pid)


class Session(base.Session):
    def _identify(self) -> tuple[int, int]:
        return self.driver.fileno(), self.driver.info.backend_pid

    def _activity(self, other: Any, waited: float) -> Activity:
        with other.cursor() as cursor:
            cursor.execute("SET LOCAL ROLE NONE")  # a default role cannot see its login's sessions
            if is_behind_pooler(other):
                # There is no telling which session is ours, so any that began as late may be.
                cursor.execute(_ANY_LONG_STATEMENT, [waited + 1])
                return Activity.BUSY if cursor.fetchone() else Activity.UNKNOWN
            cursor.execute(_OF_ONE_SESSION, [waited / 2, self._id])
            is_busy, is_idle = cursor.fetchone() or (False, True)
        return Activity.BUSY if is_busy else Activity.IDLE if is_idle else Activity.UNKNOWN

    def cancel(self) -> None:
        with suppress(self._module.Error), self._connect() as other, other.cursor() as cursor:
            if not is_behind_pooler(other):
                cursor.execute("SET LOCAL ROLE NONE")
                cursor.execute("SELECT pg_cancel_backend(%s)", [self._id])

    def ping(self) -> bool:
        # Both drivers let threads share a connection. A transaction that has failed refuses the
        # statement, but that restarts its timer too.
        status = self.driver.info.transaction_status
        if status in (_IN_TRANSACTION, _IN_FAILED_TRANSACTION):
            with suppress(self._module.Error), self.driver.cursor() as cursor:
                cursor.execute("SELECT 1")
        return bool(status != _ACTIVE)


CHANNEL = "delayqueue"
_TRANSIENT_STATES = (
    *("40001", "40P01"),  # a serialization failure or a deadlock
    *("08", "25P03", "57P05"),  # the connection was lost, or was closed for being idle
    *("53300", "57P01", "57P02", "57P03"),  # the server is full, stopping or starting
)
# The table, index, column or constraint exists.
_DONE_STATES = ("42P07", "42701", "42710")
_READ_ONLY = "25006"
_ISOLATION_HARM = "claims and exactly-once handlers fail whenever their rows have changed"


class Listener:
    """A LISTEN connection. A worker holds it throughout, so it is not one of Django's."""

    def __init__(self, django: BaseDatabaseWrapper) -> None:
        self.errors = django.wrap_database_errors
        with self.errors:
            driver = django.Database  # type: ignore[attr-defined]
            self.line = driver.connect(**django.get_connection_params(), autocommit=True)

    def start(self) -> bool:
        with self.errors:
            if is_behind_pooler(self.line):  # which would pass our hints to other clients
                return False
            self.line.execute(f"LISTEN {CHANNEL}")
        return True

    def fileno(self) -> int:
        return int(self.line.fileno())

    def heard(self) -> set[str]:
        with self.errors:
            return {notice.payload for notice in self.line.notifies(timeout=0)}

    def close(self) -> None:
        self.line.close()


class Server(base.Server):
    session_class = Session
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
            *self.vacuum_sql(table),
            # After sampling one row, the planner would think kinds unique and use the wrong index.
            f'ALTER TABLE {table} ALTER "pKind" SET (n_distinct = 1)',
            # A claim adds a second entry beside each row's first, and would split every full page.
            *[f"ALTER INDEX {index} SET (fillfactor = 48)" for index in unique_indexes],
        ]

    def vacuum_sql(self, table: str) -> list[str]:
        # The default waits until a fifth of the table is dead, and claims scan dead rows.
        return [
            f"ALTER TABLE {table} SET (autovacuum_vacuum_scale_factor = 0.01, "
            "autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_limit = 2000)"
        ]

    def add_index(self, editor: Any, model: type[Model], index: Index) -> None:
        concurrently = not self.connection.in_atomic_block
        is_valid = self._index_validity(model._meta.db_table, index.name)
        if is_valid is False:  # a concurrent build that was interrupted has left it
            editor.remove_index(model, index, concurrently=concurrently)
        if not is_valid or editor.collect_sql:
            editor.add_index(model, index, concurrently=concurrently)

    def has_index(self, table: str, name: str) -> bool:
        return bool(self._index_validity(table, name))

    def _index_validity(self, table: str, name: str) -> bool | None:
        """None if the table has no such index."""
        with self.connection.cursor() as cursor:
            cursor.execute(
                "SELECT indisvalid FROM pg_index JOIN pg_class ON oid = indexrelid "
                "WHERE indrelid = to_regclass(%s) AND relname = %s",
                [self.connection.ops.quote_name(table), name],
            )
            return next((is_valid for (is_valid,) in cursor.fetchall()), None)

    @contextmanager
    def short_lock_wait(self, sql: str) -> Iterator[None]:
        if " CONCURRENTLY " in sql:  # which holds nobody up, and cannot be in a transaction
            yield
            return
        with transaction.atomic(self.connection.alias):
            before = self._scalar("SHOW lock_timeout")
            self._execute_unlogged("SET LOCAL lock_timeout = 200")
            yield
            self._execute_unlogged("SELECT set_config('lock_timeout', %s, true)", [before])

    def is_lock_timeout(self, error: DatabaseError) -> bool:
        return _sqlstate(error) == "55P03"

    def is_already_done(self, error: DatabaseError) -> bool:
        return _sqlstate(error) in _DONE_STATES

    def is_missing_schema(self, error: BaseException) -> bool:
        return _sqlstate(error) in ("42703", "42P01")

    @contextmanager
    def transaction(self, idle_ms: int) -> Iterator[None]:
        with transaction.atomic(self.connection.alias):
            # LOCAL, so that it works through PgBouncer and leaves the session as it was. The
            # second setting is for a client that stops reading while the server sends it rows.
            names = ("idle_in_transaction_session_timeout", "tcp_user_timeout")
            statements = [f"SET LOCAL {name} = {idle_ms}" for name in names]
            if self.connection.settings_dict["OPTIONS"].get("server_side_binding"):
                for sql in statements:  # which may be prepared, and so cannot be joined
                    self._execute_unlogged(sql)
            else:
                with begin_left_to_us(self.connection.connection) as is_ours:  # saves a round trip
                    begin = ["BEGIN /* delayqueue */"] if is_ours else []
                    self._execute_unlogged("; ".join(begin + statements))
            yield

    def _is_transient(self, error: DatabaseError) -> bool:
        if state := _sqlstate(error):
            return state.startswith(_TRANSIENT_STATES)
        # The server did not answer at all. psycopg2 may report that as a bare DatabaseError.
        return type(error) in (OperationalError, DatabaseError)

    def is_read_only(self, error: BaseException) -> bool:
        return _sqlstate(error) == _READ_ONLY

    @property
    def is_pooled(self) -> bool:
        return bool(self.connection.settings_dict["OPTIONS"].get("pool"))

    def reset_pool(self) -> None:
        with suppress(KeyError):  # another thread has just done so
            self.connection.close_pool()  # type: ignore[attr-defined]

    def notify(self, kind: str) -> None:
        if self.connection.connection is not None:
            self._execute_unlogged("SELECT pg_notify(%s, %s)", [CHANNEL, kind])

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


def _sqlstate(error: BaseException) -> str | None:
    cause = error.__cause__
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)  # or psycopg2's
