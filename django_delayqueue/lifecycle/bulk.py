"""Acting on every row of a queryset, a chunk at a time, so that memory and locks stay small."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from django.apps import apps
from django.db import connections
from django.db.models import Model, QuerySet
from django.db.models.signals import post_delete, pre_delete

from .. import db
from .._compat import has_other_receivers
from ..db import RowRef, transactions
from ..db.columns import chunks, shape_of
from ..db.store import Store, locate, locate_instance
from . import handler_context, holds, keys
from .exits import Changed, Exit, Exits, Removal
from .finish import finish
from .keys import LockedRow, make_due

CHUNK = 500
# A planner that takes a large queue for a small one reads all of it for each chunk.
CHUNKS_BEFORE_ANALYSIS = 10

Decide = Callable[[Store, Sequence[RowRef]], Exits]
"""From locked rows to the exits that they are to take."""


def change(rows: QuerySet[Any], **changes: Any) -> int:
    """Set columns, and void any lease."""
    return finish_all(rows, Changed(changes))


def unassign(rows: QuerySet[Any], due_at: Any) -> int:
    """Like `change`, but with the holders' tokens, so that their places are freed too."""

    def decide(store: Store, refs: Sequence[RowRef]) -> Exits:
        tokens = store.table.read(store.kind, refs, "lockUuid")
        holders = [RowRef(ref.id, ref.key, tokens[ref.id], group=ref.group) for ref in refs]
        return dict.fromkeys(holders, Changed({"scheduledAt": due_at}))

    return act(rows, decide)


def cancel(rows: QuerySet[Any]) -> bool:
    """Running or not. Returns whether there were any."""
    # A row that was deleted while we waited for it may have been inserted anew.
    return bool(act(rows, holds.cancel) or act(rows, holds.cancel))


def finish_all(rows: QuerySet[Any], exit: Exit, *, wait: bool = True) -> int:
    return act(rows, lambda _, refs: dict.fromkeys(refs, exit), wait=wait)


def act(rows: QuerySet[Any], decide: Decide, *, wait: bool = True) -> int:
    """Lock the matching rows and finish them as `decide` says. Each chunk is a transaction."""
    count = 0
    for store, refs in _chunks(rows):
        lock = partial(store.table.lock, store.kind, refs, wait=wait)
        count += store.run(partial(_act_on, store, lock, rows, decide))
    return count


def act_on_keys(store: Store, keys: Iterable[str], rows: QuerySet[Any], decide: Decide) -> int:
    """Like `act`, for those of `rows` that have one of these keys in the store's queue."""
    count = 0
    for chunk in chunks(sorted(set(keys)), CHUNK):
        lock = partial(store.table.lock_keys, store.kind, chunk)
        count += store.run(partial(_act_on, store, lock, rows, decide))
    return count


def _chunks(rows: QuerySet[Any]) -> Iterator[tuple[Store, list[RowRef]]]:
    table = db.of(connections[rows.db], rows.model).table
    if table.server.single_writer and db.in_transaction(table.connection):
        table.write_nothing()  # a transaction that has read cannot wait for the write lock
    for number, chunk in enumerate(walk(rows, *shape_of(rows.model).key_fields)):
        if number == CHUNKS_BEFORE_ANALYSIS:
            table.analyse()
        yield from locate(rows.model, rows.db, chunk)


def _act_on(store: Store, lock: Callable[[], set[Any]], rows: QuerySet[Any], decide: Decide) -> int:
    with store.table.transaction():
        # Matched only under the lock, since until then a row may be claimed or replaced.
        refs = store.table.refs_among(rows, lock())
        handler_context.before_change(store, ((store.kind, ref.key) for ref in refs))
        make_due(store, refs)  # or the end of another's lease would pass for their due time
        return len(finish(store, decide(store, refs))) if refs else 0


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


# JOINED Bringing deletes through the ORM to `finish`, including those that a cascade makes.


def watch_tables() -> None:
    """Call this once the apps are loaded."""
    for model in apps.get_models():
        if hasattr(model, "lockUuid") and shape_of(model).has_keys:
            pre_delete.connect(_lock, sender=model)
            post_delete.connect(_finish, sender=model)


def needs_django(model: type[Model]) -> bool:
    """Whether the project has cascades or receivers that a plain DELETE would leave out."""
    ours = {id(each) for each in (_lock, _finish, handler_context.before_delete)}
    meta = model._meta
    return bool(
        any(field.auto_created and not field.concrete for field in meta.get_fields(True, True))
        or meta.private_fields
        or meta.parents
        or any(has_other_receivers(signal, ours, model) for signal in (pre_delete, post_delete))
    )


def _doomed(instance: Model, origin: Any) -> dict[Store, list[LockedRow]]:
    """Django sends every pre_delete before it deletes, so one call's rows can finish together."""
    by_model = vars(instance if origin is None else origin).setdefault("_delayqueue_doomed", {})
    doomed: dict[Store, list[LockedRow]] = by_model.setdefault(type(instance), {})
    return doomed


def _lock(instance: Model, using: str, origin: Any = None, **details: Any) -> None:
    """Read the row anew, since it may have been claimed or begun a workflow after Django did."""
    store, ref = locate_instance(instance, using)
    doomed = _doomed(instance, origin)
    store = next((each for each in doomed if each.kind == store.kind), store)
    with store.table.transaction():
        handler_context.before_change(store, [(store.kind, ref.key)])
        locked = [row for row in keys.lock(store, [ref]) if row.id == ref.id]
        keys.copy_leases(store, locked)
    doomed.setdefault(store, []).extend(locked)


def _finish(instance: Model, origin: Any = None, **details: Any) -> None:
    doomed = _doomed(instance, origin)
    while doomed:
        store, rows = doomed.popitem()
        finish(store, dict.fromkeys(rows, Removal.DELETED), written=True)
