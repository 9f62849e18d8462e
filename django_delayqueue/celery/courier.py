"""Threads that use the database for callers who cannot, and what keeps forks safe from them.

Django gives each thread its own connection. So work that is done here is outside the caller's
transaction, is allowed while the caller runs an event loop, and is safe from Celery's Django
fixup, which closes a task's connections.
"""

import atexit
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from django.db import connections

from .. import db
from .._compat import forget_connection_pools
from ..worker.connections import ThreadConnections
from ..worker.deadlines import Deadlines
from ..worker.log import ErrorBackoff

R = TypeVar("R")

IDLE_SECONDS = 2.0
"""When its connections close. PostgreSQL waits five seconds for that to drop a test database."""
LEASE_MS = 30_000
FORK_PATIENCE = 60.0

# Each has a courier of its own, so that a wait for a lock holds up nothing else.
TASKS = "tasks"
"""Sends tasks and marks their starts. On SQLite, it waits for the site's transactions."""
MAIL = "mail"
"""Carries commands, replies and events."""
CHANGES = "changes"
"""Revokes, purges and counts. It waits for the rows that the site's transactions have locked."""


class Chore:
    """Work that the courier repeats. It returns the seconds until its next run, or None to rest."""

    def __init__(self, activity: str, work: Callable[[], float | None], on: str = TASKS) -> None:
        self.due_at, self._on = math.inf, on
        self._work, self._errors = work, ErrorBackoff(activity)

    def run_within(self, seconds: float) -> None:
        if (due_at := max(time.monotonic() + seconds, self._errors.retry_at)) < self.due_at:
            self.due_at = due_at
            courier(self._on).add(self)

    def run(self) -> None:
        self.due_at = math.inf
        try:
            pause = self._work()
            self._errors.ended()
        except Exception as error:
            pause = self._errors.failed(error)
        if pause is not None:
            self.run_within(pause)


class Courier:
    connections: ThreadConnections

    def __init__(self, name: str) -> None:
        self._chores: set[Chore] = set()
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"delayqueue-{name}", daemon=True)
        self._thread.start()

    def add(self, chore: Chore) -> None:
        if threading.current_thread() is self._thread:
            self._chores.add(chore)
        else:
            self._calls.put(partial(self._chores.add, chore))

    def submit(self, work: Callable[[], R]) -> Future[R]:
        future = Future[R]()

        def call() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        if threading.current_thread() is self._thread:
            call()
        else:
            self._calls.put(call)
        return future

    def call(self, work: Callable[[], R]) -> R:
        return self.submit(work).result()

    def _run(self) -> None:
        deadlines = Deadlines(list(connections), LEASE_MS, lambda stuck: None)
        deadlines.start()
        own = self.connections = ThreadConnections(deadlines)
        while True:
            self._chores -= {chore for chore in self._chores if chore.due_at == math.inf}
            pauses = [max(chore.due_at - time.monotonic(), 0) for chore in self._chores]
            call = None
            with suppress(queue.Empty):
                call = self._calls.get(timeout=min(pauses, default=IDLE_SECONDS))
            with own.in_use:
                if call is not None:
                    call()
                elif not self._chores:
                    own.close()
                for chore in [each for each in self._chores if each.due_at <= time.monotonic()]:
                    chore.run()
                own.after_queries()


_couriers: dict[str, Courier] = {}
_starting = threading.Lock()

postponed: set[Future[Any]] = set()
"""The writes to SQLite that wait for their senders to let go of its lock."""


def courier(name: str = TASKS) -> Courier:
    """This process's own of that name, which starts at its first use."""
    if name not in _couriers:
        with _starting:
            _couriers[name] = _couriers.get(name) or Courier(name)
    return _couriers[name]


@atexit.register
def _finish_calls() -> None:
    """Wait for whatever has been submitted."""
    for each in list(_couriers.values()):
        each.call(lambda: None)


# Celery forks whenever it replaces a child, while our threads have connections open.

_held = ExitStack()
_inherited: list[object] = []


def _before_fork() -> None:
    """Close the threads' SQLite connections, or the child would wait for their locks for ever."""
    ThreadConnections.instances_lock.acquire()
    for thread in list(ThreadConnections.instances):
        files = [each for each in thread.all if db.server(each).single_writer]
        if files and thread.in_use.acquire(timeout=FORK_PATIENCE):
            _held.callback(thread.in_use.release)
            for each in files:
                each.inc_thread_sharing()
                each.close()
                each.dec_thread_sharing()


def _after_fork() -> None:
    _held.close()
    ThreadConnections.instances_lock.release()


def _in_child() -> None:
    """Keep the parent's connections unused and unclosed, since to close one ends its session."""
    global _starting
    if threads := list(ThreadConnections.instances):
        _inherited.extend([threads, *map(forget_connection_pools, connections.all())])
    ThreadConnections.instances.clear()
    postponed.clear()
    _couriers.clear()
    _starting = threading.Lock()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
