"""From offers to rows. Everything is checked here, before any SQL runs."""

import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

from .. import serializers
from ..core import clock, strict_json, validation
from ..dialects import NewRow
from ..exceptions import InvalidArgument
from ..offers import Offer
from ..queues import Queue
from ..storage import own_columns
from ..storage.store import Store

MAX_HEADERS_BYTES = 16 * 1024

_stamp_lock = threading.Lock()
_last_stamp = 0


def build_rows(store: Store, offers: Iterable[Offer[Any]]) -> list[NewRow]:
    if not isinstance(offers, Iterable):
        raise InvalidArgument(f"A batch is an iterable of Offer, not {type(offers).__name__}.")
    store.require_keys()
    kind, serializer, now = store.kind, store.queue.serializer, clock.now_ms()
    has_own_columns = bool(own_columns.fields_of(store.model))
    key_start = _key_start()
    rows: list[NewRow] = []
    for index, offer in enumerate(offers):
        try:
            if not isinstance(offer, Offer):
                raise InvalidArgument(f"A batch holds Offer objects, not {type(offer).__name__}.")
            key = f"{key_start}{index:08x}" if offer.key is None else validation.key(offer.key)
            due_at = validation.due_ms(offer.at, offer.delay, now)
            row = NewRow(
                kind,
                key,
                *serializers.encode(serializer, offer.payload),
                due_at,
                due_at,
                now,
                validation.priority(offer.priority),
                None if offer.headers is None else _headers(offer.headers),
                None if offer.expires is None else _expiry(offer.expires, now),
                None if offer.reply_to is None else Queue.named(offer.reply_to).name,
                bool(offer.can_update),
                offer.key is None,
            )
            if has_own_columns or offer.fields:
                row = own_columns.add(store, row, offer.fields or {})
        except InvalidArgument as error:
            if index:
                raise type(error)(f"Offer {index} of the batch: {error}") from error.__cause__
            raise
        rows.append(row)
    return rows


def draft_columns(
    store: Store,
    keys: Sequence[str],
    payloads: Sequence[Any],
    due_times: Sequence[int],
    priorities: Sequence[int],
    headers: Sequence[Mapping[str, Any] | None],
    *,
    can_update: bool,
) -> list[NewRow]:
    """The same checks for offers that come by the column, in a third of the time."""
    store.require_keys()
    for due_at in (min(due_times), max(due_times)):
        validation.in_range(due_at, "scheduled_at")
    for priority in set(priorities):
        validation.priority(priority)
    data, is_json = serializers.encode_each(store.queue.serializer, payloads)
    columns: dict[str, Iterable[Any]] = {
        **{name: repeat(value) for name, value in NewRow._field_defaults.items()},
        "pKind": repeat(store.kind),
        "pKey": map(validation.key, keys),
        "payload": data,
        "payloadIsJson": is_json,
        "scheduledAt": due_times,
        "scheduledAtInitially": due_times,
        "createdAt": repeat(clock.now_ms()),
        "priority": priorities,
        "headers": [None if each is None else _headers(each) for each in headers],
        "expiresAt": repeat(None),
        "replyTo": repeat(None),
        "can_update": repeat(can_update),
    }
    return list(map(NewRow._make, zip(*[columns[name] for name in NewRow._fields], strict=False)))


def _key_start() -> str:
    """Keys made from this sort in the order that this process made them, even if time stands."""
    global _last_stamp
    with _stamp_lock:
        stamp = _last_stamp = max(int(time.time() * 1_000_000), _last_stamp + 1)
    return f"{stamp:014x}{os.urandom(7).hex()}"


def _headers(headers: Mapping[str, Any]) -> str | None:
    if not isinstance(headers, Mapping):
        raise InvalidArgument(f"headers must be a dict, not {type(headers).__name__}.")
    # Sorted, because the text may be compared to tell whether an offer is the same.
    ordered = dict(sorted(headers.items(), key=lambda item: str(item[0])))
    if not ordered:
        return None
    text = strict_json.column_text(ordered, "headers dict", MAX_HEADERS_BYTES)
    return strict_json.sorted_text(ordered) if text.count("{") > 1 else text


def _expiry(expires: clock.Duration, now: int) -> int:
    return min(now + validation.duration_ms(expires, "expires", positive=True), clock.LATEST)
