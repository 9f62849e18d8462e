"""A claimed message in a consumer's hands, and the receipt that stands for it.

A claim stamps a row with a token and moves its due time into the future. Until that time the row
is the consumer's: that is its lease. Every write by the consumer names the token, so one that comes
after the lease was lost changes nothing. The project's code sees a `Lease` as an `Envelope`.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.core import signing

from ..core import clock, encryption
from ..core.kinds import is_celery, is_task
from ..db import RowRef
from ..db.columns import ClaimedRow
from ..db.store import Store
from ..exceptions import Cause, InvalidPayload
from ..groups import permits
from ..serializers import decode
from .payloads import LargePayloads

if TYPE_CHECKING:
    from ..envelope import Envelope
    from ..models import AbstractDelayedMessage
    from ..steps.journal import Journal
    from .handler_context import OwnChange

logger = logging.getLogger("django_delayqueue")

_SALT = "django_delayqueue.receipt"


class Lease(RowRef):
    """One claimed row, and all that is learned about its run until the result is stored."""

    # What the claim gave. `RowRef` adds the id, the key, the token, the group and the workflow.
    store: Store
    owner: str | None
    row: ClaimedRow
    """The columns as the claim read them."""
    attempt: int
    """The number of this attempt, from 1."""

    # The rest default on the class, so that a plain message pays nothing for them.

    large_payloads: LargePayloads | None = None
    """Where its payload comes from, if that was too large for the claim."""

    # Set if it shares a place under a limit with the rest of a lane. See `worker/lanes.py`.
    leader: Lease | None = None
    """The first of its lane, after which the place is named."""
    has_place = True
    """Whether its exit frees the place: not before its turn, nor once it has passed it on."""

    counts_until: int | None = None
    """Set by the claim, if its start counts against its group's `rate`."""

    # Set as the run starts.
    payload: Any = None
    """Decoded by `open`."""
    has_read_secrets = False
    """Whether its payload was encrypted, or something else that its handler has been given."""
    started_at: int | None = None
    time_limit: float | None = None
    """When the handler's timeout passes, by `time.monotonic`."""
    atomic_depth = 0
    """How many `atomic()` blocks an exactly-once run has opened around its handler."""
    merged_rows: Sequence[AbstractDelayedMessage] = ()
    """Copies of the at-most-once messages that a debounce has merged into this one."""

    # Set by what the handler does.
    journal: Journal | None = None
    """The records of its steps, from when it first uses one."""
    own_change: OwnChange | None = None
    """Set if it acks, drops or replaces its own message, which voids the lease but is no loss."""
    unsent_progress: str | None = None
    """Progress reported inside an exactly-once transaction, for the worker to write outside it."""
    pause: tuple[str | None, int] | None = None
    """The group that its `Retry` pauses, or None for the queue, and until when."""
    has_row = True
    """False once its own run has committed the row's exit, as exactly-once and at-most-once do."""

    # Set by the worker, from its other threads.
    interruption: Cause | None = None
    """Why the handler should stop, for `raise_if_interrupted` to find."""
    is_wanted_back = False
    """Whether the worker is stopping, so that no further step should begin."""
    is_marked = False
    """Whether `progress` may say that it has started, which Celery's worker stores beforehand."""
    may_have_copy = False
    """Whether its worker may have stored a `KeyLease`, which has to go when the run ends."""

    reported_attempt: int | None = None
    """The attempt whose failure has been logged, so that it is not logged again when stored."""

    def __init__(
        self, store: Store, token: str | None, owner: str | None, row: Sequence[Any]
    ) -> None:
        self.store, self.token, self.owner = store, token, owner
        self.row = claimed = tuple.__new__(ClaimedRow, row)  # quicker than `_make`
        self.id, self.group, self.workflow = claimed.id, claimed.group, claimed.workflow
        self.key = store.table.key_of(self.id) if claimed.pKey is None else claimed.pKey
        self.attempt = claimed.attemptCount

    def __repr__(self) -> str:
        return f"{self.key!r} of {self.store.queue.name!r}"

    @property
    def task_name(self) -> str | None:
        """The path of the task that it calls, once its payload is decoded."""
        if is_celery(self.store.kind) and isinstance(self.payload, dict):
            name: str | None = self.payload.get("headers", {}).get("task")
            return name
        return getattr(self.payload, "path", None) if is_task(self.store.kind) else None

    @property
    def lateness_ms(self) -> int:
        """The time from when it fell due until its handler started."""
        return max((self.started_at or clock.now_ms()) - int(self.row.scheduledAt), 0)

    @property
    def is_put_off(self) -> bool:
        """Whether its handler has left off at a wait, or has rejected or failed it by a call."""
        is_suspended = self.journal is not None and self.journal.suspended is not None
        return is_suspended or (self.own_change is not None and self.own_change.is_put_off)

    @property
    def is_secret(self) -> bool:
        """Whether its results, records and errors are encrypted, whichever process stores them."""
        is_known = self.store.spec.encrypted or self.has_read_secrets
        return is_known or encryption.is_encrypted(self.row.payload)

    def stored(self, text: str | None) -> str | None:
        """What to store for a result, a record or an error of this run."""
        return encryption.encrypt(text) if text is not None and self.is_secret else text

    def has_expired(self) -> bool:
        """Whether the message's `expires` has passed. That is not the end of the lease."""
        return (expires_at := self.row.expiresAt) is not None and expires_at <= clock.now_ms()

    @property
    def has_payload(self) -> bool:
        """Whether `open` needs no query."""
        large = self.large_payloads
        return self.row.payload is not None or (large is not None and self.id in large.ready)

    def open(self) -> bool:
        """Fill in `payload`, or raise InvalidPayload. Returns False if the lease has been lost."""
        store, data = self.store, self.row.payload
        if data is None and not store.shape.has_keys:  # a `Queued` row is its own payload
            self.payload = store.run(store.rows.filter(pk=self.id, lockUuid=self.token).first)
            return self.payload is not None
        if data is None:  # it was too large to come with the claim
            data = (self.large_payloads or LargePayloads(store, [self])).take(self)
            if data is None:
                return False
        if type(data) is not bytes:  # a driver may give a memoryview, or text that SQL has stored
            data = data.encode() if isinstance(data, str) else bytes(data)
        if data.startswith(encryption.MARK_BYTES):
            self.has_read_secrets = True
        self.payload = decode(store.spec.serializer, data)
        return True

    def envelope(self) -> Envelope[Any]:
        """Wrap it for the project's code. The payload is None unless `open` has been called."""
        return self.store.queue._envelope(self)

    def receipt(self) -> str:
        """Text that stands for this lease in another request or process."""
        return sign_receipt(self.store, self, self.owner)

    @classmethod
    def from_receipt(cls, receipt: str) -> Lease | None:
        """Rebuild a lease from its receipt and its row. Returns None if the signature is wrong.

        The receipt of a lost lease still gives a `Lease`, whose writes will all miss.
        """
        try:
            fields = signing.Signer(salt=_SALT).unsign_object(receipt)
        except (signing.BadSignature, UnicodeError):
            logger.warning("Ignored a receipt that was not signed with this project's SECRET_KEY.")
            return None
        kind, label, using, id, key, token, owner = fields
        store = Store.of_kind(kind, apps.get_model(label), using)
        columns = store.dialect.claimer.claimed_columns(stamped=True)
        rows = store.run(lambda: store.table.select(kind, [RowRef(id, key, token)], columns))
        if not rows:  # the row is gone, or has another token
            group = permits.group_of_place(store, token, id)  # which an ack still has to free
            gone = ClaimedRow(id, key, attemptCount=0, failureCount=0, group=group)
            return cls(store, token, owner, gone)
        lease = cls(store, token, owner, rows[0])
        with suppress(InvalidPayload):  # only the signals would have used it
            lease.open()
        return lease


def read_together(leases: Sequence[Lease]) -> None:
    """Have the large payloads of one claim share their queries."""
    if large := [lease for lease in leases if lease.row.payload is None]:
        payloads = LargePayloads(large[0].store, large)
        for lease in large:
            lease.large_payloads = payloads


def sign_receipt(store: Store, row: RowRef, owner: str | None) -> str:
    """Write a receipt. It is signed, or one could be edited into another of the same claim."""
    id, label = row.id if isinstance(row.id, int) else str(row.id), store.model._meta.label_lower
    fields = [store.kind, label, store.using, id, row.key, row.token, owner]
    return signing.Signer(salt=_SALT).sign_object(fields)
