"""Calling a handler that may turn out to have steps."""

from collections.abc import Callable
from typing import Any

from ..exceptions import Interrupted
from ..lifecycle.lease import Lease
from . import children as children  # or their first calls would import these on the event loop
from . import sleeps as sleeps
from .calls import when_unlocked
from .journal import Suspension
from .side_by_side import current_task, lineage, trace_lineage


def call(lease: Lease, function: Callable[[Any], Any], argument: object) -> Any:
    """Return the handler's value, or None if it has come to a wait."""
    try:
        try:
            value = function(argument)
        except* Suspension:
            value = None
    except (Exception, Interrupted):
        # It may have gone on from a failure inside an atomic() that this error has rolled back.
        if lease.journal is not None and lease.store.spec.delivery != "exactly-once":
            lease.journal.store_failures()
        raise
    if lease.journal is not None:
        lease.journal.failures.go_on(from_all=True)
        lease.journal.store_failures()
    return value


async def acall(lease: Lease, function: Callable[[Any], Any], argument: object) -> Any:
    """Await an async handler as `call` calls a plain one, and keep track of its tasks."""
    trace_lineage()
    token = lineage.set((current_task(),))
    try:
        value = await function(argument)
    except* Suspension:  # a TaskGroup raises it in a group
        value = None
    finally:
        lineage.reset(token)
        if lease.journal is not None:
            lease.journal.failures.close()
            for task in lease.journal.tasks.parked:
                task.cancel()
    if (journal := lease.journal) is not None:
        journal.failures.go_on(from_all=True)
        if journal.failures.unstored():
            await when_unlocked(journal.store_failures)
    return value
