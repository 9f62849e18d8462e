"""A list that costs the same in a table of any size."""

from datetime import datetime
from typing import Any, Self

from django.contrib import messages
from django.contrib.admin.views.main import ALL_VAR, ORDER_VAR, SEARCH_VAR, ChangeList
from django.core.exceptions import ValidationError
from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext

from ..exceptions import InvalidArgument
from ..groups import status
from ..models import AbstractDelayedMessage
from ..status.counting import Count
from . import display, index_ranges, search
from .base import COUNT_LIMIT

MAX_PAGE = 1000


class _ShownCount(int):
    """Prints as "1,000+" if counting stopped early, in Django's templates and in any theme's."""

    text: str

    def __new__(cls, count: Count) -> Self:
        shown = super().__new__(cls, count.value)
        shown.text = display.number(count)
        return shown

    def __str__(self) -> str:
        return self.text


class BoundedChangeList(ChangeList):
    model_admin: Any
    horizon: datetime | None = None
    """If set, the rows that are due from then on were not looked at."""
    explicit_query = ""
    terms: list[search.Term] = []

    def get_queryset(self, request: HttpRequest, *args: Any, **kwargs: Any) -> QuerySet[Any]:
        try:
            rows: QuerySet[Any] = super().get_queryset(request, *args, **kwargs)
            # An action posts its page's explicit query, so that it selects the same rows.
            posted = request.POST.get(SEARCH_VAR)
            self.explicit_query = search.make_explicit(rows, posted or self.query)
            self.terms = search.parse(self.explicit_query)
            return search.apply(rows, self.terms)
        except (ValidationError, InvalidArgument) as error:
            problem = error.messages[0] if isinstance(error, ValidationError) else str(error)
            self.model_admin.message_user(request, problem, messages.ERROR)
            self.clear_all_filters_qs = "?"
            return self.root_queryset.none()

    def get_results(self, request: HttpRequest) -> None:
        size = self.list_per_page
        self.page_num = min(max(self.page_num, 1), MAX_PAGE)
        stop = self.page_num * size
        limit = stop - size + max(COUNT_LIMIT, size)
        listed = status.in_index_order(self.queryset) if self._follows_a_group else self.queryset
        ids = index_ranges.first_ids(listed, self._index_ranges(), stop, limit + 1)

        self.counted = Count(min(len(ids), limit), capped=len(ids) > limit or bool(self.horizon))
        self.result_count = _ShownCount(self.counted)
        self.paginator = Paginator(ids[:limit], size)
        # An action may have emptied the page that it was taken on.
        page = self.paginator.get_page(self.page_num)
        self.page_num = page.number
        rows = self.model_admin.for_list(self.apply_select_related(self.root_queryset))
        found = rows.in_bulk(page.object_list)
        self.result_list = [found[pk] for pk in page.object_list if pk in found]
        self.multi_page = self.paginator.num_pages > 1
        self.show_admin_actions = bool(ids)
        self.can_show_all = self.show_full_result_count = False
        # Django offers to show all whenever the two counts differ.
        self.full_result_count = None if self.params else self.result_count

    @property
    def _has_default_order(self) -> bool:
        in_index_order = tuple(self.queryset.query.order_by[:2]) == self.model_admin.index_ordering
        return in_index_order and ORDER_VAR not in self.params

    @property
    def _follows_a_group(self) -> bool:
        """One group's live messages are listed in the order of the group index, with no sort."""
        is_of_a_group = any(term.operator == "group" for term in self.terms)
        is_live = issubclass(self.model, AbstractDelayedMessage)
        return is_of_a_group and is_live and self._has_default_order

    def get_ordering_field_columns(self) -> Any:
        return {} if self._follows_a_group else super().get_ordering_field_columns()

    def _index_ranges(self) -> list[Any]:
        # A search that reads every row is quickest done in one pass.
        is_indexed = search.is_indexed(self.terms) and "campaign" not in self.params
        if not (self._has_default_order and is_indexed):
            return index_ranges.EVERYTHING
        found: list[Any] = self.model_admin.get_index_ranges(self.queryset, self.params)
        thorough = self.show_all or self.terms
        if self.params.get("state") in ("running", "retrying") and not thorough:
            found, self.horizon = index_ranges.near_future(self.queryset, found)
        return found

    def url_for_result(self, result: Any) -> str:
        return str(self.model_admin.page_url("change", self.model_admin.object_id(result)))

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
        if self.explicit_query not in ("", self.query.strip()):
            note = gettext("These keys begin with “%s”.") % self.query.strip()
            link = self.get_query_string({SEARCH_VAR: search.term("text", self.query.strip())})
            hints.append((note, gettext("Search inside keys and errors"), link))
        return hints
