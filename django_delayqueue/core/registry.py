"""The queues that the project has declared.

A project may make several `Queue` objects for one kind, as when a view writes `Queue("mail")`
instead of importing the one in queues.py. They must not disagree by accident, so:

1. One of them is *in force*, and is the one in `kinds`. Workers use it, and so do calls by name.
2. That is the latest, unless an earlier one is *settled*: it has a handler, or it was declared
   as Django started. Only a later one with a handler of its own displaces that.
3. The others take their options from the one in force, but for those that they give themselves.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from asgiref.sync import iscoroutinefunction
from django.apps import apps
from django.db.models import Model, Q

from ..exceptions import ConfigurationError
from ..serializers import JSON, Bytes, Serializer, Text
from . import validation
from .kinds import CELERY, kind_of, queue_name_of, serializer_name_of
from .spec import DEFAULT_SERIALIZER, QueueSpec

if TYPE_CHECKING:
    from ..cron.declaring import Schedule
    from ..db import RowRef
    from ..db.store import Store
    from ..envelope import Envelope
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


class Declaration:
    """A queue's options, handlers and schedules: a `Queue` without its calls.

    The modules that carry out those calls use this base class, since they cannot import `Queue`.
    """

    # queues.py fills in these two.
    _public_class: ClassVar[type[Declaration]]
    """`Queue`. Undeclared queues are made of it, since signals pass them to the project."""
    _envelope: ClassVar[type[Envelope[Any]]]

    _merge_key: ClassVar[Callable[[bytes], Hashable] | None] = None
    """If set, a debounce merges only messages for whose payloads it gives the same value."""

    def __init__(self, spec: QueueSpec, given: Collection[str] = ()) -> None:
        """`given` names the options that were passed, as opposed to left at their defaults."""
        self.name, self.kind = spec.name, spec.kind
        self.handlers: list[Handler] = []
        self.schedules: list[Schedule] = []
        self._spec = spec
        self._given = set(given) - {"serializer"}  # to name one only says which kind is meant
        self._inherited = spec, spec  # a spec in force, and what `_on_top_of` made of it

    def __repr__(self) -> str:
        return f"<Queue {self.name!r}>"

    @property
    def spec(self) -> QueueSpec:
        """The options that apply to this object's calls."""
        in_force = kinds.get(self.kind, self)
        if in_force is self:
            return self._spec
        if self._given and not is_settled(self.kind):
            return self._spec  # it has options of its own, and was only displaced by a later one
        if self._inherited[0] is not in_force._spec:  # remembered, since every call comes here
            self._inherited = in_force._spec, self._on_top_of(in_force)
        return self._inherited[1]

    def _given_options(self) -> dict[str, Any]:
        return {name: getattr(self._spec, name) for name in self._given}

    def _on_top_of(self, other: Declaration) -> QueueSpec:
        """The other's options, with this one's serializer and the options that this one gives."""
        return replace(other._spec, serializer=self._spec.serializer, **self._given_options())

    def _record_replaced(self, lease: Lease, result: AttemptResult) -> Succeeded | Failed | None:
        """Store the result of a run whose row has gone, and return it. Only tasks keep those."""
        return None

    def _own_keeps(self, store: Store, rows: Sequence[RowRef]) -> dict[int, int]:
        """By id, how long to keep those that have a `keep` of their own. Only tasks do."""
        return {}


QueueRef = Declaration | str
"""A queue or its name."""

kinds: dict[str, Declaration] = {}
"""The declaration in force for each kind. A name has a kind for each of its serializers."""

declared: dict[str, Declaration] = {}
"""The one that each bare name stands for."""

subscribers: dict[str, dict[str, tuple[QueueRef, Callable[[Any], object] | None]]] = {}
"""By topic and then by queue name: the queue, and its filter."""

startup_handlers: dict[str, list[Handler]] = {}
"""Every handler declared while Django started, for the check that a kind has just one."""

_from_startup: set[Declaration] = set()

_BUILT_IN: dict[str, Serializer[Any]] = {
    each.name: each for each in (DEFAULT_SERIALIZER, Text(), Bytes(), JSON(name=CELERY))
}


