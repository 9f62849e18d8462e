"""The object that a handler or `poll` gives the project's code for each message."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Generic, Unpack

from .core import clock, validation
from .core.clock import Duration
from .core.generics import T
from .core.registry import QueueRef
from .core.utils import alters_data, async_twin
from .db.store import Store
from .exceptions import InvalidArgument
from .lifecycle import consume, handler_context
from .lifecycle.lease import Lease
from .lifecycle.offer import offer_one
from .offers import OfferOptions, OfferResult
from .steps.api import WithSteps


class Envelope(WithSteps, Generic[T]):
    """A message in the hands of one consumer.

    The methods that change the message return whether this consumer's lease was still good.
    """

    __slots__ = ("payload",)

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
    def context(self) -> dict[str, Any]:
        """What middleware stored when it was offered."""
        context = json.loads(self._lease.row.context or "{}")
        return context if isinstance(context, dict) else {}

    @property
    def task_name(self) -> str | None:
        """The dotted path of its task, or None for a message of a `Queue`."""
        return self._lease.task_name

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
        """Text that stands for this envelope in a later request."""
        return self._lease.receipt()

    @alters_data
    def ack(self, *, result: Any = None) -> bool:
        """Finish it as a success."""
        return bool(consume.ack(self, result))

    @alters_data
    def reject(self, *, delay: Duration = 0, at: datetime | None = None) -> bool:
        """Give it back, due after `delay` or `at` a time. That is not a failure."""
        return bool(consume.reject(self, delay, at))

    @alters_data
    def move(self, to: QueueRef, **options: Unpack[OfferOptions]) -> bool:
        """Pass it on to another queue. Options override what it carries."""
        return bool(consume.move(self, Store.of(to), options))

    @alters_data
    def reply(self, payload: Any, **options: Unpack[OfferOptions]) -> OfferResult:
        """Offer to `reply_to`. The reply names this key in a header, and lives as long as this."""
        row = self._lease.row
        if row.replyTo is None:
            raise InvalidArgument(f"Message {self._lease!r} was offered without reply_to.")
        if row.expiresAt is not None:
            now = clock.now_ms()
            delay = max(validation.due_ms(options.get("at"), options.get("delay"), now) - now, 0)
            options.setdefault("expires", (delay + max(row.expiresAt - row.createdAt, 1)) / 1000)
        options["headers"] = {"in_reply_to": self.key, **(options.get("headers") or {})}
        return offer_one(Store.of(row.replyTo), payload, options)

    @alters_data
    def fail(self, error: BaseException | str) -> bool:
        """Store the error, and then retry it or make a dead letter, by the queue's policy."""
        return bool(consume.fail(self, error))

    @alters_data
    def extend(self, lease: Duration) -> bool:
        """Keep it until `lease` from now."""
        return bool(consume.extend(self, lease))

    @alters_data
    def progress(self, done: float, total: float | None = None) -> bool:
        """Report how far the work has come."""
        return consume.report_progress(self, done, total)

    def raise_if_interrupted(self) -> None:
        """Raise `Interrupted` if this run should stop. It makes no query, so call it often."""
        handler_context.raise_if_interrupted(self._lease)

    aprogress = async_twin(progress)
    amove = async_twin(move)
    areply = async_twin(reply)
    aack = async_twin(ack)
    areject = async_twin(reject)
    afail = async_twin(fail)
    aextend = async_twin(extend)


Envelopes = Envelope[Any] | str | Iterable[Envelope[Any] | str]
"""One envelope or receipt, or many of either."""
