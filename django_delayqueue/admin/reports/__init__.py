"""The pages that show how queues and workers are doing.

Every process that has the admin installed loads these ModelAdmins as it starts. So each imports
the module of a page, and with it the status queries, only when that page is asked for.
"""

from django.db.models import Model
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils import dateformat

from ...core import clock
from .. import display
from ..base import Context, ReportAdmin, require

REFRESH_HEADER = "X-Delayqueue-Refresh"
REFRESH_SECONDS = 15


class OverviewAdmin(ReportAdmin):
    """The overview, each queue's own page, and the Groups and Campaigns pages."""

    def get_urls(self) -> list[URLPattern]:
        return [
            self.page_path("groups/", self.groups_view, "groups"),
            self.page_path("campaigns/", self.campaigns_view, "campaigns"),
            *super().get_urls(),
        ]

    def report(self, request: HttpRequest, context: Context) -> HttpResponse:
        from . import overview

        return overview.render(self, request, context | _refreshing(request))

    def act(self, request: HttpRequest, action: str) -> None:
        from . import controls

        controls.act(self, request, action)

    def groups_view(self, request: HttpRequest) -> HttpResponse:
        from . import controls, groups

        require(self.has_view_or_change_permission(request))
        if request.POST.get("action") in controls.ACTIONS:
            return self.changelist_view(request)
        if request.method == "POST":
            return groups.act(self, request)
        return groups.GroupsPage(self, request).render()

    def campaigns_view(self, request: HttpRequest) -> HttpResponse:
        from .campaigns import CampaignsPage

        require(self.has_view_or_change_permission(request))
        return CampaignsPage(self, request).render()


class WorkerAdmin(ReportAdmin):
    def has_change_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def report(self, request: HttpRequest, context: Context) -> HttpResponse:
        from . import workers

        return workers.render(self, request, context | _refreshing(request))


def _refreshing(request: HttpRequest) -> Context:
    """The variables for refresh.js, which fetches the page again and swaps its figures."""
    found: Context = {
        # Exact counts read every row, which nobody should leave running by accident.
        "refresh_seconds": None if "all" in request.GET else REFRESH_SECONDS,
        "drawn_at": dateformat.format(display.local(clock.now()), "H:i:s T"),
    }
    if REFRESH_HEADER in request.headers:
        # Drawing the user's notices would use them up, and they are meant for another tab.
        found["messages"] = []
    return found
