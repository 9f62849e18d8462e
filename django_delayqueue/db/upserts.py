"""Inserting model instances or updating those that exist, in one statement on every database."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from django.db import connections
from django.db.models import Model, QuerySet

M = TypeVar("M", bound=Model)


def upsert(
    table: QuerySet[M],
    rows: Iterable[M],
    unique: Sequence[str],
    update: Sequence[str] | None = None,
    batch_size: int | None = None,
) -> None:
    """Where the `unique` fields match a stored row, set `update`, or else all its other fields.

    It is also the quick way to save many rows: `bulk_update` takes a second for a thousand.
    """
    if update is None:
        fields = table.model._meta.concrete_fields
        update = [each.name for each in fields if not (each.primary_key or each.name in unique)]
    # MySQL and MariaDB use whichever unique index conflicts, and refuse to be told one.
    names_target = connections[table.db].features.supports_update_conflicts_with_target
    table.bulk_create(
        rows,
        batch_size,
        update_conflicts=True,
        update_fields=update,
        unique_fields=unique if names_target else None,
    )
