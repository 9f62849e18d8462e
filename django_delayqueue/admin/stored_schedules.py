"""Django's own list and form for stored schedules, with their status and their next runs."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from datetime import datetime
from functools import partial
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.utils import unquote
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.forms import BaseForm
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.template.loader import render_to_string
from django.urls import URLPattern
from django.utils import dateformat, formats
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_POST

from ..core import clock, registry
from ..cron.rules import zone_of
from ..cron.status import Staffing, stored_info
from ..cron.timetables import has_tasks
from ..db.store import Store, database_of
from ..exceptions import DelayQueueError
from ..models import DelayedMessage, StoredSchedule
from ..status import inventory
from . import display, schedule_actions, search
from .base import (
    TEMPLATES,
    Context,
    Pages,
    db_parameter,
    require,
    without_request_transaction,
)
from .filters import DatabaseFilter
from .schedule_actions import QueueFilter, StatusFilter
from .schedule_forms import TIMES, PayloadField, StoredScheduleForm, period_text
from .schedules import badges


class StoredScheduleAdmin(Pages):
    form = StoredScheduleForm
    change_list_template = f"{TEMPLATES}/stored_schedules.html"
    change_form_template = f"{TEMPLATES}/stored_schedule.html"
    actions = list(schedule_actions.BY_NAME.values())
    list_display = ["name", "status", "target", "times", "next_run", "last_run"]
    list_filter = [DatabaseFilter, QueueFilter, StatusFilter]
    search_fields = ["name", "task", "group"]
    readonly_fields = ["saved_status", "last_run", "next_runs", "shown_payload"]
    ordering = ["name", "queue"]
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False

    class Media:
        css = {"all": ["delayqueue/schedules.css"]}
        js = ["delayqueue/next_runs.js", "delayqueue/save_first.js"]

    def get_urls(self) -> list[URLPattern]:
        return [
            self.page_path("next-runs/", self.next_runs_view, "next_runs"),
            self.page_path("<path:object_id>/act/", require_POST(self.act_view), "act"),
            *without_request_transaction(super().get_urls()),
        ]

    # Schedules are in their queue's database

    def databases(self) -> list[str]:
        return inventory.databases()

    def _database(self, request: HttpRequest) -> str:
        """The database that the request names, or that the list was filtered by."""
        of_list = QueryDict(request.GET.get("_changelist_filters", ""))
        wanted = request.GET.get("db") or of_list.get("db")
        return wanted if wanted in self.databases() else database_of(None, self.model)

    def get_queryset(self, request: HttpRequest) -> QuerySet[StoredSchedule]:
        return super().get_queryset(request).using(self._database(request))

    # A schedule is read-only for whoever may not run its task

    def may_run(self, request: HttpRequest, row: StoredSchedule) -> bool:
        return not row.task or self.may_run_task(request, row.task)

    def has_change_permission(
        self, request: HttpRequest, obj: StoredSchedule | None = None
    ) -> bool:
        """Refuse a schedule whose task the user may not run.

        The row is read again, since a form with errors has left its values in `obj`.
        """
        saved = obj and self.model._base_manager.using(obj._state.db).filter(pk=obj.pk).first()
        is_closed = saved and not self.may_run(request, saved)
        return not is_closed and super().has_change_permission(request, obj)

    def save_model(
        self, request: HttpRequest, obj: StoredSchedule, form: BaseForm, change: bool
    ) -> None:
        """Check the task again, for a subclass with a form of its own or with `list_editable`."""
        require(self.may_run(request, obj))
        require(not change or self.has_change_permission(request, obj))
        super().save_model(request, obj, form, change)

    # The list

    def get_changelist_instance(self, request: HttpRequest) -> ChangeList:
        try:
            changelist, staffing = super().get_changelist_instance(request), Staffing()
        except ValidationError as error:  # from a filter
            raise IncorrectLookupParameters(error) from error
        for row in changelist.result_list:
            row._staffing = staffing  # so that the workers are read once for the whole page
        return changelist

    def response_action(
        self, request: HttpRequest, *args: Any, **kwargs: Any
    ) -> HttpResponse | None:
        try:
            for pk in request.POST.getlist(ACTION_CHECKBOX_NAME):
                self.opts.pk.clean(pk, None)
        except ValidationError:
            self.message_user(request, gettext("There is no such schedule."), messages.ERROR)
            return None
        return super().response_action(request, *args, **kwargs)

    @admin.display(description=_("status"))
    def status(self, row: Any) -> str:
        info = stored_info(row, row._staffing)
        return format_html(
            '{} <span class="dq-trouble">{}</span>', badges(info), info.problem or ""
        )

    @admin.display(description=_("queue"), ordering="queue")
    def target(self, row: StoredSchedule) -> str:
        return format_html('{} <span class="dq-aside">{}</span>', row.queue, row.task)

    @admin.display(description=_("when"))
    def times(self, row: StoredSchedule) -> str:
        if row.every is not None:
            return gettext("every %s") % period_text(row.every)
        return format_html('<code>{}</code> <span class="dq-aside">{}</span>', row.cron, row.tz)

    @admin.display(description=_("next run"), ordering="next_run_at")
    def next_run(self, row: StoredSchedule) -> str:
        at = row.next_run_at
        if at and at > clock.now():
            with suppress(DelayQueueError):  # its status says what is wrong
                at = next(iter(row.next_runs(1)), None)  # even if no worker has replanned it yet
        return display.when(at) or self.get_empty_value_display()

    @admin.display(description=_("last run"), ordering="last_run_at")
    def last_run(self, row: StoredSchedule) -> str:
        return display.when(row.last_run_at) or self.get_empty_value_display()

    # One schedule

    def get_fieldsets(self, request: HttpRequest, obj: StoredSchedule | None = None) -> Any:
        if self.fieldsets or self.fields:
            return super().get_fieldsets(request, obj)
        task = ["task"] if has_tasks() or (obj and obj.task) else []
        is_editable = obj is None or self.has_change_permission(request, obj)
        what = ["name", "queue", *task, "payload" if is_editable else "shown_payload", "enabled"]
        return [
            (None, {"fields": [*(["saved_status", "last_run"] if obj else []), *what]}),
            (_("When"), {"fields": [*TIMES[:3], "next_runs", *TIMES[3:], "missed"]}),
            (_("Its messages"), {"fields": ["priority", "group"]}),
        ]

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        form: Any = super().get_form(request, *args, **kwargs)
        form.using = self._database(request)  # Django makes the class anew for each request
        form.may_run_task = staticmethod(partial(self.may_run_task, request))
        return form

    @admin.display(description=_("status"))
    def saved_status(self, row: StoredSchedule) -> str:
        """The status as stored, since a form with errors has left its values in `row`."""
        saved: Any = self.model._base_manager.using(row._state.db).get(pk=row.pk)
        saved._staffing = Staffing()
        return self.status(saved)

    @admin.display(description=_("payload"))
    def shown_payload(self, row: StoredSchedule) -> str:
        return format_html('<pre class="dq-code">{}</pre>', PayloadField.shown(row.payload))

    @admin.display(description=_("next runs"))
    def next_runs(self, row: StoredSchedule) -> str:
        html = '<div class="dq-next-runs" data-url="{}" aria-live="polite">{}</div>'
        return format_html(html, self.page_url("next_runs"), _preview(row))

    def next_runs_view(self, request: HttpRequest) -> HttpResponse:
        """The runs for a form's values as they are typed. It saves nothing."""
        require(self.has_add_permission(request) or self.has_view_or_change_permission(request))
        form = self.get_form(request, fields=TIMES)(request.GET)
        errors = [str(text) for name in TIMES for text in form.errors.get(name, ())]
        return HttpResponse(_preview(form.instance, errors))

    def render_change_form(
        self, request: HttpRequest, context: Context, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        if row := kwargs.get("obj"):
            context["messages_url"] = self._messages_url(request, row)
        return super().render_change_form(request, context, *args, **kwargs)

    def _messages_url(self, request: HttpRequest, row: StoredSchedule) -> str | None:
        ticks = {"q": search.term("schedule", row.name), "db": db_parameter(row._state.db)}
        queue = next(iter(registry.kinds_named(row.queue)), None)
        model = Store.of(queue).model if queue else DelayedMessage
        return self.list_url(request, model, queue=row.queue, **ticks)

    def act_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        """The buttons on a schedule's own page."""
        row = self.get_object(request, unquote(object_id))
        require(self.has_change_permission(request, row))
        action = schedule_actions.BY_NAME.get(request.POST.get("action", ""))
        if action is None:
            raise Http404
        if row is None:
            text = gettext("This schedule has been deleted, so nothing was done.")
            self.message_user(request, text, messages.WARNING)
            db = db_parameter(self._database(request))
            return HttpResponseRedirect(str(self.page_url("changelist", db=db)))
        action(self, request, self.get_queryset(request).filter(pk=row.pk))
        return HttpResponseRedirect(
            f"{self.page_url('change', object_id)}?{request.GET.urlencode()}"
        )


def _preview(row: StoredSchedule, errors: Sequence[str] = ()) -> SafeString:
    """A schedule's next runs as HTML. A paused one has them too, since they are being edited."""
    is_blank, runs = not row.cron and row.every is None, []
    if not (errors or is_blank):
        enabled = copy(row)
        enabled.enabled = True
        try:
            runs = [_shown(row, moment) for moment in enabled.next_runs()]
        except DelayQueueError as error:
            errors = [str(error)]
    context = {"runs": runs, "errors": dict.fromkeys(errors), "is_blank": is_blank}
    return render_to_string(f"{TEMPLATES}/next_runs.html", context)


def _shown(row: StoredSchedule, moment: datetime) -> dict[str, str]:
    """Show a run's time in the schedule's own zone, in which its expression is written."""
    zone = zone_of(row.tz or None)
    there = (clock.EPOCH + clock.to_ms(moment) * clock.MILLISECOND).astimezone(zone)
    weekday, time = dateformat.format(there, "D"), f"{there:%H:%M:%S %Z}"
    return {
        "iso": there.isoformat(),
        "text": f"{weekday}, {formats.date_format(there)}, {time}",
        "relative": display.relative(moment),
    }
