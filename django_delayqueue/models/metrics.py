"""What workers have counted, and what the pipeline's statistics and forecasts have found."""

from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

from django.db import models
from django.utils.translation import gettext_lazy as _

from ..core import clock, conf, validation
from ..core.activity import OUTCOMES, Activity, Histogram
from .fields import EpochField, ExactCharField
from .querysets import PrimaryQuerySet

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise

MINUTE, HOUR, ALL_TIME = 60, 3600, 0
MOST_COUNTED = 1_000_000
"""Where a sample of the backlog stops counting, for each priority of each kind."""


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
    peak = models.BigIntegerField(null=True)
    """The highest of its samples. 0.2.0 did not store it."""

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

    def note_backlog(self, backlog: int, now: int) -> None:
        self.peak = max(backlog, self.peak or self.backlog or 0)
        self.backlog, self.sampledAt = backlog, now


def _load(stored: dict[str, Any] | None) -> Histogram:
    if not stored:
        return Histogram()
    fine = Counter(dict(stored.get("fine", ())))
    return Histogram(tuple(stored["counts"]), stored["seconds"], fine)


def _dump(histogram: Histogram) -> dict[str, object] | None:
    fine = sorted(histogram.fine.items())
    stored = {"counts": histogram.counts, "seconds": histogram.seconds, "fine": fine}
    return stored if histogram else None


def _count(label: "StrOrPromise") -> "models.BigIntegerField[int, int]":
    return models.BigIntegerField(label, default=0)


def _milliseconds(label: "StrOrPromise") -> "models.BigIntegerField[int | None, int | None]":
    return models.BigIntegerField(label, null=True, blank=True)


class HourlyStatistic(models.Model):
    """What finished in one queue in one UTC hour, as `delayqueue_pipeline stats` last found it."""

    id = models.BigAutoField(primary_key=True)
    queue = ExactCharField(_("queue"), max_length=validation.MAX_KIND_LENGTH)
    hour = EpochField(_("hour"))

    succeeded = _count(_("succeeded"))
    failed = _count(_("failed"))
    cancelled = _count(_("cancelled"))
    expired = _count(_("expired"))
    retries = _count(_("retries"))
    """Deliveries after each message's first."""

    # From the time offered to the start, of the messages that finished at their first delivery.
    latenessP50 = _milliseconds(_("median lateness (ms)"))
    latenessP95 = _milliseconds(_("95th percentile of lateness (ms)"))
    latenessP99 = _milliseconds(_("99th percentile of lateness (ms)"))
    # From the last start to the finish.
    runTimeP50 = _milliseconds(_("median run time (ms)"))
    runTimeP95 = _milliseconds(_("95th percentile of run time (ms)"))
    runTimeP99 = _milliseconds(_("99th percentile of run time (ms)"))

    errors = models.JSONField(_("commonest errors"), default=list, blank=True)
    """Of the dead letters, commonest first: [{"error": "KeyError: 'id'", "count": 3}]."""
    keepsSuccesses = models.BooleanField(_("keeps successes"), default=True)
    """If not, `succeeded` is too low, and the percentiles describe the failures alone."""
    fingerprint = models.BigIntegerField(default=0, editable=False)
    """Of the messages that were counted. An hour is computed again when this changes."""
    computedAt = EpochField(_("computed"))

    objects = PrimaryQuerySet.as_manager()

    class Meta:
        db_table = "delayed_queue_statistic"
        verbose_name = _("hourly statistic")
        verbose_name_plural = _("hourly statistics")
        constraints = [
            models.UniqueConstraint(fields=["hour", "queue"], name="delayed_queue_statistic_key")
        ]

    def __str__(self) -> str:
        return f"{self.queue}: {self.hour}"

    @classmethod
    def first_hour_kept(cls, using: str | None = None) -> int | None:
        """Where pruning stops. It counts back from the newest hour, so a pause loses none."""
        if (seconds := conf.options().KEEP_STATISTICS) is None:
            return None
        newest = cls.objects.using(using).aggregate(hour=models.Max("hour"))["hour"]
        if newest is None:
            return None
        return max(min(clock.to_ms(newest), clock.now_ms()) - round(seconds * 1000), 0)


class HourlyBreakdown(models.Model):
    """The part of an `HourlyStatistic` that belongs to one campaign, group or queue of parents."""

    class Dimension(models.TextChoices):
        CAMPAIGN = "campaign", _("campaign")
        GROUP = "group", _("group")
        PARENT_QUEUE = "parent_queue", _("parent's queue")

    id = models.BigAutoField(primary_key=True)
    queue = ExactCharField(_("queue"), max_length=validation.MAX_KIND_LENGTH)
    hour = EpochField(_("hour"))
    dimension = models.CharField(_("dimension"), max_length=16, choices=Dimension)
    name = ExactCharField(_("name"), max_length=validation.MAX_KEY_LENGTH)

    succeeded = _count(_("succeeded"))
    failed = _count(_("failed"))
    cancelled = _count(_("cancelled"))
    expired = _count(_("expired"))
    retries = _count(_("retries"))
    latenessMax = _milliseconds(_("greatest lateness (ms)"))
    """Unlike a percentile, it can be combined over several hours."""

    objects = PrimaryQuerySet.as_manager()

    class Meta:
        db_table = "delayed_queue_breakdown"
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(
                fields=["dimension", "hour", "queue", "name"], name="delayed_queue_breakdown_key"
            )
        ]

    def __str__(self) -> str:
        return f"{self.queue}: {self.hour}, {self.dimension} {self.name}"


class Hour(NamedTuple):
    """The forecast for the messages that fall due in one hour."""

    start: int
    due: int
    needs: int | None = None
    """Threads. Like `lateness`, it is None if the queue's run time is unknown."""
    lateness: int | None = None
    """Of the message that waits longest."""
    is_limited: bool = False
    """Whether `concurrency` or `rate` makes it too late with any number of threads."""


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
