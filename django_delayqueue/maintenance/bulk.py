"""Acting on every row of a queryset, a chunk at a time, so that memory and locks stay small."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from django.db import connections
from django.db.models import QuerySet

from ..core import clock, registry
from ..dialects import RowRef
from ..lifecycle import handler_context, limits
from ..lifecycle.archive import archive
from ..lifecycle.finish import UNLOCKED
from ..storage import transactions
from ..storage.notify import wake_workers
from ..storage.store import Store

CHUNK = 500

Action = Callable[[Store, Sequence[RowRef]], set[Any]]


def change(rows: QuerySet[Any], **changes: Any) -> int:
    """Set columns, and void any lease."""
    return act(rows, partial(_update, changes=changes))


def unassign(rows: QuerySet[Any], due_at: Any) -> int:
    """Like `change`, but the holders' places under `concurrency` are freed too."""

    def release(store: Store, targets: Sequence[RowRef]) -> set[Any]:
        tokens = store.table.read(store.kind, targets, "lockUuid")
        limits.hand_back(store, [RowRef(t.id, t.key, tokens[t.id]) for t in targets])
        return _update(store, targets, {"scheduledAt": due_at})

    return act(rows, release)


def _update(store: Store, targets: Sequence[RowRef], changes: dict[str, Any]) -> set[Any]:
    wake_workers(store.connection, store.kind, clock.now_ms())
    return store.table.update(store.kind, targets, {**changes, **UNLOCKED})


def cancel(rows: QuerySet[Any]) -> int:
    return act(rows, lambda store, targets: archive(store, targets, "cancelled", {}))


def act(rows: QuerySet[Any], action: Action, *, wait: bool = True) -> int:
    """Lock the matching rows and pass them to `action`. Each chunk is a transaction."""
    count = 0
    for store, targets in _chunks(rows):
        count += store.run(partial(_act_on, store, targets, rows, action, wait))
    return count


def _chunks(rows: QuerySet[Any]) -> Iterator[tuple[Store, list[RowRef]]]:
    if not hasattr(rows.model, "pKind"):
        store = Store(registry.queue_on(rows.model), rows.model, rows.db)
        prepare = rows.model._meta.pk.get_db_prep_value
        for chunk in walk(rows):
            yield store, [RowRef(prepare(pk, store.connection), str(pk), None) for (pk,) in chunk]
        return
    for chunk in walk(rows, "pKind", "pKey"):
        by_kind: dict[str, list[RowRef]] = {}
        for id, kind, key in chunk:
            by_kind.setdefault(kind, []).append(RowRef(id, key, None))
        for kind, targets in sorted(by_kind.items()):
            yield Store.of_kind(kind, rows.model, rows.db), targets


def _act_on(
    store: Store, targets: list[RowRef], rows: QuerySet[Any], action: Action, wait: bool
) -> int:
    with store.table.transaction():
        locked = store.table.lock(store.kind, targets, wait=wait)
        # A row may have been claimed or replaced since it was listed.
        targets = store.table.refs(rows.filter(pk__in=locked).order_by())
        handler_context.before_change(store, [(store.kind, target.key) for target in targets])
        return len(action(store, targets)) if targets else 0


def walk(rows: QuerySet[Any], *columns: str, newest_first: bool = False) -> Iterator[list[Any]]:
    """Yield chunks of (pk, *columns), going on by pk, so that rows may change along the way."""
    order, beyond = ("-pk", "pk__lt") if newest_first else ("pk", "pk__gt")
    ordered = rest = rows.order_by(order).values_list("pk", *columns)
    while chunk := transactions.run(connections[rows.db], partial(_first_chunk, rest)):
        yield list(dict.fromkeys(chunk))
        if len(chunk) < CHUNK:
            return
        rest = ordered.filter(**{beyond: chunk[-1][0]})


def _first_chunk(rows: QuerySet[Any, Any]) -> list[Any]:
    return list(rows[:CHUNK])
