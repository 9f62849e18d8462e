from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    overload,
)

from asgiref.sync import async_to_sync, iscoroutinefunction
from django.apps import apps
from django.db.models import Model, Q
from django.dispatch import Signal

from . import signals
from .core import registry, validation
from .core.clock import Duration
from .core.decorators import alters_data, async_twin
from .core.handlers import Handler
from .core.kinds import queue_name_of, serializer_name_of
from .core.rates import Rate
from .envelope import Envelope
from .exceptions import ConfigurationError, InvalidArgument
from .offers import Offer, OfferOptions, OfferResult
from .results import Progress, Result
from .retry import Backoff, RetryPolicy
from .schedules import Schedulable
from .serializers import JSON, Bytes, Serializer, Text

if TYPE_CHECKING:
    from .models import ArchiveQuerySet, MessageManager

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

Delivery = Literal["at-least-once", "exactly-once", "at-most-once"]
Envelopes = Envelope[Any] | str | Iterable[Envelope[Any] | str]
"""One envelope or receipt, or many of either."""

_JSON: Serializer[Any] = JSON()
_BUILT_IN: dict[str, Serializer[Any]] = {"json": _JSON, "text": Text(), "bytes": Bytes()}
_BACKOFF = Backoff()


class PollOptions(TypedDict, total=False):
    wait: Duration | None
    lease: Duration | None
    where: Q | None
    owner: str | None


