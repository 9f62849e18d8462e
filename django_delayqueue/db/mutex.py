"""A lock for a whole job, which the database or the system frees if its holder is killed.

It is named after what the database calls itself, because settings can spell one database in many
ways: a service file, a pooler's alias, a URI, a relative path or a link.
"""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from ..exceptions import ConfigurationError


class Lock(Protocol):
    """A lock that may be lost while it is held."""

    def acquire(self) -> bool: ...

    def is_held(self) -> bool:
        """False once it has been lost, for instance to a restart of the server."""

    def close(self) -> None: ...


@contextmanager
def mutex(connection: BaseDatabaseWrapper, name: str) -> Iterator[Lock | None]:
    """Yield the lock, or None if another has it. It is held on a connection of its own."""
    with closing(_LOCKS[connection.vendor](connection, name)) as lock:
        yield lock if lock.acquire() else None


class _ServerLock:
    """A lock that a database server keeps for one connection."""

    held_sql: str
    release_sql: str

    def __init__(self, connection: BaseDatabaseWrapper, name: str) -> None:
        self.name, self.own = name, connection.copy()
        # Not from the pool, where the job itself may need the last connection.
        self.own.settings_dict["OPTIONS"].pop("pool", None)
        self.own.settings_dict["AUTOCOMMIT"] = True

    def is_held(self) -> bool:
        try:
            return bool(self._run(self.held_sql))
        except Error:
            return False

    def close(self) -> None:
        # Closing would free it too, but only a moment later. A lost connection has freed it.
        with closing(self.own), suppress(Error):
            if self.own.connection is not None:
                self._run(self.release_sql)

    def _digest(self, database: str) -> str:
        return hashlib.sha256(f"{database}/{self.name}".encode()).hexdigest()[:15]

    def _run(self, sql: str) -> Any:
        with self.own.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchone()[0] if cursor.description else None


class _AdvisoryLock(_ServerLock):
    """A transaction's lock, which works through PgBouncer too. Idle, it holds no vacuum back."""

    held_sql = (
        "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
    )
    release_sql = "ROLLBACK"

    def acquire(self) -> bool:
        self._run("BEGIN ISOLATION LEVEL READ COMMITTED")
        # Through pg_settings, because there is no transaction_timeout before PostgreSQL 17.
        self._run(
            "SELECT set_config(name, '0', true) FROM pg_settings "
            "WHERE name IN ('idle_in_transaction_session_timeout', 'transaction_timeout')"
        )
        key = int(self._digest(self._run("SELECT current_database()")), 16)
        return bool(self._run(f"SELECT pg_try_advisory_xact_lock({key})"))


class _NamedLock(_ServerLock):
    """MySQL's GET_LOCK."""

    held_sql = "SELECT IS_USED_LOCK(@delayqueue_lock) = CONNECTION_ID()"
    release_sql = "DO RELEASE_LOCK(@delayqueue_lock)"

    def acquire(self) -> bool:
        digest = self._digest(self._run("SELECT DATABASE()"))
        self._run(f"SET SESSION wait_timeout = 604800, @delayqueue_lock = 'delayqueue_{digest}'")
        try:
            return bool(self._run("SELECT GET_LOCK(@delayqueue_lock, 0)"))
        except Error as error:
            if "GET_LOCK" not in str(error):  # each cluster's refusal has a code of its own
                raise
            raise ConfigurationError(
                f"The {self.name} lock needs GET_LOCK, which the database {self.own.alias!r} "
                f"refuses, as a Galera cluster may: {error}"
            ) from error


class _FileLock:
    """An exclusive transaction on an empty database beside the real one."""

    def __init__(self, connection: BaseDatabaseWrapper, name: str) -> None:
        with connection.cursor() as cursor:
            cursor.execute("SELECT file FROM pragma_database_list WHERE name = 'main'")
            (database,) = cursor.fetchone()
        if not database:
            raise ConfigurationError(
                f"The {name} lock needs a file, but the database {connection.alias!r} is in memory."
            )
        self.path = Path(f"{Path(database).resolve()}-{name}")
        self.file = sqlite3.connect(self.path, timeout=0)
        self.inode = self.path.stat().st_ino

    def acquire(self) -> bool:
        try:
            self.file.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            return False
        return True

    def is_held(self) -> bool:
        # Once the file is removed, the next job makes another and locks that.
        try:
            return self.path.stat().st_ino == self.inode
        except FileNotFoundError:
            return False

    def close(self) -> None:
        self.file.close()


_LOCKS: dict[str, type[_AdvisoryLock | _NamedLock | _FileLock]] = {
    "postgresql": _AdvisoryLock,
    "mysql": _NamedLock,
    "sqlite": _FileLock,
}
