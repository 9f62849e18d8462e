"""Fitting the worker to its process and its platform, and to gevent."""

import gc
import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from textwrap import indent

from django.db import DEFAULT_DB_ALIAS, Error, connections

from ... import db
from ...core import middleware, registry
from ...db.store import Store
from ...exceptions import ConfigurationError
from ..log import logger
from . import process_tree, subprocesses

IS_WINDOWS = sys.platform == "win32"

_NO_ASYNC = (
    "gevent has patched threading, so an event loop would share its thread with the worker's "
    "queries, which Django forbids."
)


def stores_named(names: Sequence[str]) -> list[Store]:
    """Return a store for each kind of these queues that has a handler or a schedule."""
    return [Store.of(queue) for queue in registry.served() if queue.name in names]


def tell_middleware() -> None:
    """Tell the middleware that this process will run no more handlers."""
    for each in middleware.installed():
        try:
            each.worker_stopped()
        except Exception:
            logger.exception("%s.worker_stopped raised.", type(each).__name__)


def cores() -> int:
    """Return how many cores this process may use."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def own_process(mark: str) -> None:
    """Set up a process that is the worker's alone, as it is not under `call_command`."""
    subprocesses.take_charge(mark)
    # Under gevent, a wait for SQLite's lock would also stop the greenlet that has to release it.
    if not _is_under_gevent():
        apply_worker_options()
    # What is loaded by now stays, and every full garbage collection would walk through it all.
    gc.freeze()


def apply_worker_options() -> None:
    """Give all later connections the options that let SQLite's writers take turns."""
    for connection in connections.all():
        # All threads' connections to a database share this dictionary.
        settings = connection.settings_dict
        settings["OPTIONS"] = db.server(connection).worker_options() | settings["OPTIONS"]


def report_missing_settings(queue_aliases: Collection[str]) -> None:
    """Advise the same options for the site, whose connections only its settings can change."""
    lines = []
    # Handlers write to the default database, wherever their queues are.
    for alias in sorted({DEFAULT_DB_ALIAS, *queue_aliases}):
        with suppress(Error):  # advice is no reason not to start
            lines += db.server(connections[alias]).missing_settings()
    if lines:
        logger.warning(
            "The site's requests can fail while this worker writes to SQLite. To make them wait "
            "their turn, add this to the end of your settings:\n\n%s\n",
            indent("\n".join(lines), "    "),
        )


def report_platform() -> None:
    """Warn of what the worker cannot do on this system."""
    if IS_WINDOWS:
        logger.warning("On Windows the worker is for development only.")
    if not process_tree.is_readable():
        logger.warning(
            "Processes cannot be listed here, so the subprocesses of a handler that "
            "times out will be left running."
        )


def database_in_memory(names: Sequence[str]) -> str | None:
    """Return the alias of any database in memory that holds one of these queues."""
    for alias in {store.using for store in stores_named(names)}:
        if getattr(connections[alias], "is_in_memory_db", bool)():
            return alias
    return None


def fit_to_gevent(names: Sequence[str]) -> None:
    """Refuse async handlers, or set them aside where their queue has plain ones too.

    Every queue of django.tasks has both, whether or not the project has an async task.
    """
    if not _is_under_gevent():
        return
    served = [queue for queue in registry.served() if queue.name in names]
    awaited = [queue for queue in served if any(each.is_async for each in queue.handlers)]
    plain = {queue.name for queue in served if queue not in awaited}
    for queue in awaited:
        if queue.name not in plain:
            raise ConfigurationError(
                f"The queue {queue.name!r} has an async handler. {_NO_ASYNC} Leave the queue out "
                "with --queues, and serve it from a worker without gevent."
            )
        logger.warning("Async tasks in %r are left for other workers. %s", queue.name, _NO_ASYNC)
        queue.handlers.clear()


def _is_under_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and monkey.is_module_patched("threading")
