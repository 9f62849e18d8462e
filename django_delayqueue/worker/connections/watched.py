"""Noting when one of the worker's connections is waiting for its database."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from ... import dialects
from ...lifecycle import handler_context

CONNECT_TIMEOUT = 10


@dataclass(eq=False, slots=True)
class Call:
    is_handlers: bool
    began: float
    checked_at: float
    """When it was last seen to be in good health."""
    asked_at: float | None = None
    activity: dialects.Activity | None = None
    was_cut: bool = False
    was_reported: bool = False


class WatchedConnection:
    on_read_only: Callable[["WatchedConnection"], None]

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection, self.server = connection, dialects.server(connection)
        self.thread = threading.current_thread()
        self.opened_at = 0.0
        self.call: Call | None = None
        self.session: dialects.Session | None = None
        # Django gives each thread its own connection, so none of this reaches the site's.
        connection.execute_wrappers.insert(0, self._statement)
        wrappers: dict[str, Any] = {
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

    def _params(self, get: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        return {"connect_timeout": CONNECT_TIMEOUT, **get()} if self.server.session_class else get()

    def _statement(self, execute: Callable[..., Any], *args: Any) -> Any:
        return self._wait(bool(handler_context.current.get()), partial(execute, *args))

    def _own(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._wait(False, partial(method, *args, **kwargs))

    def _is_usable(self, is_usable: Callable[[], bool]) -> Any:
        try:
            return self._wait(False, is_usable)
        finally:
            self.session = None  # PyMySQL's ping may reconnect

    def _chunked_cursor(self, make: Callable[[], Any]) -> Any:
        """That of `iterator()`, which goes back to the server for each chunk."""
        cursor = make()
        for name in ("fetchmany", "close"):
            setattr(cursor, name, partial(self._statement, getattr(cursor, name)))
        return cursor

    def _wait(self, is_handlers: bool, wait: Callable[[], Any]) -> Any:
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
