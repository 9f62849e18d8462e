"""Reading ranges of an index on kind and key, in a way that leaves no planner another choice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
    found = {}
    for part in chunks(ranges, RANGES_PER_STATEMENT):
        sql = "SELECT " + ", ".join([f"({one})"] * len(part))
        [values] = table.fetch(sql, [value for each in part for value in each])
        found |= {each: v for each, v in zip(part, values, strict=True) if v is not None}
    return found
