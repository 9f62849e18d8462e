"""Passing a held message on to another queue."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from django.db import transaction

from .. import serializers
from ..core import clock
from ..dialects import NewRow
from ..exceptions import InvalidArgument, KeyTaken
from ..offers import Offer, Outcome
from ..storage import own_columns
from ..storage.store import Store
from . import handler_context, limits, trail
from .lease import Lease
from .offer import write_rows
from .rows import build_rows


def move(claims: Sequence[Lease], target: Store, changes: Mapping[str, Any]) -> int:
    """`changes` are keywords of `Offer`. What they leave out is carried over."""
    for claim in claims:
        claim.store.require_keys()
        if claim.store.using != target.using:
            raise InvalidArgument(
                f"{claim.store.queue} and {target.queue} are in different databases, "
                "so a move could not be atomic."
            )
    handler_context.require_row(claims, "move")
    moved = target.run(partial(_move_all, claims, target, changes))
    handler_context.after_ending(moved)
    return len(moved)


def _move_all(claims: Sequence[Lease], target: Store, changes: Mapping[str, Any]) -> list[Lease]:
    # With a savepoint, so that a refusal leaves the caller's transaction usable.
    with transaction.atomic(target.using), target.table.transaction():
        in_lock_order = sorted(claims, key=lambda claim: (claim.store.kind, claim.key))
        return [claim for claim in in_lock_order if _move(claim, target, changes)]


def _move(claim: Lease, target: Store, changes: Mapping[str, Any]) -> bool:
    source = claim.store
    limits.hand_back(source, handler_context.not_running([claim]))
    if not source.table.lock(source.kind, [claim]):
        return False
    row = source.rows.get(pk=claim.id)
    new = _new_row(source, row, target, changes)
    source.table.delete(source.kind, [claim])  # first, or it would clash in its own unique columns
    if write_rows(target, [new]) != [Outcome.CREATED]:
        raise KeyTaken(f"{target.queue} already has a message with the key {new.pKey!r}.")
    target.rows.filter(pKey=new.pKey).update(
        trail=trail.extended(
            row.trail, "moved", owner=claim.owner, source=source.queue.name, to=target.queue.name
        )
    )
    return True


def _new_row(source: Store, row: Any, target: Store, changes: Mapping[str, Any]) -> NewRow:
    reader, writer = source.queue.serializer, target.queue.serializer
    # Between serializers of one name, the target reads the bytes as its consumers will.
    same_format = reader.name == writer.name
    payload = serializers.decode(writer if same_format else reader, row.payload)
    ours = {field.attname for field in own_columns.fields_of(source.model)}
    shared = [
        field.attname for field in own_columns.fields_of(target.model) if field.attname in ours
    ]
    given = changes.get("fields") or {}
    kept = {name: getattr(row, name) for name in shared if name.removesuffix("_id") not in given}
    carried = {
        "key": row.pKey,
        "priority": row.priority,
        "headers": row.headers,
        "reply_to": row.replyTo,
    }
    offer = Offer(
        payload, **{**carried, **changes, "fields": {**kept, **given}, "can_update": False}
    )
    (new,) = build_rows(target, [offer])
    if same_format:  # a typed serializer would drop the fields that it does not know
        new = new._replace(payload=row.payload, payloadIsJson=row.payloadIsJson)
    if row.expiresAt is not None and "expires" not in changes:
        new = new._replace(expiresAt=clock.to_ms(row.expiresAt))
    return new._replace(createdAt=clock.to_ms(row.createdAt))
