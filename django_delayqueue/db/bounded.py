"""Reads that stop at their limits, for pages that must cost the same in a table of any size."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, cast

from django.db import connections
from django.db.models import QuerySet

from .._compat import with_table_hint
from .columns import RawRow, chunks

Rows = TypeVar("Rows", bound=QuerySet[Any, Any])

POLL_INDEX = ("priority", "scheduledAt")
GROUP_INDEX = ("group", "groupPosition")
OUTCOME_INDEX = ("outcome", "finishedAt")
KEY = ("pKind", "pKey")
PER_STATEMENT = 200


def along(rows: Rows, fields: Sequence[str]) -> Rows:
    """Have a read follow the index that has these fields, if the model has one.

    MySQL and MariaDB choose an index as if there were no limit. They then read all of a queue's
    rows by its primary key and sort them, or walk to a range from the start of its priority.
    """
    indexes = [index.name for index in rows.model._meta.indexes if {*fields} <= {*index.fields}]
    return _forced(rows, indexes)


def by_id(rows: Rows) -> Rows:
    """Have a read of messages follow their ids, which on InnoDB are not the primary key."""
    constraints = rows.model._meta.constraints
    return _forced(rows, [each.name for each in constraints if getattr(each, "fields", ()) == KEY])


def _forced(rows: Rows, indexes: Sequence[str]) -> Rows:
    connection = connections[rows.db]
    if connection.vendor != "mysql" or not indexes:
        return rows
    hint = f"FORCE INDEX ({connection.ops.quote_name(indexes[0])})"
    return cast(Rows, with_table_hint(rows, hint))


def read_each(querysets: Sequence[QuerySet[Any, Any]]) -> list[list[RawRow]]:
    """The values of many sliced querysets of one database, as the driver gives them, unordered."""
    found: list[list[RawRow]] = [[] for _ in querysets]
    for row in _together(querysets, "part.*"):
        found[row[0]].append(row[1:])
    return found


def count_each(querysets: Sequence[QuerySet[Any, Any]]) -> list[int]:
    """The lengths of many sliced querysets of one database."""
    return [count for _, count in sorted(_together(querysets, "COUNT(*)"))]


def _together(querysets: Sequence[QuerySet[Any, Any]], columns: str) -> Iterator[RawRow]:
    """Select from each queryset, with its index first. SQLite's `union()` takes no slices."""
    for some in chunks(list(enumerate(querysets)), PER_STATEMENT):
        using, selects, params = querysets[0].db, [], list[Any]()
        for index, rows in some:
            sql, more = rows.query.get_compiler(using).as_sql()
            selects.append(f"SELECT {index}, {columns} FROM ({sql}) part")
            params += more
        with connections[using].cursor() as cursor:
            cursor.execute(" UNION ALL ".join(selects), params)
            yield from cursor.fetchall()
