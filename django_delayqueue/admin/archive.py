"""Finished messages: the history, and the dead letters among it."""

from collections.abc import Mapping

from django.contrib import admin
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from ..db.store import database_of
from ..models import ArchivedMessage
from ..status import inventory
from . import actions, display, filters, index_ranges
from .base import require
from .changelist import ListPages


class ArchiveAdmin(ListPages):
    list_display = ["key", "queue", "ending", "finished", "attemptCount", "error"]
    list_filter = [
        filters.DatabaseFilter,
        filters.CampaignFilter,
        filters.ErrorFilter,
        filters.ErrorClassFilter,
        filters.OutcomeFilter,
        filters.QueueFilter,
        filters.FinishedFilter,
    ]
    actions = [actions.retry, actions.skip, actions.send_again, actions.discard]
    index_ordering = ("-finishedAt", "-pk")
    appeared_at = "finishedAt"

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def too_late(self, count: int) -> str:
        note = ngettext(
            "Too late for %d message: it had been retried or removed already.",
            "Too late for %d messages: they had been retried or removed already.",
            count,
        )
        return note % count

    def databases(self) -> list[str]:
        return list(dict.fromkeys([database_of(None, self.model), *inventory.databases()]))

    def get_index_ranges(self, rows: QuerySet[Model], params: Mapping[str, str]) -> list[Q]:
        outcomes = [params["outcome"]] if params.get("outcome") else ArchivedMessage.Outcome.values
        return index_ranges.of_archive(
            rows, index_ranges.kinds(rows, params.get("queue") or None), outcomes
        )

    def for_list(self, rows: QuerySet[Model]) -> QuerySet[Model]:
        return super().for_list(rows).defer("result", "source")

    def list_links(self, request: HttpRequest) -> list[tuple[str, str | None]]:
        url = self.page_url("errors", queue=request.GET.get("queue"))
        campaigns = self.report_url(request, "campaigns")
        return [(gettext("Dead letters by error"), url), (gettext("Campaigns"), campaigns)]

    def get_urls(self) -> list[URLPattern]:
        return [self.page_path("errors/", self.errors_view, "errors"), *super().get_urls()]

    def errors_view(self, request: HttpRequest) -> HttpResponse:
        from .reports import dead_letters  # late, so that a process starts without it

        require(self.has_view_or_change_permission(request))
        return dead_letters.render(self, request)

    @admin.display(description=_("outcome"), ordering="outcome")
    def ending(self, row: ArchivedMessage) -> str:
        return display.outcome_badge(row)

    @admin.display(description=_("finished"), ordering="finishedAt")
    def finished(self, row: ArchivedMessage) -> str | None:
        return display.when(row.finishedAt)

    @admin.display(description=_("error"), ordering="errorSummary")
    def error(self, row: ArchivedMessage) -> str | None:
        return display.error_cell(row.errorSummary)

    @admin.display(description=_("error"))
    def error_class(self, row: ArchivedMessage) -> str | None:
        return display.error_cell(display.error_class(row.errorSummary))
