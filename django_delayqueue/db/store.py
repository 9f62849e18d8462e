"""`Store`: a queue with the table and the database that hold its messages.

Nearly every function that reads or writes messages takes one.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

from django.apps import apps
from django.core.exceptions import FieldError, ValidationError
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import (
    BigIntegerField,
    Expression,
    Model,
    Q,
    QuerySet,
    Value,
)
from django.db.models.functions import Cast

from .. import db
from ..core import registry, validation
from ..core.clock import BLOCKED
from ..core.registry import Declaration, QueueRef
from ..core.spec import QueueSpec
from ..core.utils import grouped
from ..exceptions import ConfigurationError, InvalidArgument
from . import RowRef, app_models, transactions
from .columns import Id, Shape, shape_of

if TYPE_CHECKING:
    from ..models import AbstractDelayedMessage
    from ..models.columns import Claimable

M = TypeVar("M", bound=Model)
R = TypeVar("R")


class Location(NamedTuple):
    """A table in one database, which queues may share."""

    model: type[Model]
    using: str

    def __str__(self) -> str:
        return f"{self.model._meta.db_table} of {self.using!r}"


class Store(NamedTuple):
    """A queue, with the table and the database that hold its messages."""

    queue: Declaration
    spec: QueueSpec
    model: "type[Claimable]"
    """A table of messages, or a `Queued` model."""
    using: str

    @classmethod
    def of(
        cls, queue: QueueRef, model: type[Model] | None = None, using: str | None = None
    ) -> Self:
        """Find a queue's store. `model` is the table of the manager that was called, if any."""
        queue = registry.named(queue)
        # Another table's manager must not strand a message where no worker looks for it.
        table = queue.spec.own_model or (None if registry.is_settled(queue.kind) else model)
        table = table or app_models.DelayedMessage
        return cls.at(queue, table, using or database_of(queue, table))

    @classmethod
    def at(cls, queue: Declaration, model: type[Model], using: str) -> Self:
        """The store of a queue in a given table and database."""
        return cls(queue, queue.spec, cast("type[Claimable]", model), using)

    @classmethod
    def of_kind(cls, kind: str, model: type[Model], using: str) -> Self:
        """The store of rows that were found in a table, which any program may have written."""
        return cls.at(registry.of_kind(kind), model, using)

    @property
    def kind(self) -> str:
        return self.spec.kind

    @property
    def shape(self) -> Shape:
        return shape_of(self.model)

    @property
    def location(self) -> Location:
        return Location(self.model, self.using)

    @property
    def connection(self) -> BaseDatabaseWrapper:
        return connections[self.using]

    @property
    def dialect(self) -> db.Dialect:
        return db.of(self.connection, self.model, self.spec.lease_ms)

    @property
    def table(self) -> db.Table:
        return self.dialect.table

    @property
    def rows(self) -> "QuerySet[Claimable]":
        """The queue's live rows."""
        return self.model._base_manager.using(self.using).filter(**self.shape.of_kind(self.kind))

    @property
    def messages(self) -> "QuerySet[AbstractDelayedMessage]":
        """The same rows, for callers that know that they have keys and payloads."""
        return cast("QuerySet[AbstractDelayedMessage]", self.rows)

    @property
    def all_messages(self) -> "QuerySet[AbstractDelayedMessage]":
        """The messages of every queue in this table."""
        return cast("QuerySet[AbstractDelayedMessage]", self.model._base_manager.using(self.using))

    def with_key(self, key: str) -> "QuerySet[AbstractDelayedMessage]":
        has_key = self.require_keys().table.has_key(self.kind, validation.key(key))
        return self.all_messages.filter(has_key)

    def by_id(self, ids: Iterable[Id], *columns: str) -> "dict[Id, AbstractDelayedMessage]":
        """Load messages by id. It names no kind, which would lure a planner to the poll index."""
        rows = self.all_messages
        return (rows.only(*columns) if columns else rows).in_bulk(ids)

    def require_keys(self) -> Self:
        """Refuse a queue whose rows are those of a `Queued` model."""
        if not self.shape.has_keys:
            raise ConfigurationError(
                f"The messages of {self.queue} are the rows of {self.model.__name__}, and have no "
                "key or payload. Use their own methods, such as schedule()."
            )
        return self

    def checked_filter(self, where: object) -> Q:
        """Return `where` if it is a Q that fits the queue's model, or else raise."""
        if not isinstance(where, Q):
            raise InvalidArgument(f"where must be a Q object, not {type(where).__name__}.")
        if self.spec.encrypted and "payload" in where.referenced_base_fields:
            raise unsearchable(self.queue.name)
        try:
            self.rows.filter(where)
        except (FieldError, TypeError, ValueError, ValidationError) as error:
            raise InvalidArgument(f"where does not fit {self.model.__name__}: {error}") from error
        return where

    def related_table(self, model: type[M]) -> QuerySet[M]:
        """One of this app's other tables, in the queue's database."""
        return model._default_manager.using(self.using)

    def related_sql(self, model: type[Model]) -> db.Table:
        """The same table, for statements that are too frequent for the ORM."""
        return db.of(self.connection, model, self.spec.lease_ms).table

    def with_kind(self, kind: str) -> Self:
        """The queue of this kind in the same table, which may be this one."""
        return self if kind == self.kind else self.of_kind(kind, *self.location)

    def beside(self, label: str, kind: str) -> Self:
        """Another queue in the same database, by its model's label and its kind."""
        return self.of_kind(kind, apps.get_model(label), self.using)

    def run(self, operation: Callable[[], R]) -> R:
        """Run an atomic operation, and again after a deadlock or a lost connection."""
        return transactions.run(self.connection, operation)


