"""The views of one message, live or finished: its page, buttons, history and payload."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.apps import apps
from django.contrib import messages
from django.contrib.admin.models import LogEntry
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.contrib.admin.utils import quote, unquote
from django.contrib.admin.views.main import PAGE_VAR
from django.core.paginator import Paginator
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.http import urlencode
from django.utils.translation import gettext

from ..core import clock, encryption
from ..lifecycle.bulk import KindAndKey
from ..models import AbstractDelayedMessage, ArchivedMessage
from . import following, history, search
from .base import (
    TEMPLATES,
    Context,
    Message,
    Pages,
    alias_of,
    db_parameter,
    may_see_payloads,
    require,
    seen_at,
    without_request_transaction,
)
from .confirmation import Action

HISTORY_PAGE_SIZE = 100
_DATABASE_MARK = "-in-"


class DetailPages(Pages):
    """The views of one row, which replace Django's change form."""

    object_history_template = f"{TEMPLATES}/history.html"

    def databases(self) -> list[str]:
        """The aliases of the databases in which this table is used, its default one first."""
        raise NotImplementedError

    def get_urls(self) -> list[URLPattern]:
        own = [self.page_path("<path:object_id>/payload/", self.payload_view, "payload")]
        return list(without_request_transaction([*own, *super().get_urls()]))

    def object_id(self, row: Model) -> str:
        """The row's id, and its database unless that is the default: ids repeat across them."""
        alias = row._state.db
        return str(row.pk) if alias == self.databases()[0] else f"{row.pk}{_DATABASE_MARK}{alias}"

    def row_url(self, row: Any, page: str = "change") -> str:
        """The address of one of the row's pages. It leads on to the message if the row has gone."""
        trace = following.as_query(following.Trace.of(row))
        return str(self.page_url(page, quote(self.object_id(row)), model=None, **trace))

    def identity(self, row: Any) -> object:
        return row.pKind, row.pKey

    def same_key(self, row: Message) -> Context:
        """The parameters of a list of the rows that have this one's key."""
        key = search.term("key", row.pKey)
        return {"q": key, "queue": row.queue_name, "db": db_parameter(row._state.db)}

    def same_group(self, row: Message) -> Context:
        """The parameters of a list of the rows that are in this one's group."""
        group = search.term("group", str(row.group))
        return {"q": group, "queue": row.queue_name, "db": db_parameter(row._state.db)}

    def group_link(self, row: Message) -> str | None:
        """Its group's name, as a link to the rows of that group in this table."""
        if row.group is None:
            return None
        url = self.page_url("changelist", **self.same_group(row))
        title = gettext("All in this group")
        return format_html('<a href="{}" title="{}">{}</a>', url, title, row.group)

    def edit_url(self, request: HttpRequest, row: Message) -> str | None:
        """The URL of the form for the row's payload, if it has one that the user may use."""
        return None

    def _matching(self, request: HttpRequest, object_id: str) -> QuerySet[Message]:
        pk, _, alias = object_id.partition(_DATABASE_MARK)
        rows, aliases = self.get_queryset(request), self.databases()
        if not (pk.isdecimal() and len(pk) < 20 and alias in ("", *aliases)):
            return rows.none()
        return rows.using(alias or aliases[0]).filter(pk=int(pk))

    def get_object(
        self, request: HttpRequest, object_id: str, from_field: str | None = None
    ) -> Message | None:
        return self._matching(request, object_id).order_by().first()

    def viewable(self, request: HttpRequest, object_id: str) -> Message | None:
        """The row, or None if it has gone. A user who may not view it gets a 403."""
        row = self.get_object(request, unquote(object_id))
        require(self.has_view_or_change_permission(request, row))
        return row

    def keeping_filters(self, request: HttpRequest, url: str | None) -> str:
        """The URL, with the filters of the list that the user came from."""
        context = {"preserved_filters": self.get_preserved_filters(request), "opts": self.opts}
        return add_preserved_filters(context, str(url))  # type: ignore[arg-type]

    def to_list(self, request: HttpRequest) -> HttpResponse:
        return HttpResponseRedirect(self.keeping_filters(request, self.page_url("changelist")))

    def gone(self, request: HttpRequest, object_id: str) -> HttpResponse:
        """Go on to what has become of a row that is no longer there, or else back to the list."""
        object_id, aliases = unquote(object_id), self.databases()
        using = object_id.partition(_DATABASE_MARK)[2] or aliases[0]
        trace = following.trace_in(self, request, object_id) if using in aliases else None
        url = trace and following.latest_url(self, request, using, trace)
        level, name = messages.WARNING, f"“{trace}”" if trace else gettext("That message")
        if request.method == "POST":
            note = self.too_late(1)
        elif url:
            level = messages.INFO
            note = gettext("That message has moved on. This is the latest that has its key.")
        else:
            note = gettext("%s is no longer here. It may have finished, or been removed.") % name
        self.message_user(request, note, level)
        return self._to(request, url)

    def _to(self, request: HttpRequest, url: str | None) -> HttpResponse:
        return HttpResponseRedirect(url) if url else self.to_list(request)

    def change_view(
        self,
        request: HttpRequest,
        object_id: str,
        form_url: str = "",
        extra_context: Context | None = None,
    ) -> HttpResponse:
        from . import facts, workflows  # late, so that a process starts without them

        seen = str(seen_at(request))
        if (row := self.viewable(request, object_id)) is None:
            return self.gone(request, object_id)
        if request.method == "POST":
            return self._act(request, row)
        context: Context = facts.describe(self, request, row) | {
            "title": row.pKey,
            "original": row,
            "seen": seen,
            "address": urlencode(following.as_query(following.Trace.of(row))),
            "buttons": [action for action in self.row_actions(request, row) if action.suits(row)],
            "edit_url": self.edit_url(request, row),
            "download_url": self.row_url(row, "payload"),
            "history_url": self.row_url(row, "history"),
        }
        context["facts"] += workflows.parent_fact(self, request, row)
        if row.workflow is not None:
            context["timeline"] = timeline = workflows.Timeline(self, request, row)
            context["notes"] = [*timeline.notes(), *context["notes"]]
            if timeline.may_change and timeline.is_live:
                context["buttons"] = [workflows.SendEvent, *context["buttons"]]
        return self.render_page(request, "detail", **context | (extra_context or {}))

    def row_actions(self, request: HttpRequest, row: Message) -> Iterator[Action]:
        """The actions that the user may take on this row."""
        offered = self.get_actions(request)
        for action in self.actions or ():
            if not (isinstance(action, Action) and action.name in offered):
                continue
            if getattr(self, f"has_{action.permission}_permission")(request, row):
                yield action

    def _act(self, request: HttpRequest, row: Message) -> HttpResponse:
        allowed = {action.name: action for action in self.row_actions(request, row)}
        name, rows = request.POST.get("action", ""), self._matching(request, self.object_id(row))
        started = clock.now_ms()
        if name in allowed:
            question = allowed[name](self, request, rows)
        else:
            from . import workflows

            question = workflows.act(self, request, name, row, rows)
        if question is not None:
            return question
        is_there, url = rows.exists(), None
        # A success stays in the archive when it is sent again.
        if isinstance(row, ArchivedMessage) or not is_there:
            trace = following.Trace.of(row)._replace(since=started)
            url = following.latest_url(self, request, alias_of(row), trace)
        return self._to(request, url or (request.get_full_path() if is_there else None))

    def log_keys(self, entry: LogEntry, using: str, changed: Sequence[KindAndKey]) -> None:
        history.log_keys(entry, using, changed)

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: Context | None = None
    ) -> HttpResponse:
        if (row := self.viewable(request, object_id)) is None:
            return self.gone(request, object_id)
        tables = (AbstractDelayedMessage, ArchivedMessage)
        models = [model for model in apps.get_models() if issubclass(model, tables)]
        models, whole = list(filter(self.admin_site.is_registered, models)), "all" in request.GET
        # An earlier version wrote a list's search into the log as it was typed.
        found = history.of(row, models, whole=whole, with_filters=may_see_payloads(request))
        # Django's links to other pages would lose `all`.
        paginator = Paginator(found.entries, HISTORY_PAGE_SIZE + whole * len(found.entries))
        page = paginator.get_page(request.GET.get(PAGE_VAR))
        context = {
            "media": self.media,
            "is_partial": found.is_partial,
            "action_list": page,
            "page_range": paginator.get_elided_page_range(page.number),
            "pagination_required": page.has_other_pages(),
        }
        return super().history_view(request, object_id, context | (extra_context or {}))

    def delete_view(
        self, request: HttpRequest, object_id: str, extra_context: Context | None = None
    ) -> HttpResponse:
        """Redirect to the row's page, whose Cancel or Discard button does this job."""
        require(self.has_delete_permission(request))
        return HttpResponseRedirect(str(self.page_url("change", object_id)))

    def payload_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        require(may_see_payloads(request))
        if (row := self.viewable(request, object_id)) is None:
            return self.gone(request, object_id)
        name = f"payload-{row.pk}.{'json' if row.payloadIsJson else 'bin'}"
        headers = {
            "Content-Disposition": f'attachment; filename="{name}"',
            "X-Content-Type-Options": "nosniff",
        }
        return HttpResponse(
            encryption.readable(row.payload), "application/octet-stream", headers=headers
        )
