"""A row in a consumer's hands, and the receipt that stands for it."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.core import signing

from .. import serializers
from ..core import clock
from ..dialects import RowRef
from ..envelope import Envelope
from ..exceptions import InvalidPayload
from ..storage.store import Store

if TYPE_CHECKING:
    from .attempts import AttemptResult
    from .handler_context import OwnChange

logger = logging.getLogger("django_delayqueue")

_SALT = "django_delayqueue.receipt"


@dataclass(slots=True, eq=False, init=False, repr=False)
class Lease(RowRef):
    store: Store
    owner: str | None
    due_at: int
    data: bytes | None
    """The payload, or None if it is large and has not been fetched yet."""
    headers: str | None
    scheduled_at: int
    created_at: int
    attempt: int
    lapses: int
    failures: int
    priority: int
    expires_at: int | None
    reply_to: str | None

    payload: Any
    """Decoded by `open`."""
    started_at: int | None
    ending: "AttemptResult | None"
    """What its consumer made of it, for `settling` to store."""
    own_change: "OwnChange | None"
    unsent_progress: str | None
    """Reported inside an exactly-once transaction, for the worker to write from outside it."""

    def __init__(self, store: Store, token: str, owner: str | None, row: Any) -> None:
        """`row` has the dialect's `claimed_columns`."""
        self.store, self.token, self.owner = store, token, owner
        (
            self.id,
            self.key,
            self.due_at,
            self.data,
            self.headers,
            self.scheduled_at,
            self.created_at,
            self.attempt,
            self.lapses,
            self.failures,
            self.priority,
            self.expires_at,
            self.reply_to,
        ) = row
        if self.key is None:
            self.key = store.table.key_of(self.id)
        self.payload = self.started_at = self.ending = self.own_change = self.unsent_progress = None

    def __repr__(self) -> str:
        return f"{self.key!r} of {self.store.queue.name!r}"

    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= clock.now_ms()

    def open(self) -> Envelope[Any] | None:
        """Decode the payload, or raise InvalidPayload. None if the message is no longer held."""
        store, data = self.store, self.data
        if data is None and not store.is_keyed:
            self.payload = store.run(store.rows.filter(pk=self.id, lockUuid=self.token).first)
            return None if self.payload is None else Envelope(self, self.payload)
        if data is None:
            data = store.run(lambda: store.table.read(store.kind, [self], "payload")).get(self.id)
            if data is None:
                return None
        if type(data) is not bytes:  # as in PayloadField
            data = data.encode() if isinstance(data, str) else bytes(data)
        self.payload = serializers.decode(store.queue.serializer, data)
        return Envelope(self, self.payload)

    def receipt(self) -> str:
        return sign_receipt(self.store, self, self.owner)

    @classmethod
    def from_receipt(cls, receipt: str) -> "Lease | None":
        """The claim as its row has it now. A stale receipt gives a claim that holds nothing."""
        try:
            fields = signing.Signer(salt=_SALT).unsign_object(receipt)
        except (signing.BadSignature, UnicodeError):
            logger.warning("Ignored a receipt that was not signed with this project's SECRET_KEY.")
            return None
        kind, label, using, id, key, token, owner = fields
        store = Store.of_kind(kind, apps.get_model(label), using)
        columns = store.dialect.claimer.claimed_columns(stamped=True)
        rows = store.run(lambda: store.table.select(kind, [RowRef(id, key, token)], columns))
        gone = (id, key, 0, None, None, 0, 0, 0, 0, 0, 0, None, None)
        claim = cls(store, token, owner, rows[0] if rows else gone)
        if rows:
            with suppress(InvalidPayload):  # only the signals would have used it
                claim.open()
        return claim


def sign_receipt(store: Store, held: RowRef, owner: str | None) -> str:
    # Signed, because the messages of one batch share a token.
    id = held.id if isinstance(held.id, int) else str(held.id)
    fields = [
        store.kind,
        store.model._meta.label_lower,
        store.using,
        id,
        held.key,
        held.token,
        owner,
    ]
    return signing.Signer(salt=_SALT).sign_object(fields)