def unsearchable(name: str) -> InvalidArgument:
    return InvalidArgument(
        f"The queue {name!r} is encrypted, so its payloads cannot be searched. "
        "Search its keys, groups or headers instead, or choose another queue with in_queue()."
    )


def database_of(queue: Declaration | None, model: type[Model]) -> str:
    """Choose the database for a queue's rows. Its history and state are in the same one."""
    spec = queue and queue.spec
    if spec and spec.using is not None:
        if spec.using not in connections.settings:
            raise ConfigurationError(f"{queue} uses {spec.using!r}, which is not in DATABASES.")
        return spec.using
    if spec and (own_model := spec.own_model):
        return router.db_for_write(own_model)
    ours = model._meta.app_label == "django_delayqueue"
    return router.db_for_write(app_models.DelayedMessage if ours else model)


def locate(
    model: type[Model], using: str, rows: Iterable[Sequence[Any]]
) -> list[tuple[Store, list[RowRef]]]:
    """Sort rows that the ORM has found into stores. Each is its pk and its `key_fields`."""
    if shape_of(model).has_keys:
        by_kind = sorted(grouped(rows, lambda row: row[1]).items())
        return [
            (Store.of_kind(kind, model, using), [_ref(*row) for row in same])
            for kind, same in by_kind
        ]
    prepare = partial(model._meta.pk.get_db_prep_value, connection=connections[using])
    refs = [RowRef(prepare(pk), str(pk), None) for (pk,) in rows]
    return [(Store.at(registry.queue_on(model), model, using), refs)]


def _ref(
    pk: Id, kind: str, key: str, group: str | None = None, workflow: str | None = None
) -> RowRef:
    return RowRef(pk, key, None, group=group, workflow=workflow)


def locate_instance(instance: Model, using: str) -> tuple[Store, RowRef]:
    row = [getattr(instance, name) for name in ("pk", *shape_of(type(instance)).key_fields)]
    [(store, [ref])] = locate(type(instance), using, [row])
    return store, ref


def by_table(stores: Iterable[Store]) -> list[list[Store]]:
    """Sort stores into lists that one transaction, and one statement, can serve."""
    return list(grouped(stores, lambda store: store.location).values())


def states_at(now_ms: int) -> dict[str, Q]:
    """The filter for each state of a live row. At any moment it is in exactly one."""
    waiting = Q(scheduledAt__gt=now_ms, lockUuid__isnull=True) & ~Q(scheduledAt=BLOCKED)
    return {
        "due": Q(scheduledAt__lte=now_ms),
        "scheduled": waiting & Q(failureCount=0),
        "running": Q(scheduledAt__gt=now_ms, lockUuid__isnull=False),
        "retrying": waiting & Q(failureCount__gt=0),
        "blocked": Q(scheduledAt=BLOCKED),
        "held": Q(scheduledAt__held=True),
    }


def bigint(ms: int | str) -> Expression:
    """Milliseconds, or a column of them, as an expression. A bare int may be bound as 32 bits."""
    return Cast(ms, BigIntegerField()) if isinstance(ms, str) else Value(ms, BigIntegerField())
