from django.db import models

from ..core import validation
from ..core.lateness import Hour
from .fields import EpochField, ExactCharField
from .routing import PrimaryQuerySet


class QueueForecast(models.Model):
    """One queue's coming hours, as `delayqueue_pipeline forecast` last found them."""

    class Source(models.TextChoices):
        HISTORY = "history"
        METRICS = "metrics"

    queue = ExactCharField(max_length=validation.MAX_KIND_LENGTH, primary_key=True)
    computedAt = EpochField()
    endsAt = EpochField()
    """What falls due from then on was not looked at."""

    threads = models.BigIntegerField()
    """How many its lateness assumes. They are coroutines if the handler is async."""
    within = models.BigIntegerField()
    """The lateness, in milliseconds, that the threads which it needs would keep to."""
    isAsync = models.BooleanField(default=False)
    isPaused = models.BooleanField(default=False)

    # All three are null if the queue has no run times.
    source = models.CharField(max_length=10, choices=Source.choices, null=True)
    runTime = models.FloatField(null=True)
    """The mean of one attempt, in milliseconds."""
    attempts = models.FloatField(null=True)

    backlog = models.BigIntegerField(default=0)
    """Those of the first hour's messages that were due, running or blocked by their group."""
    figures = models.JSONField(default=list)
    """The fields of an `Hour`, for each hour in which something falls due."""

    objects = PrimaryQuerySet.as_manager()

    class Meta:
        db_table = "delayed_queue_forecast"
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.queue}: {self.computedAt}"

    @property
    def hours(self) -> list[Hour]:
        return [Hour(**each) for each in self.figures]
