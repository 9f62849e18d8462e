"""Linking a number to the list of exactly what it has counted."""

from collections.abc import Mapping
from dataclasses import dataclass

from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.text import capfirst
from django.utils.translation import gettext

from ...db.columns import shape_of
from ...db.store import Location
from ...models import ArchivedMessage
from ...status import inventory
from ...status.counting import Count
from .. import display
from ..base import Pages


@dataclass(frozen=True)
class Part:
    """The share of a count that is in one table of one database, which is all that a list shows."""

    count: Count
    url: str | None = None
    location: str = ""

    def __str__(self) -> str:
        return f"{display.number(self.count)} · {self.location}"


@dataclass(frozen=True)
class Number:
    """A count drawn as "12", or as "12 + 3" if it has two parts. A zero has none, and no link."""

    parts: list[Part]

    @property
    def url(self) -> str | None:
        return self.parts[0].url if self.parts else None

    def __str__(self) -> str:
        drawn = [[_linked(part, len(self.parts) > 1)] for part in self.parts]
        return format_html_join(" + ", "{}", drawn) or "0"


class Lists:
    """The lists that one user may open on one site."""

    def __init__(self, pages: Pages, request: HttpRequest) -> None:
        self._pages, self._request = pages, request
        self._names_database = len(inventory.databases()) > 1

    def number(self, counts: Mapping[Location, Count], **selection: str | None) -> Number:
        """The counts as links to the lists that have these filters."""
        return Number(
            [
                Part(count, self.url(location, **selection), self.describe(location))
                for location, count in counts.items()
                if count
            ]
        )

    def url(
        self,
        location: Location,
        queue: str | None = None,
        state: str | None = None,
        **query: object,
    ) -> str | None:
        """The URL of a list, or None unless its admin has filters that select just these rows."""
        model, using = location
        if not self._pages.may_view(self._request, model):
            return None
        where = {"queue": queue, "db": using if self._names_database else None}
        if model is ArchivedMessage:
            query |= {"outcome": "failed" if state == "dead" else state, **where}
        elif shape_of(model).has_keys:
            query |= {"state": state, **where}
            if state in ("running", "retrying") and "all" in self._request.GET:
                query["all"] = 1  # or the list would stop looking before the count did
        else:
            query |= {"queue_state": state}
        filters = self._pages.admin_site.get_model_admin(model).get_list_filter(self._request)
        known = {"q", "all", *(getattr(each, "parameter_name", None) for each in filters)}
        if any(name not in known for name, value in query.items() if value is not None):
            return None
        return self._pages.page_url("changelist", model=model, **query)

    def describe(self, location: Location) -> str:
        """The name of a table, with that of its database if there are several."""
        names = {
            "table": capfirst(location.model._meta.verbose_name_plural),
            "alias": location.using,
        }
        return (gettext("%(table)s in %(alias)s") if self._names_database else "%(table)s") % names


def _linked(part: Part, names_location: bool) -> SafeString:
    text = display.number(part.count)
    title = format_html(' title="{}"', part.location) if names_location else ""
    if part.url is None:
        return format_html("<span{}>{}</span>", title, text)
    return format_html('<a href="{}"{}>{}</a>', part.url, title, text)
