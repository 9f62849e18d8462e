from typing import ClassVar, Self

from django.db import models

from ..dialects import RowRef
from ..lifecycle.lease import sign_receipt
from ..storage.store import Store
from .columns import Claimable, Content
from .indexes import KeyConstraint, PollIndex, SparseIndex
from .manager import MessageManager


class AbstractDelayedMessage(Claimable, Content):
    """A table of messages. A subclass with a Meta of its own must inherit this one."""

    id = models.BigAutoField(primary_key=True)

    objects: ClassVar[MessageManager[Self]] = MessageManager()

    class Meta:
        abstract = True
        constraints = [KeyConstraint(fields=["pKind", "pKey"], name="%(app_label)s_%(class)s_key")]
        # Unnamed, so that Django gives each subclass's indexes names that fit every database.
        indexes = [
            PollIndex(fields=["pKind", "priority", "scheduledAt", "id"]),
            SparseIndex(fields=["expiresAt"]),
        ]

    @property
    def receipt(self) -> str | None:
        """The receipt of its current lease, with which a view can ack a message that it lists."""
        if self.lockUuid is None:
            return None
        store = Store.of_kind(self.pKind, type(self), str(self._state.db))
        return sign_receipt(store, RowRef(self.id, self.pKey, self.lockUuid), self.lockOwner)
