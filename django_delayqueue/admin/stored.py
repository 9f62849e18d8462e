"""What the pages of live messages and of finished ones share."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ERROR_FLAG, IGNORED_PARAMS, PAGE_VAR
from django.core.exceptions import SuspiciousOperation
from django.db.models import BinaryField, Case, Q, QuerySet, When
from django.db.models.functions import Substr
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..core import clock, kinds, registry
from ..core.kinds import queue_name_of
from ..db.store import database_of
from . import index_ranges, payloads, search
from .base import TEMPLATES, db_parameter, group_parameters, require
from .changelist import BoundedChangeList
from .detail import DetailPages

BULKY = ("payload", "headers", "lastError", "trail")
CALL_BYTES = 500

_is_id = re.compile("[0-9]{1,18}").fullmatch


class StoredMessageAdmin(DetailPages):
    change_list_template = f"{TEMPLATES}/list.html"
    search_fields = ["pKey"]  # only so that Django shows the search box
    search_help_text = search.HELP
    show_facets = admin.ShowFacets.NEVER
    list_display_links = ["key"]

    index_ordering: tuple[str, str]
    """The order of the rows within each of `get_index_ranges`."""
    appeared_at: str
    """The column with the time at which a row was added or last replaced."""

    def get_index_ranges(self, rows: QuerySet[Any], params: Mapping[str, Any]) -> list[Q]:
        raise NotImplementedError

    def list_links(self, request: HttpRequest) -> list[tuple[str, str | None]]:
        """The text and URL of each link above the list."""
        raise NotImplementedError

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        """From the database that the request names, or else that of the queue that it names."""
        aliases, name = self.databases(), request.GET.get("queue")
        queue = next((queue for queue in registry.kinds.values() if queue.name == name), None)
        wanted = request.GET.get("db") or database_of(queue, self.model)
        return super().get_queryset(request).using(wanted if wanted in aliases else aliases[0])

    def get_ordering(self, request: HttpRequest) -> Any:
        return self.ordering or self.index_ordering

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[BoundedChangeList]:
        return BoundedChangeList

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        return queryset, False  # BoundedChangeList searches, as it needs the parsed terms

    def for_list(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        if tasks := [kind for kind in registry.kinds if kinds.is_task(kind)]:
            start = Substr("payload", 1, CALL_BYTES, output_field=BinaryField())
            rows = rows.annotate(delayqueue_call=Case(When(pKind__in=tasks, then=start)))
        return rows.defer(*BULKY)

    def queue_names(self, request: HttpRequest) -> list[str]:
        """The declared queues of this table first, and then any others that have rows in it."""
        declared = [queue.name for queue in registry.kinds.values() if self.is_table_of(queue)]
        found = map(queue_name_of, index_ranges.kinds(self.get_queryset(request)))
        return list(dict.fromkeys([*declared, *found]))

    def is_table_of(self, queue: Any) -> bool:
        """Whether a declared queue's rows are stored in this table. The archive has them all."""
        return True

    def identity(self, row: Any) -> object:
        return row.pKind, row.pKey

    def same_key(self, row: Any) -> dict[str, Any]:
        """The parameters of a list of the rows that have this one's key."""
        key = search.term("key", row.pKey)
        return {"q": key, "queue": row.queue_name, "db": db_parameter(row._state.db)}

    def same_group(self, row: Any) -> dict[str, Any]:
        return group_parameters(row._state.db, row.queue_name, row.group)

    def to_act_on(self, request: HttpRequest, rows: QuerySet[Any]) -> QuerySet[Any]:
        """Leave out what has been offered or replaced since the page was drawn."""
        seen = request.POST.get("seen", "")
        if not (seen.isdecimal() and len(seen) < 16):
            return rows
        # Bounded, or no action could reach the rows of a producer whose clock is far ahead.
        since = (int(seen) + 1, clock.now_ms() + 3_600_000)
        return rows.exclude(**{f"{self.appeared_at}__range": since})

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        """Without `delete_selected`, which loads every row and would delete running ones too."""
        where = {"action_location": action_location} if action_location else {}  # Django 6.1
        actions = super().get_actions(request, **where)
        return {name: action for name, action in actions.items() if name != "delete_selected"}

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Only what a filter offers. Any other lookup could scan the table, or fail in it."""
        assert request is not None
        names = {"after", "before", *IGNORED_PARAMS, PAGE_VAR, ERROR_FLAG}
        for spec in self.get_list_filter(request):
            field = spec[0] if isinstance(spec, tuple | list) else spec
            if isinstance(field, str) and f"{lookup}__".startswith(f"{field}__"):
                return super().lookup_allowed(lookup, value, request)
            names.add(getattr(spec, "parameter_name", ""))
        return lookup in names - {""}

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        try:
            if any("\0" in value for _, values in request.GET.lists() for value in values):
                raise _UnusableAddress
            return super().get_changelist_instance(request)
        except (IncorrectLookupParameters, SuspiciousOperation) as error:
            raise _UnusableAddress from error

    def changelist_view(
        self, request: HttpRequest, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        if request.method == "POST":  # Django would ignore it, and leave the user guessing
            require(bool(self.get_actions(request)))
        context = {
            "title": capfirst(self.opts.verbose_name_plural),
            "module_name": gettext("that match"),  # as in "Select all 120 that match"
            "seen": str(clock.now_ms()),
            "links": [link for link in self.list_links(request) if link[1]],
        }
        try:
            if not all(map(_is_id, request.POST.getlist(ACTION_CHECKBOX_NAME))):
                raise _UnusableAddress
            return super().changelist_view(request, context | (extra_context or {}))
        except _UnusableAddress:
            problem = gettext("That search or filter was not understood, so it has been cleared.")
            self.message_user(request, problem, messages.ERROR)
            return HttpResponseRedirect(request.path)

    @admin.display(description=_("key"), ordering="pKey")
    def key(self, row: Any) -> str:
        """A task's key is opaque, so its call is shown below it."""
        call = payloads.as_call(row.pKind, getattr(row, "delayqueue_call", None) or b"")
        html = '{}<br><span class="dq-hint">{}</span>'
        return format_html(html, row.pKey, call) if call else str(row.pKey)

    @admin.display(description=_("queue"), ordering="pKind")
    def queue(self, row: Any) -> str:
        """With the group below it, so that a project without groups has no empty column."""
        if (link := self.group_link(row)) is None:
            return str(row.queue_name)
        return format_html('{}<br><span class="dq-hint dq-group">{}</span>', row.queue_name, link)

    def group_link(self, row: Any) -> str | None:
        """Its group's name, as a link to the rows of that group in this table."""
        if row.group is None:
            return None
        url = self.page_url("changelist", **self.same_group(row))
        title = gettext("All in this group")
        return format_html('<a href="{}" title="{}">{}</a>', url, title, row.group)

    def campaign_facts(self, row: Any) -> Iterator[tuple[str, str]]:
        """Its campaign's name, if it has one, as a link to that campaign's rows in this table."""
        if row.campaign is not None:
            url = self.page_url("changelist", campaign=row.campaign, db=db_parameter(row._state.db))
            yield gettext("Campaign"), format_html('<a href="{}">{}</a>', url, row.campaign)


class _UnusableAddress(Exception):
    pass
