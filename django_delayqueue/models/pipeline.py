"""What the Spark pipeline keeps between its runs. Each row is in the database of its queue."""

from django.db import models

from ..core.validation import MAX_KEY_LENGTH, MAX_KIND_LENGTH
from .fields import EpochField, ExactCharField
from .indexes import SparseIndex


class StagedChunk(models.Model):
    """Some rows of one task of a write, which no consumer can see. See `campaigns.staging`."""

    id = models.BigAutoField(primary_key=True)
    write = ExactCharField(max_length=64)
    task = ExactCharField(max_length=32)
    """One attempt at a task. Spark commits only one of a task's attempts."""
    isCommitted = models.BooleanField(default=False)
    createdAt = EpochField()
    done = models.IntegerField(default=0)
    """How many of its rows have been published."""
    keys = models.TextField()
    """A JSON array."""
    rest = models.BinaryField()
    """The other columns, compressed: a line of JSON, and then the payloads."""

    class Meta:
        db_table = "delayed_queue_staged"
        default_permissions = ()
        indexes = [models.Index(fields=["write", "task"], name="delayed_queue_staged_write")]

    def __str__(self) -> str:
        return f"chunk {self.id} of {self.write}"


class BulkWrite(models.Model):
    """A write that Spark has committed. Once this row exists, all its chunks will be published."""

    id = ExactCharField(max_length=64, primary_key=True)
    pKind = ExactCharField(max_length=MAX_KIND_LENGTH)
    model = models.CharField(max_length=255)
    campaign = ExactCharField(max_length=MAX_KEY_LENGTH, null=True)
    terms = models.JSONField()
    """The fields of `campaigns.memory.Terms`."""
    steering = models.CharField(max_length=6, default="")
    """Either "hold" or "cancel", if that was done to its campaign while it was being published."""
    revision = models.IntegerField(default=0)
    """Rises with each steering or new cancel list, which makes open transactions start again."""
    isFinished = models.BooleanField(default=False)
    counts = models.JSONField(default=dict)
    createdAt = EpochField()
    lookAt = EpochField()
    """When a worker is to take its publishing over or, once it is finished, to delete this row."""

    class Meta:
        db_table = "delayed_queue_write"
        default_permissions = ()
        indexes = [
            models.Index(fields=["lookAt"], name="delayed_queue_write_look"),
            models.Index(
                fields=["pKind", "isFinished", "createdAt"], name="delayed_queue_write_kind"
            ),
        ]

    def __str__(self) -> str:
        return f"write {self.id} to {self.pKind}"


class KeyMemory(models.Model):
    """A set of keys: those that a campaign has offered, or those on a cancel list."""

    id = models.BigAutoField(primary_key=True)
    queue = ExactCharField(max_length=MAX_KIND_LENGTH)
    campaign = ExactCharField(max_length=MAX_KEY_LENGTH)
    """Empty for the memories of the whole queue."""
    isCancelList = models.BooleanField()
    isHeld = models.BooleanField(default=False)
    """Whether the campaign has been put on hold as a whole, which covers later writes too."""

    class Meta:
        db_table = "delayed_queue_memory"
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(
                fields=["queue", "campaign", "isCancelList"], name="delayed_queue_memory_name"
            )
        ]

    def __str__(self) -> str:
        return f"keys of {self.campaign or self.queue}"


class RememberedKey(models.Model):
    """One key of a `KeyMemory`. There may be millions, so a row has one short index entry."""

    id = ExactCharField(max_length=MAX_KEY_LENGTH + 20, primary_key=True)
    """The memory's id, a slash, and the key."""
    expiresAt = EpochField(null=True)

    class Meta:
        db_table = "delayed_queue_memory_key"
        default_permissions = ()
        indexes = [SparseIndex(fields=["expiresAt"], name="delayed_queue_memory_expiry")]

    def __str__(self) -> str:
        return str(self.id)


class PipelineMark(models.Model):
    """When something last happened, such as an export. `lifecycle.prune` names them."""

    name = ExactCharField(max_length=MAX_KIND_LENGTH + 20, primary_key=True)
    at = EpochField()

    class Meta:
        db_table = "delayed_queue_mark"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.name)
