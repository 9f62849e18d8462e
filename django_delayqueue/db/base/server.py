"""How a database behaves, apart from the statements on a queue's table."""

import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from enum import Enum, auto
from typing import Any, Protocol

from django.core.checks import CheckMessage, Error, Warning
from django.db import DatabaseError, InterfaceError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.models import Index, Model

ASK_TIMEOUT = 3


class Activity(Enum):
    """What a session is doing, as far as another connection can tell."""

    BUSY = auto()
    """It is running a statement, or waiting for a lock."""
    IDLE = auto()
    """It has been waiting for its client, or has ended."""
    UNKNOWN = auto()
    """The server answers, but cannot say, as behind a pooler."""
    UNREACHABLE = auto()
    """It refuses a new connection, or does not answer it. It may only be busy."""


class Session:
    """The server's side of an open connection, as a thread that does not own it can reach it."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        """Call this in the connection's own thread. A driver may answer no other while it waits."""
        self.connection = connection
        self.driver: Any = connection.connection
        self._socket, self._id = self._identify()
        self._module: Any = connection.Database  # type: ignore[attr-defined]

    def _identify(self) -> tuple[int, int]:
        """The socket's file descriptor, and the server's id of the session."""
        raise NotImplementedError

    def activity(self, waited: float) -> Activity:
        """Ask, on a new connection, what became of a statement sent `waited` seconds ago."""
        if self._seconds_since_data() < waited / 2:
            return Activity.BUSY  # the answer is coming in, over a slow link
        try:
            with self._connect() as other:
                return self._activity(other, waited)
        except self._module.Error:
            return Activity.UNREACHABLE

    def _connect(self) -> AbstractContextManager[Any]:
        # Not through Django, whose pool may be empty or hold only more silent connections.
        params = {**self.connection.get_connection_params(), "connect_timeout": ASK_TIMEOUT}
        return closing(self._module.connect(**params))

    def _seconds_since_data(self) -> float:
        if sys.platform == "linux":
            with suppress(OSError), self._duplicate() as line:
                info = line.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 56)
                return float(struct.unpack_from("I", info, 52)[0] / 1000)  # tcpi_last_data_recv
        return float("inf")

    def _duplicate(self) -> socket.socket:
        return socket.fromfd(self._socket, socket.AF_INET, socket.SOCK_STREAM)

    def _activity(self, other: Any, waited: float) -> Activity:
        raise NotImplementedError

    def cancel(self) -> None:
        """Stop a statement that the server would go on to commit even if its client had left."""

    def cut(self) -> None:
        """Shut the socket down, so that the call that is waiting on it raises."""
        with suppress(OSError), self._duplicate() as line:
            line.shutdown(socket.SHUT_RDWR)

    def allow_pings(self) -> None:
        """Make `ping` safe. Call it in the connection's own thread, as a transaction starts."""

    def ping(self) -> bool:
        """Restart the server's idle timer for the open transaction. False if it is in use."""
        raise NotImplementedError


class Listener(Protocol):
    """A connection that hears which kinds have new work."""

    def fileno(self) -> int: ...

    def heard(self) -> set[str]:
        """The kinds named since the last call. Raises a database error if the line is dead."""

    def close(self) -> None: ...


