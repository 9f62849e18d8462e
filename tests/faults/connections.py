"""The server's view of the connections to a test's own database."""

from contextlib import closing

from django.db import connection

from tests.support.databases import connect, query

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
