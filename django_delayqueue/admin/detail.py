"""The page of one message, live or finished."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

from django.apps import apps
from django.contrib import messages
from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.contrib.admin.utils import quote, unquote
from django.contrib.admin.views.main import PAGE_VAR
from django.core.paginator import Paginator
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.translation import gettext

from ..core import clock
from ..lifecycle import bulk
from ..models import AbstractDelayedMessage, ArchivedMessage, LoggedKeys
from ..queues import Queue
from . import facts, payloads, workflows
from . import workflows as step_actions
from .base import Pages, require, without_request_transaction
from .confirmation import Action
from .workflows import Timeline

# JOINED The entries of the admin's log that are about a message.  They are found by queue and
# JOINED key, because a cancel or a retry gives the message a new row. An action on all matches
# JOINED has one entry, however many there were, and `LoggedKeys` lists those that it covered.

PAGE_SIZE = 100


def note_keys(entry: LogEntry, rows: QuerySet[Any]) -> None:
    for chunk in bulk.walk(rows, "pKind", "pKey"):
        digests = " ".join(_digest(rows.db, kind, key) for _, kind, key in chunk)
        LoggedKeys.objects.create(entry=entry.pk, digests=digests, createdAt=clock.now_ms())


def _digest(using: str, kind: str, key: str) -> str:
    return hashlib.blake2b(f"{using}\0{kind}\0{key}".encode(), digest_size=7).hexdigest()


def page_context(request: HttpRequest, row: Any, models: Iterable[type[Model]]) -> dict[str, Any]:
    """What Django's history page lists. `models` are those whose pages may have changed it."""
    paginator = Paginator(_entries(row, models), PAGE_SIZE)
    page = paginator.get_page(request.GET.get(PAGE_VAR))
    return {
        "action_list": page,
        "page_range": paginator.get_elided_page_range(page.number),
        "pagination_required": page.has_other_pages(),
    }


def _entries(row: Any, models: Iterable[type[Model]]) -> list[LogEntry]:
    covering = LoggedKeys.objects.filter(
        digests__contains=_digest(row._state.db, row.pKind, row.pKey)
    )
    on_all, name = set(covering.values_list("entry", flat=True)), str(row)[:200]
    own = Q(object_repr=name, content_type__in=list(map(get_content_type_for_model, models)))
    found = LogEntry.objects.filter(own | Q(pk__in=on_all)).select_related("user", "content_type")
    entries = []
    for entry in found.order_by("action_time", "pk"):
        if entry.pk in on_all:
            scope = gettext("This was done to: %s") % entry.object_repr
            entry.change_message = f"{entry.change_message} {scope}"
        if entry.pk in on_all or entry.object_repr == name:  # MySQL compares without case
            entries.append(entry)
    return entries


_DATABASE_MARK = "-in-"


