import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Generic, TypeVar, Unpack

from .core import clock
from .core.clock import Duration
from .core.decorators import alters_data, async_twin
from .core.registry import QueueRef
from .exceptions import InvalidArgument
from .lifecycle import consume
from .lifecycle.lease import Lease
from .lifecycle.move import move
from .lifecycle.offer import offer_one
from .offers import OfferOptions, OfferResult
from .storage.store import Store

T = TypeVar("T")


class Envelope(Generic[T]):
    """A message in the hands of one consumer.

    The methods that change the message return whether this consumer's lease was still good.
    """

    __slots__ = ("_lease", "payload")

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self.payload: T = lease.payload

    def __repr__(self) -> str:
        return f"<Envelope {self.key!r} of {self.queue!r}, attempt {self.attempt}>"

    @property
    def key(self) -> str:
        return self._lease.key

    @property
    def queue(self) -> str:
        """The name of the queue."""
        return self._lease.store.queue.name

    @property
    def group(self) -> str | None:
        return self._lease.group

    @property
    def headers(self) -> dict[str, Any]:
        headers: dict[str, Any] = json.loads(self._lease.row.headers or "{}")
        return headers

    @property
    def priority(self) -> int:
        return int(self._lease.row.priority)

    @property
    def scheduled_at(self) -> datetime:
        """The time it was offered for, whatever retries have happened since."""
        return clock.to_datetime(self._lease.row.scheduledAtInitially)

    @property
    def created_at(self) -> datetime:
        return clock.to_datetime(self._lease.row.createdAt)

    @property
    def reply_to(self) -> str | None:
        reply_to: str | None = self._lease.row.replyTo
        return reply_to

    @property
    def attempt(self) -> int:
        return self._lease.attempt

    @property
    def is_redelivery(self) -> bool:
        return self.attempt > 1

    @property
    def receipt(self) -> str:
        """Stands for this envelope in a later request."""
        return self._lease.receipt()

    @alters_data
    def ack(self, *, result: Any = None) -> bool:
        return bool(consume.ack(self, result))

    @alters_data
    def reject(self, *, delay: Duration = 0, at: datetime | None = None) -> bool:
        return bool(consume.reject(self, delay, at))

    @alters_data
    def move(self, to: QueueRef, **options: Unpack[OfferOptions]) -> bool:
        return bool(move(self, Store.of(to), options))

    @alters_data
    def reply(self, payload: Any, **options: Unpack[OfferOptions]) -> OfferResult:
        """Offer to `reply_to`. The reply names this key in a header, and lives as long as this."""
        row = self._lease.row
        if row.replyTo is None:
            raise InvalidArgument(f"Message {self._lease!r} was offered without reply_to.")
        if row.expiresAt is not None:
            options.setdefault("expires", max(row.expiresAt - row.createdAt, 1) / 1000)
        options["headers"] = {"in_reply_to": self.key, **(options.get("headers") or {})}
        return offer_one(Store.of(row.replyTo), payload, options)

    @alters_data
    def fail(self, error: BaseException | str) -> bool:
        return bool(consume.fail(self, error))

    @alters_data
    def extend(self, lease: Duration) -> bool:
        return bool(consume.extend(self, lease))

    @alters_data
    def progress(self, done: float, total: float | None = None) -> bool:
        return consume.report_progress(self, done, total)

    aprogress = async_twin(progress)
    amove = async_twin(move)
    areply = async_twin(reply)
    aack = async_twin(ack)
    areject = async_twin(reject)
    afail = async_twin(fail)
    aextend = async_twin(extend)


Envelopes = Envelope[Any] | str | Iterable[Envelope[Any] | str]
"""One envelope or receipt, or many of either."""
