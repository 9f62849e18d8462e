"""Schedules that are stored as rows, and the shared state of those that are declared in code."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from copy import copy
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, TypeVar

from django.core.exceptions import ValidationError
from django.db import models
from django.db.models import Model, Q
from django.db.models.signals import pre_save
from django.dispatch import receiver
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from .._compat import explicit_database
from ..core import clock, encryption, registry, validation
from ..core.encryption import Ciphertext
from ..core.utils import alters_data
from ..cron import editing
from ..cron.checking import (
    DEFINITION,
    MAX_TASK_LENGTH,
    NOT_SCHEDULABLE,
    PROGRESS,
    plain,
    problems_of,
    require_fit,
    require_valid_values,
)
from ..cron.rules import LOOK_AHEAD, MAX_EXPRESSION_LENGTH, MAX_NAME_LENGTH
from ..cron.timetables import is_schedulable, timetable_of
from ..db.columns import chunks
from ..db.store import Store, database_of
from ..exceptions import DelayQueueError, InvalidArgument
from .fields import EpochField, ExactCharField, QueueNameField, SecretValueField, UnicodeTextField
from .querysets import PrimaryQuerySet

if TYPE_CHECKING:
    _DurationBase = models.DurationField[Any, Any]
else:
    _DurationBase = models.DurationField

M = TypeVar("M", bound=Model)

ROWS_AT_A_TIME = 500


class StoredScheduleQuerySet(PrimaryQuerySet[M]):
    """Stored schedules. Its bulk writes move the next run too, though they skip `save()`."""

    def in_queue(self, queue: registry.QueueRef) -> Self:
        """This queue's schedules, in the database that it is in."""
        store = Store.of(queue)
        return self.filter(queue=store.queue.name).using(explicit_database(self) or store.using)

    @alters_data
    def update(self, **values: Any) -> int:
        if read_only := PROGRESS.intersection(values):
            raise InvalidArgument(f"A stored schedule's {min(read_only)} is read-only.")
        if DEFINITION.isdisjoint(values):
            return super().update(**values)
        if "payload" in values:
            queues = self.filter(task="").order_by().values_list("queue", flat=True).distinct()
            moved_to = [plain("queue", values["queue"])] if "queue" in values else None
            require_fit(values["payload"], moved_to or queues)
        values = {name: plain(name, value) for name, value in values.items()}
        require_valid_values(values)
        count = 0
        with editing.edit_transaction(self.db):
            for ids in chunks(sorted(set(self.values_list("pk", flat=True))), ROWS_AT_A_TIME):
                with editing.following_edits(editing.rows_in(self.db).filter(pk__in=ids)):
                    count += self.filter(pk__in=ids)._write(values)
        return count

    def _write(self, values: dict[str, Any]) -> int:
        """Update the rows, so that no encrypted queue's payload reaches the database in clear."""
        names, payload = registry.encrypted_names(), values.get("payload")
        if not names or payload is None or hasattr(payload, "resolve_expression"):
            return super().update(**values)
        encrypted = values | {"payload": _encrypted(payload)}
        if "queue" in values:
            return super().update(**encrypted if values["queue"] in names else values)
        parts = (self.filter(queue__in=names), encrypted), (self.exclude(queue__in=names), values)
        return sum(PrimaryQuerySet.update(rows, **own) for rows, own in parts if rows.exists())

    @alters_data
    def bulk_update(
        self, objs: Iterable[M], fields: Iterable[str], batch_size: int | None = None
    ) -> int:
        """Check the values first, since Django hides them in expressions for `update()`."""
        rows: list[Any] = list(objs)
        names = list(fields)
        edited = DEFINITION.intersection(names)
        for row in rows:
            if "payload" in edited and not row.task:
                require_fit(row.payload, [plain("queue", row.queue)])
            editing.make_plain(row, edited)
            require_valid_values({name: getattr(row, name) for name in edited})
        rows = [copy(row) for row in rows]
        for row in rows:
            if "payload" in edited and row._is_secret:
                row.payload = _encrypted(row.payload)
        return super().bulk_update(rows, names, batch_size)

    @alters_data
    def bulk_create(self, objs: Iterable[M], *args: Any, **kwargs: Any) -> list[M]:
        rows: list[Any] = list(objs)
        for row in rows:
            editing.tidy(row)
            editing.follow_edit(row, None, self.db)
        with editing.edit_transaction(self.db):
            for part in chunks(rows, ROWS_AT_A_TIME):
                # With `update_conflicts`, this may edit rows that exist.
                same = Q(name__in={row.name for row in part}, queue__in={row.queue for row in part})
                same |= Q(pk__in={row.pk for row in part})
                with editing.following_edits(editing.rows_in(self.db).filter(same)):
                    super().bulk_create(part, *args, **kwargs)
        return rows


