"""Adding a reaction to `finish`, and bringing the ORM's own deletes there too."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from operator import or_
from typing import Any

from django.apps import apps
from django.db import transaction
from django.db.models import Model, Q, QuerySet
from django.db.models.signals import post_delete, pre_delete

from ..dialects.shapes import shape_of
from ..exceptions import ConfigurationError
from ..storage.store import app_model, locate
from .exits import Removal
from .finish import Reaction, finish, reactions


def register(reaction: Reaction) -> None:
    """Call this once the apps are loaded."""
    if reaction not in reactions:
        reactions.append(reaction)
    _watch_own_tables()


def unregister(reaction: Reaction) -> None:
    reactions.remove(reaction)
    _watch_own_tables()


@contextmanager
def deleting(rows: QuerySet[Any]) -> Iterator[None]:
    """Wrap a delete on the standard table, which has no receiver of Django's delete signals.

    With one, Django would load every row that it deletes. No cascade can reach this table.
    """
    model, doomed = rows.model, []
    if _is_standard(model) and not rows.query.is_sliced and (watched := _watched(model)):
        columns = shape_of(model).key_fields
        doomed = list(rows.filter(reduce(or_, watched)).order_by().values_list("pk", *columns))
    if not doomed:
        yield
        return
    with transaction.atomic(rows.db):
        yield
        _finish(model, rows.db, doomed)


def _is_standard(model: type[Model]) -> bool:
    return model._meta.concrete_model is app_model("DelayedMessage")


def _watched(model: type[Model]) -> list[Q]:
    filters = [reaction.rows_of(shape_of(model)) for reaction in reactions]
    return [each for each in filters if each is not None]


def _watch_own_tables() -> None:
    for model in apps.get_models():
        if hasattr(model, "lockUuid") and not _is_standard(model):
            for signal, receiver in ((pre_delete, _collect), (post_delete, _deleted)):
                (signal.connect if _watched(model) else signal.disconnect)(receiver, sender=model)


def _doomed(instance: Model, origin: Any) -> list[Any]:
    """Django sends every pre_delete before it deletes, so one call's rows can finish together."""
    by_model = vars(instance if origin is None else origin).setdefault("_delayqueue_doomed", {})
    doomed: list[Any] = by_model.setdefault(type(instance), [])
    return doomed


def _collect(instance: Model, origin: Any = None, **details: Any) -> None:
    names = ("pk", *shape_of(type(instance)).key_fields)
    _doomed(instance, origin).append([getattr(instance, name) for name in names])


def _deleted(instance: Model, using: str, origin: Any = None, **details: Any) -> None:
    if doomed := _doomed(instance, origin):
        rows, doomed[:] = list(doomed), []
        with suppress(ConfigurationError):  # a `Queued` model for which no queue is declared
            _finish(type(instance), using, rows)


def _finish(model: type[Model], using: str, rows: Sequence[Any]) -> None:
    for store, refs in locate(model, using, rows):
        finish(store, dict.fromkeys(refs, Removal.DELETED), written=True)
