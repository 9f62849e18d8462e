"""A queue's options, checked once and then frozen."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, get_args

from django.apps import apps
from django.db.models import Model

from ..exceptions import InvalidArgument
from ..groups.options import Groups
from ..retry import Backoff, RetryPolicy
from ..serializers import JSON, Serializer
from . import validation
from .clock import Duration
from .kinds import is_celery
from .validation import Rate

Delivery = Literal["at-least-once", "exactly-once", "at-most-once"]

DEFAULT_SERIALIZER: Serializer[Any] = JSON()
DEFAULT_RETRY = Backoff()


@dataclass(frozen=True, eq=False)
class QueueSpec:
    """The options of one kind, and what follows from them."""

    name: str
    kind: str

    # The options, under the names that `Queue` gives them.
    serializer: Serializer[Any] = DEFAULT_SERIALIZER
    retry: RetryPolicy = DEFAULT_RETRY
    lease: Duration | None = None
    timeout: Duration | Callable[[Any], Duration | None] | None = None
    max_lapses: int = 5
    delivery: Delivery = "at-least-once"
    keep: Duration | None = 0
    concurrency: int | None = None
    rate: str | None = None
    model: type[Model] | str | None = None
    using: str | None = None
    groups: Groups | None = None
    threads: int | None = None
    isolated: bool = False
    encrypted: bool = False

    # Some of the same, in the form that the code uses.
    lease_ms: int | None = field(init=False)
    timeout_ms: int | None = field(init=False)
    """None if there is no timeout, or if each message has its own."""
    keep_ms: int | None = field(init=False)
    rate_limit: Rate | None = field(init=False)

    def __post_init__(self) -> None:
        if inspect.isclass(self.retry) or not callable(self.retry):
            raise InvalidArgument("retry takes an object or a function, like Backoff().")
        if self.delivery not in (choices := get_args(Delivery)):
            raise InvalidArgument(f"delivery must be one of {choices}: {self.delivery!r}.")
        validation.count(self.max_lapses, "max_lapses")
        for name in ("concurrency", "threads"):
            if getattr(self, name) is not None:
                validation.count(getattr(self, name), name)
        if not isinstance(self.isolated, bool):
            raise InvalidArgument(
                f"isolated is True or False, not {self.isolated!r}. "
                "The worker's --isolated sets the number of processes."
            )
        if not isinstance(self.encrypted, bool):
            raise InvalidArgument(
                'encrypted is True or False. The keys go in DELAYQUEUE["ENCRYPTION_KEYS"].'
            )
        if not isinstance(self.groups, Groups | None):
            raise InvalidArgument(
                f"groups takes an object, like Groups(ordered=True), not {self.groups!r}."
            )
        timeout = None if callable(self.timeout) else self.timeout
        vars(self).update(
            lease_ms=validation.optional_duration_ms(self.lease, "lease"),
            timeout_ms=validation.optional_duration_ms(timeout, "timeout"),
            keep_ms=None if self.keep is None else validation.duration_ms(self.keep, "keep"),
            rate_limit=None if self.rate is None else Rate.parse(self.rate),
        )

    @classmethod
    def of(cls, name: str, serializer: Any = DEFAULT_SERIALIZER, **options: Any) -> Self:
        """Check a name and a serializer, and make the spec of their kind."""
        if not all(hasattr(serializer, part) for part in ("name", "dumps", "loads")):
            raise InvalidArgument("A serializer needs a name, and dumps and loads methods.")
        if inspect.isclass(serializer):
            raise InvalidArgument("serializer takes an object, like Text().")
        name = validation.name(name)
        return cls(name, validation.kind(name, serializer.name), serializer, **options)

    @property
    def own_model(self) -> type[Model] | None:
        """The table of the project's own that holds this queue, if any."""
        return apps.get_model(self.model) if isinstance(self.model, str) else self.model

    @property
    def worker_lease_ms(self) -> int:
        """A worker's lease. It is short by default, since the worker renews it."""
        return self.lease_ms or 30_000

    @property
    def is_limited(self) -> bool:
        return self.concurrency is not None or self.rate is not None

    @property
    def ahead_ms(self) -> int | None:
        """How long a message may wait for a thread, if the queue or its groups have a `rate`."""
        rates = self.rate_limit, self.groups and self.groups.rate_limit
        return min((rate.ahead_ms for rate in rates if rate), default=None)

    @property
    def has_places(self) -> bool:
        """Whether running messages are counted, for the queue or for its groups."""
        return self.concurrency is not None or (self.groups is not None and self.groups.has_places)

    @property
    def suspect_lapses(self) -> int:
        """After this many lapses, a message may be what kills its consumers, and is set apart.

        A crash lapses a whole batch. Running alone before the last lapse shows whose fault it is.
        Celery's tasks get only that last step. They lapse whenever a worker that has prefetched
        them is killed, and setting one apart holds up all of the next worker's queues.
        """
        return self.lone_lapses if is_celery(self.kind) else min(2, self.max_lapses - 1)

    @property
    def lone_lapses(self) -> int:
        """After this many, a suspect runs alone."""
        return min(4, self.max_lapses - 1)

    def suspects_at_once(self, lapses: int) -> int:
        """How many suspects a worker runs together. Each further crash leaves a quarter of them."""
        return int(4 ** max(self.lone_lapses - lapses, 0))

    def is_ordered(self, group: str | None) -> bool:
        return group is not None and self.groups is not None and self.groups.ordered

    def is_debounced(self, group: str | None) -> bool:
        return group is not None and self.groups is not None and self.groups.debounce is not None

    def is_suspect(self, lapses: int) -> bool:
        return lapses >= self.suspect_lapses

    def without_code(self) -> Self:
        """A copy without functions or classes, for a process that cannot import the project."""
        code = [name for name in OPTIONS if callable(getattr(self, name))]
        return replace(self, **{name: OPTIONS[name] for name in ("serializer", *code)})


OPTIONS: dict[str, Any] = {each.name: each.default for each in fields(QueueSpec)[2:] if each.init}
"""Each option's name and default."""
