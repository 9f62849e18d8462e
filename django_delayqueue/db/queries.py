"""Queries that run too often for the ORM, and are the same on every database."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from django.db.models import BigIntegerField, Func
from django.db.models.sql.compiler import SQLCompiler

from .base import Table
from .columns import Id, RawRow, RowRef

STARTS = ""
"""The holder of a permit that counts starts under a `rate`."""


def earlier_versions(
    key_leases: Table, archive: Table, kind: str, keys: Sequence[str], since: int
) -> tuple[dict[str, list[str]], dict[int, str]]:
    """Find what the earlier messages of these keys have left behind. Most claims do.

    Returns, by key, the ids of their key leases that end after `since`, perhaps among others; and
    by id, the keys of their archived messages that are not marked as outdated.
    """
    # Most claims need only this. Made-up keys rise with time, so no earlier key is between them.
    # That also spares PostgreSQL the dead key leases, of which at-most-once leaves one a message.
    sql, span = _leases_and_first_archived(key_leases, archive), [kind, min(keys), max(keys)]
    found = archive.fetch(sql, [*span, since, *span])
    running: dict[str, list[str]] = {}
    archived: dict[int, str] = {}
    for key, lease_id in found:
        if lease_id is None:
            archived = dict(
                archive.find(("id", "pKey"), "pKey", keys, pKind=kind, isOutdated=False)
            )
        else:
            running.setdefault(key, []).append(lease_id)
    return running, archived


def _leases_and_first_archived(key_leases: Table, archive: Table) -> str:
    span = "FROM {table} WHERE {pKind} = %s AND {pKey} BETWEEN %s AND %s"
    leases = key_leases.sql("SELECT {pKey}, {id} " + span + " AND {expiresAt} > %s")
    first = archive.sql("SELECT {pKey} " + span + " ORDER BY {pKey} LIMIT 1")
    return f"{leases} UNION ALL SELECT first_archived.*, NULL FROM ({first}) first_archived"


def payload_sizes(messages: Table, kind: str, refs: Sequence[RowRef]) -> dict[Id, int]:
    """The bytes in each row's payload, by id."""
    return dict(messages.select(kind, refs, messages.sql("{pk}, LENGTH({payload})")))


class Usage(NamedTuple):
    """How much of its `rate` and `concurrency` a queue has used."""

    starts: int
    places: int
    first_expiry: int | None


def usage(permits: Table, queue: str, horizon: int) -> Usage:
    """Add up a queue's permits, but for starts beyond `horizon`. Every claim under a limit does."""
    sql = permits.sql(
        "SELECT SUM(CASE WHEN {holder} = %s AND {expiresAt} <= %s THEN {amount} END), "
        "SUM(CASE WHEN {holder} <> %s THEN {amount} END), MIN({expiresAt}) "
        "FROM {table} WHERE {queue} = %s"
    )
    [(starts, places, first_expiry)] = permits.fetch(sql, [STARTS, horizon, STARTS, queue])
    return Usage(int(starts or 0), int(places or 0), first_expiry)


def first_expiry(group_permits: Table, queue: str) -> int | None:
    """When the first of the permits of a queue's groups expires. Every look at the queue asks."""
    sql = group_permits.sql(
        "SELECT {expiresAt} FROM {table} WHERE {queue} = %s AND {expiresAt} >= 0 "  # for the index
        "ORDER BY {expiresAt} LIMIT 1"
    )
    return next((at for (at,) in group_permits.fetch(sql, [queue])), None)


class ByKey(Func):
    """An expression with a number for each key. A `When` for each takes far longer to compile."""

    output_field = BigIntegerField()

    def __init__(self, numbers: Mapping[str, int]) -> None:
        super().__init__("pKey")
        self.numbers = numbers

    def as_sql(self, compiler: SQLCompiler, *args: Any, **kwargs: Any) -> tuple[str, RawRow]:
        key, params = compiler.compile(self.source_expressions[0])
        cases = " ".join([f"WHEN %s THEN {number:d}" for number in self.numbers.values()])
        return f"CASE {key} {cases} END", (*params, *self.numbers)