class Queue(Schedulable, Generic[T]):
    """A named queue: its options, its handler, and the manager's calls with the queue filled in."""

    def __init__(
        self,
        name: str,
        *,
        serializer: Serializer[T] = _JSON,
        retry: RetryPolicy = _BACKOFF,
        lease: Duration | None = None,
        timeout: Duration | Callable[[Envelope[T]], Duration | None] | None = None,
        max_lapses: int = 5,
        delivery: Delivery = "at-least-once",
        keep: Duration | None = 0,
        concurrency: int | None = None,
        rate: str | None = None,
        model: type[Model] | str | None = None,
        using: str | None = None,
    ) -> None:
        if not all(hasattr(serializer, part) for part in ("name", "dumps", "loads")):
            raise InvalidArgument("A serializer needs a name, and dumps and loads methods.")
        if inspect.isclass(serializer) or inspect.isclass(retry) or not callable(retry):
            raise InvalidArgument("serializer and retry take objects, like Text() and Backoff().")
        if delivery not in get_args(Delivery):
            raise InvalidArgument(f"delivery must be one of {get_args(Delivery)}: {delivery!r}.")
        super().__init__()
        self.name = validation.name(name)
        self.kind = validation.kind(self.name, serializer.name)
        self.serializer = serializer
        self.retry = retry
        self.lease_ms = _optional_ms(lease, "lease")
        self.timeout_of = timeout if callable(timeout) else None
        self.timeout_ms = None if callable(timeout) else _optional_ms(timeout, "timeout")
        self.max_lapses = validation.count(max_lapses, "max_lapses")
        # A crash lapses a whole batch. Running alone before the last lapse shows whose fault it is.
        self.suspect_lapses = min(2, self.max_lapses - 1)
        self.delivery = delivery
        self.keep_ms = None if keep is None else validation.duration_ms(keep, "keep")
        self.concurrency = (
            None if concurrency is None else validation.count(concurrency, "concurrency")
        )
        self.rate = None if rate is None else Rate.parse(rate)
        self.using = using
        self.handlers: list[Handler] = []
        self._receivers: list[Callable[..., None]] = []
        self._model = model
        self._declare()

    def _declare(self) -> None:
        registry.add(self)

    @staticmethod
    def named(queue: Queue[Any] | str) -> Queue[Any]:
        """The declared queue of this name, or else a JSON queue with the default options."""
        if isinstance(queue, Queue):
            return queue
        return registry.declared.get(validation.name(queue)) or _UndeclaredQueue(queue)

    @staticmethod
    def of_kind(kind: str) -> Queue[Any]:
        """The queue for a stored pKind. If none here can read it, its payloads come as bytes."""
        if kind in registry.kinds:
            return registry.kinds[kind]
        name = queue_name_of(kind)
        queue = copy.copy(registry.declared.get(name) or _UndeclaredQueue("unknown"))
        queue.name, queue.kind = name, kind
        queue.serializer = _BUILT_IN.get(serializer_name_of(kind), _BUILT_IN["bytes"])
        return queue

    def __repr__(self) -> str:
        return f"<Queue {self.name!r}>"

    @property
    def model(self) -> type[Model] | None:
        """The table of the project's own that holds this queue, if any."""
        return apps.get_model(self._model) if isinstance(self._model, str) else self._model

    @property
    def manager(self) -> MessageManager[Any]:
        model: Any = apps.get_registered_model("django_delayqueue", "DelayedMessage")
        return model.objects  # type: ignore[no-any-return]

    @property
    def messages(self) -> Any:
        """A queryset of its live messages."""
        return self.manager.messages_of(self)

    @property
    def history(self) -> ArchiveQuerySet:
        """A queryset of its finished messages and dead letters."""
        archive: Any = apps.get_registered_model("django_delayqueue", "ArchivedMessage")
        return archive.objects.in_queue(self)  # type: ignore[no-any-return]

    @overload
    def handler(self, function: F, /) -> F: ...

    @overload
    def handler(
        self, /, *, batch: int | None = None, where: Q | None = None
    ) -> Callable[[F], F]: ...

    def handler(
        self, function: F | None = None, /, *, batch: int | None = None, where: Q | None = None
    ) -> F | Callable[[F], F]:
        """Declare the function that the worker calls with each message, or with a list of them."""
        size = None if batch is None else validation.count(batch, "batch")

        def declare(function: F) -> F:
            if not callable(function):
                raise InvalidArgument(f"A handler must be callable, not {function!r}.")
            if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
                raise InvalidArgument("A handler cannot be a generator: its body would never run.")
            handler = Handler(function, size, where)
            if handler.is_async and self.delivery == "exactly-once":
                raise ConfigurationError(
                    f"{handler} is async, but {self.name!r} is exactly-once and Django has no "
                    "async transactions. Make the handler a plain function."
                )
            self.handlers.append(handler)
            registry.add_handler(self, handler)
            return function

        return declare if function is None else declare(function)

    def on_success(self, hook: F) -> F:
        """Declare `hook(message, result)`. A hook that raises is logged and changes nothing."""
        return self._hook(signals.message_succeeded, hook, "result")

    def on_retry(self, hook: F) -> F:
        """Declare `hook(message, exception)`, for when another attempt has been scheduled."""
        return self._hook(signals.message_retried, hook, "exception")

    def on_failure(self, hook: F) -> F:
        """Declare `hook(message, exception)`, for when a message has become a dead letter."""
        return self._hook(signals.message_failed, hook, "exception")

    def _hook(self, signal: Signal, hook: F, detail: str) -> F:
        call = async_to_sync(hook) if iscoroutinefunction(hook) else hook

        def receiver(message: Envelope[T], **details: Any) -> None:
            call(message, details[detail])

        self._receivers.append(receiver)  # signals hold them weakly, so they go with the queue
        signal.connect(receiver, sender=self)
        return hook

    @alters_data
    def offer(self, payload: T, **options: Unpack[OfferOptions]) -> OfferResult:
        return self.manager.offer(self, payload, **options)

    @alters_data
    def offer_batch(self, offers: Iterable[Offer[T]]) -> list[OfferResult]:
        return self.manager.offer_batch(self, offers)

    @alters_data
    def poll(self, **options: Unpack[PollOptions]) -> Envelope[T] | None:
        return self.manager.poll(self, **options)

    @alters_data
    async def apoll(self, **options: Unpack[PollOptions]) -> Envelope[T] | None:
        return await self.manager.apoll(self, **options)

    @alters_data
    def poll_many(self, limit: int, **options: Unpack[PollOptions]) -> list[Envelope[T]]:
        return self.manager.poll_many(self, limit, **options)

    @alters_data
    async def apoll_many(self, limit: int, **options: Unpack[PollOptions]) -> list[Envelope[T]]:
        return await self.manager.apoll_many(self, limit, **options)

    @alters_data
    def claim(
        self, key: str, *, owner: str | None = None, lease: Duration | None = None
    ) -> Envelope[T] | None:
        return self.manager.claim(self, key, owner=owner, lease=lease)

    @alters_data
    def ack(self, envelopes: Envelopes, *, result: Any = None) -> int:
        return self.manager.ack(envelopes, result=result)

    @alters_data
    def reject(
        self, envelopes: Envelopes, *, delay: Duration = 0, at: datetime | None = None
    ) -> int:
        return self.manager.reject(envelopes, delay=delay, at=at)

    @alters_data
    def move(
        self, envelopes: Envelopes, to: Queue[Any] | str, **options: Unpack[OfferOptions]
    ) -> int:
        return self.manager.move(envelopes, to, **options)

    @alters_data
    def fail(self, envelopes: Envelopes, error: BaseException | str) -> int:
        return self.manager.fail(envelopes, error)

    @alters_data
    def extend(self, envelopes: Envelopes, lease: Duration) -> int:
        return self.manager.extend(envelopes, lease)

    def read(self, key: str) -> Any:
        return self.manager.read(self, key)

    def result(self, key: str, *, wait: Duration | None = 0) -> Result | None:
        return self.manager.result(self, key, wait=wait)

    async def aresult(self, key: str, *, wait: Duration | None = 0) -> Result | None:
        return await self.manager.aresult(self, key, wait=wait)

    def progress(self, key: str) -> Progress | None:
        return self.manager.progress(self, key)

    def has(self, key: str) -> bool:
        return self.manager.has(self, key)

    @alters_data
    def drop(self, key: str) -> bool:
        return self.manager.drop(self, key)

    @alters_data
    def pause(self) -> None:
        self.manager.pause(self)

    @alters_data
    def resume(self) -> None:
        self.manager.resume(self)

    def is_paused(self) -> bool:
        return self.manager.is_paused(self)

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
    apause = async_twin(pause)
    aresume = async_twin(resume)
    ais_paused = async_twin(is_paused)


class _UndeclaredQueue(Queue[Any]):
    """Made on demand for a name. There may be millions, so the registry does not keep them."""

    def _declare(self) -> None:
        pass


def _optional_ms(duration: Duration | None, what: str) -> int | None:
    return None if duration is None else validation.duration_ms(duration, what, positive=True)
