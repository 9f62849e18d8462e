"""Making rows of offers, with the context that middleware gives them.

Everything is checked here, before any SQL runs.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, TypeVar

from ..core import clock, encryption, middleware, registry, strict_json, validation
from ..core.utils import grouped
from ..db import NewRow, own_columns
from ..db.store import Store
from ..exceptions import InvalidArgument
from ..groups import line
from ..offers import Offer, OfferContext
from ..serializers import encode

R = TypeVar("R")

MAX_HEADERS_BYTES = 16 * 1024
MAX_CONTEXT_BYTES = 16 * 1024

_stamp_lock = threading.Lock()
_last_stamp = 0


def build_rows(
    store: Store, offers: Iterable[Offer[Any]], *, encoded: bool = False
) -> list[NewRow]:
    """Check each offer, and make its row.

    With `encoded`, each payload is already what `serializers.encode` would make of it.
    """
    if not isinstance(offers, Iterable):
        raise InvalidArgument(f"A batch is an iterable of Offer, not {type(offers).__name__}.")
    store.require_keys()
    kind, serializer, now = store.kind, store.spec.serializer, clock.now_ms()
    has_own_columns, is_encrypted = bool(store.shape.own_fields), store.spec.encrypted
    new_keys = _new_keys()
    rows: list[NewRow] = []
    for index, offer in enumerate(offers):
        try:
            if not isinstance(offer, Offer):
                raise InvalidArgument(f"A batch holds Offer objects, not {type(offer).__name__}.")
            key = next(new_keys) if offer.key is None else validation.key(offer.key)
            due_at = validation.due_ms(offer.at, offer.delay, now)
            data, is_json = offer.payload if encoded else encode(serializer, offer.payload)
            if is_encrypted:
                data, is_json = encryption.encrypt(data), False
            row = NewRow(
                pKind=kind,
                pKey=key,
                payload=data,
                payloadIsJson=is_json,
                scheduledAt=due_at,
                scheduledAtInitially=due_at,
                createdAt=now,
                priority=validation.priority(offer.priority),
                headers=None if offer.headers is None else headers_text(offer.headers),
                expiresAt=None if offer.expires is None else _expiry(offer.expires, now, due_at),
                replyTo=None if offer.reply_to is None else registry.named(offer.reply_to).name,
                group=None if offer.group is None else validation.group(offer.group),
                groupPosition=line.BY_ID if offer.group is None else line.position(due_at, now),
                can_update=bool(offer.can_update),
                key_is_new=offer.key is None,
            )
            if has_own_columns or offer.fields:
                row = own_columns.add(store, row, offer.fields or {})
        except InvalidArgument as error:
            if index:
                raise type(error)(f"Offer {index} of the batch: {error}") from error.__cause__
            raise
        rows.append(row)
    return rows


def write_in_middleware(
    stores: Iterable[Store], rows: Sequence[NewRow], write: Callable[[Sequence[NewRow]], R]
) -> R:
    """Call `write` with the rows, inside `around_offer` once for each of their queues.

    Rows may come with a context, as children do with their parent's, and middleware adds to that.
    """
    if not middleware.installed():
        return write(rows)
    by_kind, contexts, is_written = grouped(rows, attrgetter("pKind")), {}, False
    try:
        with ExitStack() as stack:
            for store in stores:
                if own := by_kind.pop(store.kind, None):
                    contexts[store.kind] = _enter(stack, store, own)
            result = write([row._replace(context=contexts[row.pKind]) for row in rows])
            is_written = True
    except Exception as error:
        if is_written:
            error.add_note(
                "Middleware raised this after the offer was written. "
                "The offer stands, unless its transaction rolls back."
            )
        raise
    return result


def headers_text(headers: Mapping[str, object]) -> str | None:
    """Check headers, and return the JSON to store, or None if there are none."""
    if not isinstance(headers, Mapping):
        raise InvalidArgument(f"headers must be a dict, not {type(headers).__name__}.")
    # Sorted, because the text may be compared to tell whether an offer is the same.
    ordered = dict(sorted(headers.items(), key=lambda item: str(item[0])))
    if not ordered:
        return None
    text = strict_json.column_text(ordered, "headers dict", MAX_HEADERS_BYTES)
    return strict_json.sorted_text(ordered) if text.count("{") > 1 else text


def require_time_to_run(due_at: int, expires_at: int) -> int:
    """Return `expires_at`, unless a message with these times could never be delivered."""
    if expires_at <= due_at:
        raise InvalidArgument(
            f"The message would expire at {clock.to_datetime(expires_at)}, but is not due until "
            f"{clock.to_datetime(due_at)}, so it would never run. `expires` counts from now: "
            "give one that includes the delay."
        )
    return expires_at


def _expiry(expires: clock.Duration, now: int, due_at: int) -> int:
    expires_at = min(now + validation.duration_ms(expires, "expires", positive=True), clock.LATEST)
    return require_time_to_run(due_at, expires_at)


def _new_keys() -> Iterator[str]:
    """Make up keys that sort in the order of their making. None can be guessed from another."""
    stamp, made = f"{_stamp():014x}", 0
    while True:
        # Random bytes for many keys at once, since a system call for each would slow a batch.
        for random in os.urandom(8 * min(made + 1, 1000)).hex(" ", 8).split():
            yield f"{stamp}{made:06x}{random}"
            made += 1


def _stamp() -> int:
    """The time in microseconds, which rises with each call even if the clock stands still."""
    global _last_stamp
    with _stamp_lock:
        stamp = _last_stamp = max(int(time.time() * 1_000_000), _last_stamp + 1)
    return stamp


def _enter(stack: ExitStack, store: Store, rows: Sequence[NewRow]) -> str | None:
    """Enter `around_offer` for one queue's rows, and return the context as it is stored."""
    context = OfferContext(json.loads(rows[0].context or "{}"))
    context.message_keys = [row.pKey for row in rows]
    stack.enter_context(middleware.around("around_offer", store.queue, context))
    if not (context and store.shape.has_keys):
        return None
    return strict_json.column_text(context, "context from middleware", MAX_CONTEXT_BYTES)
