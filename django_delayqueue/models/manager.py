"""`DelayedMessage.objects`: the calls of `Queue`, for a queue that is given by name."""

from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, cast

from django.db import models

from ..control import overrides, pauses
from ..control.overrides import LimitChanges
from ..core.clock import Duration
from ..core.registry import QueueRef
from ..core.utils import alters_data, async_twin
from ..db.store import Store
from ..envelope import Envelope, Envelopes
from ..lifecycle import consume, lookup
from ..lifecycle.bulk import cancel_key
from ..lifecycle.consume import Poll, PollOptions, claim_key, first, move
from ..lifecycle.deleting import drop
from ..lifecycle.offer import offer_batch, offer_one
from ..offers import Limits, Offer, OfferOptions, OfferResult, Progress, Result
from ..steps import events
from .querysets import MessageQuerySet
from .queued import QueuedQuerySet

M = TypeVar("M", bound=models.Model)

_QuerySetMethods = models.Manager.from_queryset(MessageQuerySet)


class _DeclaredMethods(models.Manager[M, MessageQuerySet[M]]):
    """For pyright, which cannot see what `from_queryset` copies."""

    if TYPE_CHECKING:

        def in_queue(self, queue: QueueRef) -> MessageQuerySet[M]: ...
        def in_group(self, name: str) -> MessageQuerySet[M]: ...
        def in_campaign(self, name: str) -> MessageQuerySet[M]: ...
        def owned_by(self, owner: str) -> MessageQuerySet[M]: ...
        def due(self) -> MessageQuerySet[M]: ...
        def running(self) -> MessageQuerySet[M]: ...
        def scheduled(self) -> MessageQuerySet[M]: ...
        def retrying(self) -> MessageQuerySet[M]: ...
        def blocked(self) -> MessageQuerySet[M]: ...
        def held(self) -> MessageQuerySet[M]: ...
        def unassigned(self) -> MessageQuerySet[M]: ...


