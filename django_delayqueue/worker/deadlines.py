"""Finding connections that have gone silent, and cutting them.

A slow statement and a dead network look the same to the thread that waits. So when an answer is
overdue, the server is asked on another connection whether it is still working on the statement.
"""

import threading
import time
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from .. import db
from ..db import Activity
from ..db.base.server import ASK_TIMEOUT
from ..lifecycle import handler_context
from .log import logger

CONNECT_TIMEOUT = 10
TICK = 0.5
# The answer to a statement of our own is overdue after this many seconds, going by the lease.
SHORTEST, LONGEST = 2.0, 10.0
# A handler's statement may spend a long time in the driver before any of it reaches the server.
HANDLERS_DEADLINE = 30.0
# A call that goes on for this long when it cannot be cut, or has been, will never end.
HOPELESS_AFTER = 120.0


T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Call:
    """One wait for the database."""

    is_handlers: bool
    """Whether a handler made it, and not the worker itself."""
    began: float
    checked_at: float
    """When it was last seen to be in good health."""
    asked_at: float | None = None
    """When the server was asked about it. `activity` is the answer."""
    activity: Activity | None = None
    was_cut: bool = False
    was_reported: bool = False


class WatchedConnection:
    """Wraps a connection's methods, to note when it is waiting for its database."""

    on_read_only: Callable[["WatchedConnection"], None]

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection, self.server = connection, db.server(connection)
        self.thread = threading.current_thread()
        self.opened_at = 0.0
        self.call: Call | None = None
        self.session: db.Session | None = None
        # Django gives each thread its own connection, so none of this reaches the site's.
        connection.execute_wrappers.insert(0, self._statement)
        wrappers: dict[str, Callable[..., object]] = {
            **dict.fromkeys(("connect", "commit", "rollback", "set_autocommit"), self._own),
            "is_usable": self._is_usable,
            "chunked_cursor": self._chunked_cursor,
            "get_connection_params": self._params,
        }
        for name, wrapper in wrappers.items():
            setattr(connection, name, partial(wrapper, getattr(connection, name)))

    @classmethod
    def of(cls, connection: BaseDatabaseWrapper) -> "WatchedConnection":
        if "delayqueue_watched" not in vars(connection):
            vars(connection)["delayqueue_watched"] = cls(connection)
        watched: WatchedConnection = vars(connection)["delayqueue_watched"]
        return watched

    def _params(self, get: Callable[[], dict[str, object]]) -> dict[str, object]:
        return {"connect_timeout": CONNECT_TIMEOUT, **get()} if self.server.session_class else get()

    def _statement(self, execute: Callable[..., object], *args: object) -> object:
        return self._wait(bool(handler_context.current.get()), partial(execute, *args))

    def _own(self, method: Callable[..., object], *args: object, **kwargs: object) -> object:
        return self._wait(False, partial(method, *args, **kwargs))

    def _is_usable(self, is_usable: Callable[[], bool]) -> bool:
        try:
            return self._wait(False, is_usable)
        finally:
            self.session = None  # PyMySQL's ping may reconnect

    def _chunked_cursor(self, make: Callable[[], T]) -> T:
        """Watch the cursor of `iterator()`, which goes back to the server for each chunk."""
        cursor = make()
        for name in ("fetchmany", "close"):
            setattr(cursor, name, partial(self._statement, getattr(cursor, name)))
        return cursor

    def _wait(self, is_handlers: bool, wait: Callable[[], T]) -> T:
        now, outer = time.monotonic(), self.call
        if self.connection.connection is None:
            self.opened_at, self.session = now, None
        elif self.session is None or self.session.driver is not self.connection.connection:
            self.session = self.server.session()
        self.call = Call(is_handlers, now, now)
        try:
            return wait()
        except Error as error:
            if self.server.is_read_only(error):
                self.on_read_only(self)
            raise
        finally:
            self.call = outer


def has_call_under_way(connection: BaseDatabaseWrapper) -> bool:
    return WatchedConnection.of(connection).call is not None


