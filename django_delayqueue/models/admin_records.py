"""What the admin stores for itself."""

from django.db import models

from .fields import EpochField, ExactCharField
from .querysets import PrimaryQuerySet


class LoggedKeys(models.Model):
    """Up to 500 of the messages that one entry in the admin's log is about."""

    id = models.BigAutoField(primary_key=True)
    entry = models.BigIntegerField()
    """No foreign key, since the admin may not be installed, or may be in another database."""
    digests = models.TextField()
    createdAt = EpochField(null=True)

    objects = PrimaryQuerySet.as_manager()

    class Meta:
        db_table = "delayed_queue_logged_keys"
        default_permissions = ()

    def __str__(self) -> str:
        return f"keys of log entry {self.entry}"


class Submission(models.Model):
    """A form that was posted to the admin. Its primary key lets only one copy be carried out."""

    fingerprint = ExactCharField(max_length=64, primary_key=True)
    createdAt = EpochField()
    answer = models.JSONField(null=True)
    """Where the user was sent and what they were told. Null while it is being carried out."""

    objects = PrimaryQuerySet.as_manager()

    class Meta:
        db_table = "delayed_queue_submission"
        default_permissions = ()
        indexes = [models.Index(fields=["createdAt"], name="delayed_queue_submission_age")]

    def __str__(self) -> str:
        return str(self.fingerprint)
