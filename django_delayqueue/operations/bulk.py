"""Acting on every row of a queryset, a chunk at a time, so that memory and locks stay small."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from django.db import connections
from django.db.models import QuerySet

from .. import clock
from ..dialects import Target
from . import archiving, running, transactions
from .settling import UNLOCKED
from .store import Store
from .waking import wake_workers

CHUNK = 500

Action = Callable[[Store, Sequence[Target]], set[Any]]


def change(rows: QuerySet[Any], **changes: Any) -> int:
    """Set columns, and void any lease."""

    def update(store: Store, targets: Sequence[Target]) -> set[Any]:
        wake_workers(store.connection, store.kind, clock.now_ms())
        return store.table.update(store.kind, targets, {**changes, **UNLOCKED})

    return act(rows, update)


def cancel(rows: QuerySet[Any]) -> int:
    return act(rows, lambda store, targets: archiving.archive(store, targets, "cancelled", {}))


def act(rows: QuerySet[Any], action: Action, *, wait: bool = True) -> int:
    """Lock the matching rows and pass them to `action`. Each chunk is a transaction."""
    count = 0
    for chunk in walk(rows, "pKind", "pKey"):
        by_kind: dict[str, list[Target]] = {}
        for id, kind, key in chunk:
            by_kind.setdefault(kind, []).append(Target(id, key, None))
        for kind, targets in sorted(by_kind.items()):
            store = Store.of_kind(kind, rows.model, rows.db)
            count += store.run(partial(_act_on, store, targets, rows, action, wait))
    return count


def _act_on(
    store: Store, targets: list[Target], rows: QuerySet[Any], action: Action, wait: bool
) -> int:
    with store.table.transaction():
        locked = store.table.lock(store.kind, targets, wait=wait)
        # A row may have been claimed or replaced since it was listed.
        matching = set(rows.filter(pk__in=locked).order_by().values_list("pk", flat=True))
        targets = [target for target in targets if target.id in matching]
        running.before_change(store, [(store.kind, target.key) for target in targets])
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
