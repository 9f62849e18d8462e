"""The admin of live messages: its columns, filters and actions, and the forms to add and edit."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.models import ADDITION
from django.db import IntegrityError
from django.db.models import Case, Model, Q, QuerySet, When
from django.db.models.functions import Right
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict
from django.urls import URLPattern
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..core import clock, encryption, kinds, registry
from ..core.registry import Declaration
from ..cron.checking import NOT_SCHEDULABLE
from ..db import RowRef
from ..db.columns import shape_of
from ..db.store import Store
from ..exceptions import InvalidArgument
from ..lifecycle import bulk
from ..lifecycle.exits import Changed, Exits
from ..lifecycle.offer import offer_rows
from ..lifecycle.rows import build_rows
from ..models import AbstractDelayedMessage, ArchivedMessage, DelayedMessage
from ..models.columns import state_of
from ..models.fields import SecretTextField
from ..offers import Offer, Outcome
from ..queues import Queue
from ..status import inventory
from . import actions, display, filters, index_ranges, payloads, surprises
from .base import Context, Message, may_see_payloads, require
from .changelist import ListPages
from .forms import AddForm, EditForm, PayloadForm

ERROR_END = 1000
"""How much of a traceback a list reads."""


class MessageAdmin(ListPages):
    """The pages of DelayedMessage, or of any subclass of AbstractDelayedMessage."""

    list_display = ["key", "queue", "state", "due", "priority", "attemptCount", "error"]
    list_filter = [
        filters.DatabaseFilter,
        filters.CampaignFilter,
        filters.QueueFilter,
        filters.StateFilter,
        filters.DueFilter,
        *filters.FROM_REPORTS,
    ]
    actions = [
        actions.run_now,
        actions.reschedule,
        actions.prioritize,
        actions.hold,
        actions.unhold,
        actions.cancel,
    ]
    index_ordering = ("scheduledAt", "pk")
    appeared_at = "createdAt"

    def databases(self) -> list[str]:
        table = self.opts.concrete_model
        return [using for model, using in inventory.tables() if model is table]

    def is_table_of(self, queue: Declaration) -> bool:
        return (
            queue.spec.own_model or DelayedMessage
        )._meta.concrete_model is self.opts.concrete_model

    def get_index_ranges(self, rows: QuerySet[Model], params: Mapping[str, str]) -> list[Q]:
        return index_ranges.of_messages(rows, index_ranges.kinds(rows, params.get("queue") or None))

    def for_list(self, rows: QuerySet[Model]) -> QuerySet[Model]:
        is_encrypted = Q(lastError__startswith=encryption.MARK)  # then it is only of use whole
        end = Case(
            When(is_encrypted, then="lastError"),
            default=Right("lastError", ERROR_END),
            output_field=SecretTextField(),
        )
        return super().for_list(rows.annotate(delayqueue_error=end))

    def list_links(self, request: HttpRequest) -> list[tuple[str, str | None]]:
        groups = self.report_url(request, "groups", queue=request.GET.get("queue"))
        links = [
            (gettext("Groups"), groups),
            (gettext("Campaigns"), self.report_url(request, "campaigns")),
        ]
        if not request.GET.get("q"):
            return links
        same = {name: request.GET.get(name) for name in ("q", "queue", "campaign", "db")}
        url = self.list_url(request, ArchivedMessage, **same)
        return [(gettext("Search finished messages too"), url), *links]

    @admin.display(description=_("state"))
    def state(self, row: AbstractDelayedMessage) -> str:
        return display.state_badge(row)

    @admin.display(description=_("due"), ordering="scheduledAt")
    def due(self, row: AbstractDelayedMessage) -> str | None:
        return None if state_of(row) in ("running", "blocked") else display.when(row.scheduledAt)

    @admin.display(description=_("last error"))
    def error(self, row: Any) -> str | None:
        return display.error_cell(row.delayqueue_error)

    @admin.display(description=_("last error"))
    def error_class(self, row: Any) -> str | None:
        end = row.delayqueue_error or ""
        # What was cut may begin with a word of the error's text, which must not pass for a class.
        return display.error_cell(display.error_class(f"…{end}" if len(end) == ERROR_END else end))

    # Adding a message, and editing a payload

    def get_urls(self) -> list[URLPattern]:
        edit = self.page_path("<path:object_id>/edit/", self.edit_view, "edit")
        return [edit, *super().get_urls()]

    def add_view(
        self, request: HttpRequest, form_url: str = "", extra_context: Context | None = None
    ) -> HttpResponse:
        require(self.has_add_permission(request))
        own_fields = {
            field.name: form_field
            for field in shape_of(self.model).own_fields
            if field.editable and (form_field := self.formfield_for_dbfield(field, request))
        }
        data = request.POST if request.method == "POST" else None
        queues, initial = self._offerable(request), {"queue": _queue_in_view(request)}
        form = AddForm(queues, own_fields, data, initial=initial)
        self._check_task(request, form)
        warnings = list(surprises.of_time(form.cleaned_data["at"])) if form.is_valid() else []
        is_ready = form.is_valid() and surprises.are_accepted(request, warnings)
        if is_ready and (response := self._offer(request, form)):
            return response
        title = gettext("Add %s") % self.opts.verbose_name
        context = {"title": title, "add": True, "submit": gettext("Save"), **(extra_context or {})}
        return self.render_form(request, form, surprises=warnings, **context)

    def _may_write(self, request: HttpRequest, kind: str, payload: bytes) -> bool:
        """Whether the user may write this payload. That of a task says what code is run."""
        if kinds.is_celery(kind):  # its body may name any task, or be a pickle
            return self.may_run_task(request, "")
        if not kinds.is_task(kind):
            return True
        try:
            path = str(json.loads(encryption.readable(payload).decode())["task"])
        except (ValueError, LookupError, TypeError, RecursionError):
            path = ""
        return self.may_run_task(request, path)

    def _check_task(self, request: HttpRequest, form: PayloadForm) -> None:
        queue = form.get_queue() if form.is_valid() else None
        if queue is not None and not self._may_write(
            request, queue.kind, form.cleaned_data["payload"][0]
        ):
            form.add_error("payload", NOT_SCHEDULABLE)

    def _offerable(self, request: HttpRequest) -> dict[str, Queue[Any]]:
        """The queues to choose from, by name, or by kind where a name has several serializers."""
        kinds = sorted({*registry.kinds, *index_ranges.kinds(self.get_queryset(request))})
        queues = [
            queue
            for queue in map(Queue.of_kind, kinds)
            if not payloads.why_unreadable(queue)
            and (self.is_table_of(queue) or queue.name not in registry.declared)
        ]
        names = [queue.name for queue in queues]
        return {q.name if names.count(q.name) == 1 else q.kind: q for q in queues}

    def _offer(self, request: HttpRequest, form: AddForm) -> HttpResponse | None:
        queue, manager = form.queues[form.cleaned_data["queue"]], self.model._default_manager
        store = Store.of(queue, self.model)
        try:
            offer = Offer(form.cleaned_data["payload"], can_update=False, **form.offer_options())
            [(key, outcome)] = offer_rows(store, build_rows(store, [offer], encoded=True))
        except (InvalidArgument, IntegrityError) as error:
            form.add_error(None, display.write_problem(error))
            return None
        if outcome is not Outcome.CREATED:
            form.add_error("key", gettext("This queue has a message with this key already."))
            return None
        row = manager.read(queue, key)  # None if a worker has already finished it
        subject = f"{queue.name}: {key}"
        object_id = row and self.object_id(row)
        self.write_log(request, subject, gettext("Added."), object_id=object_id, flag=ADDITION)
        self.message_user(request, gettext("“%s” was added.") % subject, messages.SUCCESS)
        if self.has_view_or_change_permission(request):
            return self.to_list(request)
        return HttpResponseRedirect(request.path)

    def edit_url(self, request: HttpRequest, row: Message) -> str | None:
        if _why_not_editable(row) or not self.has_change_permission(request, row):
            return None
        if not (may_see_payloads(request) and self._may_write(request, row.pKind, row.payload)):
            return None
        return self.keeping_filters(request, self.row_url(row, "edit"))

    def edit_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        row = self.viewable(request, object_id)
        require(self.has_change_permission(request, row) and may_see_payloads(request))
        if row is None:
            return self.gone(request, object_id)
        require(self._may_write(request, row.pKind, row.payload))
        queue, back = Queue.of_kind(row.pKind), self.keeping_filters(request, self.row_url(row))
        if request.method == "POST":
            form = EditForm(queue, request.POST)
        elif reason := _why_not_editable(row):
            self.message_user(request, reason, messages.WARNING)
            return HttpResponseRedirect(back)
        else:
            text, is_base64 = payloads.for_editing(queue, row.payload)
            initial = {"payload": text, "is_base64": is_base64, "version": _version(row)}
            form = EditForm(queue, initial=initial)
        if form.leaves_unchanged(row.payload):
            self.message_user(request, gettext("The payload is as it was, so nothing was saved."))
            return HttpResponseRedirect(back)
        self._check_task(request, form)
        if form.is_valid():
            if _replace(row, form.cleaned_data["version"], *form.cleaned_data["payload"]):
                done = gettext("The payload was changed.")
                self.write_log(request, row, done, object_id=self.object_id(row))
                self.message_user(request, done, messages.SUCCESS)
                return HttpResponseRedirect(back)
            stale = gettext(
                "Nothing was saved: the message has changed since this form was opened. "
                "Go back to see it as it is now."
            )
            form.add_error(None, _why_not_editable(row) or stale)
        title, submit = gettext("Edit payload"), gettext("Save")
        return self.render_form(
            request, form, title=title, subtitle=str(row), original=row, submit=submit, back=back
        )


def _queue_in_view(request: HttpRequest) -> str | None:
    """The queue that the address names, or that the list was filtered by."""
    filters = QueryDict(request.GET.get("_changelist_filters", ""))
    return request.GET.get("queue") or filters.get("queue")


def _why_not_editable(row: Message) -> str | None:
    if isinstance(row, AbstractDelayedMessage) and row.is_running:
        return gettext("A running message cannot be edited. Hold it first.")
    if len(row.payload) > payloads.MAX_EDITED_BYTES:
        return gettext("This payload is too large to edit in a form.")
    return payloads.why_unreadable(Queue.of_kind(row.pKind))


def _version(row: Message) -> str:
    """A token that changes with the payload, and with every offer that replaces the message."""
    return f"{clock.to_ms(row.createdAt)}-{hashlib.sha256(row.payload).hexdigest()}"


def _replace(row: Message, version: str, data: bytes, is_json: bool) -> bool:
    """Store a new payload, unless the message has changed since `version` or is running."""
    rows = type(row)._base_manager.using(row._state.db).filter(pk=row.pk)

    def decide(store: Store, locked: Sequence[RowRef]) -> Exits:
        current = rows.get()
        if _version(current) != version or _why_not_editable(current):
            return {}
        is_secret = store.spec.encrypted or encryption.is_encrypted(current.payload)
        stored = encryption.encrypt(data) if is_secret else data
        changes = {"payload": stored, "payloadIsJson": is_json and not is_secret}
        return dict.fromkeys(locked, Changed(changes))

    return bool(bulk.act(rows, decide))
