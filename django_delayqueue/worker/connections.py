"""Looking after a thread's database connections, so that no handler inherits another's session.

A request gets a clean session by getting a new connection. That would cost a quick handler many
times its own work, so a worker keeps a connection until its session may have been changed.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, ClassVar, TypeVar
from weakref import WeakSet, ref

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper

from .. import db
from ..db.session_state import rules_of
from ..db.transactions import close_if_broken, discard
from .deadlines import Deadlines, in_background
from .log import logger

# A handler's connections are checked for age and damage at most this often, in seconds.
CHECK_EVERY = 1.0


# What Django's backends send in these, `connection_created` included, is part of a clean session.
_BACKENDS_OWN = ("connect", "commit", "rollback", "set_autocommit", "is_usable")
_MOST_NAMES = 10_000

_harmless_calls: defaultdict[str, set[str]] = defaultdict(set)
"""For each database, the names that have turned out not to be those of stored functions."""


T = TypeVar("T")


class ThreadConnections:
    """Does for one thread's connections what the start and end of a request would.

    They stay open between messages, even under CONN_MAX_AGE=0. Those that are pooled, or whose
    session may have been changed, do not.
    """

    is_waiting = False
    """As a run's `Session`: no other run can hold them."""
    instances: ClassVar["WeakSet[ThreadConnections]"] = WeakSet()
    instances_lock: ClassVar = threading.Lock()

    def __init__(self, deadlines: Deadlines) -> None:
        self.in_use = threading.RLock()
        """Held while the thread is at work. Celery's worker waits for it before it forks."""
        self.all, self._settings = connections.all(), connections.settings
        self._deadlines = deadlines
        self._watched = [watched for each in self.all if (watched := deadlines.watch(each))]
        self._pooled = [each for each in self.all if db.server(each).is_pooled]
        # django-tenants keeps the active schema on the connection.
        self._schema_resets = [
            reset for each in self.all if (reset := getattr(each, "set_schema_to_public", None))
        ]
        self.has_schemas = bool(self._schema_resets)
        self._checked_at = -CHECK_EVERY
        with self.instances_lock:
            self.instances.add(self)

    @cached_property
    def sessions(self) -> "list[TrackedSession]":
        """Track them from the first `before_work`, which the worker's own threads never call."""
        return list(map(TrackedSession, self.all))

    def before_work(self, now: float) -> float:
        """Check the connections if that is due, and return the time at which work can start."""
        if now >= self._checked_at + CHECK_EVERY or self._deadlines.last_failure > self._checked_at:
            self.check()
            self._checked_at, now = now, time.monotonic()
        return now

    def after_work(self, *, keep_pooled: bool = False) -> None:
        """Undo what the project's code has left: a transaction, a changed session or a schema."""
        for session in self.sessions:
            each = session.connection
            if each.connection is None:
                continue
            if is_left_in_transaction(each):
                # Or the writes of every later handler would go into it, and never be committed.
                self._end_transaction(each)
            elif session.is_changed():
                self._close(each.alias)
            elif each.errors_occurred:
                self._checked_at = -CHECK_EVERY
        if self._pooled and not keep_pooled:
            for each in self._pooled:
                self._close(each.alias)
        if self.has_schemas:
            self.reset_schemas()
        if len(self._settings) != len(self.all):  # a project may add a database for each tenant
            for each in set(connections.all(initialized_only=True)).difference(self.all):
                self._close(each.alias)

    def renew(self) -> None:
        """Clean up between two calls of the project's code in one piece of work."""
        self.after_work()
        self.before_work(time.monotonic())

    def abandon(self) -> None:
        """From another thread, roll back what a stuck handler has open.

        Its process stays until the healthy handlers end, and they may be waiting for its locks.
        """
        for each in self.all:
            db.server(each).abandon()
            if each.connection is not None and is_left_in_transaction(each):
                in_background(partial(self._cut, each))

    def _cut(self, connection: BaseDatabaseWrapper) -> None:
        # A driver that is waiting for the server may not say which session it has.
        known = [w.session for w in self._watched if w.connection is connection and w.call]
        if session := known[0] if known else db.server(connection).session():
            session.cut()
            session.cancel()  # a server that is busy with a statement would not notice

    def _end_transaction(self, connection: BaseDatabaseWrapper) -> None:
        connection.in_atomic_block = False
        try:
            connection.rollback()
        except Error as error:  # Django leaves autocommit off if the server goes as it commits
            logger.warning(
                "Lost the connection to %r in a transaction: %s", connection.alias, error
            )
        else:
            logger.error("Rolled back a transaction that a handler left open.")
        self._close(connection.alias)

    def reset_schemas(self) -> None:
        for reset in self._schema_resets:
            reset()

    def check(self) -> None:
        """Close the connections that are stale, broken or past CONN_MAX_AGE."""
        self._discard_stale()
        for session in self.sessions:
            each = session.connection
            each.queries_log.clear()  # it grows under DEBUG
            too_old = each.close_at is not None and time.monotonic() >= each.close_at
            if too_old and each.settings_dict["CONN_MAX_AGE"]:
                self._close(each.alias)
            close_if_broken(each)
            each.errors_occurred = False

    def after_queries(self, *, keep_pooled: bool = False) -> None:
        """Tidy up on one of the worker's own threads, which find a broken one by using it."""
        self._discard_stale()
        for each in self.all:
            each.queries_log.clear()
            if each.errors_occurred:
                close_if_broken(each)
                each.errors_occurred = False
        for each in [] if keep_pooled else self._pooled:
            self._close(each.alias)

    def close(self) -> None:
        for each in self.all:
            self._close(each.alias)

    def _discard_stale(self) -> None:
        for watched in self._watched:
            if watched.connection.connection is not None and self._deadlines.is_stale(watched):
                discard(watched.connection)

    def _close(self, alias: str) -> None:
        with suppress(Error):
            connections[alias].close()


