"""The tables of live messages: ours, and the base of those that a project adds."""

from typing import ClassVar, Self

from django.apps import apps
from django.db import models
from django.utils.translation import gettext_lazy as _

from ..core import conf, registry
from ..db import RowRef
from ..db.store import Location, Store, database_of
from ..lifecycle.lease import sign_receipt
from .columns import Claimable, Content, Linked
from .fields import ExactCharField
from .indexes import GroupIndex, KeyConstraint, PollIndex, SparseIndex
from .manager import MessageManager


class AbstractDelayedMessage(Claimable, Content, Linked):
    """A table of messages. A subclass with a Meta of its own must inherit this one."""

    id = models.BigAutoField(primary_key=True)
    groupPosition = models.BigIntegerField(null=True, blank=True, db_default=0, editable=False)
    """Its position in its group's line. `groups.line` says what the numbers mean."""
    waitsFor = ExactCharField(max_length=250, null=True, blank=True, editable=False)
    """The wait at which its handler last left off. It may be over by now."""

    objects: ClassVar[MessageManager[Self]] = MessageManager()

    class Meta:
        abstract = True
        constraints = [KeyConstraint(fields=["pKind", "pKey"], name="%(app_label)s_%(class)s_key")]
        # Unnamed, so that Django gives each subclass's indexes names that fit every database.
        indexes = [
            PollIndex(fields=["pKind", "priority", "scheduledAt", "id"]),
            SparseIndex(fields=["expiresAt"]),
            GroupIndex(fields=["pKind", "group", "groupPosition", "id"]),
        ]

    @property
    def receipt(self) -> str | None:
        """The receipt of its current lease, with which a view can ack a message that it lists."""
        if self.lockUuid is None:
            return None
        store = Store.of_kind(self.pKind, type(self), str(self._state.db))
        return sign_receipt(store, RowRef(self.id, self.pKey, self.lockUuid), self.lockOwner)


class DelayedMessage(AbstractDelayedMessage):
    """A message that has not finished yet."""

    class Meta(AbstractDelayedMessage.Meta):
        db_table = "delayed_queue"
        verbose_name = _("message")
        verbose_name_plural = _("messages")
        permissions = [("view_payloads", "Can view payloads")]


def message_tables() -> list[Location]:
    """Every table and database that may hold messages with keys."""
    known = [model for model in apps.get_models() if issubclass(model, AbstractDelayedMessage)]
    found = [Location(model, database_of(None, model)) for model in known if not model._meta.proxy]
    found += [Store.of(queue).location for queue in registry.kinds.values()]
    if celery_database := conf.celery_database():
        found.append(Location(DelayedMessage, celery_database))
    found += [Location(DelayedMessage, using) for _, using in found]
    return [location for location in dict.fromkeys(found) if location.model in known]
