"""What Celery's broker stores besides tasks. See `celery.exchanges`."""

from django.db import models

from .fields import EpochField, ExactCharField, PayloadField


class CeleryBinding(models.Model):
    """Says that a queue gets those of an exchange's messages whose routing keys match."""

    id = ExactCharField(max_length=32, primary_key=True)
    queue = ExactCharField(max_length=255)
    exchange = ExactCharField(max_length=255)
    pattern = ExactCharField(max_length=600)
    mailbox = ExactCharField(max_length=32, null=True)
    expiresAt = EpochField(null=True)

    class Meta:
        db_table = "delayed_queue_celery_binding"
        indexes = [models.Index(fields=["exchange", "queue"], name="delayed_queue_celery_route")]
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.queue} on {self.exchange}"


class CeleryMail(models.Model):
    """A command, a reply or an event, until the process that it is for fetches it."""

    id = models.BigAutoField(primary_key=True)
    mailbox = ExactCharField(max_length=32)
    message = PayloadField()
    expiresAt = EpochField()

    class Meta:
        db_table = "delayed_queue_celery_mail"
        default_permissions = ()
        indexes = [models.Index(fields=["mailbox", "id"], name="delayed_queue_celery_mailbox")]

    def __str__(self) -> str:
        return f"mail for {self.mailbox}"


class CeleryRevocation(models.Model):
    """Says that the tasks with some id or stamp are revoked. See `celery.revocations`."""

    id = models.BigAutoField(primary_key=True)
    subject = ExactCharField(max_length=32)
    revokedAt = EpochField()

    class Meta:
        db_table = "delayed_queue_celery_revocation"
        default_permissions = ()
        indexes = [
            models.Index(fields=["subject"], name="delayed_queue_celery_revoked"),
            models.Index(fields=["revokedAt"], name="delayed_queue_celery_age"),
        ]

    def __str__(self) -> str:
        return f"revocation of {self.subject}"
