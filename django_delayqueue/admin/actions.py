"""What an operator can do to messages. Each is one call of the queryset API."""

from collections.abc import Callable
from datetime import datetime

from django.db.models import Model, QuerySet
from django.utils.text import format_lazy
from django.utils.translation import gettext, ngettext_lazy
from django.utils.translation import gettext_lazy as _

from ..db.columns import shape_of
from ..groups import status
from ..lifecycle import bulk
from ..models import (
    AbstractDelayedMessage,
    ArchivedMessage,
    ArchiveQuerySet,
    MessageQuerySet,
    Queued,
    QueuedQuerySet,
)
from ..models.columns import state_of
from ..models.querysets import in_state
from . import surprises
from .base import COUNT_LIMIT
from .confirmation import action
from .forms import PriorityForm, RescheduleForm

Messages = MessageQuerySet[AbstractDelayedMessage]

_BUSY = _("That happens to one that is running, or has just run.")


def _waits_go_on(rows: QuerySet[Model]) -> str | None:
    """A note that a new due time ends no workflow's wait, if any of the rows has one."""
    waiting = rows.exclude(in_state("due") | in_state("running") | in_state("retrying"))
    if not (shape_of(rows.model).has_keys and waiting.filter(waitsFor__isnull=False).exists()):
        return None
    return gettext(
        "This ends no wait: a handler that sleeps, or waits for an event or its children, goes "
        "back to waiting. A message's own page can end its sleep or send it an event."
    )


def _shared(rows: QuerySet[Model], column: str) -> object:
    """The value that the rows have in common, or None."""
    values = set(rows.values_list(column, flat=True)[:COUNT_LIMIT])
    return values.pop() if len(values) == 1 else None


def _due_time(rows: QuerySet[Model]) -> dict[str, object]:
    has_none = rows.filter(in_state("running") | in_state("blocked")).exists()
    return {"at": None if has_none else _shared(rows, "scheduledAt")}


def _can_be_retried(row: ArchivedMessage) -> bool:
    from .facts import why_not_retried  # late, so that a process starts without it

    return row.outcome != "succeeded" and not why_not_retried(row)


def _in_chunks(rows: ArchiveQuerySet, change: Callable[[ArchiveQuerySet], int]) -> int:
    """Apply to the archive an action that is not made of `bulk`'s chunks itself."""
    table, count = rows.model.objects.using(rows.db).only("pk"), 0
    for chunk in bulk.walk(rows, "pKind", "pKey"):
        if changed := change(table.filter(pk__in=[pk for pk, *_key in chunk])):
            bulk.count_changed(rows.db, [(kind, key) for _pk, kind, key in chunk])
        count += changed
    return count


@action(
    _("Run now"),
    ngettext_lazy("%d message is due now.", "%d messages are due now."),
    suits=lambda row: state_of(row) not in ("blocked", "due"),
    passes_over=format_lazy(
        "{} {} {}",
        _BUSY,
        _("A blocked one has to wait for its group, its children or an event."),
        _("One that is due already keeps its position: raise its priority instead."),
    ),
    surprises=lambda rows, values: surprises.of_ending_holds(rows),
    caveat=_waits_go_on,
)
def run_now(rows: Messages, force: bool = False) -> int:
    return rows.exclude(in_state("due") | in_state("blocked")).reschedule(force=force)


@action(
    _("Reschedule"),
    ngettext_lazy("%d message was rescheduled.", "%d messages were rescheduled."),
    form=RescheduleForm,
    passes_over=format_lazy("{} {}", _BUSY, _("An offset moves no held or finished message.")),
    surprises=lambda rows, values: surprises.of_rescheduling(rows, **values),
    initial=_due_time,
    caveat=_waits_go_on,
)
def reschedule(rows: Messages, at: datetime | None, offset: float, force: bool = False) -> int:
    return rows.reschedule(at=at, force=force) if at else rows.shift(offset, force=force)


@action(
    _("Change priority"),
    ngettext_lazy("%d message has the new priority.", "%d messages have the new priority."),
    form=PriorityForm,
    initial=lambda rows: {"priority": _shared(rows, "priority")},
    passes_over=_BUSY,
)
def prioritize(rows: Messages, priority: int, force: bool = False) -> int:
    return rows.prioritize(priority, force=force)


