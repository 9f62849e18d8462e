"""Reading ranges of an index on kind and key, in a way that leaves no planner another choice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from django.db.models import BooleanField, Q
from django.db.models.expressions import RawSQL

from .base import Table
from .columns import chunks

RANGES_PER_STATEMENT = 200


class KeyRange(NamedTuple):
    """The keys of one kind from `low` to `high`, both included."""

    kind: str
    low: str
    high: str


def last_in_ranges(table: Table, ranges: Sequence[KeyRange], column: str) -> dict[KeyRange, Any]:
    """One column of the last row in each range that has any."""
    # The kind is in a subquery, or PostgreSQL might take it for a rare one and read all its rows.
    one = table.sql(
        f"SELECT {table.column[column]} FROM {{table}} WHERE {{pKind}} = (SELECT %s) "
        "AND {pKey} BETWEEN %s AND %s ORDER BY {pKey} DESC LIMIT 1"
    )
    found: dict[KeyRange, Any] = {}
    for part in chunks(ranges, RANGES_PER_STATEMENT):
        sql = "SELECT " + ", ".join([f"({one})"] * len(part))
        [values] = table.fetch(sql, [value for each in part for value in each])
        found |= {each: v for each, v in zip(part, values, strict=True) if v is not None}
    return found


def between(table: Table, kinds: Sequence[str], low: str, high: str) -> Q:
    """The filter for one range of keys in several kinds. Add no other condition on the kind."""
    if table.connection.vendor != "postgresql":
        return Q(pKind__in=kinds, pKey__range=(low, high))
    # With stale statistics, any index that starts with the kind looks as good as that on keys. But
    # only that one gives this order, and a limit that the planner cannot see makes it want that.
    ids = table.sql(
        "SELECT found.id FROM unnest((SELECT %s::text[])) wanted (kind), LATERAL ("
        "SELECT {pk} FROM {table} WHERE {pKind} = wanted.kind AND {pKey} BETWEEN %s AND %s "
        "ORDER BY {pKey} LIMIT (SELECT NULL::bigint)) found"
    )
    sql = f"{table.name}.{table.pk} = ANY(ARRAY({ids}))"
    return Q(RawSQL(sql, [list(kinds), low, high], BooleanField()))
