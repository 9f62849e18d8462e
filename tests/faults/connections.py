"""The server's view of the connections to a test's own database."""

from contextlib import closing, contextmanager

from django.db import connection

from tests.support.databases import connect, kind_of, query

POSTGRESQL = """SELECT pid FROM pg_stat_activity WHERE datname = current_database()
    AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
INNODB = """SELECT id FROM information_schema.processlist
    WHERE db = DATABASE() AND id <> CONNECTION_ID()"""
UNKNOWN_THREAD = 1094


def open_connections(url):
    return {id for (id,) in query(url, INNODB if url.startswith("mysql") else POSTGRESQL)}


def own_connection():
    """That of the test's ORM."""
    function = "CONNECTION_ID()" if connection.vendor == "mysql" else "pg_backend_pid()"
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {function}")
        return cursor.fetchone()[0]


def cut(url, ids):
    """End these connections from the server's side. Some may have gone already."""
    with closing(connect(url)) as line, closing(line.cursor()) as cursor:
        for id in ids:
            try:
                cursor.execute(
                    f"KILL {id}"
                    if url.startswith("mysql")
                    else f"SELECT pg_terminate_backend({id})"
                )
            except Exception as error:
                if error.args[0] != UNKNOWN_THREAD:
                    raise


@contextmanager
def table_locked(url, *, readable):
    """Lock the table of messages, as a migration or a dump would. SQLite locks the whole file."""
    if url.startswith("mysql"):
        statements = [f"LOCK TABLES delayed_queue {'READ' if readable else 'WRITE'}"]
    elif url.startswith("sqlite"):
        statements = [f"BEGIN {'IMMEDIATE' if readable else 'EXCLUSIVE'}"]
    else:
        statements = [
            "BEGIN",
            f"LOCK delayed_queue IN {'' if readable else 'ACCESS'} EXCLUSIVE MODE",
        ]
    with closing(connect(url)) as line, closing(line.cursor()) as cursor:
        for statement in statements:
            cursor.execute(statement)
        yield


@contextmanager
def new_sessions_read_only(url):
    """As the old primary is after a failover. Only for a server that is the test's own."""
    setting = {
        "postgresql": "ALTER ROLE CURRENT_USER SET default_transaction_read_only",
        "mariadb": "SET GLOBAL tx_read_only",
        "mysql": "SET GLOBAL transaction_read_only",
    }[kind_of(url)]
    with closing(connect(url)) as line, closing(line.cursor()) as cursor:
        others = open_connections(url)
        cursor.execute(f"{setting} = ON")
        cursor.execute(
            "SELECT CONNECTION_ID()" if url.startswith("mysql") else "SELECT pg_backend_pid()"
        )
        cut(url, others - set(cursor.fetchone()))
        yield
        cursor.execute(f"{setting} = OFF")
