"""Celery's tasks as rows: sending, revoking, counting and purging them."""

import hashlib
import math
import re
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import lru_cache, partial
from typing import Any, TypeVar

import kombu.exceptions
from celery import current_app, current_task
from celery.utils.time import maybe_iso8601, maybe_make_aware
from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from kombu.utils import json

from .. import db
from .._compat import commit_callbacks
from ..core import clock, conf, kinds, registry, validation
from ..core.registry import Declaration
from ..db import NewRow, transactions
from ..db.store import Location, Store, database_of, states_at
from ..exceptions import ConfigurationError
from ..lifecycle import bulk, holds
from ..lifecycle.exits import Removal
from ..lifecycle.offer import offer_rows, write_rows
from ..lifecycle.rows import build_rows
from ..models import DelayedMessage
from ..models.messages import message_tables
from ..offers import Offer, Outcome
from ..serializers import JSON
from ..worker.log import logger
from . import revocations
from .coroutines import callers_connections, in_callers_transaction, is_in_event_loop
from .courier import CHANGES, courier, postponed

R = TypeVar("R")

Raw = dict[str, Any]
"""A message as kombu has it: its headers, its properties, and a body that is opaque to us."""

GROUP_HEADER = "delayqueue_group"
# A task keeps trying to send for this many seconds, or a database's restart would break its chain.
TASKS_PATIENCE = 60.0
# After this many, a task on SQLite without WAL may be what its own send is waiting for.
READERS_PATIENCE = 1.0

is_continuing: ContextVar[bool] = ContextVar("delayqueue_celery_continuing", default=False)
"""Whether a task is sending its own retry or replacement. It raises next, which would roll back
the `atomic()` block that it is in, and that message with it."""


class KombuJSON(JSON[Raw]):
    """Kombu's JSON, since headers may hold dates, decimals and UUIDs."""

    _encode = json.JSONEncoder(separators=(",", ":")).encode

    def dumps(self, payload: Raw, /) -> bytes:
        return str.encode(self._encode(payload))

    def loads(self, data: bytes, /) -> Raw:
        message: Raw = json.loads(data) if b'"__type__"' in data else super().loads(data)
        return message


SERIALIZER = KombuJSON(name=kinds.CELERY)


@dataclass
class Uncommitted:
    """Stands for a task among a transaction's `on_commit` callbacks, until that ends."""

    task_id: str
    looks: int = 0
    """How often its state has been asked for."""

    def __call__(self) -> None:
        pass


class Broker:
    """The queues at one URL."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._alias = url.partition("://")[2].strip("/") or None
        self._is_transactional = options.get("transactional", True)
        self._priorities = options.get("priorities")
        if self._alias is not None and self._alias not in connections.settings:
            raise ConfigurationError(f"The broker {url} names a database that is not in DATABASES.")
        if self._priorities not in (None, "redis", "rabbitmq"):
            raise ConfigurationError(
                f'The transport option "priorities" is "redis" or "rabbitmq": {self._priorities!r}.'
            )
        self._queue = lru_cache(1000)(self.new_queue)

    @property
    def using(self) -> str:
        return self._alias or database_of(None, DelayedMessage)

    def new_queue(self, name: str) -> Declaration:
        """It has the limits and table of the `Queue` of this name. Celery says how tasks run."""
        spec = registry.of_kind(validation.kind(validation.name(name), kinds.CELERY)).spec
        spec = replace(spec, serializer=SERIALIZER, using=spec.using or self._alias)
        return registry.undeclared(
            replace(spec, delivery="at-least-once", isolated=False, threads=None, timeout=None)
        )

    def send(self, queue: str, message: Raw) -> None:
        """Store a message. A task joins the caller's transaction, if it can and should."""
        store = Store.of(self._queue(queue))
        in_callers_transaction(store.using, partial(self._send, store, message))

    def _send(self, store: Store, message: Raw) -> None:
        task_id = task_id_of(message)
        offer = Offer(
            message,
            key=_key_prefix(task_id or "message") + secrets.token_hex(6),
            at=_eta(message),
            priority=self._priority(message["properties"].get("priority")),
            group=message["headers"].get(GROUP_HEADER),
        )
        rows = [row._replace(key_is_new=True) for row in build_rows(store, [offer])]
        connection = store.connection
        if db.in_transaction(connection):
            is_apart = not (task_id and self._is_transactional) or is_continuing.get()
        else:  # a task's own connection is opened anew for each task, and nothing watches it
            is_apart = bool(current_task) and not current_task.request.is_eager
        if is_apart or is_in_event_loop():
            offer_rows(store, rows, _write_apart)
        elif connection.connection is None and db.server(connection).is_pooled:
            with closing(connection):  # a thread that only sends tasks would never give it back
                offer_rows(store, rows, _write)
        else:
            offer_rows(store, rows, _write)
            if task_id and connection.in_atomic_block:
                connection.on_commit(Uncommitted(task_id))

    def _priority(self, priority: int | None) -> int:
        if not priority:
            return 0
        if self._priorities is None:
            raise ConfigurationError(
                f"This task has the priority {priority}, but 0 is the highest on Redis and the "
                "lowest on RabbitMQ. Say which your project was written for: "
                'CELERY_BROKER_TRANSPORT_OPTIONS = {"priorities": "redis"}, or "rabbitmq".'
            )
        level = max(int(priority), 0)
        return -min(level, 9) if self._priorities == "redis" else min(level, 100)

    def revoke(self, task_ids: Sequence[str] = (), stamps: Mapping[str, Any] | None = None) -> None:
        """Mark the stored tasks. In a transaction, that includes those which it has sent."""
        prefixes = [_key_prefix(str(task_id)) for task_id in task_ids]

        def mark() -> None:
            revocations.store(self.using, task_ids, stamps or {})
            for store in self._occupied_stores():
                for prefix in prefixes:
                    bulk.act(
                        store.messages.filter(pKey__range=(prefix, f"{prefix}g")), holds.cancel
                    )

        _query(self.using, mark)

    def _occupied_stores(self) -> Iterator[Store]:
        for model, using in {*message_tables(), Location(DelayedMessage, self.using)}:
            for kind in filter(kinds.is_celery, db.of(connections[using], model).due_index.kinds()):
                yield Store.of_kind(kind, model, using)

    def llen(self, queue: str) -> int:
        """How many tasks are due. It has Redis's name, which projects call it by."""
        store = Store.of(self._queue(queue))

        def count() -> int:
            # A system check may ask before the first migration.
            if store.model._meta.db_table not in store.connection.introspection.table_names():
                return 0
            return store.rows.filter(states_at(clock.now_ms())["due"]).count()

        return _query(store.using, count)

    def purge(self, queue: str, *, later_ones: bool = False) -> int:
        """Delete what waits to run. Tasks with an `eta` stay, as they would in Redis's workers."""
        store, states = Store.of(self._queue(queue)), states_at(clock.now_ms())
        waiting = ~states["running"] if later_ones else states["due"] | states["blocked"]
        return _query(
            store.using, lambda: bulk.finish_all(store.rows.filter(waiting), Removal.DELETED)
        )


