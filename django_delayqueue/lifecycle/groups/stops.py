"""A dead letter stops its ordered group, until it is requeued, skipped or deleted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from django.apps import apps
from django.db import transaction
from django.db.models import Max, QuerySet

from ...core.iterables import grouped
from ...dialects.rows import chunks
from ...exceptions import InvalidArgument
from ...storage.store import Store, app_model
from ..lease import Lease
from . import line, permits

Archived = TypeVar("Archived", bound=QuerySet[Any])

KEYS_PER_QUERY = 500


def add(store: Store, dead: Sequence[Lease]) -> None:
    """Call it in the transaction that archived them."""
    stops, archive = store.related_table("GroupPermit"), store.related_table("ArchivedMessage")
    for part in chunks(dead, KEYS_PER_QUERY):
        rows = archive.filter(pKind=store.kind, pKey__in=[lease.key for lease in part])
        newest = dict(rows.order_by().values_list("pKey").annotate(Max("id")))
        stops.bulk_create(
            stops.model(
                holder=holder_of(newest[lease.key]),
                queue=store.queue.name,
                group=lease.group,
                expiresAt=permits.NEVER,
                deadLetter=newest[lease.key],
            )
            for lease in part
        )


def holder_of(archive_id: int) -> str:
    return f"{permits.STOP}{archive_id}"


def among(archived: Archived) -> Archived:
    stops = app_model("GroupPermit").objects.filter(deadLetter__isnull=False)
    return archived.filter(pk__in=stops.values("deadLetter"))


def lift(archived: QuerySet[Any]) -> int:
    if archived.query.is_sliced:
        raise InvalidArgument("An action cannot be used on a slice: filter by pk instead.")
    found = _find(archived)
    for store, stops in found:
        store.run(partial(_lift, store, stops))
    return sum(len(stops) for _, stops in found)


@contextmanager
def discarding(archived: QuerySet[Any]) -> Iterator[None]:
    """Wrap the deletion of these rows."""
    found = [] if archived.query.is_sliced else _find(archived)
    if not found:
        yield
        return
    with transaction.atomic(archived.db):
        for store, stops in found:
            _lift(store, stops)
        yield


def _find(archived: QuerySet[Any]) -> list[tuple[Store, dict[str, str]]]:
    """Each queue, with the group of each stop."""
    rows = among(archived).order_by().values_list("pKind", "source", "pk", "group")
    standard = app_model("DelayedMessage")
    places = grouped(rows, lambda row: (row[0], row[1] and row[1]["model"]))
    return [
        (
            Store.of_kind(kind, apps.get_model(label) if label else standard, archived.db),
            {holder_of(pk): group for _, _, pk, group in same},
        )
        for (kind, label), same in places.items()
    ]


def _lift(store: Store, stops: dict[str, str]) -> None:
    with store.table.transaction():
        permits.end(store, stops)
        line.advance_on_commit(store, set(stops.values()))