def _encrypted(payload: object) -> object:
    return SecretValueField().encrypted(payload)


class TaskPathField(ExactCharField):
    """A task's dotted path. A lookup takes the task itself too, as `save()` does."""

    def get_prep_value(self, value: object) -> object:
        return super().get_prep_value(value and plain("task", value))

    def deconstruct(self) -> Any:
        """Have migrations name the base class, whose column this is."""
        name, _, args, kwargs = super().deconstruct()
        return name, "django_delayqueue.models.fields.ExactCharField", args, kwargs


class PeriodField(_DurationBase):
    """A duration. A lookup takes whatever `save()` takes."""

    def get_prep_value(self, value: object) -> object:
        return self.to_python(plain("every", super().get_prep_value(value)))

    def deconstruct(self) -> Any:
        """Have migrations name the base class, whose column this is."""
        name, _, args, kwargs = super().deconstruct()
        return name, "django.db.models.DurationField", args, kwargs


_WORKERS_OWN: dict[str, Any] = {"editable": False, "serialize": False}


class CountsSkips(models.Model):
    """The columns for the ticks that `overlap="skip"` has left out."""

    skipped = models.BigIntegerField(_("skipped"), default=0, db_default=0, **_WORKERS_OWN)
    last_skipped_at = EpochField(_("last skipped"), null=True, **_WORKERS_OWN)

    class Meta:
        abstract = True