def task_id_of(message: Raw) -> str | None:
    """None unless it is a task. In Celery's first protocol, only its properties show that."""
    headers, properties = message["headers"], message["properties"]
    if "task" in headers:
        return str(headers.get("id"))
    return properties.get("correlation_id") if "reply_to" in properties else None


def uncommitted_tasks() -> dict[str, Uncommitted]:
    """Those that the caller's open transactions have sent."""
    return {
        callback.task_id: callback
        for connection in callers_connections()
        for callback in commit_callbacks(connection)
        if isinstance(callback, Uncommitted)
    }


@contextmanager
def clear_errors(connection: BaseDatabaseWrapper) -> Iterator[None]:
    """Raise what Celery's callers expect of a broker that is down, or name a missing migration."""
    is_callers = db.in_transaction(connection)
    try:
        yield
    except Error as error:
        if db.server(connection).is_missing_schema(error):
            raise ConfigurationError(
                f"The broker's tables in {connection.alias!r} are missing or out of date. "
                f"Run `manage.py migrate --database {connection.alias}`."
            ) from error
        if db.server(connection).is_transient(error) and not is_callers:
            raise kombu.exceptions.OperationalError(str(error)) from error
        raise


def _key_prefix(task_id: str) -> str:
    """A task's id is only the start of its key, since a retry is a new message with the same id."""
    if not re.fullmatch(r"[\w.:-]{1,150}", task_id):
        task_id = hashlib.sha256(task_id.encode(errors="replace")).hexdigest()
    return f"{task_id}/"


def _eta(message: Raw) -> datetime | None:
    if not (text := message["headers"].get("eta")):
        return None
    eta: datetime = maybe_make_aware(maybe_iso8601(text), current_app.conf.timezone)
    # Rounded up, since due times are in milliseconds.
    return eta + timedelta(microseconds=999) if eta.timestamp() > time.time() else None


def _query(using: str, work: Callable[[], R]) -> R:
    def run() -> R:
        with clear_errors(connections[using]):
            return transactions.run(connections[using], work)

    return in_callers_transaction(
        using, lambda: courier(CHANGES).call(run) if is_in_event_loop() else run()
    )


def _write(store: Store, rows: Sequence[NewRow], patience: float = 0) -> list[Outcome]:
    gives_up_at = time.monotonic() + patience
    while True:
        try:
            with clear_errors(store.connection):
                return write_rows(store, rows)
        except kombu.exceptions.OperationalError:
            if time.monotonic() >= gives_up_at:
                raise
            rows = [row._replace(key_is_new=False, can_update=False) for row in rows]
            time.sleep(conf.options().DB_RETRY_DELAY)


def _write_apart(store: Store, rows: Sequence[NewRow]) -> list[Outcome]:
    """Write outside the caller's transaction. On SQLite, that may have to wait for the caller."""
    server = db.server(store.connection)
    has_lock = server.single_writer and db.in_transaction(store.connection)
    may_have_lock = bool(current_task) and not is_in_event_loop() and server.readers_block_writers()
    if not (has_lock or may_have_lock):
        return courier().call(partial(_write, store, rows, TASKS_PATIENCE if current_task else 0))
    write = courier().submit(partial(_write, store, rows, math.inf))
    if not (has_lock or postponed) and wait([write], READERS_PATIENCE).done:
        return write.result()
    postponed.add(write)
    write.add_done_callback(_on_written)
    return [Outcome.CREATED]


def _on_written(write: Future[list[Outcome]]) -> None:
    postponed.discard(write)
    if error := write.exception():
        logger.error("A task could not be sent: %s", error)


def finish_sending(**signal: object) -> None:
    """Wait for the postponed writes, so that no task ends before what it has sent is stored."""
    if postponed and not any(map(db.in_transaction, callers_connections())):
        wait(postponed.copy(), TASKS_PATIENCE)