class MessageManager(_DeclaredMethods[M], _QuerySetMethods[M]):
    """Offers and consumes messages. A `queue` argument is a Queue or its name."""

    def _store(self, queue: QueueRef) -> Store:
        return Store.of(queue, self.model, self._db)

    @alters_data
    def offer(self, queue: QueueRef, payload: Any, **options: Unpack[OfferOptions]) -> OfferResult:
        """Store a message, in the caller's transaction if there is one. See `Offer`."""
        return offer_one(self._store(queue), payload, options)

    @alters_data
    def offer_batch(self, queue: QueueRef, offers: Iterable[Offer[Any]]) -> list[OfferResult]:
        """Store all of these messages or none, and return their results in the same order."""
        return offer_batch(self._store(queue), offers)

    @alters_data
    def poll(self, queue: QueueRef, **options: Unpack[PollOptions]) -> Envelope[Any] | None:
        """Claim the next due message, waiting up to `wait` for one."""
        return first(self.poll_many(queue, 1, **options))

    @alters_data
    async def apoll(self, queue: QueueRef, **options: Unpack[PollOptions]) -> Envelope[Any] | None:
        return first(await self.apoll_many(queue, 1, **options))

    @alters_data
    def poll_many(
        self, queue: QueueRef, limit: int, **options: Unpack[PollOptions]
    ) -> list[Envelope[Any]]:
        return Poll(self._store(queue), limit, **options).run()

    @alters_data
    async def apoll_many(
        self, queue: QueueRef, limit: int, **options: Unpack[PollOptions]
    ) -> list[Envelope[Any]]:
        return await Poll(self._store(queue), limit, **options).arun()

    @alters_data
    def claim(
        self, queue: QueueRef, key: str, *, owner: str | None = None, lease: Duration | None = None
    ) -> Envelope[Any] | None:
        """Claim a chosen message, if it is due."""
        return first(claim_key(self._store(queue), key, owner=owner, lease=lease))

    @alters_data
    def ack(self, envelopes: Envelopes, *, result: Any = None) -> int:
        """Finish messages. Here and below, the count is of those whose leases were still good."""
        return consume.ack(envelopes, result)

    @alters_data
    def reject(
        self, envelopes: Envelopes, *, delay: Duration = 0, at: datetime | None = None
    ) -> int:
        """Give messages back, due after `delay` or `at` a time. It is not a failure."""
        return consume.reject(envelopes, delay, at)

    @alters_data
    def move(self, envelopes: Envelopes, to: QueueRef, **options: Unpack[OfferOptions]) -> int:
        """Pass messages on to another queue, all or none. Options override what they carry."""
        return move(envelopes, self._store(to), options)

    @alters_data
    def fail(self, envelopes: Envelopes, error: BaseException | str) -> int:
        """Store the error, and then retry or dead-letter by the queue's policy."""
        return consume.fail(envelopes, error)

    @alters_data
    def extend(self, envelopes: Envelopes, lease: Duration) -> int:
        """Extend the messages' leases until `lease` from now."""
        return consume.extend(envelopes, lease)

    def read(self, queue: QueueRef, key: str) -> M | None:
        return cast("M | None", lookup.read(self._store(queue), key))

    def result(self, queue: QueueRef, key: str, *, wait: Duration | None = 0) -> Result | None:
        """Wait while the key is live, and give its newest outcome. None if it is not there yet."""
        return lookup.ResultWait(self._store(queue), key, wait).run()

    async def aresult(
        self, queue: QueueRef, key: str, *, wait: Duration | None = 0
    ) -> Result | None:
        return await lookup.ResultWait(self._store(queue), key, wait).arun()

    def progress(self, queue: QueueRef, key: str) -> Progress | None:
        """What the consumer of a live message last reported."""
        return lookup.progress(self._store(queue), key)

    def has(self, queue: QueueRef, key: str) -> bool:
        return lookup.has(self._store(queue), key)

    @alters_data
    def drop(self, queue: QueueRef, key: str) -> bool:
        """Delete a message, even a running one, and say whether there was one."""
        return drop(self._store(queue), key)

    @alters_data
    def cancel(self, queue: QueueRef, key: str) -> bool:
        """Archive a message and its descendants, and interrupt their handlers."""
        return cancel_key(self._store(queue), key)

    @alters_data
    def send_event(self, queue: QueueRef, key: str, event: str, payload: Any = None) -> bool:
        """Store an event for a message's `receive_event`, and say whether that key is live."""
        return events.send(self._store(queue), key, event, payload)

    @alters_data
    def pause(
        self,
        queue: QueueRef,
        group: str | None = None,
        *,
        duration: Duration | None = None,
        until: datetime | None = None,
    ) -> None:
        """Stop every consumer from claiming from the queue or one group, for good or for a time."""
        pauses.pause(self._store(queue), group, duration, until)

    @alters_data
    def resume(self, queue: QueueRef, group: str | None = None) -> None:
        pauses.resume(self._store(queue), group)

    def is_paused(self, queue: QueueRef, group: str | None = None) -> bool:
        return pauses.is_paused(self._store(queue), group)

    @alters_data
    def set_limits(
        self, queue: QueueRef, group: str | None = None, **limits: Unpack[LimitChanges]
    ) -> None:
        """Override the `concurrency` or `rate` of the queue or one group. None restores it."""
        overrides.set_limits(self._store(queue), group, limits)

    def limits(self, queue: QueueRef, group: str | None = None) -> Limits:
        return overrides.in_force(self._store(queue), group)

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


def messages_of(store: Store) -> Any:
    """A queue's messages, in the queryset that suits its table."""
    if store.shape.has_keys:
        return MessageQuerySet[Any](store.model, using=store.using).in_queue(store.queue)
    return QueuedQuerySet[Any](store.model, using=store.using)
