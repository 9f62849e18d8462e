"""The calls of a consumer that is not a worker: `poll`, and what it does with its envelopes.

A handler may make them too. Each call that changes messages takes envelopes or receipts, one or
many, and counts those whose leases had not been lost.
"""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from django.db.models import Q

from .. import serializers
from ..core import clock, encryption, strict_json, validation
from ..core.clock import Duration
from ..db import NewRow, PerRow
from ..db.base.sql import LONGEST_IDLE_MS
from ..db.store import Store
from ..exceptions import InvalidArgument, InvalidPayload, KeyTaken, ReportedFailure
from ..offers import Offer, Outcome
from ..steps import events
from . import claim, exits, handler_context, keys, prune, trail
from .claim import Claimed, claim_due, look
from .exits import AttemptResult, Removal
from .finish import finish
from .lease import Lease
from .lookup import Wait
from .offer import write_rows
from .rows import build_rows, require_time_to_run

if TYPE_CHECKING:
    from ..envelope import Envelope, Envelopes
    from ..models import AbstractDelayedMessage


T = TypeVar("T")

DEFAULT_LEASE_MS = 5 * 60 * 1000


class PollOptions(TypedDict, total=False):
    """The keywords of `poll` and `poll_many`."""

    wait: Duration | None
    lease: Duration | None
    where: Q | None
    owner: str | None


class Poll(Wait["list[Envelope[Any]]"]):
    """Claims up to `limit` messages, and waits for some if it is asked to."""

    def __init__(
        self,
        store: Store,
        limit: int,
        *,
        wait: Duration | None = 0,
        lease: Duration | None = None,
        where: Q | None = None,
        owner: str | None = None,
    ) -> None:
        super().__init__(store, wait)
        self.limit = validation.count(limit, "limit")
        self.lease_ms = (
            store.spec.lease_ms or DEFAULT_LEASE_MS
            if lease is None
            else validation.duration_ms(lease, "lease", positive=True)
        )
        self.where = None if where is None else store.checked_filter(where)
        self.owner = None if owner is None else validation.owner(owner)

    def look(self) -> list[Envelope[Any]]:
        envelopes: list[Envelope[Any]] = []
        while len(envelopes) < self.limit:
            claimed = self.store.run(partial(self._claim, self.limit - len(envelopes)))
            opened = [envelope for lease in claimed.leases if (envelope := _open(lease))]
            envelopes += opened
            if not claimed.leases and exits.EXPIRED in claimed.discarded.values():
                # With no worker to clear them, there may be too many to claim one by one.
                self.store.run(partial(prune.expire_chunk, self.store.rows))
            # Claim again only if some of those claimed could not be delivered.
            suspect = claimed.met_suspect and opened
            has_more = claimed.discarded or (claimed.has_changed and not claimed.leases)
            if suspect or not (has_more or len(opened) < len(claimed.leases)):
                break
        return envelopes

    def _claim(self, limit: int) -> Claimed:
        (store, fronts), now = look(self.store), clock.now_ms()
        self.next_due = min((front.due_at for front in fronts if front.due_at > now), default=None)
        return claim_due(
            store, fronts, limit, lease_ms=self.lease_ms, owner=self.owner, where=self.where
        )


def claim_key(
    store: Store, key: str, *, owner: str | None, lease: Duration | None
) -> list[Envelope[Any]]:
    """Claim a chosen message, if it is due. Returns a list of one envelope, or of none."""
    where = Q(pKey=validation.key(key))
    return Poll(store.require_keys(), 1, where=where, owner=owner, lease=lease).run()


def first(envelopes: list[T]) -> T | None:
    return envelopes[0] if envelopes else None


def _open(lease: Lease) -> Envelope[Any] | None:
    """Make an envelope. A message that cannot be decoded gets its result instead."""
    try:
        lease.started_at = clock.now_ms()
        return lease.envelope() if lease.open() else None
    except InvalidPayload as error:
        result = exits.unreadable(lease, error)
    end([lease], lambda _: result)
    return None


# Finishing them


def ack(envelopes: Envelopes, result: object) -> int:
    succeeded = exits.returned(result)
    return end(leases_of(envelopes), lambda _: succeeded)


