"""What workflows store beside their messages. `steps` reads and writes it."""

from django.db import models

from ..core import validation
from .fields import EpochField, ExactCharField, ResultField, UnicodeTextField

ID_LENGTH = 32


class OfWorkflow(models.Model):
    """A row that belongs to the message, live or archived, with this key and this `workflow`."""

    workflow = ExactCharField(max_length=ID_LENGTH)
    table = ExactCharField(max_length=200)
    """The label of the message's model."""
    pKind = ExactCharField(max_length=validation.MAX_KIND_LENGTH)
    pKey = ExactCharField(max_length=validation.MAX_KEY_LENGTH)

    class Meta:
        abstract = True


class Step(OfWorkflow):
    """The record of a step or a wait, or an event that was sent to the message."""

    id = ExactCharField(max_length=ID_LENGTH, primary_key=True)
    sort = models.CharField(max_length=10)
    name = ExactCharField(max_length=validation.MAX_KEY_LENGTH)
    occurrence = models.IntegerField()
    """From 1, among the calls of this name. An event has 0, unless 0.2.0 has numbered it."""
    position = models.IntegerField()
    """The order in which they were recorded. Events are counted apart."""
    startedAt = EpochField()
    finishedAt = EpochField(null=True)
    until = EpochField(null=True)
    result = ResultField(null=True)
    """For a wait for an event, the id or the occurrence of the one it took, or null at a timeout.

    For a step that failed, its exception. For one that was cancelled, the seconds until that was.
    """
    gather = ExactCharField(max_length=ID_LENGTH, null=True)
    details = ResultField(null=True)
    """A JSON object with what else its sort needs, such as the count of a step's attempts."""

    class Meta:
        db_table = "delayed_queue_step"
        default_permissions = ()
        indexes = [
            models.Index(fields=["workflow", "sort", "position"], name="delayed_queue_step_order")
        ]

    def __str__(self) -> str:
        return f"{self.sort} {self.name!r} of {self.pKey!r}"


class Gather(OfWorkflow):
    """The children of one `gather`. Their keys are made of its id and their indexes."""

    id = ExactCharField(max_length=ID_LENGTH, primary_key=True)
    queues = UnicodeTextField()
    """As JSON, the model's label and the kind of each queue that has some of them."""
    depth = models.IntegerField()
    """1 if the parent is not a child itself."""
    total = models.IntegerField()
    pending = models.IntegerField()
    """How many have no `ChildResult` yet."""
    isFatal = models.BooleanField(default=False)
    """Whether its failures have made the parent a dead letter, and have not been run again."""

    class Meta:
        db_table = "delayed_queue_gather"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.total} children of {self.pKey!r}"


class ChildResult(models.Model):
    """How a child has ended, kept for its parent whatever the `keep` of the child's queue."""

    key = ExactCharField(max_length=2 * ID_LENGTH, primary_key=True)
    outcome = models.CharField(max_length=16)
    result = ResultField(null=True)
    """What it returned, or else the first line of its error."""

    class Meta:
        db_table = "delayed_queue_child_result"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.key}: {self.outcome}"