class Deadlines:
    """A thread that looks at every call under way, and cuts those whose connections are dead."""

    def __init__(
        self,
        aliases: Collection[str],
        lease_ms: int,
        on_hopeless: Callable[[threading.Thread], None],
    ) -> None:
        # A third of a lease, so that there is still time to reconnect and renew.
        self._deadline = min(max(lease_ms / 3000, SHORTEST), LONGEST)
        self._failed_at = dict.fromkeys(aliases, -1.0)
        self.last_failure = -1.0
        self._on_hopeless = on_hopeless
        self._watched: weakref.WeakSet[WatchedConnection] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._closing = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="delayqueue-deadlines", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def watch(self, connection: BaseDatabaseWrapper) -> WatchedConnection | None:
        """Watch a connection from now on, unless its database has none of the worker's queues."""
        if connection.alias not in self._failed_at:
            return None
        watched = WatchedConnection.of(connection)
        watched.on_read_only = self.report_failure
        with self._lock:
            self._watched.add(watched)
        return watched

    def failed_at(self, alias: str) -> float:
        """Return when a connection was last found silent or read-only."""
        return self._failed_at[alias]

    def is_stale(self, watched: WatchedConnection) -> bool:
        """Whether it was opened before another was found dead, and so probably is too."""
        return watched.opened_at < self._failed_at[watched.connection.alias]

    def report_failure(self, watched: WatchedConnection) -> None:
        """Note that a connection is dead, which makes all that are open now stale."""
        if not self.is_stale(watched):
            self._failed_at[watched.connection.alias] = self.last_failure = time.monotonic()
            in_background(watched.server.reset_pool)

    def is_waiting(self, thread: threading.Thread) -> bool:
        """Whether this thread is waiting for a database server."""
        return any(watched.thread is thread for watched, _ in self._calls())

    def interrupt(self, thread: threading.Thread, patience: float) -> None:
        """End this thread's wait for a database server: by cancelling, or else by cutting."""
        for watched, call in self._calls():
            if watched.thread is thread and (session := watched.session):
                in_background(session.cancel)
                thread.join(patience)
                if watched.call is call:
                    session.cut()

    def _calls(self) -> list[tuple[WatchedConnection, Call]]:
        with self._lock:
            return [(watched, call) for watched in self._watched if (call := watched.call)]

    def _run(self) -> None:
        while not self._closing.wait(TICK):
            for watched, call in self._calls():
                if watched.server.session_class:
                    self._inspect(watched, call)

    def _inspect(self, watched: WatchedConnection, call: Call) -> None:
        """Take an overdue call one step on: ask the server, then cut it, and at last give up."""
        now, session = time.monotonic(), watched.session
        is_trusted = call.is_handlers and not self.is_stale(watched)
        if now < call.checked_at + (HANDLERS_DEADLINE if is_trusted else self._deadline):
            return
        alias, waited = watched.connection.alias, now - call.began
        if session is None or call.was_cut:
            if now > call.checked_at + HOPELESS_AFTER:
                call.checked_at = now
                logger.error("A call to %r is stuck, so this process will be replaced.", alias)
                self._on_hopeless(watched.thread)
        elif call.asked_at is None:
            call.asked_at, call.activity = now, None
            in_background(lambda: setattr(call, "activity", session.activity(waited)))
        elif call.activity is not None or now > call.asked_at + ASK_TIMEOUT + 1:
            call.asked_at, call.checked_at = None, now
            # A handler's query is cut only on evidence. One of our own can simply be sent again.
            is_silent = (
                call.activity is Activity.IDLE
                or (call.activity is Activity.UNKNOWN and not is_trusted)
                or (call.activity is not Activity.BUSY and not call.is_handlers)
            )
            if is_silent and watched.call is call:
                logger.warning("No answer from %r for %.0f s. Reconnecting.", alias, waited)
                self.report_failure(watched)
                call.was_cut = True
                session.cut()
            elif call.activity is Activity.BUSY and not (call.is_handlers or call.was_reported):
                call.was_reported = True
                text = "A statement has been running in %r for %.0f s. Is a table or row locked?"
                logger.warning(text, alias, waited)


def in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="delayqueue-deadlines", daemon=True).start()
