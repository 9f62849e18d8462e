"""What the page of a message says about its parent and its children."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ...core import clock
from ...core.iterables import grouped
from ...lifecycle.steps import gathers
from ...models import ArchivedMessage, ChildResult, Gather
from ...status import inventory
from ...status.steps import count_children
from ...storage.states import states_at
from .. import display
from ..base import COUNT_LIMIT, Pages, db_parameter
from ..lists import search
from . import waiting
from .facts import Fact

ARCHIVED = dict(ArchivedMessage.Outcome.choices)
ENDINGS = ARCHIVED | {
    "dropped": _("dropped"),
    "moved": _("moved"),
    "replaced": _("replaced"),
    "lost": _("lost"),
}


def parent(pages: Pages, request: HttpRequest, row: Any) -> Iterator[Fact]:
    using, id = row._state.db, gathers.gather_id_of(row.pKey)
    if id is None:
        return
    shown = gettext("No longer stored")
    for gather in Gather.objects.using(using).filter(pk=id):
        same = {"pKind": gather.pKind, "pKey": gather.pKey, "workflow": gather.workflow}
        for model in filter(None, (inventory.table_named(gather.table), ArchivedMessage)):
            if ids := list(model._base_manager.using(using).filter(**same).values_list("pk")):
                links = waiting.visible_links(pages, request, model, using, ids[0])
                shown = links[0] if links else gettext("A message that you may not view")
                break
    yield gettext("Parent"), shown


class Children:
    """One gather's. A count that is a link has been made from the rows that its list shows."""

    def __init__(self, pages: Pages, request: HttpRequest, gather: Gather) -> None:
        self.pages, self.request, self.gather = pages, request, gather
        self.using = str(gather._state.db)
        self.cap = None if "all" in request.GET else COUNT_LIMIT
        self.is_capped = False
        self.lines = [(heading, counts) for heading, counts in self._lines() if counts]

    def _lines(self) -> Iterator[tuple[str, list[dict[str, Any]]]]:
        places, live = json.loads(self.gather.queues), []
        for label, same in grouped(places, lambda place: place[0]).items():
            if model := inventory.table_named(label):
                rows = self._rows(model, [kind for _label, kind in same])
                live += self._counts(rows, states_at(clock.now_ms()), display.STATES, "state")
        yield gettext("Live"), live
        # The parent has these even if their queue keeps no history, so no list shows them.
        results = ChildResult.objects.using(self.using).order_by("key")
        results = results.filter(gathers.keys_of(self.gather.id, "key"))
        yield gettext("Ended"), self._counts(results, _by_outcome(ENDINGS), ENDINGS)
        kept = self._rows(ArchivedMessage, [kind for _label, kind in places])
        counts = self._counts(kept, _by_outcome(ARCHIVED), ARCHIVED, "outcome")
        yield gettext("Kept as finished messages"), counts

    def _rows(self, model: Any, kinds: list[str]) -> QuerySet[Any]:
        rows: QuerySet[Any] = model._base_manager.all()
        if self.pages.may_view(self.request, model):
            rows = self.pages.admin_site.get_model_admin(model).get_queryset(self.request)
        rows = rows.using(self.using).filter(gathers.keys_of(self.gather.id), pKind__in=kinds)
        return rows.order_by("pKind", "pKey")

    def _counts(
        self, rows: QuerySet[Any], states: Mapping[str, Q], labels: Any, parameter: str = ""
    ) -> list[dict[str, Any]]:
        """`parameter` is that of the list's filter by these states, if there is a list."""
        prefix = search.term("prefix", f"{gathers.KEY_START}{self.gather.id}/")
        query, found = {"q": prefix, "db": db_parameter(self.using)}, []
        for state, count in count_children(rows, states, self.cap).items():
            self.is_capped |= count.capped
            # Failures may lie beyond the rows that were read, and are what people look for.
            if count.value or (count.capped and state in ("failed", "retrying")):
                url = parameter and self.pages.list_url(
                    self.request, rows.model, **query, **{parameter: state}
                )
                badge = display.badge(state, f"{display.number(count)} {labels[state]}")
                found.append({"badge": badge, "url": url})
        return found


def _by_outcome(outcomes: Mapping[str, Any]) -> dict[str, Q]:
    return {outcome: Q(outcome=outcome) for outcome in outcomes}
