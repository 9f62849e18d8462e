"""Reaching a database by its URL, without Django."""

import sqlite3
from contextlib import closing
from urllib.parse import unquote, urlsplit

DATABASES = ("sqlite", "postgresql", "mariadb", "mysql")


def connect(url):
    """The driver's own connection, in autocommit mode."""
    parts = urlsplit(url)
    name = unquote(parts.path[1:])
    if parts.scheme == "sqlite":
        return sqlite3.connect(name, timeout=60, isolation_level=None)
    if parts.scheme == "mysql":
        import MySQLdb

        return MySQLdb.connect(
            host=parts.hostname or "",
            port=parts.port or 0,
            user=unquote(parts.username or ""),
            password=unquote(parts.password or ""),
            database=name,
            autocommit=True,
        )
    import psycopg

    return psycopg.connect(url, autocommit=True)


def query(url, sql):
    """Run one statement on a connection of its own, and return its rows."""
    with closing(connect(url)) as connection, closing(connection.cursor()) as cursor:
        cursor.execute(sql)
        return list(cursor.fetchall()) if cursor.description else []


def kind_of(url):
    """Which of DATABASES a URL leads to. MariaDB and MySQL share a scheme, so the server says."""
    scheme = urlsplit(url).scheme
    if scheme == "mysql":
        [(version,)] = query(url, "SELECT VERSION()")
        return "mariadb" if "MariaDB" in version else "mysql"
    return "sqlite" if scheme == "sqlite" else "postgresql"


def with_name(url, name):
    """The URL of another database on the same server, or of another SQLite file."""
    parts = urlsplit(url)
    if parts.scheme == "sqlite":
        return f"sqlite:///{name}"
    options = f"?{parts.query}" if parts.query else ""
    return f"{parts.scheme}://{parts.netloc}/{name}{options}"