def is_left_in_transaction(connection: BaseDatabaseWrapper) -> bool:
    """Whether a connection is not in the autocommit mode that its settings ask for."""
    return bool(connection.autocommit != connection.settings_dict["AUTOCOMMIT"])


class TrackedSession:
    """Follows the statements on one connection, to notice what they leave in its session."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection
        self.cursors: WeakSet[CursorWrapper] | None = None
        """Given a set, it keeps the open cursors there."""
        self._rules = rules_of(connection.vendor)
        self._harmless_calls = _harmless_calls[connection.alias]
        self._thread = threading.get_ident()
        self._is_changed = False
        self._unknown_calls: set[str] = set()
        self._is_accounted_for = False
        """Whether the driver is working for Django, whose statements are judged by their text."""
        connection.execute_wrappers = _Wrappers(connection.execute_wrappers, self._statement)
        wrappers: dict[str, Callable[..., object]] = {
            **dict.fromkeys(_BACKENDS_OWN, self._unjudged),
            "cursor": self._cursor,
            "chunked_cursor": self._chunked_cursor,
            "get_new_connection": self._new_driver,
            "close": self._close,
        }
        for name, wrapper in wrappers.items():
            setattr(connection, name, partial(wrapper, getattr(connection, name)))
        # Under DEBUG, Django has SQLite quote each statement's parameters for its log.
        describe = partial(self._unjudged, connection.ops.last_executed_query)
        connection.ops.last_executed_query = describe  # type: ignore[method-assign]
        if connection.connection is not None:
            self._rules.watch_driver(connection.connection, self._driver_used)

    def is_changed(self) -> bool:
        """Whether the session may differ from a new one. The first call of a name costs a query."""
        if self._unknown_calls and not self._is_changed:
            names, self._unknown_calls = self._unknown_calls, set()
            try:
                stored = self._unjudged(self._rules.stored_functions, self.connection, names)
            except Error:
                stored = names
            if len(self._harmless_calls) > _MOST_NAMES:
                self._harmless_calls.clear()
            self._harmless_calls.update(names - stored)
            self._is_changed = bool(stored)
        return self._is_changed

    def _statement(self, execute: Callable[..., T], sql: object, *args: object) -> T:
        if not (self._is_accounted_for or self._is_changed):
            self._is_changed, calls = self._rules.effect(sql)
            if not calls <= self._harmless_calls:
                self._unknown_calls |= calls - self._harmless_calls
        return self._unjudged(execute, sql, *args)

    def _driver_used(self) -> None:
        # Other threads ping an exactly-once transaction, and borrow from the same pool.
        if not self._is_accounted_for and threading.get_ident() == self._thread:
            self._is_changed = True

    def _unjudged(self, method: Callable[..., T], /, *args: object, **kwargs: object) -> T:
        """Call a method whose use of the driver is no sign of a changed session."""
        outer, self._is_accounted_for = self._is_accounted_for, True
        try:
            return method(*args, **kwargs)
        finally:
            self._is_accounted_for = outer

    def _cursor(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        cursor = self._unjudged(make, *args, **kwargs)  # django-tenants sets its search path here
        if self.cursors is not None:
            self.cursors.add(cursor)
            cursor.close = partial(_close_cursor, self.cursors, ref(cursor), cursor.close)
        return cursor

    def _chunked_cursor(self, make: Callable[[], object]) -> object:
        cursor = self._cursor(make)
        for name in ("fetchmany", "close"):
            setattr(cursor, name, partial(self._unjudged, getattr(cursor, name)))
        return cursor

    def _new_driver(self, connect: Callable[..., T], *args: object) -> T:
        driver = connect(*args)
        self._is_changed, self._unknown_calls = False, set()
        self._rules.watch_driver(driver, self._driver_used)
        return driver

    def _close(self, close: Callable[[], None]) -> None:
        driver = self.connection.connection
        may_be_changed = self._is_changed or self._unknown_calls
        if may_be_changed and driver is not None and db.server(self.connection).is_pooled:
            driver.close()  # or the pool would lend the session to somebody else
        self._unjudged(close)


def _close_cursor(
    among: WeakSet[CursorWrapper], cursor: ref[CursorWrapper], close: Callable[[], None]
) -> None:
    if (found := cursor()) is not None:
        among.discard(found)
    close()


class _Wrappers(list[Any]):
    """A connection's `execute_wrappers`, and inside them one that sees the SQL as they leave it."""

    def __init__(self, wrappers: list[Any], innermost: Callable[..., Any]) -> None:
        super().__init__(wrappers)
        self._innermost = innermost

    def __reversed__(self) -> Iterator[Any]:  # Django nests them from the inside out
        return iter([self._innermost, *self[::-1]])
