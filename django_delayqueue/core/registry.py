"""The queues that the project has declared."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.db.models import Model

from ..exceptions import ConfigurationError
from .handlers import Handler

if TYPE_CHECKING:
    from ..queues import Queue

declared: "dict[str, Queue[Any]]" = {}
"""By name."""

kinds: "dict[str, Queue[Any]]" = {}
"""By kind. A name has several if it is declared with several serializers."""

subscribers: "dict[str, dict[str, tuple[Queue[Any] | str, Callable[[Any], object] | None]]]" = {}
"""By topic and then by queue name: the queue, and its filter."""

startup_handlers: dict[str, list[Handler]] = {}
"""Every handler declared while Django started, for the check that a kind has just one."""

_from_startup: "set[Queue[Any]]" = set()


def add(queue: "Queue[Any]") -> None:
    """The latest declaration wins, but a view's own Queue("mail") displaces none in queues.py."""
    if not apps.ready:
        _from_startup.add(queue)
    twin = kinds.get(queue.kind)
    if twin is None or not (twin.handlers or _is_settled(twin)):
        kinds[queue.kind] = queue
    if not _is_settled(declared.get(queue.name)):
        declared[queue.name] = kinds[queue.kind]


def add_handler(queue: "Queue[Any]", handler: Handler) -> None:
    declared[queue.name] = kinds[queue.kind] = queue
    if not apps.ready:
        startup_handlers.setdefault(queue.kind, []).append(handler)


def home_of(queue: "Queue[Any]") -> "Queue[Any] | None":
    """The declaration that tells consumers where to look for this queue's kind, if one does."""
    twin = kinds.get(queue.kind)
    return twin if twin is not None and (twin.handlers or _is_settled(twin)) else None


def queue_on(model: type[Model]) -> "Queue[Any]":
    """The one queue of a `Queued` model."""
    table = model._meta.get_field("scheduledAt").model
    found = [
        queue
        for queue in kinds.values()
        if queue.model and queue.model._meta.concrete_model is table
    ]
    if len(found) != 1:
        raise ConfigurationError(
            f"{model.__name__} needs just one queue, and has {len(found)}. "
            f'Declare Queue("...", model={model.__name__}) once, in a queues.py.'
        )
    return found[0]


def served() -> "list[Queue[Any]]":
    """The queues that give a worker something to do."""
    return [queue for queue in kinds.values() if queue.handlers or queue.schedules]


def _is_settled(queue: "Queue[Any] | None") -> bool:
    return apps.ready and queue in _from_startup
