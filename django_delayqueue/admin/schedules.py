"""The schedules that the code declares or installs. Stored ones have a list of their own."""

import logging

from django.contrib import messages
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from .. import cron
from ..cron import control
from ..db.store import Store
from ..exceptions import DelayQueueError, InvalidArgument
from ..models import StoredSchedule
from . import display, search
from .base import Context, ReportAdmin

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


class ScheduleAdmin(ReportAdmin):
    """The Schedules page, with buttons to pause, resume and run each."""

    class Media:
        css = {"all": ["delayqueue/schedules.css"]}

    def report(self, request: HttpRequest, context: Context) -> HttpResponse:
        page = Paginator(cron.schedules(stored=False), self.list_per_page).get_page(
            request.GET.get("p")
        )
        rows = [self._row(request, schedule) for schedule in page]
        context["stored_url"] = self.list_url(request, StoredSchedule)
        return self.render_page(request, "schedules", rows=rows, page=page, **context)

    def _row(self, request: HttpRequest, schedule: cron.ScheduleInfo) -> Context:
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
