"""Finding the queues: those declared, and those that only have rows in the database."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import cast

from django.db import connections
from django.db.models import Model, QuerySet

from .. import db
from ..core import conf, registry
from ..core.kinds import is_celery, queue_name_of
from ..db.columns import NO_CONTROLS, Controls
from ..db.store import Location, Store
from ..models import (
    AbstractDelayedMessage,
    ArchivedMessage,
    DelayedMessage,
    WorkerRecord,
)
from ..models.messages import message_tables
from .counting import distinct

tables = message_tables


@dataclass
class Whereabouts:
    """Everything that the code and the databases have under one queue name."""

    stores: dict[tuple[str, type[Model], str], Store] = field(default_factory=dict)
    """By kind, model and database."""
    dead: list[QuerySet[ArchivedMessage]] = field(default_factory=list)
    """The dead letters of each kind and database."""
    declared: bool = False
    controls: Controls = NO_CONTROLS
    workers: dict[tuple[str, str], set[str]] = field(default_factory=dict)
    """The names of the live workers, by kind and database."""
    once_served: set[tuple[str, str]] = field(default_factory=set)
    """The kinds and databases of every worker that has a record, live or silent."""
    stalls: dict[str, str] = field(default_factory=dict)
    """Why work does not move, by the name of each live worker that says so."""
    occupied: set[tuple[str, Location]] = field(default_factory=set)
    """The kinds and tables that have live messages. `Queued` models are not looked into."""

    @property
    def paused(self) -> bool:
        return self.controls.is_paused

    @property
    def is_celerys(self) -> bool:
        """Whether it has Celery's tasks or workers. Celery's settings declare such a queue."""
        kinds = [kind for kind, _ in self.once_served] + [
            each.kind for each in self.stores.values()
        ]
        return any(map(is_celery, kinds))

    @property
    def is_polled(self) -> bool:
        """Whether people or the project's own code take its messages, so it needs no worker."""
        has_handler = any(store.queue.handlers for store in self.stores.values())
        return self.declared and not (has_handler or self.once_served or self.is_celerys)

    @property
    def needs_a_worker(self) -> bool:
        return bool(self.declared or self.once_served) and not self.is_polled

    def lacks_a_worker(self, store: Store) -> bool:
        """Whether messages in this store would wait for a worker that is not there."""
        if not is_in_declared_table(store):
            return True
        served = (store.kind, store.using)
        expects_one = served in self.once_served or not _has_no_handler(store.kind)
        return expects_one and served not in self.workers

    @property
    def databases_with_dead(self) -> list[str]:
        return sorted({dead.db for dead in self.dead})

    def add(self, store: Store) -> None:
        self.stores.setdefault((store.kind, store.model, store.using), store)


def is_in_declared_table(store: Store) -> bool:
    """Whether a store is the table that its queue's declaration names. Consumers read no other."""
    declared = registry.kinds.get(store.kind)
    return declared is None or Store.of(declared).model is store.model


def is_polled(kind: str, using: str) -> bool:
    """Whether a kind is declared without a handler, and no worker with other code has had one."""
    served = WorkerRecord.objects.using(using).on_record().values_list("kinds", flat=True)
    return _has_no_handler(kind) and not any(kind in kinds for kinds in served)


def _has_no_handler(kind: str) -> bool:
    return kind in registry.kinds and not registry.kinds[kind].handlers


def declared_stores() -> list[Store]:
    return [Store.of(queue) for queue in registry.kinds.values()]


def homes(name: str) -> list[Store]:
    """The stores of a queue's name, one for each database that its consumers read."""
    stores = {store.using: store for store in declared_stores() if store.queue.name == name}
    found = list(stores.values()) or [Store.of(name)]
    if (using := conf.celery_database()) and using not in [store.using for store in found]:
        found.append(Store.of(name, using=using))
    return found


def table_named(label: str) -> type[AbstractDelayedMessage] | None:
    """The model that has this label, or None if it has been removed."""
    models = {model._meta.label_lower: model for model, _ in tables()}
    return cast("type[AbstractDelayedMessage] | None", models.get(label.lower()))


def databases() -> list[str]:
    """The aliases of the databases that may hold messages."""
    return sorted({using for _, using in tables()})


def has_history(name: str) -> bool:
    """Whether any database has a finished message of this queue."""
    return any(ArchivedMessage.objects.using(each).in_queue(name).exists() for each in databases())


def find_queues() -> dict[str, Whereabouts]:
    """All queues, by name and in order. It takes an index lookup for each kind, and no scan."""
    found: defaultdict[str, Whereabouts] = defaultdict(Whereabouts)
    for store in declared_stores():
        found[store.queue.name].add(store)
        found[store.queue.name].declared = True
    for model, using in tables():
        for kind in db.of(connections[using], model).due_index.kinds():
            found[queue_name_of(kind)].add(Store.of_kind(kind, model, using))
            found[queue_name_of(kind)].occupied.add((kind, Location(model, using)))
    for using in databases():
        dead = ArchivedMessage.objects.using(using).failed()
        for kind in distinct(dead, "pKind", "finishedAt"):
            found[queue_name_of(kind)].dead.append(dead.filter(pKind=kind))
        due_index = db.of(connections[using], DelayedMessage).due_index
        for name, controls in due_index.controls().items():
            found[name].controls = controls
        _add_workers(found, using)
    for where in found.values():
        where.declared |= where.is_celerys
    return dict(sorted(found.items()))


def _add_workers(found: defaultdict[str, Whereabouts], using: str) -> None:
    records = WorkerRecord.objects.using(using)
    for worker in records.serving():
        for kind in worker.kinds:
            where = found[queue_name_of(kind)]
            where.workers.setdefault((kind, using), set()).add(worker.name)
            if why := (worker.stalls or {}).get(kind):
                where.stalls[worker.name] = why
    for kinds in records.on_record().values_list("kinds", flat=True):
        for kind in kinds:
            if queue_name_of(kind) in found:
                found[queue_name_of(kind)].once_served.add((kind, using))
