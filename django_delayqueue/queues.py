"""`Queue`: the options, the handler and the calls of one queue. `lifecycle` carries them out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from datetime import datetime
from functools import update_wrapper
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar, Unpack, cast, overload

from asgiref.sync import async_to_sync, iscoroutinefunction
from django.db.models import Model, Q
from django.dispatch import Signal

from . import signals
from .control import overrides, pauses
from .control.overrides import LimitChanges
from .core import registry, validation
from .core.clock import Duration
from .core.generics import T
from .core.registry import Declaration, Handler, QueueRef
from .core.spec import DEFAULT_RETRY, DEFAULT_SERIALIZER, OPTIONS, Delivery, QueueSpec
from .core.utils import alters_data, async_twin
from .cron.declaring import Schedulable
from .db.columns import shape_of
from .db.store import Store
from .envelope import Envelope, Envelopes
from .exceptions import ConfigurationError, InvalidArgument
from .groups.options import Groups
from .lifecycle import bulk, consume, deleting, lookup
from .lifecycle.consume import Poll, PollOptions, claim_key, first
from .lifecycle.offer import offer_batch, offer_one
from .offers import Child, ChildOptions, Limits, Offer, OfferOptions, OfferResult, Progress, Result
from .retry import RetryPolicy
from .serializers import Serializer
from .steps import events

if TYPE_CHECKING:
    from .models import ArchiveQuerySet, Queued

R = TypeVar("R")
Row = TypeVar("Row", bound="Queued")
F = TypeVar("F", bound=Callable[..., Any])

Hook = Callable[[Row, Any], object] | Callable[[Envelope[T], Any], object]


# A handler takes envelopes, or the rows themselves on the queue of a `Queued` model. These are
# overloads because mypy infers nothing through a union of the two for an unannotated function.
class _HandlerDecorator(Protocol[T]):
    """What `handler(where=...)` returns."""

    @overload
    def __call__(self, function: Callable[[Envelope[T]], R], /) -> Callable[..., R]: ...
    @overload
    def __call__(self, function: Callable[[Row], R], /) -> Callable[..., R]: ...


class _BatchHandlerDecorator(Protocol[T]):
    """What `handler(batch=...)` returns."""

    @overload
    def __call__(self, function: Callable[[list[Envelope[T]]], R], /) -> Callable[..., R]: ...
    @overload
    def __call__(self, function: Callable[[list[Row]], R], /) -> Callable[..., R]: ...


def _option(name: str, read_as: str | None = None) -> Any:
    """An attribute that shows an option. Setting it would not reach the workers, so it fails."""

    def refuse(queue: Declaration, value: object) -> None:
        raise AttributeError(
            f"The {name} of {queue} cannot be changed. Give it where the queue is declared."
        )

    return property(attrgetter(f"spec.{read_as or name}"), refuse)


def _require_function(function: object, what: str) -> None:
    if not callable(function):
        raise InvalidArgument(f"A {what} must be callable, not {function!r}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidArgument(f"A {what} cannot be a generator: its body would never run.")


class Queue(Schedulable, Generic[T]):
    """A named queue: where its options and handler are declared, and its calls are made.

    serializer   How payloads are stored: JSON(), JSON(schema), Text(), Bytes() or your own.
    retry        When a failed message is tried again.
    lease        How long a claim lasts: 30 seconds in a worker, 5 minutes for `poll`.
    timeout      The longest that a handler may run, or a function of the message that says so.
    max_lapses   How often a message's lease may lapse before it becomes a dead letter.
    delivery     "at-least-once", "exactly-once" or "at-most-once".
    keep         How long successes and their results stay in the archive. None is for ever.
    concurrency  The most messages running at once, across all workers.
    rate         The most messages started in a period, across all workers, such as "100/m".
    model        A table of your own, as a model or its label.
    using        A database alias.
    groups       The order, limits or debounce that apply to each group.
    threads      The most threads that this queue may occupy in each worker.
    isolated     Whether each handler runs alone in a process, which can be killed.
    encrypted    Whether payloads, results, step records, events and errors are stored encrypted.

    A duration is a timedelta or a number of seconds. Options cannot be changed afterwards.
    """

    _envelope = Envelope
    _keywords: set[str]

    def __new__(cls, *args: object, **keywords: object) -> Self:
        queue = super().__new__(cls)
        queue._keywords = set(keywords)  # `__init__` cannot tell keep=0 from its default
        return queue

    def __init__(
        self,
        name: str,
        *,
        serializer: Serializer[T] = DEFAULT_SERIALIZER,
        retry: RetryPolicy = DEFAULT_RETRY,
        lease: Duration | None = None,
        timeout: Duration | Callable[[Envelope[T]], Duration | None] | None = None,
        max_lapses: int = 5,
        delivery: Delivery = "at-least-once",
        keep: Duration | None = 0,
        concurrency: int | None = None,
        rate: str | None = None,
        model: type[Model] | str | None = None,
        using: str | None = None,
        groups: Groups | None = None,
        threads: int | None = None,
        isolated: bool = False,
        encrypted: bool = False,
    ) -> None:
        options = {option: value for option, value in locals().items() if option in OPTIONS}
        changed = {option for option, value in options.items() if value != OPTIONS[option]}
        # None for these two means "wherever the queue is", or its messages would be stranded.
        named = (self._keywords & OPTIONS.keys()) - {"model", "using"}
        super().__init__(QueueSpec.of(name, **options), changed | named)
        # A model that is given by its label is left to the system checks.
        if groups is not None and inspect.isclass(model) and not shape_of(model).has_keys:
            raise ConfigurationError(f"{self} has groups, which a Queued model cannot have.")
        self._declare()

    update_wrapper(__new__, __init__, assigned=())  # so that help() shows the options

    def _declare(self) -> None:
        registry.add(self)

    serializer: Serializer[T] = _option("serializer")
    retry: RetryPolicy = _option("retry")
    lease: Duration | None = _option("lease")
    timeout: Duration | Callable[[Envelope[T]], Duration | None] | None = _option("timeout")
    max_lapses: int = _option("max_lapses")
    delivery: Delivery = _option("delivery")
    keep: Duration | None = _option("keep")
    concurrency: int | None = _option("concurrency")
    rate: str | None = _option("rate")
    model: type[Model] | None = _option("model", "own_model")
    using: str | None = _option("using")
    groups: Groups | None = _option("groups")
    threads: int | None = _option("threads")
    isolated: bool = _option("isolated")
    encrypted: bool = _option("encrypted")

    @staticmethod
    def named(queue: QueueRef) -> Queue[Any]:
        """The declared queue of this name, or else a JSON queue with the default options."""
        return cast("Queue[Any]", registry.named(queue))

    @staticmethod
    def of_kind(kind: str) -> Queue[Any]:
        """The queue for a stored `pKind`."""
        return cast("Queue[Any]", registry.of_kind(kind))

    @property
    def messages(self) -> Any:
        """A queryset of its live messages."""
        from .models.manager import messages_of  # queues are imported before models can be

        return messages_of(Store.of(self))

    @property
    def history(self) -> ArchiveQuerySet:
        """A queryset of its finished messages and dead letters."""
        from .models import ArchivedMessage

        return ArchivedMessage.objects.in_queue(self)

    @overload
    def handler(self, function: Callable[[Envelope[T]], R], /) -> Callable[..., R]: ...

    @overload
    def handler(self, function: Callable[[Row], R], /) -> Callable[..., R]: ...

    @overload
    def handler(self, /, *, batch: None = None, where: Q | None = None) -> _HandlerDecorator[T]: ...

    @overload
    def handler(self, /, *, batch: int, where: Q | None = None) -> _BatchHandlerDecorator[T]: ...

    def handler(
        self, function: Any = None, /, *, batch: int | None = None, where: Q | None = None
    ) -> Any:
        """Declare the function that the worker calls with each message, or with a list of them."""
        size = None if batch is None else validation.count(batch, "batch")

        def declare(function: F) -> F:
            _require_function(function, "handler")
            handler = Handler(function, size, where)
            if handler.is_async and self._spec.delivery == "exactly-once":
                raise ConfigurationError(
                    f"{handler} is async, but {self.name!r} is exactly-once and Django has no "
                    "async transactions. Make the handler a plain function."
                )
            if handler.is_async and self._spec.threads is not None:
                raise ConfigurationError(
                    f"{handler} is async and takes no thread, so `threads` would not limit it. "
                    "Use `concurrency`, or the worker's --coroutines."
                )
            registry.add_handler(self, handler)
            return function

        return declare if function is None else declare(function)

    def on_success(self, hook: Hook[Row, T]) -> Callable[..., Any]:
        """Declare `hook(message, result)`. A hook that raises is logged and changes nothing."""
        return self._hook(signals.message_succeeded, hook, "result")

    def on_retry(self, hook: Hook[Row, T]) -> Callable[..., Any]:
        """Declare `hook(message, exception)`, for when another attempt has been scheduled."""
        return self._hook(signals.message_retried, hook, "exception")

    def on_failure(self, hook: Hook[Row, T]) -> Callable[..., Any]:
        """Declare `hook(message, exception)`, for when a message has become a dead letter."""
        return self._hook(signals.message_failed, hook, "exception")

    def _hook(self, signal: Signal, hook: F, detail: str) -> F:
        _require_function(hook, "hook")
        call = async_to_sync(hook) if iscoroutinefunction(hook) else hook

        def receiver(message: Envelope[T], **details: Any) -> None:
            call(message, details[detail])

        # Signals keep only weak references, so a receiver lasts as long as its queue.
        vars(self).setdefault("_receivers", []).append(receiver)
        signal.connect(receiver, sender=self)
        return hook

    @alters_data
    def offer(self, payload: T, **options: Unpack[OfferOptions]) -> OfferResult:
        """Store a message, in the caller's transaction if there is one. See `Offer`."""
        return offer_one(Store.of(self), payload, options)

    @alters_data
    def offer_batch(self, offers: Iterable[Offer[T]]) -> list[OfferResult]:
        """Store all of these messages or none, and return their results in the same order."""
        return offer_batch(Store.of(self), offers)

    @alters_data
    def poll(self, **options: Unpack[PollOptions]) -> Envelope[T] | None:
        """Claim the next due message, waiting up to `wait` for one."""
        return first(Poll(Store.of(self), 1, **options).run())

    @alters_data
    async def apoll(self, **options: Unpack[PollOptions]) -> Envelope[T] | None:
        return first(await Poll(Store.of(self), 1, **options).arun())

    @alters_data
    def poll_many(self, limit: int, **options: Unpack[PollOptions]) -> list[Envelope[T]]:
        return Poll(Store.of(self), limit, **options).run()

    @alters_data
    async def apoll_many(self, limit: int, **options: Unpack[PollOptions]) -> list[Envelope[T]]:
        return await Poll(Store.of(self), limit, **options).arun()

    @alters_data
    def claim(
        self, key: str, *, owner: str | None = None, lease: Duration | None = None
    ) -> Envelope[T] | None:
        """Claim a chosen message, if it is due."""
        return first(claim_key(Store.of(self), key, owner=owner, lease=lease))

    @alters_data
    def ack(self, envelopes: Envelopes, *, result: Any = None) -> int:
        """Finish messages. Here and below, the count is of those whose leases were still good."""
        return consume.ack(envelopes, result)

    @alters_data
    def reject(
        self, envelopes: Envelopes, *, delay: Duration = 0, at: datetime | None = None
    ) -> int:
        return consume.reject(envelopes, delay, at)

    @alters_data
    def move(self, envelopes: Envelopes, to: QueueRef, **options: Unpack[OfferOptions]) -> int:
        return consume.move(envelopes, Store.of(to), options)

    @alters_data
    def fail(self, envelopes: Envelopes, error: BaseException | str) -> int:
        return consume.fail(envelopes, error)

    @alters_data
    def extend(self, envelopes: Envelopes, lease: Duration) -> int:
        return consume.extend(envelopes, lease)

    def read(self, key: str) -> Any:
        """The row of a live message, or None."""
        return lookup.read(Store.of(self), key)

    def result(self, key: str, *, wait: Duration | None = 0) -> Result | None:
        """Wait while the key is live, and give its newest outcome, or None if it has none yet."""
        return lookup.ResultWait(Store.of(self), key, wait).run()

    async def aresult(self, key: str, *, wait: Duration | None = 0) -> Result | None:
        return await lookup.ResultWait(Store.of(self), key, wait).arun()

    def progress(self, key: str) -> Progress | None:
        return lookup.progress(Store.of(self), key)

    def has(self, key: str) -> bool:
        return lookup.has(Store.of(self), key)

    @alters_data
    def drop(self, key: str) -> bool:
        """Delete a message, even a running one, and say whether there was one."""
        return deleting.drop(Store.of(self), key)

    @alters_data
    def cancel(self, key: str) -> bool:
        """Archive a message and its descendants, and interrupt their handlers."""
        return bulk.cancel_key(Store.of(self), key)

    @alters_data
    def send_event(self, key: str, event: str, payload: Any = None) -> bool:
        """Store an event for a message's `receive_event`, and say whether that key is live."""
        return events.send(Store.of(self), key, event, payload)

    def child(self, payload: T, **options: Unpack[ChildOptions]) -> Child:
        """A message for a handler's `gather` to offer."""
        if "key" in options:
            raise InvalidArgument("A child cannot be given a key: its key ties it to its parent.")
        return Child(self, Offer(payload, **options))

    @alters_data
    def pause(
        self,
        group: str | None = None,
        *,
        duration: Duration | None = None,
        until: datetime | None = None,
    ) -> None:
        """Stop every consumer from claiming from the queue or one group, for good or for a time.

        Offers go on, and running messages finish. It never shortens a pause.
        """
        pauses.pause(Store.of(self), group, duration, until)

    @alters_data
    def resume(self, group: str | None = None) -> None:
        pauses.resume(Store.of(self), group)

    def is_paused(self, group: str | None = None) -> bool:
        """Whether the queue is paused, or with a `group`, whether that has a pause of its own."""
        return pauses.is_paused(Store.of(self), group)

    @alters_data
    def set_limits(self, group: str | None = None, **limits: Unpack[LimitChanges]) -> None:
        """Override the `concurrency` or `rate` of the queue or one group. None restores it."""
        overrides.set_limits(Store.of(self), group, limits)

    def limits(self, group: str | None = None) -> Limits:
        """The limits in force for the queue or one group, whether declared or set."""
        return overrides.in_force(Store.of(self), group)

    aoffer = async_twin(offer)
    aoffer_batch = async_twin(offer_batch)
    aclaim = async_twin(claim)
    amove = async_twin(move)
    aack = async_twin(ack)
    areject = async_twin(reject)
    afail = async_twin(fail)
    aextend = async_twin(extend)
    aread = async_twin(read)
    aprogress = async_twin(progress)
    ahas = async_twin(has)
    adrop = async_twin(drop)
    acancel = async_twin(cancel)
    asend_event = async_twin(send_event)
    apause = async_twin(pause)
    aresume = async_twin(resume)
    ais_paused = async_twin(is_paused)
    aset_limits = async_twin(set_limits)
    alimits = async_twin(limits)


Declaration._public_class = Queue
