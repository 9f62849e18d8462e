"""The actions and filters of the list of stored schedules."""

from collections.abc import Iterable
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.models import CHANGE, LogEntry
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ..core import clock, registry, validation
from ..cron.checking import problems_for_workers
from ..cron.control import run_stored_now
from ..cron.downtime import MOST_GRACE_MS
from ..exceptions import DelayQueueError
from ..lifecycle.exits import summary_of
from ..models import StoredSchedule
from .base import ModelAdmin, Pages
from .filters import MAX_CHOICES, Choices, Filter
from .forms import as_validation_error

Rows = QuerySet[StoredSchedule]

MOST_RUN_AT_ONCE = 1000
MOST_NAMED = 10
MOST_CHECKED = 1000

_GOING_ON = Q(enabled=True, look_at__isnull=False)


@admin.action(description=_("Pause"), permissions=["change"])
def pause(pages: Pages, request: HttpRequest, rows: Rows) -> None:
    count = _set_enabled(request, _permitted(pages, request, rows), False, gettext("Paused."))
    text = ngettext("%d schedule was paused.", "%d schedules were paused.", count)
    _report(pages, request, count, text)


@admin.action(description=_("Resume"), permissions=["change"])
def resume(pages: Pages, request: HttpRequest, rows: Rows) -> None:
    count = _set_enabled(request, _permitted(pages, request, rows), True, gettext("Resumed."))
    text = ngettext("%d schedule was resumed.", "%d schedules were resumed.", count)
    _report(pages, request, count, text)


@admin.action(description=_("Run now"), permissions=["change"])
def run_now(pages: Pages, request: HttpRequest, rows: Rows) -> HttpResponse | None:
    chosen = list(_permitted(pages, request, rows)[: MOST_RUN_AT_ONCE + 1])
    if len(chosen) > MOST_RUN_AT_ONCE:
        text = gettext("Choose at most %d schedules to run at once.") % MOST_RUN_AT_ONCE
        pages.message_user(request, text, messages.ERROR)
        return None
    if len(chosen) > 1 and "confirmed" not in request.POST:
        return _ask_first(pages, request, chosen)
    ran, failures = [], []
    for row in chosen:
        try:
            run_stored_now(row)
        except Exception as error:  # a serializer or a middleware may raise anything
            reason = error if isinstance(error, DelayQueueError) else summary_of(error)
            failures.append(
                gettext("“%(name)s” could not run: %(why)s") % {"name": row, "why": reason}
            )
        else:
            ran.append(row)
    for text in failures[:MOST_NAMED]:
        pages.message_user(request, text, messages.ERROR)
    _log(request, ran, gettext("Run now."))
    text = ngettext(
        "%d schedule has an extra message, which is due now.",
        "%d schedules have an extra message, which is due now.",
        len(ran),
    )
    _report(pages, request, len(ran), text)
    return None


BY_NAME = {"pause": pause, "resume": resume, "run_now": run_now}


def _permitted(pages: Pages, request: HttpRequest, rows: Rows) -> Rows:
    """Leave out the schedules whose task the user may not run, and say so."""
    paths = rows.exclude(task="").order_by().values_list("task", flat=True).distinct()
    closed = sorted(path for path in paths if not pages.may_run_task(request, path))
    if closed:
        text = gettext("Schedules of these tasks were left out, as they are for superusers: %s.")
        pages.message_user(request, text % ", ".join(closed[:MOST_NAMED]), messages.WARNING)
    return rows.exclude(task__in=closed)


def _ask_first(pages: Pages, request: HttpRequest, chosen: list[StoredSchedule]) -> HttpResponse:
    hidden = [("action", "run_now"), ("confirmed", "yes")]
    hidden += [(ACTION_CHECKBOX_NAME, pk) for pk in request.POST.getlist(ACTION_CHECKBOX_NAME)]
    hidden += [("select_across", request.POST.get("select_across", "0"))]
    return pages.render_form(
        request,
        forms.Form(),
        title=gettext("Run now"),
        lead=gettext(
            "Each of these %d schedules will send a message at once, even if it is paused:"
        )
        % len(chosen),
        named=chosen[:MOST_NAMED],
        has_more=len(chosen) > MOST_NAMED,
        hidden=hidden,
        submit=gettext("Run now"),
        back=request.get_full_path(),
    )


def _set_enabled(request: HttpRequest, rows: Rows, enabled: bool, note: str) -> int:
    others = rows.exclude(enabled=enabled)
    named = list(others.only("queue", "name"))
    count = others.update(enabled=enabled)
    _log(request, named, note)
    return count


def _log(request: HttpRequest, rows: Iterable[StoredSchedule], note: str) -> None:
    user_id: Any = request.user.pk
    LogEntry.objects.log_actions(user_id, rows, CHANGE, note)


def _report(pages: Pages, request: HttpRequest, count: int, text: str) -> None:
    if count:
        pages.message_user(request, text % count, messages.SUCCESS)
    else:
        pages.message_user(request, gettext("Nothing was changed."), messages.WARNING)


class QueueFilter(Filter):
    title = _("queue")
    parameter_name = "queue"

    def lookups(self, request: HttpRequest, model_admin: ModelAdmin) -> Choices:
        declared = sorted({queue.name for queue in list(registry.kinds.values())})
        return [
            (name, name) for name in sorted({*declared[:MAX_CHOICES], self.value() or ""} - {""})
        ]

    def narrow(self, rows: QuerySet[Any], value: str) -> Rows:
        with as_validation_error():
            return rows.filter(queue=validation.name(value))


class StatusFilter(Filter):
    title = _("status")
    parameter_name = "status"
    options = {
        "active": _("active"),
        "paused": _("paused"),
        "failing": _("failing or invalid"),
        "overdue": _("overdue"),
        "ended": _("ended"),
    }

    def narrow(self, rows: QuerySet[Any], value: str) -> Rows:
        if value in ("active", "failing"):
            cannot_run = _cannot_run(rows)
            return rows.filter(_GOING_ON, cannot_run if value == "failing" else ~cannot_run)
        conditions = {
            "paused": Q(enabled=False),
            "overdue": Q(next_run_at__lt=clock.after(-MOST_GRACE_MS)),
            "ended": Q(enabled=True, look_at__isnull=True),
        }
        return rows.filter(conditions[value])


def _cannot_run(rows: Rows) -> Q:
    """Match the schedules that are failing or invalid.

    SQL cannot tell whether a task is gone or a payload fits, so the next to run are checked.
    """
    declared = {queue.name for queue in list(registry.kinds.values())}
    known = ~Q(error="") | ~Q(queue__in=declared)
    others = rows.filter(_GOING_ON, ~known).order_by("look_at")[:MOST_CHECKED]
    return known | Q(pk__in=[row.pk for row in others if problems_for_workers(row).stop_workers])
