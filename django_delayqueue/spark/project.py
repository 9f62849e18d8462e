"""The project's settings and queues, sent to the Spark processes that run a data source."""

import hashlib
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Self

import django
from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from pyspark import cloudpickle

from ..core import conf, encryption, registry
from ..core.spec import OPTIONS, QueueSpec
from ..db import app_models
from ..db.store import Store, database_of
from ..exceptions import ConfigurationError, InvalidArgument

_SETTINGS = ("DELAYQUEUE", "TIME_ZONE", "USE_TZ")


class ShippedQueue(NamedTuple):
    """A declared queue, in a form that can be sent to Spark's processes."""

    spec: QueueSpec
    serializer: bytes | None
    """Pickled separately, so that a class which executors cannot import breaks only its queue."""
    model: str
    using: str


@dataclass(frozen=True)
class Project:
    """What Spark's processes need to know. It holds passwords, so it is not sent as an option."""

    settings_module: str | None
    folder: str | None
    settings: dict[str, Any] = field(repr=False)
    databases: dict[str, dict[str, Any]] = field(repr=False)
    default_database: str
    queues: dict[str, ShippedQueue] = field(repr=False)
    task_queues: set[str]
    """The names that only django.tasks has declared."""
    keys: list[encryption.Key] = field(repr=False)
    """What is derived from the secrets, so that SECRET_KEY itself stays on the driver."""

    @classmethod
    def capture(cls) -> Self:
        """On the driver: take the settings, databases and queues as they are now."""
        stores = [Store.of(queue) for queue in registry.declared.values()]
        module = os.environ.get("DJANGO_SETTINGS_MODULE")
        return cls(
            module,
            _folder_of(module),
            {name: getattr(settings, name, {}) for name in _SETTINGS},
            {alias: _database(alias) for alias in queue_databases()},
            queue_databases()[0],
            {store.queue.name: _shipped(store) for store in stores},
            {queue.name for queue in registry.kinds.values()} - registry.declared.keys(),
            _keys(),
        )

    def store(self, name: str) -> Store:
        """In one of Spark's processes: return the queue as the driver knows it."""
        self.set_up()
        if name not in self.queues:
            return Store.of(name, using=self.alias())
        spec, pickled, model, using = self.queues[name]
        try:
            local = registry.declared.get(name)
            serializer = local.spec.serializer if local else pickle.loads(pickled or b"")
            queue = registry.undeclared(replace(spec, serializer=serializer), given=OPTIONS)
            return Store.at(queue, apps.get_model(model), self.alias(using))
        except (ImportError, LookupError, EOFError) as error:
            raise ConfigurationError(
                f"The queue {name!r} has a serializer or a table of the project's own, so the "
                f"project must be importable on every Spark node: {error}"
            ) from error

    def require_plain(self, name: str) -> str:
        """Refuse a task queue's name, which would mean a JSON queue that no worker serves."""
        if name in self.task_queues:
            raise InvalidArgument(
                f"{name!r} is a queue of django.tasks, which Spark can only read. "
                "To use the name for messages too, declare it with Queue()."
            )
        return name

    def alias(self, database: str | None = None) -> str:
        """In one of Spark's processes: return the alias that reaches one of the driver's."""
        self.set_up()
        config = self.databases.get(database or self.default_database)
        if config is None:
            raise InvalidArgument(f"No queue is kept in the database {database!r}.")
        # Not the project's own alias, which under a test runner would be the real database.
        alias = f"delayqueue_{hashlib.sha256(repr(config).encode()).hexdigest()[:16]}"
        connections.settings.setdefault(alias, config)
        return alias

    def set_up(self) -> None:
        """Set Django up in this process, with the project's settings if they can be imported."""
        if not apps.ready:
            if self.folder and self.folder not in sys.path:
                sys.path.append(self.folder)
            if self.settings_module and _is_importable(self.settings_module):
                os.environ["DJANGO_SETTINGS_MODULE"] = self.settings_module
            else:
                settings.configure(INSTALLED_APPS=["django_delayqueue"])
            django.setup()
        for name, value in {**self.settings, "DEBUG": False}.items():
            setattr(settings, name, value)
        conf.options.cache_clear()
        encryption.use(self.keys)


@contextmanager
def closing_connections() -> Iterator[None]:
    """Close the connections afterwards, since Spark keeps idle processes for later tasks."""
    try:
        yield
    finally:
        connections.close_all()


def queue_databases() -> list[str]:
    """The aliases that hold queues, the usual one first."""
    others = [Store.of(queue).using for queue in registry.kinds.values()]
    return list(dict.fromkeys([database_of(None, app_models.DelayedMessage), *others]))


def _keys() -> list[encryption.Key]:
    try:
        return list(encryption.keyring())
    except ImproperlyConfigured:  # a project needs no SECRET_KEY until something is encrypted
        return []


def _database(alias: str) -> dict[str, Any]:
    """Return a database's settings, for a process that opens one short-lived connection."""
    connection = connections[alias]
    if getattr(connection, "is_in_memory_db", bool)():
        raise ConfigurationError(
            f"The database {alias!r} is in memory, where Spark's processes cannot reach it. "
            'Give it a file as its NAME, or under a test runner as its TEST["NAME"].'
        )
    config = connection.settings_dict
    options = {name: value for name, value in config["OPTIONS"].items() if name != "pool"}
    return {**config, "OPTIONS": options, "AUTOCOMMIT": True}


def _shipped(store: Store) -> ShippedQueue:
    try:
        serializer = cloudpickle.dumps(store.spec.serializer)  # type: ignore[no-untyped-call]
    except (pickle.PicklingError, TypeError):
        serializer = None
    return ShippedQueue(store.spec.without_code(), serializer, store.model._meta.label, store.using)


def _folder_of(module: str | None) -> str | None:
    """The entry of sys.path under which a module was found."""
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if module is None or file is None:
        return None
    path = Path(file).absolute()
    return str(path.parents[module.count(".") + (path.stem == "__init__")])


def _is_importable(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False
