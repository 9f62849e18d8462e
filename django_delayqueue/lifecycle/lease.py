"""A row in a consumer's hands, and the receipt that stands for it."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.core import signing

from ..core import clock
from ..core.kinds import is_task
from ..db import RowRef
from ..db.columns import ClaimedRow
from ..db.store import Store
from ..exceptions import Cause, InvalidPayload
from ..groups import permits
from ..serializers import decode

if TYPE_CHECKING:
    from ..steps.journal import Journal
    from .handler_context import OwnChange

logger = logging.getLogger("django_delayqueue")

_SALT = "django_delayqueue.receipt"


class Lease(RowRef):
    payload: Any = None
    """Decoded by `open`."""
    started_at: int | None = None
    own_change: "OwnChange | None" = None
    unsent_progress: str | None = None
    """Reported inside an exactly-once transaction, for the worker to write from outside it."""
    merged_rows: Sequence[Any] = ()
    """Copies of the at-most-once messages that a debounce merged into this one."""
    journal: "Journal | None" = None
    """Made when its handler first uses a step."""
    interruption: Cause | None = None
    """Set by the worker, for the handler to find."""
    time_limit: float | None = None
    """By `time.monotonic`, when its handler's timeout passes."""
    atomic_depth = 0
    """How many `atomic()` blocks an exactly-once run had opened around its handler."""
    reported_attempt: int | None = None
    """The attempt whose failure has been reported. That may happen before it is stored."""
    may_have_copy = False
    """Whether its worker may have stored a `KeyLease` for it, though its row is still there."""
    is_wanted_back = False
    """Whether its worker is stopping, so that no further step should begin."""

    def __init__(
        self, store: Store, token: str | None, owner: str | None, row: Sequence[Any]
    ) -> None:
        self.store, self.token, self.owner = store, token, owner
        self.row = claimed = tuple.__new__(ClaimedRow, row)
        self.id, self.group, self.workflow = claimed.id, claimed.group, claimed.workflow
        self.key = store.table.key_of(self.id) if claimed.pKey is None else claimed.pKey
        self.attempt: int = claimed.attemptCount

    def __repr__(self) -> str:
        return f"{self.key!r} of {self.store.queue.name!r}"

    @property
    def task_name(self) -> str | None:
        """The path of the task that it calls, once its payload is decoded."""
        return getattr(self.payload, "path", None) if is_task(self.store.kind) else None

    @property
    def lateness_ms(self) -> int:
        """From when it fell due until its handler started."""
        return max((self.started_at or clock.now_ms()) - int(self.row.scheduledAt), 0)

    @property
    def is_put_off(self) -> bool:
        """Whether its handler has left off at a wait, or has rejected or failed it by a call."""
        is_suspended = self.journal is not None and self.journal.suspended is not None
        return is_suspended or (self.own_change is not None and self.own_change.is_put_off)

    def has_expired(self) -> bool:
        return (expires_at := self.row.expiresAt) is not None and expires_at <= clock.now_ms()

    def open(self) -> bool:
        """Decode the payload, or raise InvalidPayload. False if the lease has been lost."""
        store, data = self.store, self.row.payload
        if data is None and not store.shape.has_keys:  # the row itself is the payload
            self.payload = store.run(store.rows.filter(pk=self.id, lockUuid=self.token).first)
            return self.payload is not None
        if data is None:
            data = store.run(lambda: store.table.read(store.kind, [self], "payload")).get(self.id)
            if data is None:
                return False
        if type(data) is not bytes:  # as in PayloadField
            data = data.encode() if isinstance(data, str) else bytes(data)
        self.payload = decode(store.spec.serializer, data)
        return True

    def envelope(self) -> Any:
        """Its payload is None if it was never decoded."""
        return self.store.queue._envelope(self)

    def receipt(self) -> str:
        return sign_receipt(self.store, self, self.owner)

    @classmethod
    def from_receipt(cls, receipt: str) -> "Lease | None":
        """The lease as its row has it now. A stale receipt gives one that no write will honour."""
        try:
            fields = signing.Signer(salt=_SALT).unsign_object(receipt)
        except (signing.BadSignature, UnicodeError):
            logger.warning("Ignored a receipt that was not signed with this project's SECRET_KEY.")
            return None
        kind, label, using, id, key, token, owner = fields
        store = Store.of_kind(kind, apps.get_model(label), using)
        columns = store.dialect.claimer.claimed_columns(stamped=True)
        rows = store.run(lambda: store.table.select(kind, [RowRef(id, key, token)], columns))
        if not rows:
            group = permits.group_of_place(store, token, id)  # which an ack still has to free
            gone = ClaimedRow(id, key, attemptCount=0, failureCount=0, group=group)
            return cls(store, token, owner, gone)
        lease = cls(store, token, owner, rows[0])
        with suppress(InvalidPayload):  # only the signals would have used it
            lease.open()
        return lease


def sign_receipt(store: Store, row: RowRef, owner: str | None) -> str:
    # Signed, because the messages of one batch share a token.
    id = row.id if isinstance(row.id, int) else str(row.id)
    fields = [
        store.kind,
        store.model._meta.label_lower,
        store.using,
        id,
        row.key,
        row.token,
        owner,
    ]
    return signing.Signer(salt=_SALT).sign_object(fields)
