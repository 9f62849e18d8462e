"""The list of live or finished messages, which costs the same in a table of any size."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, Self

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import (
    ALL_VAR,
    ERROR_FLAG,
    IGNORED_PARAMS,
    ORDER_VAR,
    PAGE_VAR,
    SEARCH_VAR,
    ChangeList,
)
from django.core.exceptions import SuspiciousOperation, ValidationError
from django.core.paginator import Paginator
from django.db.models import BinaryField, Case, Model, Q, QuerySet, When
from django.db.models.expressions import Combinable
from django.db.models.functions import Substr
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..core import clock, kinds, registry
from ..core.clock import HOUR_MS
from ..core.kinds import queue_name_of
from ..core.registry import Declaration
from ..db.store import database_of
from ..exceptions import InvalidArgument
from ..models import AbstractDelayedMessage
from ..status.counting import Count
from . import display, index_ranges, payloads, search
from .base import COUNT_LIMIT, TEMPLATES, Context, Message, may_see_payloads, require, seen_at
from .detail import DetailPages
from .privacy import PrivateColumns
from .selection import is_on_all

MAX_PAGE = 1000
BULKY = ("payload", "headers", "lastError", "trail")
CALL_BYTES = 500
ENCRYPTED_CALL_BYTES = 8192
"""An encrypted payload can only be read whole, so a longer one is listed without its call."""

_is_id = re.compile("[0-9]{1,18}").fullmatch


class ListPages(DetailPages, PrivateColumns):
    """The base of the admins of live and of finished messages. It adds the list."""

    change_list_template = f"{TEMPLATES}/list.html"
    search_fields = ["pKey"]  # only so that Django shows the search box
    search_help_text = search.HELP
    show_facets = admin.ShowFacets.NEVER
    list_display_links = ["key"]
    public_stand_ins = {"error": "error_class"}

    index_ordering: tuple[str, str]
    """The order of the rows within each of `get_index_ranges`."""
    appeared_at: str
    """The column with the time at which a row was added or last replaced."""

    def get_index_ranges(self, rows: QuerySet[Model], params: Mapping[str, str]) -> list[Q]:
        """The ranges of an index that hold the rows which these filters may select."""
        raise NotImplementedError

    def list_links(self, request: HttpRequest) -> list[tuple[str, str | None]]:
        """The text and URL of each link above the list."""
        raise NotImplementedError

    def get_queryset(self, request: HttpRequest) -> QuerySet[Model]:
        """The rows in the database that the request names, or else in that of its queue."""
        aliases, name = self.databases(), request.GET.get("queue")
        queue = next((queue for queue in registry.kinds.values() if queue.name == name), None)
        wanted = request.GET.get("db") or database_of(queue, self.model)
        return super().get_queryset(request).using(wanted if wanted in aliases else aliases[0])

    def get_ordering(self, request: HttpRequest) -> list[str | Combinable]:
        return list(self.ordering or self.index_ordering)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return BoundedChangeList

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Model], search_term: str
    ) -> tuple[QuerySet[Model], bool]:
        return queryset, False  # BoundedChangeList searches, as it needs the parsed terms

    def for_list(self, rows: QuerySet[Model]) -> QuerySet[Model]:
        tasks = Q(pKind__in=list(filter(kinds.is_task, registry.kinds)))
        tasks |= Q(pKind__endswith=kinds.SEPARATOR + kinds.CELERY)
        encrypted = [kind for kind, queue in registry.kinds.items() if queue.spec.encrypted]
        length = Case(When(pKind__in=encrypted, then=ENCRYPTED_CALL_BYTES), default=CALL_BYTES)
        start = Substr("payload", 1, length, output_field=BinaryField())
        rows = rows.annotate(delayqueue_call=Case(When(tasks, then=start)))
        return rows.defer(*BULKY)

    def queue_names(self, request: HttpRequest) -> list[str]:
        """The declared queues of this table first, and then any others that have rows in it."""
        declared = [queue.name for queue in registry.kinds.values() if self.is_table_of(queue)]
        found = map(queue_name_of, index_ranges.kinds(self.get_queryset(request)))
        return list(dict.fromkeys([*declared, *found]))

    def is_table_of(self, queue: Declaration) -> bool:
        """Whether a declared queue's rows are stored in this table. The archive has them all."""
        return True

    def to_act_on(self, request: HttpRequest, rows: QuerySet[Model]) -> QuerySet[Model]:
        """Leave out what has been offered or replaced since the page was drawn."""
        # Bounded, or no action could reach the rows of a producer whose clock is far ahead.
        since = (seen_at(request) + 1, clock.now_ms() + HOUR_MS)
        return rows.exclude(**{f"{self.appeared_at}__range": since})

    def first_ids(self, request: HttpRequest, rows: QuerySet[Model], most: int) -> list[object]:
        has_own_index = request.GET.get(SEARCH_VAR) or "campaign" in request.GET
        if has_own_index or not is_on_all(request):
            return super().first_ids(request, rows, most)
        ranges = self.get_index_ranges(rows, request.GET.dict())
        rows = index_ranges.in_order(rows).order_by(*self.index_ordering)
        return list(index_ranges.first_ids(rows, ranges, 0, most))

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        """Leave out `delete_selected`, which loads every row and would delete running ones too."""
        where = {"action_location": action_location} if action_location else {}  # Django 6.1
        actions = super().get_actions(request, **where)
        return {name: action for name, action in actions.items() if name != "delete_selected"}

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Allow only what a filter offers. Any other lookup could scan the table, or fail in it."""
        assert request is not None
        names = {"after", "before", *IGNORED_PARAMS, PAGE_VAR, ERROR_FLAG}
        for spec in self.get_list_filter(request):
            field = spec[0] if isinstance(spec, tuple | list) else spec
            if isinstance(field, str) and f"{lookup}__".startswith(f"{field}__"):
                return super().lookup_allowed(lookup, value, request)
            names.add(getattr(spec, "parameter_name", ""))
        return lookup in names - {""}

    def get_changelist_instance(self, request: HttpRequest) -> ChangeList:
        try:
            if any("\0" in value for _, values in request.GET.lists() for value in values):
                raise _UnusableAddress
            return super().get_changelist_instance(request)
        except (IncorrectLookupParameters, SuspiciousOperation) as error:
            raise _UnusableAddress from error

    def changelist_view(
        self, request: HttpRequest, extra_context: Context | None = None
    ) -> HttpResponse:
        if request.method == "POST":  # Django would ignore it, and leave the user guessing
            require(bool(self.get_actions(request)))
        context = {
            "title": capfirst(self.opts.verbose_name_plural),
            "module_name": gettext("that match"),  # as in "Select all 120 that match"
            "seen": str(seen_at(request)),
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
    def key(self, row: Message) -> str:
        """The key, with a task's call below it, since a task's key is opaque."""
        call = payloads.as_call(row.pKind, getattr(row, "delayqueue_call", None) or b"")
        if not getattr(row, "delayqueue_is_open", False):
            call = payloads.without_arguments(call)
        html = '{}<br><span class="dq-hint">{}</span>'
        return format_html(html, row.pKey, call) if call else str(row.pKey)

    @admin.display(description=_("queue"), ordering="pKind")
    def queue(self, row: Message) -> str:
        """The queue, with the group below it, so that no project has an empty column of groups."""
        if (link := self.group_link(row)) is None:
            return str(row.queue_name)
        return format_html('{}<br><span class="dq-hint dq-group">{}</span>', row.queue_name, link)


class BoundedChangeList(ChangeList):
    """A ChangeList that searches and pages through indexes, and stops counting at a limit."""

    model_admin: ListPages
    horizon: datetime | None = None
    """If set, the rows that are due from then on were not looked at."""
    explicit_query = ""
    is_refused = False
    unsearched: list[str] = []
    """The encrypted queues in the list, if the search reads payloads or errors."""
    terms: list[search.Term] = []

    def get_queryset(self, request: HttpRequest, *args: Any, **kwargs: Any) -> QuerySet[Model]:
        self.keys_only = not may_see_payloads(request)
        if self.keys_only:
            self.search_help_text = str(search.KEYS_HELP)
        try:
            rows: QuerySet[Model] = super().get_queryset(request, *args, **kwargs)
            # An action posts its page's explicit query, so that it selects the same rows.
            posted = request.POST.get(SEARCH_VAR)
            self.explicit_query = search.make_explicit(rows, posted or self.query)
            self.terms = search.parse(self.explicit_query)
            self.unsearched = search.unsearchable_queues(rows, self.terms, request.GET.get("queue"))
            return search.apply(rows, self.terms, keys_only=self.keys_only)
        except (ValidationError, InvalidArgument) as error:
            problem = error.messages[0] if isinstance(error, ValidationError) else str(error)
            self.model_admin.message_user(request, problem, messages.ERROR)
            self.clear_all_filters_qs, self.is_refused = "?", True
            return self.root_queryset.none()

    def get_results(self, request: HttpRequest) -> None:
        size = self.list_per_page
        self.page_num = min(max(self.page_num, 1), MAX_PAGE)
        stop = self.page_num * size
        limit = stop - size + max(COUNT_LIMIT, size)
        ids = self._first_ids(stop, limit + 1)

        self.counted = Count(min(len(ids), limit), capped=len(ids) > limit or bool(self.horizon))
        self.result_count = _ShownCount(self.counted)
        self.paginator = Paginator(ids[:limit], size)
        # An action may have emptied the page that it was taken on.
        page = self.paginator.get_page(self.page_num)
        self.page_num = page.number
        rows = self.model_admin.for_list(self.apply_select_related(self.root_queryset))
        found = rows.in_bulk(page.object_list)
        self.result_list = [found[pk] for pk in page.object_list if pk in found]
        for row in self.result_list:  # a column is not told who is looking
            row.delayqueue_is_open = not self.keys_only
        self.multi_page = self.paginator.num_pages > 1
        self.show_admin_actions = bool(ids)
        self.can_show_all = self.show_full_result_count = False
        # Django offers to show all whenever the two counts differ.
        self.full_result_count = None if self.params else self.result_count

    def _first_ids(self, in_order: int, most: int) -> list[int]:
        if self._follows_a_group:
            return index_ranges.first_in_groups(self.queryset, most)
        rows, ranges = self.queryset, self._index_ranges()
        if ranges is not index_ranges.EVERYTHING and not self.terms:
            rows = index_ranges.in_order(rows)
        return index_ranges.first_ids(rows, ranges, in_order, most)

    @property
    def _has_default_order(self) -> bool:
        in_index_order = tuple(self.queryset.query.order_by[:2]) == self.model_admin.index_ordering
        return in_index_order and ORDER_VAR not in self.params

    @property
    def _follows_a_group(self) -> bool:
        """Whether it lists one group's live messages, in the group index's order, with no sort."""
        is_of_a_group = any(term.operator == "group" for term in self.terms)
        is_live = issubclass(self.model, AbstractDelayedMessage)
        return is_of_a_group and is_live and self._has_default_order

    def get_ordering_field_columns(self) -> dict[int, Literal["desc", "asc"]]:
        return {} if self._follows_a_group else super().get_ordering_field_columns()

    def _index_ranges(self) -> list[Q]:
        # A search that reads every row is quickest done in one pass.
        is_indexed = search.is_indexed(self.terms) and "campaign" not in self.params
        if not (self._has_default_order and is_indexed):
            return index_ranges.EVERYTHING
        found = self.model_admin.get_index_ranges(self.queryset, self.params)
        thorough = self.show_all or self.terms
        if self.params.get("state") in ("running", "retrying") and not thorough:
            found, self.horizon = index_ranges.near_future(self.queryset, found)
        return found

    def url_for_result(self, result: Model) -> str:
        return self.model_admin.row_url(result)

    @property
    def total(self) -> str:
        return display.number(self.counted)

    @property
    def hints(self) -> list[tuple[str, str, str]]:
        """What the list has left out, each with the text and address of a link that adds it."""
        hints = []
        if self.horizon:
            note = gettext("Only messages due before %s were looked at.")
            link = self.get_query_string({ALL_VAR: "1"})
            hints.append((note % display.exact(self.horizon), gettext("Look at all"), link))
        if self.unsearched:
            note = gettext("The payloads and errors of encrypted queues were not searched: %s.")
            hints.append((note % ", ".join(self.unsearched), "", ""))
        inside = gettext("Search inside keys and errors")
        if self.keys_only:
            inside = gettext("Search inside keys")
        if self.explicit_query not in ("", self.query.strip()):
            note = gettext("These keys begin with “%s”.") % self.query.strip()
            link = self.get_query_string({SEARCH_VAR: search.term("text", self.query.strip())})
            hints.append((note, inside, link))
        elif not (self.result_list or self.is_refused) and not all(
            each.reads_errors for each in self.terms
        ):
            note = gettext("Keys, groups and payload fields have to match exactly, in case too.")
            words = " ".join(search.term("text", each.value) for each in self.terms)
            hints.append((note, inside, self.get_query_string({SEARCH_VAR: words})))
        return hints


class _ShownCount(int):
    """Prints as "1,000+" if counting stopped early, in Django's templates and in any theme's."""

    text: str

    def __new__(cls, count: Count) -> Self:
        shown = super().__new__(cls, count.value)
        shown.text = display.number(count)
        return shown

    def __str__(self) -> str:
        return self.text


class _UnusableAddress(Exception):
    """The list's URL has a search, a filter or an id that makes no sense."""
