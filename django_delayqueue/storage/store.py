from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self, TypeVar

from django.apps import apps
from django.core.exceptions import FieldError, ValidationError
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model, Q, QuerySet

from .. import dialects
from ..core import registry
from ..core.iterables import grouped
from ..exceptions import ConfigurationError, InvalidArgument
from ..queues import Queue
from . import transactions

R = TypeVar("R")


def app_model(name: str) -> type[Any]:
    """One of this app's models. They are built on these operations, so they are looked up late."""
    return apps.get_registered_model("django_delayqueue", name)


def database_of(queue: Queue[Any] | None, model: type[Model]) -> str:
    """The alias for a queue's rows. Its history and state are always in the same database."""
    if queue is not None and queue.using is not None:
        if queue.using not in connections.settings:
            raise ConfigurationError(f"{queue} uses {queue.using!r}, which is not in DATABASES.")
        return queue.using
    if queue is not None and queue.model is not None:
        return router.db_for_write(queue.model)
    ours = model._meta.app_label == "django_delayqueue"
    return router.db_for_write(app_model("DelayedMessage") if ours else model)


class Place(NamedTuple):
    """A table in one database, which queues may share."""

    model: type[Any]
    using: str

    def __str__(self) -> str:
        return f"{self.model._meta.db_table} of {self.using!r}"


class Store(NamedTuple):
    """A queue, with the table and the database that hold its messages."""

    queue: Queue[Any]
    model: type[Any]
    using: str

    @classmethod
    def of(
        cls, queue: Queue[Any] | str, model: type[Model] | None = None, using: str | None = None
    ) -> Self:
        queue = Queue.named(queue)
        # Another object of the same name, or another table's manager, must not strand a message.
        home = queue if queue.model else registry.home_of(queue)
        model = (home.model if home else model) or app_model("DelayedMessage")
        return cls(queue, model, using or database_of(queue if queue.using else home, model))

    @classmethod
    def of_kind(cls, kind: str, model: type[Model], using: str) -> Self:
        """For rows found in a table, which any program may have written."""
        return cls(Queue.of_kind(kind), model, using)

    @property
    def kind(self) -> str:
        return self.queue.kind

    @property
    def place(self) -> Place:
        return Place(self.model, self.using)

    @property
    def connection(self) -> BaseDatabaseWrapper:
        return connections[self.using]

    @property
    def dialect(self) -> dialects.Dialect:
        return dialects.of(self.connection, self.model, self.queue.lease_ms)

    @property
    def table(self) -> dialects.Table:
        return self.dialect.table

    @property
    def rows(self) -> QuerySet[Any]:
        rows: QuerySet[Any] = self.model._base_manager.using(self.using)
        return rows.filter(pKind=self.kind) if self.is_keyed else rows

    def by_id(self, ids: Iterable[Any], *columns: str) -> dict[Any, Any]:
        """Without naming the kind, which would let a planner look in the poll index."""
        rows = self.model._base_manager.using(self.using)
        found: dict[Any, Any] = (rows.only(*columns) if columns else rows).in_bulk(ids)
        return found

    @property
    def is_keyed(self) -> bool:
        """False for `Queued`, whose rows have no key or payload, and stay when they finish."""
        return hasattr(self.model, "pKind")

    def require_keys(self) -> Self:
        if not self.is_keyed:
            raise ConfigurationError(
                f"The messages of {self.queue} are the rows of {self.model.__name__}, and have no "
                "key or payload. Use their own methods, such as schedule()."
            )
        return self

    def checked_filter(self, where: object) -> Q:
        if not isinstance(where, Q):
            raise InvalidArgument(f"where must be a Q object, not {type(where).__name__}.")
        try:
            self.rows.filter(where)
        except (FieldError, TypeError, ValueError, ValidationError) as error:
            raise InvalidArgument(f"where does not fit {self.model.__name__}: {error}") from error
        return where

    def related_table(self, model_name: str) -> QuerySet[Any]:
        """One of this app's other tables, in the queue's database."""
        rows: QuerySet[Any] = app_model(model_name)._default_manager.using(self.using)
        return rows

    def run(self, operation: Callable[[], R]) -> R:
        return transactions.run(self.connection, operation)


def by_table(stores: Iterable[Store]) -> list[list[Store]]:
    """In groups that one transaction, and one statement, can serve."""
    return list(grouped(stores, lambda store: store.place).values())
