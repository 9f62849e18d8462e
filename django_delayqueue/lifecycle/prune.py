"""Removing old history and expired messages, a small chunk at a time.

History is kept past `keep` for two reasons: a Spark stream has acked it, or an export has yet to
copy it. Streams and exports leave *marks*, which say when they last ran.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from django.db import connections
from django.db.models import Model, Q, QuerySet

from ..core import clock, conf
from ..core.clock import DAY_MS
from ..core.kinds import is_task
from ..core.utils import grouped
from ..db import app_models, transactions
from ..db.columns import shape_of
from ..db.store import Store, states_at
from . import bulk, trail
from .exits import EXPIRED

STREAMED_MS = 7 * DAY_MS
"""A sink may drop rows that it was handed, so what a stream has acked can be requeued this long."""
UNEXPORTED_DAYS, WARNING_DAYS = 7, 2

# The names of marks. A stream's are followed by its queue's kind.
EXPORTED, STREAM_ACKED, STREAM_FAILED = "exported", "acked/", "failed/"


def prune_history(stores: Iterable[Store], *, only_exported: bool = False) -> Iterator[int]:
    """Delete successes, expired messages and replaced calls past `keep`. Yields chunks' counts."""
    for using, same in grouped(stores, lambda store: store.using).items():
        retention = Retention(using, only_exported=only_exported)
        history = app_models.ArchivedMessage.objects.using(using)
        if any(is_task(store.kind) for store in same):  # which may have a `keep` of their own
            yield from delete_in_chunks(history.filter(retention.older_than(0, "keptUntil")))
            history = history.filter(keptUntil=None)
        for keep_ms, alike in grouped(same, retention.keep_ms).items():
            if keep_ms is not None:
                kinds = [store.kind for store in alike]
                rows = history.filter(outcome__in=["succeeded", "expired"], pKind__in=kinds)
                yield from delete_in_chunks(rows.filter(retention.older_than(keep_ms)))
                if tasks := list(filter(is_task, kinds)):
                    rows = history.filter(trail.IS_REPLACED_CALL, pKind__in=tasks)
                    yield from delete_in_chunks(rows.filter(retention.older_than(keep_ms)))


def prune_older(
    history: QuerySet[Model], ages_ms: Mapping[str, int], *, only_exported: bool = False
) -> Iterator[int]:
    """Delete the finished messages of each outcome that are past its age. Yields chunks' counts."""
    retention = Retention(history.db, only_exported=only_exported)
    for outcome, age_ms in ages_ms.items():
        yield from delete_in_chunks(history.filter(retention.older_than(age_ms), outcome=outcome))


def clear_expired(model: type[Model], using: str) -> Iterator[int]:
    """Remove the expired messages of a whole table, so that queues nobody polls vanish too."""
    while shape_of(model).has_keys and (count := expire_chunk(model._base_manager.using(using))):
        yield count


def expire_chunk(rows: QuerySet[Any]) -> int:
    """Remove those of these messages that expired first, and return how many."""
    now = clock.now_ms()
    expired = rows.filter(expiresAt__lte=now).exclude(states_at(now)["running"])
    ids = list(expired.order_by("expiresAt").values_list("pk", flat=True)[: bulk.CHUNK])
    return bulk.finish_all(expired.filter(pk__in=ids), EXPIRED, wait=False)


def delete_in_chunks(rows: QuerySet[Any]) -> Iterator[int]:
    """Delete rows that are not live messages, and yield each chunk's count."""

    def delete() -> int:
        ids = list(rows.values_list("pk", flat=True)[: bulk.CHUNK])
        doomed = rows.model.objects.using(rows.db).filter(pk__in=ids).only("pk")
        return int(doomed.delete()[0]) if ids else 0

    while count := transactions.run(connections[rows.db], delete):
        yield count


class Retention:
    """What may be pruned from the archive of one database, as of now."""

    def __init__(self, using: str, *, only_exported: bool = False) -> None:
        self.marks, self.now = marks(using), clock.now_ms()
        self.only_exported = only_exported or conf.options().PRUNE_ONLY_EXPORTED
        self.awaits_export = self.only_exported is None and EXPORTED in self.marks

    def keep_ms(self, store: Store) -> int | None:
        """How long a queue's history is kept. None is for ever."""
        keep_ms, acked_at = store.spec.keep_ms, self.marks.get(STREAM_ACKED + store.kind)
        if keep_ms is None or acked_at is None or acked_at + STREAMED_MS < self.now:
            return keep_ms
        return max(keep_ms, STREAMED_MS)

    def older_than(self, age_ms: int, column: str = "finishedAt") -> Q:
        """The rows with a time so long ago, less those that have to wait for an export."""
        until, lookup = self.now - age_ms, f"{column}__lte"
        old, exported = Q((lookup, until)), Q(exportedAt__isnull=False)
        if self.awaits_export:
            return old & (exported | Q((lookup, until - UNEXPORTED_DAYS * DAY_MS)))
        return old & exported if self.only_exported else old

    def is_about_to_lose(self, store: Store) -> bool:
        """Whether some of a queue's history will soon be pruned without having been exported."""
        if not self.awaits_export or not (keep_ms := self.keep_ms(store)):
            return False
        before = self.now - keep_ms - (UNEXPORTED_DAYS - WARNING_DAYS) * DAY_MS
        rows = store.related_table(app_models.ArchivedMessage).filter(
            outcome__in=["succeeded", "expired"], pKind=store.kind, finishedAt__lte=before
        )
        return rows.filter(exportedAt=None, keptUntil=None).exists()


def mark(using: str, name: str) -> None:
    """Store a mark with the present time."""
    marks, now = app_models.PipelineMark.objects.using(using), clock.now_ms()

    def write() -> None:
        if not marks.filter(name=name).update(at=now):
            marks.bulk_create([marks.model(name=name, at=now)], ignore_conflicts=True)

    transactions.run(connections[using], write)


def marks(using: str) -> dict[str, int]:
    """The time of each mark, by its name."""
    rows = app_models.PipelineMark.objects.using(using).values_list("name", "at")
    found = transactions.run(connections[using], lambda: list(rows.all()))
    return {name: clock.to_ms(at) for name, at in found}
