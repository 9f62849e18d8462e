"""Telling a handler's change to its own message from a lost lease.

A handler that offers its own key again, or drops or acks it, voids its own lease. The worker's ack
then finds nothing, just as if another worker had taken over, and yet that run has succeeded.
"""

from __future__ import annotations

import time
from collections.abc import Container, Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

from django.db.models import Model
from django.db.models.signals import pre_delete

from .._compat import commit_callbacks
from ..db.store import Store, locate_instance
from ..exceptions import Interrupted, InvalidArgument
from .lease import Lease

if TYPE_CHECKING:
    from ..models import AbstractDelayedMessage

current: ContextVar[Sequence[Lease]] = ContextVar("delayqueue_running", default=())
"""The leases whose handler is running in this thread or task."""


class OwnChange:
    """Left on a lease whose handler changed its own message while the lease was good."""

    is_put_off = False
    """Whether the result that the handler stored was no success."""

    def __init__(
        self, lease: Lease, *, row: AbstractDelayedMessage | None = None, is_finished: bool = False
    ) -> None:
        self.row = row
        """A copy from before the change, if the queue keeps history."""
        self.is_finished = is_finished
        """Whether the handler stored a result itself, leaving the worker nothing to add."""
        self._lease = lease
        self._committed = False
        lease.own_change = self
        lease.store.connection.on_commit(self)

    def __call__(self) -> None:
        self._committed = True

    def stands(self) -> bool:
        """Whether it has not been rolled back. After a rollback, Django forgets the callback."""
        return self._committed or self in commit_callbacks(self._lease.store.connection)


def before_change(store: Store, keys: Iterable[tuple[str, str]]) -> None:
    """Note it if the running handler is about to replace or delete its own message.

    `keys` are the (kind, key) pairs of all the messages that are about to change.
    """
    leases = current.get()
    if not leases or leases[0].store.location != store.location:
        return
    own, changed = leases[0].store, set(keys)
    touched = [lease for lease in leases if (own.kind, lease.key) in changed]
    if not touched:
        return
    with own.table.transaction():
        locked = own.table.lock(own.kind, touched)
        rows = own.by_id(locked) if own.spec.keep_ms != 0 and own.shape.has_keys else {}
    for lease in touched:
        if lease.id in locked:
            OwnChange(lease, row=rows.get(lease.id))


def watch_deletions(model: type[Model]) -> None:
    """Notice when a handler deletes its own row through the ORM, as a cascade may."""
    pre_delete.connect(before_delete, sender=model)


def before_delete(instance: Model, using: str, **details: object) -> None:
    """Receives `pre_delete`, and passes it on to `before_change`."""
    for own in [lease.store for lease in current.get()[:1]]:
        if isinstance(instance, own.model) and using == own.using:
            store, row = locate_instance(instance, using)
            before_change(own, [(store.kind, row.key)])


def after_finish(leases: Iterable[Lease], *, put_off: Container[Lease] = ()) -> None:
    """Note it if the running handler has stored its own result, as with `ack()`."""
    for lease in set(leases).intersection(current.get()):
        OwnChange(lease, is_finished=True).is_put_off = lease in put_off


def has_left_its_queue(lease: Lease) -> bool:
    """Whether it is an at-most-once message, which has no row while its handler runs."""
    change = lease.own_change
    return lease.store.spec.delivery == "at-most-once" and bool(change and not change.is_finished)


def require_row(leases: Iterable[Lease], call: str) -> None:
    """Refuse a `call` that needs a row, on a message that has left its queue."""
    for lease in leases:
        if has_left_its_queue(lease) and lease in current.get():
            raise InvalidArgument(
                f"Message {lease!r} is at-most-once, so it left its queue as its handler started. "
                f"Instead of {call}(), raise an exception or offer a new message."
            )


def raise_if_interrupted(lease: Lease) -> None:
    # The worker may have seen the handler's own ack before it was noted.
    if lease.interruption is not None and not (lease.interruption == "lost" and lease.own_change):
        raise Interrupted(lease.interruption)
    if lease.time_limit is not None and time.monotonic() >= lease.time_limit:
        raise Interrupted("timeout")


def own_change(lease: Lease) -> OwnChange | None:
    """The handler's change to its own message, unless that was rolled back."""
    change = lease.own_change
    return change if change is not None and change.stands() else None
