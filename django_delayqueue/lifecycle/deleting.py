"""Deleting messages: by key, through the ORM, or by a cascade. Each way reaches `finish`."""

from django.apps import apps
from django.db import transaction
from django.db.models import Model
from django.db.models.signals import post_delete, pre_delete

from .._compat import has_other_receivers
from ..core import validation
from ..db.columns import shape_of
from ..db.store import Store, locate_instance
from . import handler_context, keys
from .exits import Removal
from .finish import finish
from .keys import LockedRow


def drop(store: Store, key: str) -> bool:
    """Delete a message, even a running one, and say whether there was one."""
    store, key = store.require_keys(), validation.key(key)

    def delete() -> bool:
        if needs_django(store.model):
            # Django begins the transaction, so the project's receivers have no idle limit. On
            # SQLite ours then takes the write lock, which cannot be waited for after a read.
            with transaction.atomic(store.using, savepoint=False), store.table.transaction():
                return bool(store.with_key(key).delete()[0])
        with store.table.transaction():
            handler_context.before_change(store, [(store.kind, key)])
            locked = keys.lock_keys(store, [key])
            return bool(finish(store, dict.fromkeys(locked, Removal.DELETED)))

    return store.run(delete)


def watch_tables() -> None:
    """Listen for the ORM's deletes on every table of messages. Call it once the apps are loaded."""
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


def _lock(instance: Model, using: str, origin: object = None, **details: object) -> None:
    """Lock the row and read it anew, since it may have been claimed after Django read it.

    It may also have begun a workflow since.
    """
    store, ref = locate_instance(instance, using)
    doomed = _doomed(instance, origin)
    store = next((each for each in doomed if each.kind == store.kind), store)
    with store.table.transaction():
        handler_context.before_change(store, [(store.kind, ref.key)])
        locked = [row for row in keys.lock(store, [ref]) if row.id == ref.id]
        keys.copy_leases(store, locked)
    doomed.setdefault(store, []).extend(locked)


def _finish(instance: Model, origin: object = None, **details: object) -> None:
    doomed = _doomed(instance, origin)
    while doomed:
        store, rows = doomed.popitem()
        finish(store, dict.fromkeys(rows, Removal.DELETED), written=True)


def _doomed(instance: Model, origin: object) -> dict[Store, list[LockedRow]]:
    """The rows that one call of `delete()` has locked and has yet to finish.

    Django sends every pre_delete before it deletes, so they can all finish together.
    """
    by_model = vars(instance if origin is None else origin).setdefault("_delayqueue_doomed", {})
    doomed: dict[Store, list[LockedRow]] = by_model.setdefault(type(instance), {})
    return doomed