class StoredSchedule(CountsSkips):
    """A recurring message. When it is due, a worker offers its tick and moves it on."""

    id = models.BigAutoField(primary_key=True)
    queue = QueueNameField(_("queue"), max_length=validation.MAX_KIND_LENGTH, blank=True)
    """It may be left empty for a task, which has a queue of its own."""
    name = ExactCharField(_("name"), max_length=MAX_NAME_LENGTH)
    task = TaskPathField(_("task"), max_length=MAX_TASK_LENGTH, blank=True, default="")
    """A task's dotted path. Its payload is then {"args": [...], "kwargs": {...}}."""
    payload = SecretValueField(_("payload"), null=True, blank=True)
    priority = models.SmallIntegerField(_("priority"), default=0)
    group = ExactCharField(_("group"), max_length=validation.MAX_KEY_LENGTH, blank=True, default="")

    cron = ExactCharField(
        _("cron expression"), max_length=MAX_EXPRESSION_LENGTH, blank=True, default=""
    )
    every = PeriodField(_("every"), null=True, blank=True)
    tz = ExactCharField(_("time zone"), max_length=100, blank=True, default="")
    starts_at = models.DateTimeField(_("starts"), null=True, blank=True)
    ends_at = models.DateTimeField(_("ends"), null=True, blank=True)
    missed = models.CharField(
        _("after downtime"),
        max_length=10,
        default="latest",
        choices=[
            ("latest", _("Make up for the latest missed run")),
            ("all", _("Make up for every missed run")),
            ("skip", _("Skip the missed runs")),
        ],
    )
    overlap = models.CharField(
        _("while a run is unfinished"),
        max_length=10,
        default="allow",
        db_default="allow",
        choices=[("allow", _("Start the next one all the same")), ("skip", _("Skip the next one"))],
    )
    expires = PeriodField(
        _("expires after"),
        null=True,
        blank=True,
        help_text=_("Such as 10m. A run that is later than this is left out."),
    )
    enabled = models.BooleanField(_("enabled"), default=True)

    next_run_at = EpochField(_("next run"), null=True, **_WORKERS_OWN)
    last_run_at = EpochField(_("last run"), null=True, **_WORKERS_OWN)
    """The time of the last tick that was offered, which may not have run yet."""
    error = UnicodeTextField(_("error"), default="", **_WORKERS_OWN)
    """Why a worker could not offer the next run."""
    mark = models.BigIntegerField(null=True, **_WORKERS_OWN)
    """No run is planned up to this time in milliseconds, so that no edit can repeat a tick."""
    look_at = EpochField(null=True, default=0, **_WORKERS_OWN)
    """When a worker has to look at it: at its next run, or to try again after an error.

    The default is for a row from a data migration, whose next run a worker has to work out.
    """

    allow_any_task = False
    """Makes `full_clean` accept a task that has not opted in. The admin sets it for a superuser."""

    objects = StoredScheduleQuerySet.as_manager()

    class Meta:
        db_table = "delayed_queue_stored_schedule"
        verbose_name = _("stored schedule")
        verbose_name_plural = _("stored schedules")
        constraints = [
            # Name first, or InnoDB might find a queue's due rows by this index and lock them all.
            models.UniqueConstraint(fields=["name", "queue"], name="delayed_queue_stored_name")
        ]
        indexes = [models.Index(fields=["queue", "look_at"], name="delayed_queue_stored_due")]

    def __str__(self) -> str:
        return f"{self.queue}: {self.name}"

    def save(
        self,
        *,
        using: str | None = None,
        update_fields: Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        """Save it and move its next run. Raises ValidationError if it would be unable to run."""
        editing.tidy(self)
        using = using or self._database()
        saved = None if update_fields is None else set(update_fields)
        with editing.edit_transaction(using):
            if (before := self._locked(using)) and isinstance(before.payload, Ciphertext):
                # No key opens it, and a form gives its ciphertext back as an ordinary string.
                self.payload = before.payload if self.payload == before.payload else self.payload
            edited = copy(self)
            if before and saved is not None:
                editing.copy_fields(before, edited, DEFINITION - saved)
            editing.follow_edit(edited, before, using)
            editing.copy_fields(edited, self, PROGRESS)
            super().save(using=using, update_fields=saved and saved | PROGRESS, **options)

    def clean_fields(self, exclude: Collection[str] | None = None) -> None:
        """Check the whole schedule. `clean` could not tell which fields a form has."""
        editing.tidy(self)
        errors: dict[str, Any] = {}
        try:
            super().clean_fields(exclude)
        except ValidationError as error:
            errors = error.error_dict
        found = problems_of(self, self._database(), declared_only=True)
        if found.none_in("queue", "name") and self._has_namesake():
            found["name"] = gettext("The queue has a schedule of this name already.")
        excluded = set(exclude or ())
        if "task" not in excluded and found.none_in("task") and self._chooses_a_closed_task():
            found["task"] = str(NOT_SCHEDULABLE)
        if "queue" in excluded and "queue" in found:  # the task is then what chooses the queue
            is_blank = not (self.queue or self.task)
            found.setdefault("task", gettext("Choose a task.") if is_blank else found["queue"])
        if errors := {name: found[name] for name in found.keys() - excluded} | errors:
            raise ValidationError(errors)

    def next_runs(self, count: int = LOOK_AHEAD) -> list[datetime]:
        """Its coming times by its fields as they are now, saved or not. None if it is paused."""
        editing.tidy(self)
        if not self.enabled:
            return []
        times = timetable_of(self).after(max(self.mark or 0, clock.now_ms()))
        return [clock.to_datetime(at) for at in islice(times, count)]

    @property
    def _is_secret(self) -> bool:
        """Whether its payload is encrypted. A process that lacks its queue leaves that as it is."""
        if declared := registry.kinds_named(self.queue):
            return any(queue.spec.encrypted for queue in declared)
        saved = editing.rows_in(self._database()).filter(pk=self.pk)
        return bool(self.pk) and saved.filter(payload__startswith=encryption.MARK).exists()

    def _database(self) -> str:
        queue = None
        with suppress(DelayQueueError):  # for the checks to report
            queue = registry.named(self.queue)
        return self._state.db or database_of(queue, StoredSchedule)

    def _locked(self, using: str) -> "StoredSchedule | None":
        return (
            editing.locked(editing.rows_in(using).filter(pk=self.pk)).first() if self.pk else None
        )

    def _chooses_a_closed_task(self) -> bool:
        """Whether it sets the task, or the arguments, of one that has not opted in."""
        if self.allow_any_task or not self.task or is_schedulable(self.task):
            return False
        saved = editing.rows_in(self._database()).filter(pk=self.pk).values_list("task", "payload")
        return saved.first() != (self.task, self.payload)

    def _has_namesake(self) -> bool:
        same = editing.rows_in(self._database()).filter(queue=self.queue, name=self.name)
        return same.exclude(pk=self.pk).exists()


@receiver(pre_save, sender=StoredSchedule)
def _follow_fixture(instance: StoredSchedule, raw: bool, using: str, **kwargs: object) -> None:
    """Plan the next run of a row from `loaddata`. It checks nothing, so that any dump loads."""
    if raw:
        editing.tidy(instance)
        with editing.edit_transaction(using):
            editing.follow_edit(instance, instance._locked(using), using, check=False)


class ScheduleState(CountsSkips):
    """What all the workers must agree on about one schedule. Its installs lock this row.

    Times are epoch milliseconds. `cron.schedules()` is the way to read it.
    """

    id = models.BigAutoField(primary_key=True)
    queue = ExactCharField(_("queue"), max_length=validation.MAX_KIND_LENGTH)
    name = ExactCharField(_("name"), max_length=MAX_NAME_LENGTH)
    kind = ExactCharField(max_length=validation.MAX_KIND_LENGTH)
    """The pKind of its ticks."""
    declared = models.BooleanField(default=True)
    """False if it comes from `install_tick`, in which case workers never remove it."""
    paused = models.BooleanField(_("paused"), default=False)
    description = UnicodeTextField(default="")
    error = UnicodeTextField(default="")
    """Why the latest refresh could not install every tick."""
    configHash = ExactCharField(max_length=validation.MAX_KEY_LENGTH, default="")
    """Empty before the first install, and once the schedule has been removed."""
    history = models.JSONField(default=list)
    """The latest configuration hashes, in the order in which they were first seen."""
    mark = models.BigIntegerField(null=True)
    """The high-water mark: no tick up to this nominal time is installed again."""
    resetAt = models.BigIntegerField(null=True)
    """The ticks due after this were deleted, so they may be installed again despite the mark."""
    offered = models.JSONField(default=list)
    """The nominal and due times of the coming ticks that were installed and not withdrawn.

    One that has been cancelled or run early stays here, so that no reset brings it back.
    """
    nextRunAt = models.BigIntegerField(null=True)
    """A worker saw every earlier tick fall due. So a value far in the past means downtime."""
    lastRunAt = models.BigIntegerField(null=True)
    visitedAt = models.BigIntegerField(null=True)
    revision = models.BigIntegerField(default=0)

    objects = PrimaryQuerySet.as_manager()

    class Meta:
        db_table = "delayed_queue_schedule"
        verbose_name = _("schedule")
        verbose_name_plural = _("schedules")
        constraints = [
            models.UniqueConstraint(fields=["queue", "name"], name="delayed_queue_schedule_name")
        ]

    def __str__(self) -> str:
        return f"{self.queue}: {self.name}"


class ScheduleRun(models.Model):
    """A schedule's last attempt that has ended.

    It has a table of its own, since an ack must not wait for a lock on the schedule's row.
    """

    id = models.BigAutoField(primary_key=True)
    queue = ExactCharField(max_length=validation.MAX_KIND_LENGTH)
    name = ExactCharField(max_length=MAX_NAME_LENGTH)
    startedAt = EpochField()
    outcome = models.CharField(max_length=16)

    objects = PrimaryQuerySet.as_manager()

    class Meta:
        db_table = "delayed_queue_schedule_run"
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(fields=["name", "queue"], name="delayed_queue_run_name")
        ]

    def __str__(self) -> str:
        return f"{self.queue}: {self.name}"