def reject(envelopes: Envelopes, delay: Duration, at: datetime | None) -> int:
    due_at = validation.due_ms(at, None if at is not None and delay == 0 else delay, clock.now_ms())
    handler_context.require_row(leases := leases_of(envelopes), "reject")
    return end(leases, lambda _: exits.Snoozed(due_at))


def fail(envelopes: Envelopes, error: BaseException | str) -> int:
    if not isinstance(error, BaseException | str):
        raise InvalidArgument(
            f"error must be an exception or a string, not {type(error).__name__}."
        )
    exception = ReportedFailure(error) if isinstance(error, str) else error
    handler_context.require_row(leases := leases_of(envelopes), "fail")
    return end(leases, lambda lease: exits.raised(lease, exception))


def end(leases: Iterable[Lease], result_of: Callable[[Lease], AttemptResult]) -> int:
    """Store a result for each lease, and return how many were stored."""
    count = 0
    for store, group in by_store(leases).items():
        stored = store.run(partial(finish, store, {lease: result_of(lease) for lease in group}))
        put_off = {lease for lease in stored if not isinstance(stored[lease], exits.Succeeded)}
        handler_context.after_finish(stored, put_off=put_off)
        count += len(stored)
    return count


def extend(envelopes: Envelopes, lease: Duration) -> int:
    until, count = clock.after(validation.duration_ms(lease, "lease", positive=True)), 0
    for store, leases in by_store(leases_of(envelopes)).items():
        count += len(store.run(partial(claim.extend, store, leases, until)))
        count += sum(map(handler_context.has_left_its_queue, leases))
    return count


def report_progress(envelope: Envelope[Any], done: float, total: float | None) -> bool:
    """Store how far a run has come, and return whether its lease is still good."""
    leases = leases_of(envelope)
    for name, value in (("done", done), ("total", 0 if total is None else total)):
        if type(value) not in (int, float) or not 0 <= value < 2**63:
            raise InvalidArgument(
                f"{name} must be a number, zero or more, not {reprlib.repr(value)}."
            )
    progress = json.dumps({"done": done, "total": total})
    return any(lease.store.run(partial(_report, lease, progress)) for lease in leases)


def _report(lease: Lease, progress: str) -> bool:
    store = lease.store.require_keys()
    if handler_context.has_left_its_queue(lease):
        return True
    in_handler = store.spec.delivery == "exactly-once" and lease in handler_context.current.get()
    if in_handler and not store.table.server.single_writer:
        # In the handler's transaction nobody would see it, and its row lock would block producers.
        lease.unsent_progress = progress
        return bool(claim.still_leased(store, [lease]))
    return bool(store.table.update(store.kind, [lease], {"progress": progress}))


def send_progress(lease: Lease) -> None:
    """Write the progress that an exactly-once handler has left on its lease."""
    store, progress = lease.store, lease.unsent_progress
    written = store.table.update(store.kind, [lease], {"progress": progress}, wait=False)
    if written and lease.unsent_progress is progress:
        lease.unsent_progress = None


def leases_of(envelopes: Envelopes) -> list[Lease]:
    """The distinct leases that envelopes or receipts stand for."""
    is_one = isinstance(envelopes, str) or not isinstance(envelopes, Iterable)
    given: list[Any] = [envelopes] if is_one else list(envelopes)  # type: ignore[arg-type]
    for each in given:
        if not (isinstance(each, str) or hasattr(each, "_lease")):
            raise InvalidArgument(f"Expected an envelope or a receipt, not {type(each).__name__}.")
    leases = [Lease.from_receipt(each) if isinstance(each, str) else each._lease for each in given]
    found = {(lease.token, lease.id): lease for lease in leases if lease}
    # A handler's own receipt stands for the lease that the worker is about to ack.
    own = {(lease.token, lease.id): lease for lease in handler_context.current.get()}
    return [own.get(identity, lease) for identity, lease in found.items()]


def by_store(leases: Iterable[Lease]) -> dict[Store, list[Lease]]:
    """Divide leases by queue, in the order in which their rows have to be locked."""
    # Undeclared queues are made anew for each call, so they are told apart by kind.
    stores: dict[tuple[object, ...], Store] = {}
    groups: dict[Store, list[Lease]] = {}
    for lease in leases:
        store = stores.setdefault((lease.store.kind, *lease.store.location), lease.store)
        groups.setdefault(store, []).append(lease)
    return dict(sorted(groups.items(), key=lambda group: group[0].kind))


