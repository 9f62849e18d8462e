"""Adding a reaction to `finish`, and bringing the ORM's own deletes there too."""

from typing import Any

from django.apps import apps
from django.db.models.signals import post_delete

from ..exceptions import ConfigurationError
from ..storage.store import locate_instance
from .exits import Removal
from .finish import Reaction, finish, reactions


def register(reaction: Reaction) -> None:
    """Call this once the apps are loaded."""
    reactions.append(reaction)
    # Not before it is needed, since Django loads every row that it deletes if there is a receiver.
    for model in _queue_tables():
        post_delete.connect(_deleted, sender=model)


def unregister(reaction: Reaction) -> None:
    reactions.remove(reaction)
    for model in [] if reactions else _queue_tables():
        post_delete.disconnect(_deleted, sender=model)


def _queue_tables() -> list[Any]:
    return [model for model in apps.get_models() if hasattr(model, "lockUuid")]


def _deleted(instance: Any, using: str, **details: Any) -> None:
    try:
        store, row = locate_instance(instance, using)
    except ConfigurationError:  # a `Queued` model for which no queue is declared
        return
    finish(store, {row: Removal.DELETED}, written=True)
