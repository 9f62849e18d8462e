"""The Campaigns page. Its buttons post to the list of a campaign's messages, which acts on all."""

from collections.abc import Iterable, Iterator

from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext

from ...campaigns import status
from ...campaigns.status import Campaign
from ...core import clock
from ...db.store import Location
from ...models import ArchivedMessage
from ...status.counting import LIVE_STATES
from .. import actions, display
from ..base import Context, Pages
from .links import Lists

PER_PAGE = 50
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

    def render(self) -> HttpResponse:
        seen = str(clock.now_ms())
        found = status.count(
            admin.get_queryset(self.request).using(location.using)
            for location, admin in self.admins.items()
        )
        found.sort(key=lambda campaign: not campaign.total(*LIVE_STATES))
        page = Paginator(found, PER_PAGE).get_page(self.request.GET.get("p"))
        return self.pages.render_page(
            self.request,
            "campaigns",
            title=gettext("Campaigns"),
            original=gettext("Campaigns"),
            page=page,
            rows=[self._row(campaign) for campaign in page],
            states=display.STATES.values(),
            outcomes=OUTCOMES.values(),
            seen=seen,
        )

    def _row(self, campaign: Campaign) -> Context:
        return {
            "name": campaign.name,
            "queues": sorted(campaign.queues),
            "cells": [
                {
                    "label": label,
                    "state": state,
                    "is_some": bool(campaign.counts[state]),
                    "number": self.lists.number(
                        campaign.counts[state], state=state, campaign=campaign.name
                    ),
                }
                for state, label in (display.STATES | OUTCOMES).items()
            ],
            "forms": list(self._forms(campaign)),
        }

    def _forms(self, campaign: Campaign) -> Iterator[Context]:
        """A form for each table that has live messages of it, since a list shows one table."""
        live = [location for location in self.admins if _has_any(campaign, location, LIVE_STATES)]
        for location in live:
            allowed = self.admins[location].get_actions(self.request)
            buttons = [
                action
                for action, states in ACTS_ON.items()
                if action.name in allowed and _has_any(campaign, location, states)
            ]
            if buttons and (url := self.lists.url(location, campaign=campaign.name)):
                where = self.lists.describe(location) if len(live) > 1 else None
                yield {"url": url, "buttons": buttons, "location": where}


def _has_any(campaign: Campaign, location: Location, states: Iterable[str]) -> bool:
    return any(location in campaign.counts[state] for state in states)
