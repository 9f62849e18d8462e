"""Counting the rows that a database reads, which unlike a time is the same on a busy machine."""

from contextlib import closing, contextmanager
from itertools import pairwise
from typing import NamedTuple

from django.apps import apps
from django.db import connection, transaction

from django_delayqueue.models import DelayedMessage

OUR_RELATIONS = "FROM pg_class WHERE relname ~ '^(delayed|django_delayqueue|testapp)'"
# SQLite counts no rows, only the steps of its programs. A row takes about this many.
STEPS_PER_ROW = 6
ANALYSE_AND_COMMIT = {"sqlite": "ANALYZE", "postgresql": "VACUUM ANALYZE", "mysql": "ANALYZE TABLE"}


class Reading(NamedTuple):
    statements: list[tuple[int, str]]
    """The rows that each has read, and its SQL."""

    @property
    def rows(self):
        return sum(rows for rows, _ in self.statements)

    def __repr__(self):
        worst = [f"{rows}: {sql[:700]}" for rows, sql in sorted(self.statements, reverse=True)[:4]]
        return "\n".join([f"{self.rows} rows in {len(self.statements)} statements", *worst])


def reading(action):
    """Call `action`, and return what the default database has read, by its own count.

    Write `assert read.rows < 100, repr(read)`, so that a failure shows the worst statements.
    """
    marks, statements = [], []

    def note(execute, sql, *rest):
        marks.append(read_so_far())
        statements.append(sql)
        return execute(sql, *rest)

    counter = {"sqlite": _sqlite, "postgresql": _postgresql, "mysql": _mysql}[connection.vendor]
    # PostgreSQL's counters are those of one transaction.
    with transaction.atomic(), counter() as read_so_far, connection.execute_wrapper(note):
        cost_of_asking = -read_so_far() + read_so_far()
        action()
        marks.append(read_so_far())
    read = [after - before - cost_of_asking for before, after in pairwise(marks)]
    return Reading(list(zip(read, statements, strict=True)))


def start_afresh():
    """Empty our tables, or PostgreSQL would read and plan for the dead rows of earlier tests."""
    if connection.vendor == "postgresql":
        models = apps.get_app_config(DelayedMessage._meta.app_label).get_models()
        _query(f"TRUNCATE {', '.join({model._meta.db_table for model in models})}")


def analyse(*models):
    """Renew the planner's statistics. On InnoDB that commits, so it needs a transactional test."""
    for table in [model._meta.db_table for model in models]:
        if not connection.in_atomic_block:
            _query(f"{ANALYSE_AND_COMMIT[connection.vendor]} {table}")
        elif connection.vendor != "mysql":
            _query(f"ANALYZE {table}")


def multiply(rows, doublings):
    """Copy these messages, live or archived, until there are 2 ** `doublings` times as many.

    The copies differ only in id and key. This is far quicker than offering them.
    """
    meta, quote = rows.model._meta, connection.ops.quote_name
    others = [quote(f.column) for f in meta.concrete_fields if f.name not in ("id", "pKey")]
    table, key, columns = meta.db_table, quote("pKey"), ", ".join(others)
    longer = f"CONCAT({key}, %s)" if connection.vendor == "mysql" else f"{key} || %s"
    chosen, params = rows.order_by().values("pk").query.sql_with_params()
    for doubling in range(doublings):
        with connection.cursor() as cursor:
            cursor.execute(
                f"INSERT INTO {table} ({key}, {columns}) SELECT {longer}, {columns} "
                f"FROM {table} WHERE id IN (SELECT * FROM ({chosen}) chosen) ORDER BY id",
                [f"+{doubling}", *params],
            )


def _query(sql):
    """Run a statement where Django's wrappers do not see it."""
    connection.ensure_connection()
    with closing(connection.connection.cursor()) as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else []


@contextmanager
def _sqlite():
    rows = []
    connection.connection.set_progress_handler(lambda: rows.append(1), STEPS_PER_ROW)
    try:
        yield lambda: len(rows)
    finally:
        connection.connection.set_progress_handler(None, 0)


@contextmanager
def _postgresql():
    [(oids,)] = _query(f"SELECT array_agg(oid)::text {OUR_RELATIONS}")
    sql = f"SELECT sum(pg_stat_get_xact_tuples_returned(o)) FROM unnest('{oids}'::oid[]) o"
    yield lambda: int(_query(sql)[0][0])


@contextmanager
def _mysql():
    # The counters miss the rows that a condition rejects inside the storage engine.
    _query("SET optimizer_switch = 'index_condition_pushdown=off'")
    try:
        yield lambda: sum(int(n) for _, n in _query("SHOW SESSION STATUS LIKE 'Handler_read%'"))
    finally:
        _query("SET optimizer_switch = 'index_condition_pushdown=on'")