class DetailPages(Pages):
    def databases(self) -> list[str]:
        """The aliases of the databases in which this table is used, its default one first."""
        raise NotImplementedError

    def describe(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        """The `facts`, `notes` and `links` of a row's page."""
        raise NotImplementedError

    def get_urls(self) -> list[URLPattern]:
        own = [self.page_path("<path:object_id>/payload/", self.payload_view, "payload")]
        return list(without_request_transaction([*own, *super().get_urls()]))

    def object_id(self, row: Any) -> str:
        """Ids repeat across databases, so a row outside the default one has its alias added."""
        alias = row._state.db
        return str(row.pk) if alias == self.databases()[0] else f"{row.pk}{_DATABASE_MARK}{alias}"

    def row_url(self, row: Any, page: str = "change") -> str:
        return str(self.page_url(page, quote(self.object_id(row))))

    def _matching(self, request: HttpRequest, object_id: str) -> QuerySet[Any]:
        pk, _, alias = object_id.partition(_DATABASE_MARK)
        rows, aliases = self.get_queryset(request), self.databases()
        if not (pk.isdecimal() and len(pk) < 20 and alias in ("", *aliases)):
            return rows.none()
        return rows.using(alias or aliases[0]).filter(pk=int(pk))

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        return self._matching(request, object_id).order_by().first()

    def viewable(self, request: HttpRequest, object_id: str) -> Any:
        row = self.get_object(request, unquote(object_id))
        require(self.has_view_or_change_permission(request, row))
        return row

    def keeping_filters(self, request: HttpRequest, url: str | None) -> str:
        context = {"preserved_filters": self.get_preserved_filters(request), "opts": self.opts}
        return add_preserved_filters(context, str(url))  # type: ignore[arg-type]

    def to_list(self, request: HttpRequest) -> HttpResponse:
        return HttpResponseRedirect(self.keeping_filters(request, self.page_url("changelist")))

    def gone(self, request: HttpRequest) -> HttpResponse:
        note = gettext("That message is no longer here. It may have finished, or been removed.")
        if request.method == "POST":
            note = self.too_late(1)
        self.message_user(request, note, messages.WARNING)
        return self.to_list(request)

    def change_view(
        self,
        request: HttpRequest,
        object_id: str,
        form_url: str = "",
        extra_context: dict[str, Any] | None = None,
    ) -> HttpResponse:
        seen = str(clock.now_ms())
        if (row := self.viewable(request, object_id)) is None:
            return self.gone(request)
        if request.method == "POST":
            return self._act(request, row)
        queue = Queue.of_kind(row.pKind)
        context: dict[str, Any] = {
            "title": row.pKey,
            "original": row,
            "seen": seen,
            "buttons": [action for action in self.row_actions(request, row) if action.suits(row)],
            "payload": payloads.of_message(queue, row.payload),
            "download_url": self.row_url(row, "payload"),
            "history_url": self.row_url(row, "history"),
            "call": payloads.as_call(row.pKind, row.payload),
            "blocks": list(facts.blocks(row)),
            "trail": list(facts.trail(row)),
        }
        context |= self.describe(request, row)
        context["facts"] = [*context["facts"], *workflows.parent(self, request, row)]
        if row.workflow is not None:
            context["timeline"] = timeline = Timeline(self, request, row)
            context["notes"] = [*timeline.notes(), *context["notes"]]
            if timeline.may_change:
                context["buttons"] = [*step_actions.of_row(row), *context["buttons"]]
        return self.render_page(request, "detail", **context | (extra_context or {}))

    def row_actions(self, request: HttpRequest, row: Any) -> Iterator[Action]:
        offered = self.get_actions(request)
        listed: Any = self.actions
        for action in listed or ():
            is_ours = isinstance(action, Action) and action.name in offered
            if is_ours and getattr(self, f"has_{action.permission}_permission")(request, row):
                yield action

    def _act(self, request: HttpRequest, row: Any) -> HttpResponse:
        allowed = {action.name: action for action in self.row_actions(request, row)}
        name, rows = request.POST.get("action", ""), self._matching(request, self.object_id(row))
        if name in allowed:
            question = allowed[name](self, request, rows)
        else:
            require(name in step_actions.BY_NAME and self.has_change_permission(request, row))
            question = self._act_on_steps(request, row, rows, step_actions.BY_NAME[name])
        if question is not None:
            return question
        if rows.exists():
            return HttpResponseRedirect(request.get_full_path())
        return self.to_list(request)

    def _act_on_steps(
        self,
        request: HttpRequest,
        row: Any,
        rows: QuerySet[Any],
        action: type[step_actions.StepAction],
    ) -> HttpResponse | None:
        if row.workflow is not None and self.to_act_on(request, rows).exists():
            return action(self, request, row).respond()
        note = gettext("Nothing was done: the message has no steps, or has been offered again.")
        self.message_user(request, note, messages.WARNING)
        return None

    def log_keys(self, entry: LogEntry, rows: QuerySet[Any]) -> None:
        note_keys(entry, rows)

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        if (row := self.viewable(request, object_id)) is None:
            return self.gone(request)
        tables = (AbstractDelayedMessage, ArchivedMessage)
        models = [model for model in apps.get_models() if issubclass(model, tables)]
        context = page_context(request, row, filter(self.admin_site.is_registered, models))
        return super().history_view(request, object_id, context | (extra_context or {}))

    def delete_view(
        self, request: HttpRequest, object_id: str, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        """Redirect to the row's page, whose Cancel or Discard button takes the place of this."""
        require(self.has_delete_permission(request))
        return HttpResponseRedirect(str(self.page_url("change", object_id)))

    def payload_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        if (row := self.viewable(request, object_id)) is None:
            return self.gone(request)
        name = f"payload-{row.pk}.{'json' if row.payloadIsJson else 'bin'}"
        headers = {
            "Content-Disposition": f'attachment; filename="{name}"',
            "X-Content-Type-Options": "nosniff",
        }
        return HttpResponse(row.payload, "application/octet-stream", headers=headers)
