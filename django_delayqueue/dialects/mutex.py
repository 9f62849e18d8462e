"""A lock for a whole job, which the database or the system frees if its holder is killed."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from django.db.backends.base.base import BaseDatabaseWrapper


@contextmanager
def mutex(connection: BaseDatabaseWrapper, name: str) -> Iterator[bool]:
    """Yield whether the lock was free. It is held on a connection of its own."""
    database = connection.settings_dict["NAME"]
    if connection.vendor == "sqlite":
        with closing(sqlite3.connect(f"{database}-{name}", timeout=0)) as file:
            yield _lock_file(file)
        return
    digest = hashlib.sha256(f"{database}/{name}".encode()).hexdigest()[:15]
    with closing(connection.copy()) as own, own.cursor() as cursor:
        if connection.vendor == "postgresql":
            # A transaction's lock works through PgBouncer too. Idle, it holds no vacuum back.
            cursor.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            cursor.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            cursor.execute(f"SELECT pg_try_advisory_xact_lock({int(digest, 16)})")
            release = "ROLLBACK"
        else:
            cursor.execute("SET SESSION wait_timeout = 604800")
            cursor.execute(f"SELECT GET_LOCK('delayqueue_{digest}', 0)")
            release = f"DO RELEASE_LOCK('delayqueue_{digest}')"
        try:
            yield bool(cursor.fetchone()[0])
        finally:
            cursor.execute(release)


def _lock_file(file: sqlite3.Connection) -> bool:
    try:
        file.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True
