"""A MySQL or MariaDB server and its sessions: what they can do, and how they fail."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

from django.core.checks import CheckMessage, Warning
from django.db import DatabaseError, Error, transaction

from ...core import conf
from .. import base
from ..base import Activity
from ..columns import (
    STATEMENT_BYTES,
)


def is_mariadb(connection: Any) -> bool:
    return bool(connection.mysql_is_mariadb)


_OF_ONE_SESSION = """SELECT CONNECTION_ID(), MAX(command <> 'Sleep'), MAX(time)
    FROM information_schema.processlist WHERE id = %s"""
_HAS_OTHER_PRIMARIES = """SHOW VARIABLES WHERE (variable_name, value) IN
    (('wsrep_on', 'ON'), ('group_replication_single_primary_mode', 'OFF'))"""
_UNBUFFERED = {"SSCursor", "CursorUseResultMixIn"}
_OUT_OF_SYNC = 2014


@cache
def _locking(cursor_class: type) -> type:
    """Subclass a cursor to take its connection's lock, as these drivers are not thread-safe."""

    def locked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(cursor: Any, *args: Any, **kwargs: Any) -> Any:
            # A closed cursor has no connection.
            with getattr(cursor.connection, "delayqueue_lock", nullcontext()):
                return method(cursor, *args, **kwargs)

        return call

    names = ("execute", "executemany", "callproc", "mogrify", "nextset", "close")
    methods = {name: locked(getattr(cursor_class, name)) for name in names}
    return type(cursor_class.__name__, (cursor_class,), methods)


class Session(base.Session):
    def _identify(self) -> tuple[int, int]:
        has_fileno = getattr(self.driver, "_sock", self.driver)  # PyMySQL shows only its socket
        return has_fileno.fileno(), self.driver.thread_id()

    def _activity(self, other: Any, waited: float) -> Activity:
        with other.cursor() as cursor:
            cursor.execute(_OF_ONE_SESSION, [self._id])
            own_id, is_busy, seconds = cursor.fetchone()
            if is_busy:
                return Activity.BUSY
            # A proxy makes up the ids that it reports, and a cluster has sessions on other nodes.
            if own_id != other.thread_id() or cursor.execute(_HAS_OTHER_PRIMARIES):
                return Activity.UNKNOWN
        return Activity.IDLE if seconds is None or seconds >= waited // 2 else Activity.UNKNOWN

    def allow_pings(self) -> None:
        driver = self.driver
        driver.delayqueue_streams = False
        if hasattr(driver, "delayqueue_lock"):
            return
        plain_cursor = driver.cursor

        def cursor(*args: Any, **kwargs: Any) -> Any:
            chosen = next(iter([*args, *kwargs.values()]), None) or driver.cursorclass
            if _UNBUFFERED & {each.__name__ for each in chosen.__mro__}:
                with driver.delayqueue_lock:
                    driver.delayqueue_streams = True
            return plain_cursor(_locking(chosen))

        driver.delayqueue_lock, driver.cursor = threading.RLock(), cursor

    def ping(self) -> bool:
        driver = self.driver
        if not driver.delayqueue_lock.acquire(blocking=False):
            return False
        try:
            # With result sets still unread, mysqlclient refuses a query. PyMySQL would drop them.
            has_unread = getattr(getattr(driver, "_result", None), "has_next", 0)
            if driver.delayqueue_streams or has_unread:
                return False
            driver.query("DO 0")
        except self._module.Error as error:
            return _OUT_OF_SYNC not in error.args
        finally:
            driver.delayqueue_lock.release()
        return True


# The last three are how Galera and Group Replication refuse a commit that conflicts.
_LOCK_ERRORS = (1020, 1205, 1213, 1180, 3100, 3101)
# The last is a Galera node that has lost its cluster.
_READ_ONLY_ERRORS = (1290, 1792, 1836, 1047)
_CONNECTION_ERRORS = (1040, 1053, 1158, 1159, 1160, 1161, 1927, 2002, 2003, 2006, 2013, 2026, 4031)
# The table, column, index, foreign key or check exists; or what is to be dropped does not.
_DONE_ERRORS = (1050, 1060, 1061, 1826, 3822, 1051, 1091)
_ISOLATION_HARM = "claims lock the gaps between rows and deadlock with offers"
_ISOLATION_HINT = 'Put "isolation_level": "read committed", the default, in its OPTIONS.'


def _code(error: BaseException) -> object:
    return error.args[0] if error.args else None


