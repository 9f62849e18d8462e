"""Telling which statements may leave something behind in a database session.

A wrong "may" costs only a new connection, so whatever is not known to be harmless counts.
"""

import re
import sqlite3
from collections.abc import Callable, Collection
from functools import cache, lru_cache
from typing import Any, ClassVar, NamedTuple

from django.db.backends.base.base import BaseDatabaseWrapper

from .base.sql import marks

_FLAGS = re.IGNORECASE | re.DOTALL
_HARMLESS = "SELECT|INSERT|UPDATE|DELETE|WITH|VALUES|MERGE|REPLACE|SAVEPOINT|RELEASE|ROLLBACK|SHOW"
# Spaces, brackets and comments. MySQL and MariaDB run what is in a /*! or /*M! comment.
_FILLER = r"(?:[\s(]|/\*(?!M?!).*?\*/|--[^\n]*)*+"
_CALLED = re.compile(r'\b(\w++)["`]?\s*+\(')
_LONGEST_CACHED = 8192


class Effect(NamedTuple):
    """What a statement may do to its session."""

    changes_session: bool
    calls: frozenset[str] = frozenset()
    """The words that come before a bracket, in lower case. Some may name stored functions."""


def _starting_with(words: str) -> re.Pattern[str]:
    return re.compile(rf"{_FILLER}(?:$|(?:{words})\b)", _FLAGS)


class Rules:
    """Judges statements. It serves as it is for a database with no subclass."""

    harmless: ClassVar = _starting_with(_HARMLESS)
    """How a harmless statement starts."""
    harmful: ClassVar[re.Pattern[str] | None] = None
    """What changes the session even in such a statement. It is sought in lower case."""
    stored_functions_sql = ""

    def __init__(self) -> None:
        self._cached_effect = lru_cache(1024)(self._effect)

    def effect(self, sql: object) -> Effect:
        if not isinstance(sql, str):  # composed by the driver's own classes
            return Effect(True)
        return self._cached_effect(sql) if len(sql) <= _LONGEST_CACHED else self._effect(sql)

    def _effect(self, sql: str) -> Effect:
        sql = sql.lower()
        if not all(map(self.harmless.match, sql.split(";"))):
            return Effect(True)
        if self.harmful and self.harmful.search(sql):
            return Effect(True)
        return Effect(False, frozenset(_CALLED.findall(sql) if self.stored_functions_sql else ()))

    def stored_functions(self, connection: BaseDatabaseWrapper, names: Collection[str]) -> set[str]:
        """Find which of these names belong to functions whose bodies could do anything."""
        with connection.cursor() as cursor:
            cursor.execute(self.stored_functions_sql.format(marks([*names])), [*names])
            return {name for (name,) in cursor.fetchall()}

    def watch_driver(self, driver: Any, on_use: Callable[[], None]) -> None:
        """Have the driver's connection call `on_use` when anything sends a statement on it."""


class _PostgreSQL(Rules):
    harmless = _starting_with(
        rf"{_HARMLESS}|NOTIFY|LOCK|TRUNCATE|SET\s+(?:LOCAL|CONSTRAINTS|TRANSACTION)"
        r"|BEGIN /\* delayqueue"  # `Server.transaction`, which is inside an atomic()
    )
    # With `true` as its last argument, set_config() lasts only until the transaction ends.
    harmful = re.compile(
        r'\bset_config"?\s*\((?![^()]*,\s*true\s*\))'
        r"|\b(?:pg_(?:try_)?advisory_lock(?:_shared)?|setseed|pg_settings)\b"
        r"|into\s+(?:(?:local|global)\s+)?(?:temp|temporary|pg_temp)\b"
    )
    # Not those that PostgreSQL has built in, nor those of extensions that only compute or read.
    stored_functions_sql = """
        SELECT lower(proname) FROM pg_proc JOIN pg_language ON pg_language.oid = prolang
        WHERE lower(proname) IN ({}) GROUP BY 1
        HAVING bool_and(pronamespace <> 'pg_catalog'::regnamespace)
            AND bool_or(provolatile = 'v' OR (provolatile = 's' AND lanname <> 'c'))"""

    def watch_driver(self, driver: Any, on_use: Callable[[], None]) -> None:
        if hasattr(driver, "wait"):  # psycopg 3 makes every round trip through it
            _watch_methods(driver, ["wait"], on_use)
            return

        def noting(name: str) -> Callable[..., Any]:
            return _after(on_use, getattr(plain, name))

        plain = driver.cursor_factory  # psycopg2's own objects cannot be changed
        methods = {name: noting(name) for name in ("execute", "executemany", "callproc")}
        driver.cursor_factory = type(plain.__name__, (plain,), methods)


class _MySQL(Rules):
    # The second part is `Server.transaction`, which puts back what it sets.
    harmless = _starting_with(
        rf"{_HARMLESS}|SET (?:@delayqueue_wait|SESSION wait_timeout = @delayqueue_wait)"
    )
    # Our upsert on MariaDB sets that variable each time before it reads it.
    harmful = re.compile(r"(?<!@delayqueue_ignored ):=|into\s*@|\bget_lock\s*\(")
    stored_functions_sql = """
        SELECT LOWER(routine_name) FROM information_schema.routines
        WHERE routine_type = 'FUNCTION' AND LOWER(routine_name) IN ({})"""

    def watch_driver(self, driver: Any, on_use: Callable[[], None]) -> None:
        names = ["query", "select_db", "cmd_query", "cmd_init_db"]  # the last two are Connector's
        _watch_methods(driver, [name for name in names if hasattr(driver, name)], on_use)


class _SQLite(Rules):
    def watch_driver(self, driver: Any, on_use: Callable[[], None]) -> None:
        def allow(*action: object) -> int:
            on_use()
            return sqlite3.SQLITE_OK

        driver.set_authorizer(allow)  # which is asked about each statement that is new to it


@cache
def rules_of(vendor: str) -> Rules:
    return {"postgresql": _PostgreSQL, "mysql": _MySQL, "sqlite": _SQLite}.get(vendor, Rules)()


def _watch_methods(driver: Any, names: list[str], on_use: Callable[[], None]) -> None:
    # A pool lends one connection to many threads in turn, and only the latest is told.
    if not hasattr(driver, "delayqueue_on_use"):
        for name in names:
            setattr(driver, name, _after(lambda: driver.delayqueue_on_use(), getattr(driver, name)))
    driver.delayqueue_on_use = on_use


def _after(first: Callable[[], None], function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        first()
        return function(*args, **kwargs)

    return call
