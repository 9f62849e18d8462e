"""Django's own list and form for stored schedules, with their status and their next runs."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, cast

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.utils import unquote
from django.contrib.admin.views.main import PAGE_VAR, ChangeList
from django.core.exceptions import ValidationError
from django.core.paginator import Page, Paginator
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
from ..cron import editing
from ..cron.checking import problems_for_workers
from ..cron.rules import period_text, zone_of
from ..cron.status import stored_infos
from ..cron.timetables import has_tasks
from ..db.store import Store, database_of
from ..exceptions import DelayQueueError
from ..models import DelayedMessage, StoredSchedule
from ..status import inventory
from ..status.counting import Count
from . import display, schedule_actions, search
from .base import (
    COUNT_LIMIT,
    TEMPLATES,
    Context,
    Pages,
    db_parameter,
    may_see_payloads,
    require,
    without_request_transaction,
)
from .filters import DatabaseFilter
from .schedule_actions import QueueFilter, StatusFilter
from .schedule_forms import OPTIONS, TIMES, PayloadField, StoredScheduleForm, version_of
from .schedules import badges, last_run


class _AtLeast(int):
    """A count that was stopped early, and says so wherever Django's list shows it."""

    def __str__(self) -> str:
        return display.number(Count(self - 1, capped=True))


class _Paginator(Paginator):  # type: ignore[type-arg]
    """Finds a page's ids in an index first. Asked for whole rows, MySQL sorts the table."""

    def page(self, number: int | str) -> "Page[StoredSchedule]":
        page: Any = super().page(number)
        rows: Any = self.object_list
        page.object_list = rows.filter(pk__in=list(page.object_list.values_list("pk", flat=True)))
        return cast("Page[StoredSchedule]", page)


class StoredScheduleAdmin(Pages):
    form = StoredScheduleForm
    change_list_template = f"{TEMPLATES}/stored_schedules.html"
    change_form_template = f"{TEMPLATES}/stored_schedule.html"
    actions = [schedule_actions.delete_selected, *schedule_actions.BY_NAME.values()]
    list_display = ["name", "status", "target", "times", "next_run", "last_run"]
    list_filter = [DatabaseFilter, QueueFilter, StatusFilter]
    search_fields = ["name", "task", "group"]
    readonly_fields = ["status", "last_run", "next_runs", "shown_payload"]
    ordering = ["name", "queue"]
    paginator = _Paginator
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

    def delete_model(self, request: HttpRequest, obj: StoredSchedule) -> None:
        super().delete_model(request, obj)
        schedule_actions.after_deleting(self, request, [obj])

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[StoredSchedule]) -> None:
        rows = list(queryset)
        super().delete_queryset(request, queryset)
        schedule_actions.after_deleting(self, request, rows)

    def render_delete_form(self, request: HttpRequest, context: Context) -> HttpResponse:
        question = schedule_actions.ask_about_waiting(self, request, [context["object"]], context)
        return question or super().render_delete_form(request, context)

    # The list

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """A lookup in the address would reveal a payload, a guess at a time."""
        assert request is not None
        is_private = lookup.split("__")[0] in ("payload", "error") and not may_see_payloads(request)
        return not is_private and super().lookup_allowed(lookup, value, request)

    def get_paginator(
        self, request: HttpRequest, queryset: Any, per_page: int, *args: Any, **kwargs: Any
    ) -> "Paginator[StoredSchedule]":
        """Count only so far beyond the page, since a project may have a schedule for each user."""
        paginator = super().get_paginator(request, queryset, per_page, *args, **kwargs)
        page = request.GET.get(PAGE_VAR, "")
        most = COUNT_LIMIT + per_page * (max(int(page[:9]), 1) - 1 if page.isdecimal() else 0)
        count = queryset.order_by()[: most + 1].count()
        paginator.count = _AtLeast(count) if count > most else count
        return paginator

    def get_changelist_instance(self, request: HttpRequest) -> ChangeList:
        try:
            changelist = super().get_changelist_instance(request)
        except ValidationError as error:  # from a filter
            raise IncorrectLookupParameters(error) from error
        _attach_infos(request, list(changelist.result_list))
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
        info = row._info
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

    @admin.display(description=_("last run"))
    def last_run(self, row: Any) -> str:
        return last_run(row._info)

    # One schedule

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        """Save in a transaction on the schedule's own database, where the form locks its row."""
        is_saving = request.method == "POST"
        with editing.edit_transaction(self._database(request)) if is_saving else nullcontext():
            return super().changeform_view(request, *args, **kwargs)

    def get_object(self, request: HttpRequest, *args: Any, **kwargs: Any) -> StoredSchedule | None:
        """Note how it stands as stored, before a form with errors leaves its values in the row."""
        row = super().get_object(request, *args, **kwargs)
        if row is not None:
            _attach_infos(request, [row])
            row._version = request.POST.get("version") or version_of(row)
        return row

    def get_readonly_fields(self, request: HttpRequest, obj: StoredSchedule | None = None) -> Any:
        """Whoever may not see its payload cannot send that elsewhere either."""
        fixed = ["queue", "task"] if obj and not may_see_payloads(request) else []
        return [*super().get_readonly_fields(request, obj), *fixed]

    def get_fieldsets(self, request: HttpRequest, obj: StoredSchedule | None = None) -> Any:
        hidden = ["payload", "shown_payload"] if obj and not may_see_payloads(request) else []
        if self.fieldsets or self.fields:
            return [
                (title, {**part, "fields": _without(hidden, part["fields"])})
                for title, part in super().get_fieldsets(request, obj)
            ]
        task = ["task"] if has_tasks() or (obj and obj.task) else []
        is_editable = obj is None or self.has_change_permission(request, obj)
        what = ["name", "queue", *task, "payload" if is_editable else "shown_payload", "enabled"]
        return [
            (None, {"fields": _without(hidden, [*(["status", "last_run"] if obj else []), *what])}),
            (_("When"), {"fields": [*TIMES[:3], "next_runs", *TIMES[3:]]}),
            (_("Its messages"), {"fields": OPTIONS}),
        ]

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        form: Any = super().get_form(request, *args, **kwargs)
        form.using = self._database(request)  # Django makes the class anew for each request
        form.may_run_task = staticmethod(partial(self.may_run_task, request))
        return form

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
            context["version"] = getattr(row, "_version", None)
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


def _attach_infos(request: HttpRequest, rows: Sequence[Any]) -> None:
    """Give each row its `_info`, with a few queries for all. An error may quote the payload."""
    for row, info in zip(rows, stored_infos(rows), strict=True):
        row._info = info
        is_shown = may_see_payloads(request) or not info.problem
        if not is_shown and (row.error or "payload" in problems_for_workers(row)):
            row._info = replace(info, problem=gettext("Its message cannot be offered."))


def _without(hidden: Sequence[str], fields: Sequence[Any]) -> list[Any]:
    """Take names out of a fieldset's fields, of which several may share a line."""
    return [
        _without(hidden, each) if isinstance(each, list | tuple) else each
        for each in fields
        if each not in hidden
    ]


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