# Passing them on to another queue


def move(envelopes: Envelopes, target: Store, changes: Mapping[str, Any]) -> int:
    """Move messages to another queue, all or none.

    `changes` are keywords of `Offer`. What they leave out is carried over.
    """
    sources = by_store(leases := leases_of(envelopes))
    for source in sources:
        if source.require_keys().using != target.using:
            raise InvalidArgument(
                f"{source.queue} and {target.queue} are in different databases, "
                "so a move could not be atomic."
            )
    handler_context.require_row(leases, "move")

    def move_all() -> list[Lease]:
        # With a savepoint, so that a refusal leaves the caller's transaction usable.
        # The project's serializers run in it, so a short lease is no limit for it.
        with target.table.transaction(savepoint=True, idle_ms=LONGEST_IDLE_MS):
            return [lease for each in sources.items() for lease in _move(*each, target, changes)]

    moved = target.run(move_all)
    handler_context.after_finish(moved)
    return len(moved)


def _move(
    source: Store, leases: list[Lease], target: Store, changes: Mapping[str, Any]
) -> list[Lease]:
    rows = source.by_id(source.table.lock(source.kind, leases))
    kept = events.set_aside(source, rows.values())  # type: ignore[arg-type]
    # First, or a row would clash with itself in the unique columns of a table of the project's.
    moved = list(finish(source, dict.fromkeys(leases, Removal.MOVED)))
    new_rows = [_new_row(source, rows[lease.id], target, changes) for lease in moved]
    for new, outcome in zip(new_rows, write_rows(target, new_rows), strict=True):
        if outcome is not Outcome.CREATED:
            raise KeyTaken(f"{target.queue} already has a message with the key {new.pKey!r}.")
    arrived, trails = keys.find(target, [new.pKey for new in new_rows]), PerRow()
    names = {"source": source.queue.name, "to": target.queue.name}
    for lease, new in zip(moved, new_rows, strict=True):
        extended = trail.extended(rows[lease.id].trail, "moved", owner=lease.owner, **names)
        if encryption.is_encrypted(new.payload):
            extended = trail.with_texts(extended, encryption.encrypt)
        trails[arrived[new.pKey].id] = json.dumps(extended)
        if lease.id in kept:
            events.hand_over(target, new.pKey, kept[lease.id])
    target.table.update(target.kind, list(arrived.values()), {"trail": trails})
    return moved


def _new_row(
    source: Store, row: AbstractDelayedMessage, target: Store, changes: Mapping[str, Any]
) -> NewRow:
    """The row that a moved message gets in its new queue."""
    reader, writer = source.spec.serializer, target.spec.serializer
    # Between serializers of one name, the target reads the bytes as its consumers will.
    same_format = reader.name == writer.name
    payload = serializers.decode(writer if same_format else reader, row.payload)
    if same_format:  # a typed serializer would drop the fields that it does not know
        payload = row.payload, row.payloadIsJson
    ours = {field.attname for field in source.shape.own_fields}
    shared = [field.attname for field in target.shape.own_fields if field.attname in ours]
    given = changes.get("fields") or {}
    kept = {name: getattr(row, name) for name in shared if name.removesuffix("_id") not in given}
    carried = {
        "key": row.pKey,
        "priority": row.priority,
        "headers": row.headers,
        "reply_to": row.replyTo,
        "group": row.group,
    }
    offer = Offer(
        payload, **{**carried, **changes, "fields": {**kept, **given}, "can_update": False}
    )
    (new,) = build_rows(target, [offer], encoded=same_format)
    if encryption.is_encrypted(row.payload):  # it stays so, even in a plain queue
        new = new._replace(payload=encryption.encrypt(new.payload), payloadIsJson=False)
    if row.expiresAt is not None and "expires" not in changes:
        new = new._replace(
            expiresAt=require_time_to_run(new.scheduledAt, clock.to_ms(row.expiresAt))
        )
    context = strict_json.sorted_text(row.context) if row.context else None
    return new._replace(
        context=context, campaign=row.campaign, createdAt=clock.to_ms(row.createdAt)
    )
