"""Fitting the worker to its process and its platform, and to gevent."""

import gc
import os
import sys
from collections.abc import Sequence

from django.db import connections

from ...core import middleware, registry
from ...db.store import Store
from ...exceptions import ConfigurationError
from ..connections import apply_worker_options
from ..log import logger
from . import process_tree, subprocesses

IS_WINDOWS = sys.platform == "win32"

_NO_ASYNC = (
    "gevent has patched threading, so an event loop would share its thread with the worker's "
    "queries, which Django forbids."
)


def stores_named(names: Sequence[str]) -> list[Store]:
    return [Store.of(queue) for queue in registry.served() if queue.name in names]


def tell_middleware() -> None:
    """Tell it that this process will run no more handlers."""
    for each in middleware.installed():
        try:
            each.worker_stopped()
        except Exception:
            logger.exception("%s.worker_stopped raised.", type(each).__name__)


def cores() -> int:
    """How many this process may use."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def own_process(mark: str) -> None:
    """For a worker that has a process to itself, and is no guest in another program's."""
    subprocesses.take_charge(mark)
    # Under gevent, a wait for SQLite's lock would also stop the greenlet that has to release it.
    if not _is_under_gevent():
        apply_worker_options()
    # What is loaded by now stays, and every full garbage collection would walk through it all.
    gc.freeze()


def report_platform() -> None:
    if IS_WINDOWS:
        logger.warning("On Windows the worker is for development only.")
    if not process_tree.is_readable():
        logger.warning(
            "Processes cannot be listed here, so the subprocesses of a handler that "
            "times out will be left running."
        )


def database_in_memory(names: Sequence[str]) -> str | None:
    """Return the alias of one that holds any of these queues. No other process can reach it."""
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
