"""`Queued`: queue state on a table that a project already has."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Self, TypeVar

from django.db import models
from django.db.models.signals import class_prepared
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _

from .. import _compat
from ..core import clock, registry, validation
from ..core.utils import alters_data, async_twin, queryset_action
from ..db import PerRow
from ..db.store import Store
from ..exceptions import InvalidArgument
from ..lifecycle import bulk
from ..lifecycle.exits import Changed, Exits
from ..lifecycle.keys import LockedRow
from .columns import Claimable
from .querysets import ClaimableQuerySet

M = TypeVar("M", bound=models.Model)

POLL_INDEX = ["priority", "scheduledAt"]

# A stopped row keeps its due time in `lockOwner`, so that a project's table needs no column for it.
_STOPPED = "stopped, was due at "
IS_STOPPED = models.Q(scheduledAt__isnull=True, lockOwner__startswith=_STOPPED)


def time_in(note: str | None) -> int:
    """The due time, in ms, that a stopped row has in its `lockOwner`."""
    return int(str(note).removeprefix(_STOPPED))


def stopped_time(row: Claimable) -> datetime | None:
    """When a row was due, if it is stopped."""
    is_stopped = row.scheduledAt is None and (row.lockOwner or "").startswith(_STOPPED)
    return clock.to_datetime(time_in(row.lockOwner)) if is_stopped else None


def _stop(store: Store, rows: Sequence[LockedRow]) -> Exits:
    now = clock.now_ms()  # A running row's `scheduledAt` is the end of its lease.
    due_times = {row.id: now if row.lease_token else row.scheduled_at for row in rows}
    notes = PerRow({id: f"{_STOPPED}{due_at}" for id, due_at in due_times.items()})
    return dict.fromkeys(rows, Changed({"scheduledAt": None, "lockOwner": notes}))


def _resume(store: Store, rows: Sequence[LockedRow]) -> Exits:
    due_times = PerRow({row.id: time_in(row.owner) for row in rows})
    return dict.fromkeys(rows, Changed({"scheduledAt": due_times}))


class QueuedQuerySet(ClaimableQuerySet[M]):
    """The rows of a `Queued` model, as `queue.messages` gives them."""

    def unattempted(self) -> Self:
        return self.filter(lastOutcome=Queued.LastOutcome.UNATTEMPTED)

    def succeeded(self) -> Self:
        return self.filter(lastOutcome=Queued.LastOutcome.SUCCEEDED)

    def failed(self) -> Self:
        """Those whose last attempt failed, whether or not another is scheduled."""
        return self.filter(lastOutcome=Queued.LastOutcome.FAILED)

    def stopped(self) -> Self:
        """Those whose next attempt was taken away by `unschedule`."""
        return self.filter(IS_STOPPED)

    @queryset_action
    def schedule(
        self,
        *,
        at: datetime | None = None,
        delay: clock.Duration | None = None,
        priority: int | None = None,
        force: bool = False,
    ) -> int:
        """Start afresh, whatever happened before."""
        changes = {} if priority is None else {"priority": validation.priority(priority)}
        return bulk.change(
            self._unless_running(force),
            scheduledAt=validation.due_ms(at, delay, clock.now_ms()),
            lastOutcome=Queued.LastOutcome.UNATTEMPTED.value,
            **dict.fromkeys(("attemptCount", "lapseCount", "failureCount"), 0),
            **dict.fromkeys(("lastAttemptAt", "lastError")),
            **changes,
        )

    @queryset_action
    def unschedule(self, *, force: bool = False) -> int:
        """Make no further attempt, and keep the record of those made."""
        return bulk.act(self._with_due_time(force), _stop)

    @queryset_action
    def resume(self) -> int:
        """Give those that were stopped their due times back."""
        return bulk.act(self._unless_running(force=True).stopped(), _resume)

    aschedule = async_twin(schedule)
    aunschedule = async_twin(unschedule)
    aresume = async_twin(resume)


class Queued(Claimable):
    """Makes each row of a model a message that is never deleted. Declare `Queue(model=...)` too."""

    class LastOutcome(models.TextChoices):
        UNATTEMPTED = "unattempted", _("not attempted")
        SUCCEEDED = "succeeded", _("succeeded")
        FAILED = "failed", _("failed")

    lastOutcome = models.CharField(
        _("last outcome"),
        max_length=16,
        choices=LastOutcome,
        default=LastOutcome.UNATTEMPTED.value,
        db_default=LastOutcome.UNATTEMPTED.value,
        editable=False,
    )

    class Meta:
        abstract = True

    @property
    def next_attempt_at(self) -> datetime | None:
        """When it is next due. None while it runs, and when nothing is scheduled."""
        return None if self.is_running else self.scheduledAt

    @alters_data
    def schedule(
        self,
        *,
        at: datetime | None = None,
        delay: clock.Duration | None = None,
        priority: int | None = None,
    ) -> None:
        """Make it due, as an offer would: afresh, and even if it is running."""
        self._own_row().schedule(at=at, delay=delay, priority=priority, force=True)
        self._refresh_queue_state()

    @alters_data
    def unschedule(self) -> None:
        self._own_row().unschedule(force=True)
        self._refresh_queue_state()

    @alters_data
    def prioritize(self, priority: int) -> bool:
        """Change its priority. Returns False, and changes nothing, if it is running."""
        changed = self._own_row().prioritize(priority)
        self._refresh_queue_state()
        return bool(changed)

    aschedule = async_twin(schedule)
    aunschedule = async_twin(unschedule)
    aprioritize = async_twin(prioritize)

    # These three note which row the queue's columns came from, so that a copy can be told.

    def save(self, *args: Any, **kwargs: Any) -> None:
        super().save(*args, **kwargs)
        self._queue_state_of = self.pk

    @classmethod
    def from_db(cls, *args: Any, **kwargs: Any) -> Self:
        row = super().from_db(*args, **kwargs)
        row._queue_state_of = row.pk
        return row

    def refresh_from_db(self, *args: Any, **kwargs: Any) -> None:
        super().refresh_from_db(*args, **kwargs)
        self._queue_state_of = self.pk

    def _own_row(self) -> "QueuedQuerySet[Queued]":
        if self._state.adding:
            raise InvalidArgument(f"Save this {self._meta.verbose_name} before scheduling it.")
        return queued_rows(type(self)).filter(pk=self.pk)

    def _refresh_queue_state(self) -> None:
        self.refresh_from_db(using=self._own_row().db, fields=list(_COLUMNS))


def queued_rows(model: type[models.Model]) -> QueuedQuerySet[Any]:
    """All the rows of a `Queued` model, in its queue's database."""
    store = Store.of(registry.queue_on(model))
    return QueuedQuerySet[Any](store.model, using=store.using)


_COLUMNS = {field.name for field in Queued._meta.fields}
# save() writes every column, so a stale instance would undo a claim or revive finished work.
_compat.exclude_from_updates(Queued, _COLUMNS)


def _start_a_copy_afresh(row: Queued) -> None:
    """Reset a copied row's queue state, or it would be sent unasked, or pass for sent."""
    if getattr(row, "_queue_state_of", row.pk) != row.pk:
        for field in Queued._meta.fields:
            if field.name != "priority":
                setattr(row, field.name, field.get_default())


_compat.call_before_saving(Queued, _start_a_copy_afresh)


@receiver(class_prepared)
def _add_poll_index(sender: type[models.Model], **kwargs: object) -> None:
    # Not in Meta, because an existing model's own Meta would silently replace it.
    meta = sender._meta
    has_columns = issubclass(sender, Queued) and meta.get_field("scheduledAt") in meta.local_fields
    if has_columns and all(index.fields != POLL_INDEX for index in meta.indexes):
        _compat.add_index(sender, models.Index(fields=POLL_INDEX))