# Declaring


def add(queue: Declaration) -> None:
    """Register a new `Queue`, and put it in force unless its kind is settled."""
    if not apps.ready:
        _from_startup.add(queue)
    if queue.kind in kinds:
        _share_options(kinds[queue.kind], queue)
    if queue.name in declared:
        _share_encryption(declared[queue.name], queue)
    if not is_settled(queue.kind):
        kinds[queue.kind] = queue
    if not _is_from_startup(declared.get(queue.name)):
        declared[queue.name] = kinds[queue.kind]


def add_handler(queue: Declaration, handler: Handler) -> None:
    """Give a queue its handler, which puts it in force."""
    queue.handlers.append(handler)
    declared[queue.name] = kinds[queue.kind] = queue
    if not apps.ready:
        startup_handlers.setdefault(queue.kind, []).append(handler)


def is_settled(kind: str) -> bool:
    """Whether the declaration in force has a handler or dates from start-up, and so will stay."""
    queue = kinds.get(kind)
    return queue is not None and (bool(queue.handlers) or _is_from_startup(queue))


def _is_from_startup(queue: Declaration | None) -> bool:
    """Whether start-up is over, and the queue was declared during it."""
    return apps.ready and queue in _from_startup


def _share_options(earlier: Declaration, new: Declaration) -> None:
    """If only one of two declarations gives options, copy them, so import order cannot matter."""
    if not new._given and not earlier.handlers:
        new._spec = new._on_top_of(earlier)  # it may come into force, now or with a handler
    elif new._given and not earlier._given and not apps.ready:
        earlier._spec = replace(earlier._spec, **new._given_options())


def _share_encryption(earlier: Declaration, new: Declaration) -> None:
    """Have a declaration that is silent about it follow the other, whatever else each gives."""
    for one, other in ((earlier, new), (new, earlier)):
        if one._spec.encrypted and "encrypted" not in other._given:
            other._spec = replace(other._spec, encrypted=True)


# Looking up


def named(queue: QueueRef) -> Declaration:
    """The declared queue of this name, or else a JSON queue with the default options."""
    if isinstance(queue, Declaration):
        return queue
    return declared.get(validation.name(queue)) or undeclared(QueueSpec.of(queue))


def of_kind(kind: str) -> Declaration:
    """The queue for a stored `pKind`. If no serializer here reads it, its payloads are bytes."""
    if kind in kinds:
        return kinds[kind]
    name = queue_name_of(kind)
    spec = declared[name].spec if name in declared else QueueSpec(name, kind)
    serializer = _BUILT_IN.get(serializer_name_of(kind), _BUILT_IN["bytes"])
    return undeclared(replace(spec, kind=kind, serializer=serializer))


def kinds_named(name: str) -> list[Declaration]:
    """The declarations in force under this name, one for each serializer."""
    return [queue for queue in list(kinds.values()) if queue.name == name]


def is_encrypted(kind: str) -> bool:
    """Whether the queue of a stored `pKind` is declared as encrypted."""
    queue = kinds.get(kind) or declared.get(queue_name_of(kind))
    return queue is not None and queue.spec.encrypted


def encrypted_names() -> set[str]:
    return {queue.name for queue in list(kinds.values()) if queue.spec.encrypted}


def encrypted_kinds() -> dict[str, str]:
    """The kinds that encrypted queues store, Celery's included, each with its queue's name."""
    declared_kinds = [kind for kind, queue in list(kinds.items()) if queue.spec.encrypted]
    of_celery = [kind_of(name, CELERY) for name in encrypted_names() if name in declared]
    return {kind: queue_name_of(kind) for kind in declared_kinds + of_celery}


def served() -> list[Declaration]:
    """The queues that give a worker something to do."""
    return [queue for queue in kinds.values() if queue.handlers or queue.schedules]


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


def undeclared(spec: QueueSpec, given: Collection[str] = ()) -> Declaration:
    """Make a `Queue` without registering it. A project may make up millions of names."""
    queue = object.__new__(Declaration._public_class)
    Declaration.__init__(queue, spec, given)
    return queue
