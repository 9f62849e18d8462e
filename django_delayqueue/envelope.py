import json
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack

from .core import clock
from .core.clock import Duration
from .core.decorators import alters_data, async_twin
from .exceptions import InvalidArgument
from .offers import OfferOptions, OfferResult

if TYPE_CHECKING:
    from .lifecycle.lease import Lease
    from .models import MessageManager
    from .queues import Queue

T = TypeVar("T")


class Envelope(Generic[T]):
    """A message in the hands of one consumer.

    The methods that change the message return whether this consumer still held it.
    """

    __slots__ = ("_claim", "payload")

    def __init__(self, claim: "Lease", payload: T) -> None:
        self._claim = claim
        self.payload = payload

    def __repr__(self) -> str:
        return f"<Envelope {self.key!r} of {self.queue!r}, attempt {self.attempt}>"

    @property
    def key(self) -> str:
        return self._claim.key

    @property
    def queue(self) -> str:
        """The name of the queue."""
        return self._claim.store.queue.name

    @property
    def headers(self) -> dict[str, Any]:
        headers: dict[str, Any] = json.loads(self._claim.headers or "{}")
        return headers

    @property
    def priority(self) -> int:
        return self._claim.priority

    @property
    def scheduled_at(self) -> datetime:
        """The time it was offered for, whatever retries have happened since."""
        return clock.to_datetime(self._claim.scheduled_at)

    @property
    def created_at(self) -> datetime:
        return clock.to_datetime(self._claim.created_at)

    @property
    def reply_to(self) -> str | None:
        return self._claim.reply_to

    @property
    def attempt(self) -> int:
        return self._claim.attempt

    @property
    def is_redelivery(self) -> bool:
        return self.attempt > 1

    @property
    def receipt(self) -> str:
        """Stands for this envelope in a later request."""
        return self._claim.receipt()

    @alters_data
    def ack(self, *, result: Any = None) -> bool:
        return bool(self._manager.ack(self, result=result))

    @alters_data
    def reject(self, *, delay: Duration = 0, at: datetime | None = None) -> bool:
        return bool(self._manager.reject(self, delay=delay, at=at))

    @alters_data
    def move(self, to: "Queue[Any] | str", **options: Unpack[OfferOptions]) -> bool:
        return bool(self._manager.move(self, to, **options))

    @alters_data
    def reply(self, payload: Any, **options: Unpack[OfferOptions]) -> OfferResult:
        """Offer to `reply_to`. The reply names this key in a header, and lives as long as this."""
        claim = self._claim
        if claim.reply_to is None:
            raise InvalidArgument(f"Message {claim!r} was offered without reply_to.")
        if claim.expires_at is not None:
            options.setdefault("expires", max(claim.expires_at - claim.created_at, 1) / 1000)
        options["headers"] = {"in_reply_to": self.key, **(options.get("headers") or {})}
        return self._manager.offer(claim.reply_to, payload, **options)

    @alters_data
    def fail(self, error: BaseException | str) -> bool:
        return bool(self._manager.fail(self, error))

    @alters_data
    def extend(self, lease: Duration) -> bool:
        return bool(self._manager.extend(self, lease))

    @alters_data
    def progress(self, done: float, total: float | None = None) -> bool:
        return self._manager.report_progress(self, done, total)

    aprogress = async_twin(progress)
    amove = async_twin(move)
    areply = async_twin(reply)
    aack = async_twin(ack)
    areject = async_twin(reject)
    afail = async_twin(fail)
    aextend = async_twin(extend)

    @property
    def _manager(self) -> "MessageManager[Any]":
        return self._claim.store.queue.manager
