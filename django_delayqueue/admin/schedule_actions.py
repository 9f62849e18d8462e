"""The actions and filters of the list of stored schedules."""

from collections.abc import Iterable, Sequence
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin import actions as django_actions
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import IS_POPUP_VAR
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ..core import clock, registry, validation
from ..cron.checking import problems_for_workers
from ..cron.control import cancel_waiting, run_stored_now, waiting
from ..cron.downtime import MOST_GRACE_MS
from ..db.store import Store
from ..exceptions import DelayQueueError, InvalidPayload
from ..lifecycle.exits import summary_of
from ..models import StoredSchedule
from ..status.counting import Count
from . import display
from .base import COUNT_LIMIT, Context, ModelAdmin, Pages, may_see_payloads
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
    if "confirmed" in request.POST:
        named = set(request.POST["confirmed"].split(","))
        chosen = [row for row in chosen if str(row.pk) in named]
    elif len(chosen) > 1:
        return _ask_first(pages, request, chosen)
    ran, failures = [], []
    for row in chosen:
        try:
            run_stored_now(row)
        except Exception as error:  # a serializer or a middleware may raise anything
            reason = error if isinstance(error, DelayQueueError) else summary_of(error)
            is_private = isinstance(error, InvalidPayload) or not isinstance(error, DelayQueueError)
            if is_private and not may_see_payloads(request):
                reason = type(error).__name__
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


# Deleting a schedule leaves its messages, unless the user chooses to cancel them


@admin.action(description=_("Delete selected %(verbose_name_plural)s"), permissions=["delete"])
def delete_selected(pages: Pages, request: HttpRequest, rows: Rows) -> HttpResponse | None:
    response = django_actions.delete_selected(pages, request, rows)
    if not isinstance(response, TemplateResponse):
        return response
    chosen = list(rows)
    hidden = [("action", "delete_selected"), *[(ACTION_CHECKBOX_NAME, row.pk) for row in chosen]]
    return (
        ask_about_waiting(pages, request, chosen, response.context_data or {}, hidden) or response
    )


def ask_about_waiting(
    pages: Pages,
    request: HttpRequest,
    rows: Sequence[StoredSchedule],
    django_context: Context,
    hidden: Iterable[tuple[str, object]] = (),
) -> HttpResponse | None:
    """The confirmation to show instead of Django's, if these schedules have messages waiting."""
    is_refused = django_context["protected"] or django_context["perms_lacking"]
    if is_refused or not (count := _count_waiting(rows)):
        return None
    form = forms.Form()
    if _may_cancel(pages, request, rows):
        label = gettext("Cancel every message that is still waiting")
        form.fields["cancel_waiting"] = forms.BooleanField(label=label, required=False)
    others = [
        f"{what}: {how_many}"
        for what, how_many in django_context["model_count"]
        if what != pages.opts.verbose_name_plural
    ]
    more = [gettext("%d more schedules") % (len(rows) - MOST_NAMED)] if rows[MOST_NAMED:] else []
    popup = [(IS_POPUP_VAR, 1)] if IS_POPUP_VAR in request.GET else []
    return pages.render_form(
        request,
        form,
        title=gettext("Delete"),
        original=gettext("Delete"),
        lead=gettext("This will be deleted:"),
        named=[*rows[:MOST_NAMED], *more, *others],
        warning=_will_still_run(count),
        hidden=[*hidden, ("post", "yes"), *popup],
        submit=gettext("Delete"),
        is_dangerous=True,
        back=pages.page_url("changelist"),
    )


def after_deleting(pages: Pages, request: HttpRequest, rows: Sequence[StoredSchedule]) -> None:
    """Cancel the waiting messages if that was chosen, and say what has become of them."""
    if "cancel_waiting" in request.POST and _may_cancel(pages, request, rows):
        count = cancel_waiting(rows)
        text = ngettext("%d message was cancelled.", "%d messages were cancelled.", count)
        pages.message_user(request, text % count, messages.SUCCESS)
    elif count := _count_waiting(rows):
        pages.message_user(request, _will_still_run(count), messages.WARNING)


def _count_waiting(rows: Sequence[StoredSchedule]) -> int:
    count = 0
    for part in waiting(rows):
        count += part[: COUNT_LIMIT + 1 - count].count()
    return count


def _will_still_run(count: int) -> str:
    text = ngettext(
        "%s message is waiting, and will still run unless it is cancelled.",
        "%s messages are waiting, and will still run unless they are cancelled.",
        count,
    )
    return text % display.number(Count(min(count, COUNT_LIMIT), count > COUNT_LIMIT))


def _may_cancel(pages: Pages, request: HttpRequest, rows: Sequence[StoredSchedule]) -> bool:
    site = pages.admin_site
    return all(
        site.is_registered(model) and site.get_model_admin(model).has_delete_permission(request)
        for model in {Store.of(queue).model for queue in {row.queue for row in rows}}
    )


def _permitted(pages: Pages, request: HttpRequest, rows: Rows) -> Rows:
    """Leave out the schedules whose task the user may not run, and say so."""
    paths = rows.exclude(task="").order_by().values_list("task", flat=True).distinct()
    closed = sorted(path for path in paths if not pages.may_run_task(request, path))
    if closed:
        text = gettext("Schedules of these tasks were left out, as they are for superusers: %s.")
        pages.message_user(request, text % ", ".join(closed[:MOST_NAMED]), messages.WARNING)
    return rows.exclude(task__in=closed)


def _ask_first(pages: Pages, request: HttpRequest, chosen: list[StoredSchedule]) -> HttpResponse:
    # The ids share one field, since Django refuses a form with over a thousand.
    hidden = [("action", "run_now"), ("confirmed", ",".join(str(row.pk) for row in chosen))]
    hidden += [(ACTION_CHECKBOX_NAME, pk) for pk in request.POST.getlist(ACTION_CHECKBOX_NAME)]
    hidden += [("select_across", request.POST.get("select_across", "0"))]
    return pages.render_form(
        request,
        forms.Form(),
        title=gettext("Run now"),
        original=gettext("Run now"),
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