class Server:
    """What differs between databases in schemas, errors, notifications and system checks."""

    session_class: type[Session] | None = None
    can_notify = False
    single_writer = False
    mistakes_indexes = False
    """Whether its planner may look for ids in the poll index."""
    json_of_bytes = "{}"
    """SQL that parses a payload as JSON."""
    null_in_index = "{} IS NULL"
    """That test, in a form for which it reads an index in order."""
    now_ms_sql = ""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection

    # Schema

    def exact_collation(self) -> str | None:
        """The collation that compares and sorts byte for byte, if the default does not."""
        return None

    def unicode_collation(self) -> str | None:
        """A collation that holds any character, if the database's default may not."""
        return None

    def number_check(self, column: str) -> str | None:
        """A check that keeps text out of a numeric column, where its type does not."""
        return None

    def cluster_sql(self, table: str, name: str, pk: str, *, undo: bool = False) -> str | None:
        """How to store a table in (pKind, pKey) order, where a unique index would not do."""
        return None

    def tuning_sql(self, table: str, unique_indexes: Sequence[str]) -> list[str]:
        """Storage settings for a table whose rows come and go quickly."""
        return []

    def vacuum_sql(self, table: str) -> list[str]:
        """The part of those settings that suits a table with any columns."""
        return []

    def add_index(self, editor: BaseDatabaseSchemaEditor, model: type[Model], index: Index) -> None:
        """Build an index, without holding up writes where the database can."""
        editor.add_index(model, index)

    def has_index(self, table: str, name: str) -> bool:
        """Whether the index exists, and was built to its end."""
        with self.connection.cursor() as cursor:
            return name in self.connection.introspection.get_constraints(cursor, table)

    def short_lock_wait(self, sql: str) -> AbstractContextManager[None]:
        """Make statements such as `sql` fail, rather than wait long for a lock."""
        return nullcontext()

    def is_lock_timeout(self, error: DatabaseError) -> bool:
        return False

    def is_already_done(self, error: DatabaseError) -> bool:
        """Whether a change of the schema failed because it has been made before."""
        words = ("already exists", "duplicate column name", "no such index")  # SQLite has no codes
        return any(each in str(error) for each in words)

    def is_missing_schema(self, error: BaseException) -> bool:
        """Whether a statement failed because a table or column does not exist."""
        return any(each in str(error) for each in ("no such table", "no such column", "no column"))

    # Running

    def now_ms(self) -> int:
        return int(self._scalar(self.now_ms_sql))

    def transaction(self, idle_ms: int) -> AbstractContextManager[None]:
        """Begin a transaction that the server ends if we say nothing for `idle_ms`.

        Or a client that froze or vanished in it would keep its locks for hours.
        """
        return transaction.atomic(self.connection.alias)

    def is_transient(self, error: BaseException) -> bool:
        """Whether the same transaction may succeed if it is simply run again."""
        if isinstance(error, DatabaseError):
            return self._is_transient(error) or self.is_read_only(error)
        return isinstance(error, InterfaceError)

    def _is_transient(self, error: DatabaseError) -> bool:
        return False

    def is_read_only(self, error: BaseException) -> bool:
        """Whether the session takes no writes. After a failover, only a new connection helps."""
        return False

    def session(self) -> Session | None:
        """The connection's session, or None if there is no server or no open connection."""
        if self.session_class is None or self.connection.connection is None:
            return None
        try:
            return self.session_class(self.connection)
        except (AttributeError, self.connection.Database.Error):  # type: ignore[attr-defined]
            return None  # it has been lost

    @property
    def is_pooled(self) -> bool:
        return False

    def reset_pool(self) -> None:
        """Close all the connections of the pool, if there is one."""

    def notify(self, kind: str) -> None:
        """Tell the listeners that this kind has new work."""

    def listen(self) -> Listener | None:
        """Open a connection that hears `notify`, if the database and its driver can."""
        return None

    def abandon(self) -> None:
        """Free the locks of a connection whose thread hangs, if they would block our own writes."""

    # Sharing the database with the site

    def readers_block_writers(self) -> bool:
        return False

    def worker_options(self) -> dict[str, object]:
        """Defaults for the database's OPTIONS, in a process that a worker has to itself."""
        return {}

    def missing_settings(self) -> list[str]:
        """The lines that settings.py lacks for the site to write beside a worker."""
        return []

    # System checks

    def check_settings(self) -> Iterator[CheckMessage]:
        yield Error(
            f"The queue's database {self.connection.alias!r} is {self.connection.display_name}.",
            hint="Keep queues on PostgreSQL, MySQL, MariaDB or SQLite, with a router or `using`.",
            id="delayqueue.E002",
        )

    def check_server(self) -> Iterator[CheckMessage]:
        """Check what only a connection can tell."""
        if not self.connection.features.has_select_for_update_skip_locked:
            yield self._too_old("SELECT ... SKIP LOCKED")

    def check_deployment(self) -> Iterator[CheckMessage]:
        yield from ()

    def _too_old(self, lacks: str) -> CheckMessage:
        return Error(
            f"The database {self.connection.alias!r} has no {lacks}.",
            hint="Upgrade to MariaDB 10.6 or MySQL 8.0.19, or later.",
            id="delayqueue.E003",
        )

    def _isolation_warning(self, level: str, harm: str, hint: str) -> CheckMessage:
        return Warning(
            f"The database {self.connection.alias!r} runs at {level}, where {harm}.",
            hint=hint,
            id="delayqueue.W001",
        )

    def _execute_unlogged(self, sql: str, params: Sequence[Any] | None = None) -> None:
        """Run a statement that is none of the project's, and so stays out of its query log."""
        with self.connection.wrap_database_errors:
            cursor = self.connection.connection.cursor()
        with self.connection.make_cursor(cursor) as unlogged:
            unlogged.execute(sql, params)

    def _scalar(self, sql: str) -> Any:
        with self.connection.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchone()[0]
