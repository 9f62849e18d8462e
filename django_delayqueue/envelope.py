import json
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import clock
from .clock import Duration
from .decorators import alters_data, async_twin

if TYPE_CHECKING:
    from .models import MessageManager
    from .operations.claim import Claim

T = TypeVar("T")


class Envelope(Generic[T]):
    """A message in the hands of one consumer.

    The methods that change the message return whether this consumer still held it.
    """

    __slots__ = ("_claim", "payload")

    def __init__(self, claim: "Claim", payload: T) -> None:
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
    def reject(self, *, delay: Duration = 0) -> bool:
        return bool(self._manager.reject(self, delay=delay))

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
    aack = async_twin(ack)
    areject = async_twin(reject)
    afail = async_twin(fail)
    aextend = async_twin(extend)

    @property
    def _manager(self) -> "MessageManager[Any]":
        return self._claim.store.queue.manager
