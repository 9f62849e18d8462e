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
from typing import Any

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from ... import dialects
from ...dialects import Activity
from ...dialects.base.session import ASK_TIMEOUT
from ...lifecycle import handler_context
from ..log import logger

TICK = 0.5
SHORTEST, LONGEST = 2.0, 10.0
# A handler's statement may spend a long time in the driver before any of it reaches the server.
HANDLERS_DEADLINE = 30.0
CONNECT_TIMEOUT = 10
# A call that goes on for this long when it cannot be cut, or has been, will never end.
HOPELESS_AFTER = 120.0

_WAITING_METHODS = ("connect", "commit", "rollback", "set_autocommit", "is_usable")


@dataclass(eq=False, slots=True)
class _Call:
    began: float
    is_handlers: bool
    checked_at: float
    """When it was last seen to be in good health."""
    asked_at: float | None = None
    activity: Activity | None = None
    was_cut: bool = False
    was_reported: bool = False


class WatchedConnection:
    """Notes when one of the worker's connections is waiting for its server."""

    monitor: "Deadlines"

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection
        self.thread = threading.current_thread()
        self.opened_at = 0.0
        self.call: _Call | None = None
        self.session: dialects.Session | None = None
        # Django gives each thread its own connection, so none of this reaches the site's.
        connection.execute_wrappers.insert(0, self._execute)
        for name in _WAITING_METHODS:
            setattr(connection, name, partial(self._wait, False, getattr(connection, name)))
        get_params = connection.get_connection_params
        vars(connection)["get_connection_params"] = partial(self._params, get_params)

    @property
    def is_stale(self) -> bool:
        """Whether it is older than the last silence or failover in its database."""
        return self.opened_at < self.monitor.failed_at(self.connection.alias)

    def _params(self, get_params: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        return {"connect_timeout": CONNECT_TIMEOUT, **get_params()}

    def _execute(self, execute: Callable[..., Any], *statement: Any) -> Any:
        return self._wait(bool(handler_context.current.get()), execute, *statement)

    def _wait(
        self, is_handlers: bool, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        now, outer = time.monotonic(), self.call
        if self.connection.connection is None:
            self.opened_at, self.session = now, None
        elif self.session is None or self.session.driver is not self.connection.connection:
            self.session = dialects.server(self.connection).session()
        self.call = _Call(now, is_handlers, now)
        try:
            return method(*args, **kwargs)
        except Error as error:
            if dialects.server(self.connection).is_read_only(error):
                self.monitor.report_failure(self)
            raise
        finally:
            self.call = outer


class Deadlines:
    def __init__(
        self, aliases: Collection[str], lease_ms: int, on_hopeless: Callable[[], None]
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
        """None unless it leads to a server that holds one of the worker's queues."""
        has_server = dialects.server(connection).session_class is not None
        if connection.alias not in self._failed_at or not has_server:
            return None
        if "delayqueue_watched" not in vars(connection):
            vars(connection)["delayqueue_watched"] = WatchedConnection(connection)
        watched: WatchedConnection = vars(connection)["delayqueue_watched"]
        watched.monitor = self
        with self._lock:
            self._watched.add(watched)
        return watched

    def failed_at(self, alias: str) -> float:
        """When a connection was last found silent or read-only. Older ones probably are too."""
        return self._failed_at[alias]

    def report_failure(self, watched: WatchedConnection) -> None:
        if not watched.is_stale:
            self._failed_at[watched.connection.alias] = self.last_failure = time.monotonic()
            _in_background(dialects.server(watched.connection).reset_pool)

    def is_waiting(self, thread: threading.Thread) -> bool:
        """Whether this thread is waiting for a database server."""
        return any(watched.thread is thread for watched, _ in self._calls())

    def cut(self, thread: threading.Thread) -> None:
        """End this thread's wait for a database server."""
        for watched, _ in self._calls():
            if watched.thread is thread and (session := watched.session):
                session.cut()

    def _calls(self) -> list[tuple[WatchedConnection, _Call]]:
        with self._lock:
            return [(watched, call) for watched in self._watched if (call := watched.call)]

    def _run(self) -> None:
        while not self._closing.wait(TICK):
            for watched, call in self._calls():
                self._inspect(watched, call)

    def _inspect(self, watched: WatchedConnection, call: _Call) -> None:
        now, session = time.monotonic(), watched.session
        is_trusted = call.is_handlers and not watched.is_stale
        if now < call.checked_at + (HANDLERS_DEADLINE if is_trusted else self._deadline):
            return
        alias, waited = watched.connection.alias, now - call.began
        if session is None or call.was_cut:
            if now > call.checked_at + HOPELESS_AFTER:
                call.checked_at = now
                logger.error("A call to %r is stuck, so this process will be replaced.", alias)
                self._on_hopeless()
        elif call.asked_at is None:
            call.asked_at, call.activity = now, None
            _in_background(lambda: setattr(call, "activity", session.activity(waited)))
        elif call.activity is not None or now > call.asked_at + ASK_TIMEOUT + 1:
            call.asked_at, call.checked_at = None, now
            is_silent = call.activity is Activity.IDLE or not (
                is_trusted or call.activity is Activity.BUSY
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


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="delayqueue-deadlines", daemon=True).start()
