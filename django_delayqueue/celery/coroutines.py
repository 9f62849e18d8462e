"""A coroutine's task joins the transaction that its ORM calls are in.

Django runs those calls on another thread. That has a transaction open if the coroutine was called
from one, as in an async test, or in an async view behind middleware that uses `atomic()`.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextvars import copy_context
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakSet

from django.core.exceptions import SynchronousOnlyOperation
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from .._compat import orm_thread
from ..db import in_transaction

R = TypeVar("R")

# That thread may be waiting for the event loop, which is blocked for this many seconds at most.
PATIENCE = 5.0

_by_thread: WeakKeyDictionary[threading.Thread, WeakSet[BaseDatabaseWrapper]] = WeakKeyDictionary()


@receiver(connection_created)
def _remember(connection: BaseDatabaseWrapper, **details: object) -> None:
    _by_thread.setdefault(threading.current_thread(), WeakSet()).add(connection)


def is_in_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


def callers_connections() -> list[BaseDatabaseWrapper]:
    """Those that the caller's ORM calls use. A coroutine may look at them, but not use them."""
    if not is_in_event_loop():
        return list(connections.all(initialized_only=True))
    thread = orm_thread()[1]
    return list(_by_thread.get(thread, ())) if thread else []


def in_callers_transaction(using: str, work: Callable[[], R]) -> R:
    """Do the work here, unless this is a coroutine whose ORM calls are in a transaction."""
    seen = callers_connections() if is_in_event_loop() else ()
    if not any(each.alias == using and in_transaction(each) for each in seen):
        return work()
    outcome = orm_thread()[0].submit(copy_context().run, work)
    if wait([outcome], PATIENCE).not_done and outcome.cancel():
        raise SynchronousOnlyOperation(
            "This call to Celery belongs in a transaction whose thread is busy. "
            "Await it with sync_to_async()."
        )
    return outcome.result()
