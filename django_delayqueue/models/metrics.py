from typing import Any

from django.db import models

from ..core import validation
from ..core.activity import OUTCOMES, Activity
from ..core.histograms import Histogram
from .fields import EpochField, ExactCharField
from .routing import PrimaryQuerySet

MINUTE, HOUR, ALL_TIME = 60, 3600, 0


class QueueMetric(models.Model):
    """What workers have counted for one queue in a minute, in an hour, or in all time."""

    id = models.BigAutoField(primary_key=True)
    period = models.IntegerField()
    """Its length in seconds, or 0 for all time."""
    startsAt = EpochField()
    queue = ExactCharField(max_length=validation.MAX_KIND_LENGTH)

    # `Activity` says what these mean.
    succeeded = models.BigIntegerField(default=0)
    retried = models.BigIntegerField(default=0)
    failed = models.BigIntegerField(default=0)
    postponed = models.BigIntegerField(default=0)
    expired = models.BigIntegerField(default=0)
    growth = models.BigIntegerField(default=0)
    lateness = models.JSONField(null=True)
    runTime = models.JSONField(null=True)

    backlog = models.BigIntegerField(null=True)
    """The period's last sample of how many messages were waiting to run."""
    sampledAt = EpochField(null=True)

    objects = PrimaryQuerySet.as_manager()

    class Meta:
        db_table = "delayed_queue_metric"
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(
                fields=["period", "startsAt", "queue"], name="delayed_queue_metric_key"
            )
        ]

    def __str__(self) -> str:
        return f"{self.queue}: {self.period} s from {self.startsAt}"

    @property
    def activity(self) -> Activity:
        counts = {name: getattr(self, name) for name in (*OUTCOMES, "growth")}
        return Activity(**counts, lateness=_load(self.lateness), run_time=_load(self.runTime))

    def add(self, more: Activity) -> None:
        total = self.activity + more
        for name in (*OUTCOMES, "growth"):
            setattr(self, name, getattr(total, name))
        self.lateness, self.runTime = _dump(total.lateness), _dump(total.run_time)


def _load(stored: Any) -> Histogram:
    return Histogram(tuple(stored["counts"]), stored["seconds"]) if stored else Histogram()


def _dump(histogram: Histogram) -> dict[str, Any] | None:
    return {"counts": histogram.counts, "seconds": histogram.seconds} if histogram else None
