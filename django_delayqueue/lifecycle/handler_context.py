"""Telling a handler's change to its own message from a lost lease.

A handler that offers its own key again, or drops or acks it, voids its own lease. The worker's ack
then finds nothing, just as if another worker had taken over, and yet that run has succeeded.
"""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from django.db.models import Model
from django.db.models.signals import pre_delete

from ..exceptions import InvalidArgument
from ..storage.store import Store
from .lease import Lease

current: ContextVar[Sequence[Lease]] = ContextVar("delayqueue_running", default=())
"""The claims whose handler is running in this thread or task."""


class OwnChange:
    """Left on a claim whose handler still held the message when it changed it."""

    def __init__(self, claim: Lease, *, row: Any = None, settled: bool = False) -> None:
        self.row = row
        """A copy from before the change, if the queue keeps history."""
        self.settled = settled
        """Whether the handler stored an ending itself, leaving the worker nothing to add."""
        self._claim = claim
        self._committed = False
        claim.own_change = self
        claim.store.connection.on_commit(self)

    def __call__(self) -> None:
        self._committed = True

    def stands(self) -> bool:
        """False once it is rolled back, when Django forgets its on_commit callback."""
        pending = self._claim.store.connection.run_on_commit
        return self._committed or any(entry[1] is self for entry in pending)


def before_change(store: Store, keys: Iterable[tuple[str, str]]) -> None:
    """Call with the (kind, key) pairs that are about to be replaced or deleted."""
    claims = current.get()
    if not claims or claims[0].store.place != store.place:
        return
    own, changed = claims[0].store, set(keys)
    touched = [claim for claim in claims if (own.kind, claim.key) in changed]
    if not touched:
        return
    with own.table.transaction():
        held = own.table.lock(own.kind, touched)
        rows = own.by_id(held) if own.queue.keep_ms != 0 and own.is_keyed else {}
    for claim in touched:
        if claim.id in held:
            OwnChange(claim, row=rows.get(claim.id))


def watch_deletions(model: type[Model]) -> None:
    """Notice when a handler deletes its own row through the ORM, as a cascade may."""
    pre_delete.connect(_before_delete, sender=model)


def _before_delete(instance: Any, using: str, **details: Any) -> None:
    for own in [claim.store for claim in current.get()[:1]]:
        if isinstance(instance, own.model) and using == own.using:
            key = (instance.pKind, instance.pKey) if own.is_keyed else (own.kind, str(instance.pk))
            before_change(own, [key])


def after_ending(claims: Iterable[Lease]) -> None:
    """Call with the claims whose endings have been stored by a call of the project's."""
    for claim in set(claims).intersection(current.get()):
        OwnChange(claim, settled=True)


def has_left_its_queue(claim: Lease) -> bool:
    """An at-most-once message has no row while its handler runs, so nobody can take it over."""
    change = claim.own_change
    return claim.store.queue.delivery == "at-most-once" and bool(change and not change.settled)


def require_row(claims: Iterable[Lease], call: str) -> None:
    for claim in claims:
        if has_left_its_queue(claim) and claim in current.get():
            raise InvalidArgument(
                f"Message {claim!r} is at-most-once, so it left its queue as its handler started. "
                f"Instead of {call}(), raise an exception or offer a new message."
            )


def not_running(claims: Sequence[Lease]) -> list[Lease]:
    """A handler that ends its own message keeps its place under `concurrency` until it returns."""
    return [claim for claim in claims if claim not in current.get()]


def own_change(claim: Lease) -> OwnChange | None:
    change = claim.own_change
    return change if change is not None and change.stands() else None
