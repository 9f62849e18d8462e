"""What all the consumers of a queue must agree on: pauses, permits, key leases and heartbeats."""

from typing import Self

from django.db import models
from django.utils.translation import gettext_lazy as _

from ..core import clock, validation
from ..core.kinds import queue_name_of
from .fields import EpochField, ExactCharField
from .indexes import GroupIndex
from .querysets import PrimaryQuerySet


class QueueState(models.Model):
    """A queue's pause and overrides. Claims lock it under a limit or groups. Made on demand."""

    name = ExactCharField(_("name"), max_length=validation.MAX_KIND_LENGTH, primary_key=True)
    paused = models.BooleanField(_("paused"), default=False, db_default=False)
    """For good. A pause for a time has `pausedUntil` instead."""
    pausedUntil = EpochField(null=True)
    concurrency = models.IntegerField(null=True)
    rate = models.CharField(max_length=validation.MAX_RATE_LENGTH, null=True)
    limitsSetAt = EpochField(null=True)

    class Meta:
        db_table = "delayed_queue_state"
        verbose_name = _("queue")
        verbose_name_plural = _("queues")

    def __str__(self) -> str:
        return str(self.name)


class Permit(models.Model):
    """A share of a queue's limit, until it expires or is handed back.

    It is not kept on the message, which may be replaced or dropped while its handler still runs.
    """

    id = models.BigAutoField(primary_key=True)
    queue = ExactCharField(max_length=validation.MAX_KIND_LENGTH)
    holder = ExactCharField(max_length=250)
    """The lease that uses one slot of `concurrency`, or empty for starts under `rate`."""
    amount = models.IntegerField(default=1)
    expiresAt = EpochField()

    class Meta:
        db_table = "delayed_queue_permit"
        default_permissions = ()
        indexes = [models.Index(fields=["queue", "holder"], name="delayed_queue_permit_holder")]

    def __str__(self) -> str:
        return f"{self.amount} of {self.queue}"


class KeyLease(models.Model):
    """A worker's hold on a key whose message was replaced or removed while its handler ran.

    The key's next message waits until it is deleted or expires. See `lifecycle.keys`.
    """

    id = ExactCharField(max_length=32, primary_key=True)
    pKind = ExactCharField(max_length=validation.MAX_KIND_LENGTH)
    pKey = ExactCharField(max_length=validation.MAX_KEY_LENGTH)
    token = models.CharField(max_length=36)
    """The `lockUuid` that the message had."""
    expiresAt = EpochField()

    class Meta:
        db_table = "delayed_queue_key_lease"
        default_permissions = ()
        indexes = [models.Index(fields=["pKind", "pKey"], name="delayed_queue_key_lease_key")]

    def __str__(self) -> str:
        return f"lease on {self.pKey!r}"


class GroupPermit(models.Model):
    """Something that a group's blocked messages wait for, until it expires or is handed back.

    `groups.permits` lists the sorts. Most groups that wait for nothing have no row here.
    """

    holder = ExactCharField(max_length=150, primary_key=True)
    queue = ExactCharField(max_length=validation.MAX_KIND_LENGTH)
    group = ExactCharField(max_length=validation.MAX_KEY_LENGTH)
    amount = models.IntegerField(default=1)
    expiresAt = EpochField()
    deadLetter = models.BigIntegerField(null=True)
    """If it stops an ordered group, the id of the archived message that it stands for."""
    rate = models.CharField(max_length=validation.MAX_RATE_LENGTH, null=True)
    """If it overrides the group's limits, the rate. Its `amount` is the concurrency, or 0."""
    setAt = EpochField(null=True)
    """If it is a pause or an override, when that was set."""

    class Meta:
        db_table = "delayed_queue_group_permit"
        default_permissions = ()
        indexes = [
            models.Index(fields=["group", "queue"], name="delayed_queue_group_name"),
            GroupIndex(fields=["queue", "expiresAt"], name="delayed_queue_group_expiry"),
        ]

    def __str__(self) -> str:
        return f"{self.holder} in {self.group} of {self.queue}"


HEARTBEAT_SECONDS = 10
SILENCE_MS = 3 * HEARTBEAT_SECONDS * 1000


class WorkerQuerySet(PrimaryQuerySet["WorkerRecord"]):
    def on_record(self) -> Self:
        """Those that have not signed off: they are alive, or have gone silent."""
        return self.exclude(phase=WorkerRecord.Phase.STOPPED)

    def alive(self) -> Self:
        return self.on_record().filter(heartbeatAt__gte=clock.now_ms() - SILENCE_MS)

    def serving(self) -> Self:
        """The live ones that have not been told to stop. One that hands over has a successor."""
        return self.alive().exclude(phase=WorkerRecord.Phase.STOPPING)


class WorkerRecord(models.Model):
    """A worker's heartbeat. It is for people, probes and schedules: no lease depends on it."""

    class Phase(models.TextChoices):
        HANDING_OVER = "handing over", _("handing over")
        STOPPING = "stopping", _("stopping")
        STOPPED = "stopped", _("stopped")

    name = ExactCharField(_("name"), max_length=validation.MAX_OWNER_LENGTH, primary_key=True)
    """What the worker writes to `lockOwner`."""
    host = ExactCharField(_("host"), max_length=validation.MAX_OWNER_LENGTH)
    pid = models.BigIntegerField(_("process id"))
    kinds = models.JSONField(_("kinds served"), default=list)
    schedules = models.JSONField(_("schedules declared"), default=dict)
    """The configuration hash of each, by its queue's name and then by its own."""
    stalls = models.JSONField(_("stalls"), null=True, blank=True)
    """Why work does not move, for each kind whose claims, acks or renewals keep failing."""
    isolated = models.IntegerField(_("isolated processes"), null=True, blank=True)
    """How many it has, if it serves an isolated queue. They have no records of their own."""
    phase = models.CharField(_("phase"), max_length=16, choices=Phase, null=True, blank=True)
    """How far it is in leaving. Null while it claims messages."""
    samplingSince = EpochField(null=True, blank=True)
    """Since when it has sampled its queues' backlogs without a break. Null if METRICS is off."""
    startedAt = EpochField(_("started"))
    heartbeatAt = EpochField(_("last heartbeat"))

    objects = WorkerQuerySet.as_manager()

    class Meta:
        db_table = "delayed_queue_worker"
        verbose_name = _("worker")
        verbose_name_plural = _("workers")

    def __str__(self) -> str:
        return str(self.name)

    @property
    def queues(self) -> list[str]:
        return sorted({queue_name_of(kind) for kind in self.kinds})