@action(
    _("Hold"),
    ngettext_lazy("%d message was put on hold.", "%d messages were put on hold."),
    suits=lambda row: state_of(row) != "held",
    passes_over=_("That happens to one that is held already, is running, or has just run."),
)
def hold(rows: Messages, force: bool = False) -> int:
    return rows.hold(force=force)


@action(
    _("Unhold"),
    ngettext_lazy("%d message was taken off hold.", "%d messages were taken off hold."),
    suits=lambda row: state_of(row) == "held",
    passes_over=_("That happens to one that is not held."),
    surprises=lambda rows, values: surprises.of_unholding(rows),
    can_force=False,
)
def unhold(rows: Messages) -> int:
    return rows.unhold()


@action(
    _("Cancel"),
    ngettext_lazy("%d message was cancelled.", "%d messages were cancelled."),
    warning=_(
        "A cancelled message moves to the finished messages, where it can be retried. Its "
        "unfinished children and all their descendants are cancelled too, even running ones."
    ),
    permission="delete",
    passes_over=_BUSY,
)
def cancel(rows: Messages, force: bool = False) -> int:
    return rows.cancel(force=force)


@action(
    _("Send now"),
    ngettext_lazy("%d message is due now.", "%d messages are due now."),
    warning=_("Attempts start afresh, and what has succeeded once will be done a second time."),
    passes_over=_("That happens to one that is running."),
    surprises=lambda rows, values: surprises.of_ending_stops(rows),
)
def send_now(rows: QueuedQuerySet[Queued], force: bool = False) -> int:
    return rows.schedule(force=force)


@action(
    _("Stop"),
    ngettext_lazy("%d message was stopped.", "%d messages were stopped."),
    passes_over=_("That happens to one that is running, has run already, or has no next attempt."),
)
def stop(rows: QueuedQuerySet[Queued], force: bool = False) -> int:
    return rows.unschedule(force=force)


@action(
    _("Resume"),
    ngettext_lazy("%d message has its time back.", "%d messages have their times back."),
    passes_over=_("That happens to one that is not stopped."),
    surprises=lambda rows, values: surprises.of_resuming(rows),
    can_force=False,
)
def resume(rows: QueuedQuerySet[Queued]) -> int:
    return rows.resume()


@action(
    _("Retry"),
    ngettext_lazy("%d message is back in its queue.", "%d messages are back in their queues."),
    suits=_can_be_retried,
    passes_over=_(
        "That happens to one that succeeded, or whose key has been offered again since or is on a "
        "cancel list."
    ),
    surprises=lambda rows, values: surprises.of_retrying(rows),
    can_force=False,
)
def retry(rows: ArchiveQuerySet) -> int:
    return rows.exclude(outcome="succeeded").requeue()


@action(
    _("Skip"),
    ngettext_lazy(
        "%d dead letter no longer stops its group.", "%d dead letters no longer stop their groups."
    ),
    warning=_(
        "The group goes on without it. The dead letter is kept, but if it is retried later, it "
        "goes to the back of its group."
    ),
    suits=status.is_stopping,
    passes_over=_("That happens to one that does not stop a group."),
    can_force=False,
)
def skip(rows: ArchiveQuerySet) -> int:
    return _in_chunks(rows.stopping(), ArchiveQuerySet.skip)


@action(
    _("Send again"),
    ngettext_lazy("%d message was sent again.", "%d messages were sent again."),
    warning=_("What has succeeded once will be done a second time."),
    suits=lambda row: row.outcome == "succeeded",
    passes_over=_(
        "That happens to one that is not its key's newest, or whose key is in its queue already."
    ),
    surprises=lambda rows, values: surprises.of_retrying(rows),
    can_force=False,
)
def send_again(rows: ArchiveQuerySet) -> int:
    return rows.requeue()


@action(
    _("Discard"),
    ngettext_lazy("%d message was discarded.", "%d messages were discarded."),
    warning=_("A discarded message is deleted for good."),
    permission="delete",
    passes_over=_("That happens to one that has been removed in the meantime."),
    can_force=False,
)
def discard(rows: ArchiveQuerySet) -> int:
    return _in_chunks(rows, lambda chunk: chunk.delete()[0])
