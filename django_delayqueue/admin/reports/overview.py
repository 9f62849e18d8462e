"""The routes and buttons of the overview, of each queue's page, and of Groups and Campaigns."""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext

from ... import status
from ...maintenance.pause import set_paused
from ...models import DelayedMessage
from ...storage.store import Store, database_of
from ..base import ReportAdmin, require, without_request_transaction
from . import groups
from .campaigns import CampaignsPage
from .queues import QueuePages


class OverviewAdmin(ReportAdmin):
    def get_urls(self) -> list[URLPattern]:
        own = [
            self.page_path("groups/", self.groups_view, "groups"),
            self.page_path("campaigns/", self.campaigns_view, "campaigns"),
        ]
        return [*without_request_transaction(own), *super().get_urls()]

    def groups_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_view_or_change_permission(request))
        if request.method == "POST":
            return groups.act(self, request)
        return groups.GroupsPage(self, request).render()

    def campaigns_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_view_or_change_permission(request))
        return CampaignsPage(self, request).render()

    def report(self, request: HttpRequest, context: dict[str, Any]) -> HttpResponse:
        # The name is a parameter because a path could not hold every name, such as "..".
        overview, name = status.Overview(), request.GET.get("queue")
        pages = QueuePages(self, request, overview)
        if name and name in overview.names:
            return pages.of_one(name, context)
        return pages.of_all(context | {"is_unknown_queue": bool(name)})

    def act(self, request: HttpRequest, action: str) -> None:
        name, overview = request.POST.get("queue", ""), status.Overview()
        if action not in ("pause", "resume") or name not in overview.names:
            self.message_user(request, gettext("There is no such queue or action."), messages.ERROR)
            return
        for store in {store.using: store for store in _stores(overview, name)}.values():
            set_paused(store, action == "pause")
        if action == "pause":
            done = gettext("“%s” is paused. Running messages finish, and no others start.") % name
        else:
            done = gettext("“%s” was resumed.") % name
        self.write_log(request, name, done)
        self.message_user(request, done, messages.SUCCESS)


def _stores(overview: status.Overview, name: str) -> list[Store]:
    """The stores of a queue name, declared ones first. There is always at least one."""
    where = overview.whereabouts(name)
    using = where.dead[0].db if where.dead else database_of(None, DelayedMessage)
    return list(where.stores.values()) or [Store.of_kind(name, DelayedMessage, using)]
