"""Adding up a queue's permits. Every claim under a limit does, which is too often for the ORM."""

from typing import NamedTuple

from .base import Table

STARTS = ""
"""The holder of a permit that counts starts under a `rate`."""


class Usage(NamedTuple):
    starts: int
    places: int
    first_expiry: int | None


def usage(permits: Table, queue: str) -> Usage:
    sql = permits.sql(
        "SELECT SUM(CASE WHEN {holder} = %s THEN {amount} END), SUM({amount}), MIN({expiresAt}) "
        "FROM {table} WHERE {queue} = %s"
    )
    [(starts, total, first_expiry)] = permits.fetch(sql, [STARTS, queue])
    starts, total = int(starts or 0), int(total or 0)
    return Usage(starts, total - starts, first_expiry)