class Server(base.Server):
    # With IS NULL alone, it reads and sorts every match. The added condition is never true.
    null_in_index = f"({{0}} IS NULL OR {{0}} < {1 - 2**63})"
    # UTC_TIMESTAMP, because UNIX_TIMESTAMP(NOW()) is ambiguous when the clocks go back.
    now_ms_sql = "SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000"

    @property
    def json_of_bytes(self) -> str:  # type: ignore[override]
        if is_mariadb(self.connection):
            return "CONVERT({} USING utf8mb4) COLLATE utf8mb4_bin"
        return "CAST(CONVERT({} USING utf8mb4) AS JSON)"

    @property
    def session_class(self) -> type[Session] | None:  # type: ignore[override]
        driver = self.connection.Database.__name__  # type: ignore[attr-defined]
        return Session if driver in ("MySQLdb", "pymysql") else None  # others hide their sockets

    def exact_collation(self) -> str:
        # utf8mb4_bin would still ignore trailing spaces.
        return "utf8mb4_nopad_bin" if is_mariadb(self.connection) else "utf8mb4_0900_bin"

    def unicode_collation(self) -> str:
        return "utf8mb4_general_ci"

    def cluster_sql(self, table: str, name: str, pk: str, *, undo: bool = False) -> str:
        if undo:
            return f"ALTER TABLE {table} DROP PRIMARY KEY, ADD PRIMARY KEY ({pk}), DROP KEY {name}"
        return (
            f"ALTER TABLE {table} DROP PRIMARY KEY, ADD PRIMARY KEY (`pKind`, `pKey`), "
            f"ADD KEY {name} ({pk})"
        )

    @contextmanager
    def short_lock_wait(self, sql: str) -> Iterator[None]:
        setting = "SET SESSION lock_wait_timeout = {}, SESSION innodb_lock_wait_timeout = {}"
        before = [self._scalar(f"SELECT @@{of}lock_wait_timeout") for of in ("", "innodb_")]
        driver = self.connection.connection
        self._execute_unlogged(setting.format(1, 1))  # the least that MySQL takes
        try:
            yield
        finally:
            # Through the driver, since Django runs nothing in a transaction that has failed.
            # If this fails too, the session is gone, and its settings with it.
            with suppress(Error), self.connection.wrap_database_errors, driver.cursor() as cursor:
                cursor.execute(setting.format(*before))

    def is_lock_timeout(self, error: DatabaseError) -> bool:
        return _code(error) in (1205, 1213)

    def is_already_done(self, error: DatabaseError) -> bool:
        return _code(error) in _DONE_ERRORS

    def is_missing_schema(self, error: BaseException) -> bool:
        return _code(error) in (1054, 1146)

    @contextmanager
    def transaction(self, idle_ms: int) -> Iterator[None]:
        # These can be set only for a session, so they are put back afterwards. The second is for
        # a client that stops reading while the server sends it rows. The driver sees that
        # autocommit is off already, and so saves the round trip that atomic() would ask of it.
        seconds, is_set = math.ceil(idle_ms / 1000), True
        self.connection.ensure_connection()
        self._execute_unlogged(
            "SET @delayqueue_wait = @@wait_timeout, @delayqueue_write = @@net_write_timeout, "
            f"SESSION wait_timeout = {seconds}, SESSION net_write_timeout = {seconds}, "
            "SESSION autocommit = 0"
        )
        driver = self.connection.connection

        def put_back() -> None:
            nonlocal is_set
            if is_set and self.connection.connection is driver:
                is_set = False
                with suppress(Error):  # the session is gone, and its settings with it
                    self._execute_unlogged(
                        "SET SESSION wait_timeout = @delayqueue_wait, "
                        "SESSION net_write_timeout = @delayqueue_write, "
                        f"SESSION autocommit = {self.connection.autocommit:d}"
                    )

        try:
            with transaction.atomic(self.connection.alias):
                self.connection.on_commit(put_back)  # ahead of other callbacks, which may be slow
                yield
        finally:
            put_back()

    def _is_transient(self, error: DatabaseError) -> bool:
        return _code(error) in _LOCK_ERRORS + _CONNECTION_ERRORS

    def is_read_only(self, error: BaseException) -> bool:
        return _code(error) in _READ_ONLY_ERRORS

    def check_settings(self) -> Iterator[CheckMessage]:
        level = self.connection.settings_dict["OPTIONS"].get("isolation_level", "read committed")
        if level and level.lower() != "read committed":
            yield self._isolation_warning(level.upper(), _ISOLATION_HARM, _ISOLATION_HINT)

    def check_server(self) -> Iterator[CheckMessage]:
        yield from super().check_server()
        version = self.connection.mysql_version  # type: ignore[attr-defined]
        if not is_mariadb(self.connection) and version < (8, 0, 19):
            yield self._too_old("row aliases in INSERT")
        if not self.connection.settings_dict["OPTIONS"].get("isolation_level", True):
            name = "tx_isolation" if is_mariadb(self.connection) else "transaction_isolation"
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
