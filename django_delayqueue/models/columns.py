"""The groups of columns that live messages, archived ones and users' own tables share."""

from typing import Any

from django.db import models
from django.db.models.signals import class_prepared
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _

from .. import serializers
from ..core import clock, encryption, registry, validation
from ..core.kinds import queue_name_of
from ..exceptions import ConfigurationError
from .fields import EpochField, ExactCharField, PayloadField, SecretTextField, TrailField


class Attempted(models.Model):
    """The columns that record the attempts so far."""

    priority = models.SmallIntegerField(_("priority"), default=0, db_default=0, editable=False)
    lockOwner = ExactCharField(
        _("holder"), max_length=validation.MAX_OWNER_LENGTH, null=True, blank=True, editable=False
    )
    attemptCount = models.IntegerField(_("attempts"), default=0, db_default=0, editable=False)
    lapseCount = models.IntegerField(_("lapsed leases"), default=0, db_default=0, editable=False)
    failureCount = models.IntegerField(_("failures"), default=0, db_default=0, editable=False)
    lastAttemptAt = EpochField(_("last attempt"), null=True, blank=True, editable=False)
    lastError = SecretTextField(_("last error"), null=True, blank=True, editable=False)

    class Meta:
        abstract = True


class Claimable(Attempted):
    """Everything that a claim needs.

    `scheduledAt` is also the lease: a claim moves it into the future and stamps `lockUuid`, so a
    row whose consumer has died simply falls due again. Null means that the row is held.
    """

    scheduledAt = EpochField(_("due"), null=True, blank=True, editable=False)
    lockUuid = models.CharField(_("lock"), max_length=36, null=True, blank=True, editable=False)

    class Meta:
        abstract = True

    @property
    def is_running(self) -> bool:
        """Whether it had a lease when the row was read."""
        return state_of(self) == "running"


def state_of(row: Claimable) -> str:
    """The state of a loaded row. A test keeps it in step with `db.store.states_at`."""
    if row.scheduledAt is None:
        return "held"
    if (due_at := clock.to_ms(row.scheduledAt)) == clock.BLOCKED:
        return "blocked"
    if due_at <= clock.now_ms():
        return "due"
    if row.lockUuid is not None:
        return "running"
    return "retrying" if row.failureCount else "scheduled"


class Linked(models.Model):
    """The columns that tie a message to others, and to the code that offered it."""

    group = ExactCharField(_("group"), max_length=validation.MAX_KEY_LENGTH, null=True, blank=True)
    workflow = ExactCharField(max_length=32, null=True, blank=True, editable=False)
    """The id that its step records carry, once it has some."""
    context = models.JSONField(_("context"), null=True, blank=True, editable=False)
    """What middleware stored with its offer, such as a tenant or a trace."""
    campaign = ExactCharField(
        _("campaign"), max_length=validation.MAX_KEY_LENGTH, null=True, blank=True, editable=False
    )
    """The label of the bulk write that offered it. It has no index, which every offer, claim and
    ack would pay for on MySQL, where an index cannot leave out the rows that have no label."""

    class Meta:
        abstract = True


class Content(models.Model):
    """The columns of what was offered, and of the notes that travel with it."""

    pKey = ExactCharField(_("key"), max_length=validation.MAX_KEY_LENGTH)
    pKind = ExactCharField(_("kind"), max_length=validation.MAX_KIND_LENGTH)
    payload = PayloadField(_("payload"))
    payloadIsJson = models.BooleanField(_("payload is JSON"), default=False, db_default=False)
    scheduledAtInitially = EpochField(_("first due"))
    createdAt = EpochField(_("offered"))
    headers = models.JSONField(_("headers"), null=True, blank=True)
    expiresAt = EpochField(_("expires"), null=True, blank=True)
    replyTo = ExactCharField(
        _("reply queue"), max_length=validation.MAX_KIND_LENGTH, null=True, blank=True
    )
    progress = models.JSONField(_("progress"), null=True, blank=True)
    trail = TrailField(_("trail"), null=True, blank=True)

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"{self.queue_name}: {self.pKey}"

    @property
    def queue_name(self) -> str:
        return queue_name_of(self.pKind)

    @property
    def _is_secret(self) -> bool:
        return registry.is_encrypted(self.pKind) or encryption.is_encrypted(self.payload)

    @property
    def decoded_payload(self) -> Any:
        return serializers.decode(registry.of_kind(self.pKind).spec.serializer, self.payload)


@receiver(class_prepared)
def _refuse_hidden_columns(sender: type[models.Model], **details: object) -> None:
    """Refuse a subclass's field that replaces ours, or the queue would overwrite its data."""
    if not issubclass(sender, Claimable):
        return
    ours = next(
        base
        for base in sender.__mro__
        if issubclass(base, Claimable) and base.__module__.startswith(f"{__package__}.")
    )
    inherited = {field.creation_counter for field in sender._meta.fields}
    for field in ours._meta.fields:
        if field.creation_counter not in inherited and not field.primary_key:
            raise ConfigurationError(
                f"{sender.__name__}.{field.name} hides a column of {ours.__name__}. Rename it. "
                "If the table exists, write the RenameField as a migration of its own before you "
                "run makemigrations, so that its data goes with the new name."
            )
