"""The schedules that the code declares or installs. Stored ones have a list of their own."""

import logging
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.models import CHANGE, LogEntry
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from .. import cron
from ..cron import control
from ..cron.control import run_stored_now
from ..db.store import Store
from ..exceptions import DelayQueueError, InvalidArgument
from ..lifecycle.exits import summary_of
from ..models import StoredSchedule
from . import display, search
from .base import Pages, ReportAdmin

logger = logging.getLogger("django_delayqueue")

STATUSES = {
    "active": _("active"),
    "paused": _("paused"),
    "pending": _("waits for a worker"),
    "failing": _("failing"),
    "undeclared": _("not in this code"),
    "invalid": _("invalid"),
    "ended": _("ended"),
}
ACTIONS = {
    "pause": (cron.pause, _("“%s” is paused.")),
    "resume": (cron.resume, _("“%s” was resumed.")),
    "run_now": (cron.run_now, _("“%s” has an extra message, which is due now.")),
}


def badges(schedule: cron.ScheduleInfo) -> SafeString:
    label = STATUSES[schedule.status]
    if not schedule.lacks_worker:
        return display.badge(schedule.status, label)
    alarm = display.badge("failing", gettext("no worker"))
    return format_html("{} {}", display.badge("unattended", label), alarm)


class ScheduleAdmin(ReportAdmin):
    class Media:
        css = {"all": ["delayqueue/schedules.css"]}

    def report(self, request: HttpRequest, context: dict[str, Any]) -> HttpResponse:
        page = Paginator(cron.schedules(stored=False), self.list_per_page).get_page(
            request.GET.get("p")
        )
        rows = [self._row(request, schedule) for schedule in page]
        context["stored_url"] = self.list_url(request, StoredSchedule)
        return self.render_page(request, "schedules", rows=rows, page=page, **context)

    def _row(self, request: HttpRequest, schedule: cron.ScheduleInfo) -> dict[str, Any]:
        ticks = {"queue": schedule.queue, "q": search.term("schedule", schedule.name)}
        return {
            "schedule": schedule,
            "url": self.list_url(request, Store.of(schedule.queue).model, **ticks),
            "status": badges(schedule),
            "next": display.when(schedule.next_run),
            "last": display.when(schedule.last_run),
        }

    def act(self, request: HttpRequest, action: str) -> None:
        queue, name = request.POST.get("queue", ""), request.POST.get("name", "")
        if action not in ACTIONS:
            self.message_user(request, gettext("There is no such action."), messages.ERROR)
            return
        carry_out, done = ACTIONS[action]
        try:
            # The functions of `cron` reach stored schedules too, which have their own permissions.
            if control.find_stored(queue, name):
                raise InvalidArgument(gettext("“%s” is among the stored schedules.") % name)
            carry_out(queue, name)
        except DelayQueueError as error:
            self.message_user(request, str(error), messages.ERROR)
        except Exception as error:  # the project's own payload function may raise anything
            logger.exception("Could not %s the schedule %r of %r.", action, name, queue)
            self.message_user(request, repr(error), messages.ERROR)
        else:
            self.write_log(request, f"{queue}: {name}", done % name)
            self.message_user(request, done % name, messages.SUCCESS)


# JOINED Pausing, resuming and running stored schedules, from their list or from one's own page.

Rows = QuerySet[StoredSchedule]

MOST_RUN_AT_ONCE = 1000
MOST_NAMED = 10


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
    """Leave out those whose task the user may not run, and say so."""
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


def _log(request: HttpRequest, rows: Any, note: str) -> None:
    user_id: Any = request.user.pk
    LogEntry.objects.log_actions(user_id, rows, CHANGE, note)


def _report(pages: Pages, request: HttpRequest, count: int, text: str) -> None:
    if count:
        pages.message_user(request, text % count, messages.SUCCESS)
    else:
        pages.message_user(request, gettext("Nothing was changed."), messages.WARNING)
