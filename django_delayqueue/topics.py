"""Fan-out: one message to every queue that wants it."""

from collections.abc import Callable
from typing import Generic, Unpack

from django.apps import apps

from .core import registry, validation
from .core.generics import T
from .core.registry import QueueRef
from .core.utils import alters_data, async_twin
from .db.store import Store
from .exceptions import ConfigurationError, InvalidArgument
from .lifecycle.offer import offer_to_all
from .offers import Offer, OfferOptions, OfferResult


class Topic(Generic[T]):
    """A name that queues subscribe to, and that messages are published to.

    Subscriptions live in code, so a topic has no rows. Topics of one name share them.
    """

    def __init__(self, name: str) -> None:
        self.name = validation.name(name, "topic name")
        self._subscribers = registry.subscribers.setdefault(self.name, {})

    def __repr__(self) -> str:
        return f"<Topic {self.name!r}>"

    def subscribe(self, queue: QueueRef, *, where: Callable[[T], object] | None = None) -> None:
        """Give `queue` a copy of each payload, or of those for which `where(payload)` is true."""
        name = registry.named(queue).name
        if where is not None and not callable(where):
            raise InvalidArgument("where must be a function of the payload.")
        if name in self._subscribers:
            raise ConfigurationError(f"{name!r} is already subscribed to {self}.")
        if apps.models_ready:  # routers cannot be asked earlier, but `publish` checks again
            self._require_one_database([*self._stores(), Store.of(queue)])
        self._subscribers[name] = queue, where

    @alters_data
    def publish(self, payload: T, **options: Unpack[OfferOptions]) -> dict[str, OfferResult]:
        """Offer to all the matching queues or to none, and return the results by queue name."""
        stores = self._stores()
        self._require_one_database(stores)
        filters = [where for _, where in self._subscribers.values()]
        matching = [
            store
            for store, where in zip(stores, filters, strict=True)
            if where is None or where(payload)
        ]
        results = offer_to_all(matching, Offer(payload, **options))
        return {store.queue.name: result for store, result in results.items()}

    apublish = async_twin(publish)

    def _stores(self) -> list[Store]:
        return [Store.of(queue) for queue, _ in self._subscribers.values()]

    def _require_one_database(self, stores: list[Store]) -> None:
        if len(aliases := sorted({store.using for store in stores})) > 1:
            raise ConfigurationError(
                f"{self} has queues in the databases {aliases}, and a publish to more than one "
                "could not be atomic."
            )
