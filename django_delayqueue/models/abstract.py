from typing import ClassVar, Self

from django.db import models

from .columns import Claimable, Content
from .indexes import KeyConstraint, SparseIndex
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
            models.Index(fields=["pKind", "priority", "scheduledAt", "id"]),
            SparseIndex(fields=["expiresAt"]),
        ]
