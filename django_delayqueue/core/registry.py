"""The queues that the project has declared, and which declaration speaks for each kind."""

import inspect
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from asgiref.sync import iscoroutinefunction
from django.apps import apps
from django.db.models import Model, Q

from ..exceptions import ConfigurationError
from ..serializers import Bytes, Serializer, Text
from . import validation
from .kinds import queue_name_of, serializer_name_of
from .spec import DEFAULT_SERIALIZER, QueueSpec

if TYPE_CHECKING:
    from ..cron.declaring import Schedule
    from ..lifecycle.exits import AttemptResult, Failed, Succeeded
    from ..lifecycle.lease import Lease


@dataclass(frozen=True)
class Handler:
    """A function declared with `@queue.handler`, and how it is to be called."""

    function: Callable[[Any], Any]
    batch: int | None = None
    where: Q | None = None
    is_at_most_once: Callable[[Any], bool] | None = None
    """Picks, by their payloads, the messages of an at-least-once queue that must not run twice."""
    obstacle: Callable[[Any], Exception | None] | None = None
    """Tells from a payload why this worker lacks the code for it, so that another can take it."""

    @cached_property
    def is_async(self) -> bool:
        call = inspect.getattr_static(type(self.function), "__call__", None)
        return iscoroutinefunction(self.function) or iscoroutinefunction(call)

    def __str__(self) -> str:
        named = self.function if hasattr(self.function, "__qualname__") else type(self.function)
        return f"{named.__module__}.{named.__qualname__}"


_BUILT_IN: dict[str, Serializer[Any]] = {
    each.name: each for each in (DEFAULT_SERIALIZER, Text(), Bytes())
}


class Declaration:
    """What the layers below `Queue` know of one: its spec, its handlers and its schedules."""

    _public_class: ClassVar[type["Declaration"]]
    """`Queue`, for those that are made on demand, since signals pass them to the project."""
    _envelope: ClassVar[type[Any]]
    """`Envelope`, which the project's code gets in place of a `Lease`."""
    _merge_key: ClassVar[Callable[[bytes], Hashable] | None] = None
    """If there is one, a debounce merges only messages for whose payloads it gives the same."""

    def __init__(self, spec: QueueSpec, given: Collection[str] = ()) -> None:
        """`given` names the options that its author chose."""
        self.name, self.kind = spec.name, spec.kind
        self.handlers: list[Handler] = []
        self.schedules: list[Schedule] = []
        self._spec, self._given = spec, set(given) - {"serializer"}
        self._merged = spec, spec

    def __repr__(self) -> str:
        return f"<Queue {self.name!r}>"

    @property
    def spec(self) -> QueueSpec:
        """That of its kind. A second object for a kind changes only the options that it gives."""
        first = kinds.get(self.kind, self)
        if first is self or (self._given and not is_settled(self.kind)):
            return self._spec
        if self._merged[0] is not first._spec:
            self._merged = first._spec, self._over(first)
        return self._merged[1]

    def _record_replaced(
        self, lease: "Lease", result: "AttemptResult"
    ) -> "Succeeded | Failed | None":
        """Store the result of a run whose row has gone, and return it. Only tasks keep those."""
        return None

    def _options(self, *also: str) -> dict[str, Any]:
        return {name: getattr(self._spec, name) for name in (*self._given, *also)}

    def _over(self, other: "Declaration") -> QueueSpec:
        return replace(other._spec, **self._options("serializer"))


QueueRef = Declaration | str
"""A queue or its name."""

declared: dict[str, Declaration] = {}
"""By name."""

kinds: dict[str, Declaration] = {}
"""By kind. A name has several if it is declared with several serializers."""

subscribers: dict[str, dict[str, tuple[QueueRef, Callable[[Any], object] | None]]] = {}
"""By topic and then by queue name: the queue, and its filter."""

startup_handlers: dict[str, list[Handler]] = {}
"""Every handler declared while Django started, for the check that a kind has just one."""

_from_startup: set[Declaration] = set()


def add(queue: Declaration) -> None:
    """The latest declaration wins, but a view's own Queue("mail") displaces none in queues.py."""
    if not apps.ready:
        _from_startup.add(queue)
    earlier = kinds.get(queue.kind)
    if earlier is not None and not earlier.handlers and not queue._given:
        queue._spec = queue._over(earlier)  # it may displace that one, now or with a handler
    elif earlier is not None and queue._given and not (earlier._given or apps.ready):
        earlier._spec = replace(earlier._spec, **queue._options())  # whichever is imported first
    if not is_settled(queue.kind):
        kinds[queue.kind] = queue
    if not (apps.ready and declared.get(queue.name) in _from_startup):
        declared[queue.name] = kinds[queue.kind]


def add_handler(queue: Declaration, handler: Handler) -> None:
    queue.handlers.append(handler)
    declared[queue.name] = kinds[queue.kind] = queue
    if not apps.ready:
        startup_handlers.setdefault(queue.kind, []).append(handler)


def is_settled(kind: str) -> bool:
    """Whether the kind's declaration has a handler or dates from start-up, and so is the last."""
    queue = kinds.get(kind)
    return queue is not None and (bool(queue.handlers) or (apps.ready and queue in _from_startup))


def named(queue: QueueRef) -> Declaration:
    """The declared queue of this name, or else a JSON queue with the default options."""
    if isinstance(queue, Declaration):
        return queue
    return declared.get(validation.name(queue)) or undeclared(QueueSpec.of(queue))


def of_kind(kind: str) -> Declaration:
    """The queue for a stored pKind. If none here can read it, its payloads come as bytes."""
    if kind in kinds:
        return kinds[kind]
    name = queue_name_of(kind)
    spec = declared[name].spec if name in declared else QueueSpec(name, kind)
    serializer = _BUILT_IN.get(serializer_name_of(kind), _BUILT_IN["bytes"])
    return undeclared(replace(spec, kind=kind, serializer=serializer))


def kinds_named(name: str) -> list[Declaration]:
    return [queue for queue in list(kinds.values()) if queue.name == name]


def undeclared(spec: QueueSpec, given: Collection[str] = ()) -> Declaration:
    """A queue that the registry does not keep, since there may be millions."""
    queue = object.__new__(Declaration._public_class)
    Declaration.__init__(queue, spec, given)
    return queue


def queue_on(model: type[Model]) -> Declaration:
    """The one queue of a `Queued` model."""
    table = model._meta.get_field("scheduledAt").model
    found = [
        queue
        for queue in kinds.values()
        if (own := queue.spec.own_model) and own._meta.concrete_model is table
    ]
    if len(found) != 1:
        raise ConfigurationError(
            f"{model.__name__} needs just one queue, and has {len(found)}. "
            f'Declare Queue("...", model={model.__name__}) once, in a queues.py.'
        )
    return found[0]


def served() -> list[Declaration]:
    """The queues that give a worker something to do."""
    return [queue for queue in kinds.values() if queue.handlers or queue.schedules]
