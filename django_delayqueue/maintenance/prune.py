"""Removing what is past its time, one small chunk a call."""

from collections.abc import Iterable, Iterator
from typing import Any

from django.db import connections
from django.db.models import QuerySet

from ..core import clock, conf
from ..dialects.shapes import shape_of
from ..lifecycle.attempts import EXPIRED
from ..storage import transactions
from ..storage.states import states_at
from ..storage.store import Store, app_model
from . import bulk


def prune_history(stores: Iterable[Store], *, only_exported: bool = False) -> Iterator[int]:
    """Delete successes and expired messages that are past `keep`. Yields each chunk's count."""
    kinds: dict[tuple[str, int], list[str]] = {}
    for store in stores:
        if store.spec.keep_ms is not None:
            kinds.setdefault((store.using, store.spec.keep_ms), []).append(store.kind)
    for (using, keep_ms), alike in kinds.items():
        old = app_model("ArchivedMessage").objects.using(using)
        old = old.filter(outcome__in=["succeeded", "expired"], pKind__in=alike)
        old = old.filter(finishedAt__lte=clock.now_ms() - keep_ms)
        if only_exported or conf.options().PRUNE_ONLY_EXPORTED:
            old = old.filter(exportedAt__isnull=False)
        yield from delete_in_chunks(old)


def delete_in_chunks(rows: QuerySet[Any]) -> Iterator[int]:
    def delete() -> int:
        ids = list(rows.values_list("pk", flat=True)[: bulk.CHUNK])
        doomed = rows.model.objects.using(rows.db).filter(pk__in=ids).only("pk")
        return int(doomed.delete()[0]) if ids else 0

    while count := transactions.run(connections[rows.db], delete):
        yield count


def clear_expired(model: type[Any], using: str) -> Iterator[int]:
    """Remove the expired messages of a whole table, so that queues nobody polls vanish too."""
    while shape_of(model).has_keys:
        rows, now = model._base_manager.using(using), clock.now_ms()
        expired = rows.filter(expiresAt__lte=now).exclude(states_at(now)["running"])
        ids = list(expired.order_by("expiresAt").values_list("pk", flat=True)[: bulk.CHUNK])
        count = bulk.finish_all(expired.filter(pk__in=ids), EXPIRED, wait=False)
        if not count:
            return
        yield count
