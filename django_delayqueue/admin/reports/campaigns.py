"""The Campaigns page. Its buttons post to the list of a campaign's messages, which acts on all."""

from collections.abc import Iterable, Iterator, Sequence

from django.core.paginator import Paginator
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext

from ...campaigns import status
from ...campaigns.memory import Memory
from ...campaigns.status import Campaign
from ...core import clock
from ...core.utils import grouped
from ...db.store import Location
from ...models import ArchivedMessage
from ...status.counting import LIVE_STATES, Count
from .. import actions, display
from ..base import COUNT_LIMIT, Context, Pages
from .links import Lists

PER_PAGE = 50
NEWEST = 20_000
"""How many rows of each table are read. No index holds the campaign."""
OUTCOMES = dict(ArchivedMessage.Outcome.choices)
ACTS_ON = {
    actions.hold: [state for state in LIVE_STATES if state != "held"],
    actions.unhold: ["held"],
    actions.cancel: list(LIVE_STATES),
}
"""The states of the messages that each button is for."""


class CampaignsPage:
    """Counts each campaign's messages, of those that each table's admin would show to the user."""

    def __init__(self, pages: Pages, request: HttpRequest) -> None:
        self.pages, self.request, self.lists = pages, request, Lists(pages, request)
        self.admins = {
            location: pages.admin_site.get_model_admin(location.model)
            for location in status.locations()
            if pages.may_view(request, location.model)
        }
        self.is_exact = "all" in request.GET
        self.read_in_part: set[Location] = set()

    def render(self) -> HttpResponse:
        seen = str(clock.now_ms())
        memories = grouped(self._memories(), lambda memory: memory.campaign)
        found = {campaign.name: campaign for campaign in status.count(self._rows())}
        for name, own in memories.items():
            if name is not None:
                campaign = found.setdefault(name, Campaign(name))
                campaign.queues.update(memory.store.queue.name for memory in own)
        ranked = sorted(found.values(), key=lambda each: (not each.total(*LIVE_STATES), each.name))
        page = Paginator(ranked, PER_PAGE).get_page(self.request.GET.get("p"))
        shown = [each for campaign in page for each in memories.get(campaign.name, ())]
        shown += [each for each in memories.get(None, ()) if each.is_cancel_list]
        counted = status.count_keys(shown, None if self.is_exact else COUNT_LIMIT)
        keys = grouped(counted, lambda pair: pair[0].campaign)
        return self.pages.render_page(
            self.request,
            "campaigns",
            title=gettext("Campaigns"),
            original=gettext("Campaigns"),
            page=page,
            rows=[self._row(campaign, keys.get(campaign.name, [])) for campaign in page],
            suppressed=[
                (memory.store.queue.name, display.number(count))
                for memory, count in keys.get(None, ())
                if count
            ],
            newest=display.whole(NEWEST) if self.read_in_part else None,
            is_capped=self.read_in_part or any(count.capped for _, count in counted),
            states=display.STATES.values(),
            outcomes=OUTCOMES.values(),
            seen=seen,
        )

    def _rows(self) -> Iterator[QuerySet[Model]]:
        for location, admin in self.admins.items():
            rows = admin.get_queryset(self.request).using(location.using)
            if not self.is_exact and (some := status.newest(rows, NEWEST)) is not None:
                self.read_in_part.add(location)
                rows = some
            yield rows

    def _memories(self) -> list[Memory]:
        """Those of the tables in which the user may view every message."""
        open_tables = [
            location
            for location, admin in self.admins.items()
            if not admin.get_queryset(self.request).query.where
        ]
        return [each for each in status.all_memories() if each.store.location in open_tables]

    def _counts(self, campaign: Campaign, state: str) -> dict[Location, Count]:
        """By table. Where that was read in part, there may be more."""
        counts = dict(campaign.counts[state])
        for location in self.read_in_part:
            if (location.model is ArchivedMessage) == (state in OUTCOMES):
                counts[location] = counts.get(location, Count()) + Count(capped=True)
        return counts

    def _row(self, campaign: Campaign, keys: Sequence[tuple[Memory, Count]]) -> Context:
        on_hold = {memory.store.location for memory, _ in keys if memory.is_held}
        remembered = sum([count for memory, count in keys if not memory.is_cancel_list], Count())
        suppressed = sum([count for memory, count in keys if memory.is_cancel_list], Count())
        return {
            "name": campaign.name,
            "queues": sorted(campaign.queues),
            "is_held": bool(on_hold),
            "keys": [
                (gettext("Remembered"), display.number(remembered), bool(remembered)),
                (gettext("Suppressed"), display.number(suppressed), bool(suppressed)),
            ],
            "cells": [
                {
                    "label": label,
                    "state": state,
                    "is_some": bool(campaign.counts[state]),
                    "number": self.lists.number(
                        self._counts(campaign, state), state=state, campaign=campaign.name
                    ),
                }
                for state, label in (display.STATES | OUTCOMES).items()
            ],
            "forms": list(self._forms(campaign, on_hold)),
        }

    def _forms(self, campaign: Campaign, on_hold: set[Location]) -> Iterator[Context]:
        """A form for each table where it has live messages or is on hold. A list shows only one."""
        live = [
            location
            for location in self.admins
            if location in on_hold or self._may_have(campaign, location, LIVE_STATES)
        ]
        for location in live:
            allowed = self.admins[location].get_actions(self.request)
            buttons = [
                action
                for action, states in ACTS_ON.items()
                if action.name in allowed
                and (
                    self._may_have(campaign, location, states)
                    or (action is actions.unhold and location in on_hold)
                )
            ]
            if buttons and (url := self.lists.url(location, campaign=campaign.name)):
                where = self.lists.describe(location) if len(live) > 1 else None
                yield {"url": url, "buttons": buttons, "location": where}

    def _may_have(self, campaign: Campaign, location: Location, states: Iterable[str]) -> bool:
        return any(location in self._counts(campaign, state) for state in states)
