"""The schedules that the code declares or installs. Stored ones have a list of their own."""

import logging

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from .. import cron
from ..cron import control, status
from ..db.store import Store
from ..exceptions import DelayQueueError, InvalidArgument
from ..models import ArchivedMessage, StoredSchedule
from . import display, search
from .base import Context, ReportAdmin, may_see_payloads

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
    """A schedule's status, with an alarm if no worker runs it."""
    label = STATUSES[schedule.status]
    if not schedule.lacks_worker:
        return display.badge(schedule.status, label)
    alarm = display.badge("failing", gettext("no worker"))
    return format_html("{} {}", display.badge("unattended", label), alarm)


def last_run(schedule: cron.ScheduleInfo) -> SafeString:
    """When a schedule last ran and how that ended, with the ticks that it has skipped."""
    html = format_html("{}", "–")  # noqa: RUF001
    if outcome := schedule.last_outcome:
        badge = display.badge(outcome, ArchivedMessage.Outcome(outcome).label)
        html = format_html("{} {}", display.when(schedule.last_run), badge)
    if count := schedule.skipped:
        text = ngettext("{count} tick skipped, {when}", "{count} ticks skipped, last {when}", count)
        note = format_html(text, count=count, when=display.when(schedule.last_skipped))
        html = format_html('{} <span class="dq-aside">{}</span>', html, note)
    return html


class ScheduleAdmin(ReportAdmin):
    """The Schedules page, with buttons to pause, resume and run each."""

    class Media:
        css = {"all": ["delayqueue/schedules.css"]}

    def report(self, request: HttpRequest, context: Context) -> HttpResponse:
        queue, name = (request.GET.get(each, "").replace("\0", "") for each in ("queue", "after"))
        shown, last = status.page((queue, name), self.list_per_page)
        rows = [self._row(request, schedule) for schedule in shown]
        context |= {"is_first": not queue, "next": last}
        context["stored_url"] = self.list_url(request, StoredSchedule)
        return self.render_page(request, "schedules", rows=rows, **context)

    def _row(self, request: HttpRequest, schedule: cron.ScheduleInfo) -> Context:
        ticks = {"queue": schedule.queue, "q": search.term("schedule", schedule.name)}
        description = schedule.description
        if schedule.status == "failing" and schedule.problem and not may_see_payloads(request):
            error_class = display.error_class(schedule.problem) or ""
            description = description.removesuffix(schedule.problem) + error_class
        return {
            "schedule": schedule,
            "description": description,
            "url": self.list_url(request, Store.of(schedule.queue).model, **ticks),
            "status": badges(schedule),
            "next": display.when(schedule.next_run),
            "last": last_run(schedule),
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
            shown = repr(error) if may_see_payloads(request) else type(error).__name__
            self.message_user(request, shown, messages.ERROR)
        else:
            self.write_log(request, f"{queue}: {name}", done % name)
            self.message_user(request, done % name, messages.SUCCESS)
