"""Queue state in the admin of a project's own `Queued` model."""

from typing import Any

from django.contrib import admin
from django.db.models import Model, QuerySet
from django.http import HttpRequest
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ..models import Queued
from ..models.queued import queued_rows, stopped_time
from . import actions, display, filters
from .base import without_request_transaction
from .privacy import ERROR_COLUMNS, PrivateColumns

ACTIONS = (actions.send_now, actions.reschedule, actions.prioritize, actions.stop, actions.resume)
COLUMNS = ("queue_state", "attemptCount", "queue_next_attempt", "queue_error")
FIELDS = (*COLUMNS[:3], "lastAttemptAt", "priority", "queue_traceback")


class QueuedAdminMixin(PrivateColumns):
    """Adds columns, a filter, a read-only fieldset and actions to whatever the admin has."""

    shown_to_tenants = True  # the model is the project's own, and so is the choice of who sees it
    private_columns = ERROR_COLUMNS  # the other columns are the project's own
    public_stand_ins = dict.fromkeys(("queue_error", "queue_traceback"), "queue_error_class")

    def __init__(self, model: type[Queued], admin_site: admin.AdminSite) -> None:
        super().__init__(model, admin_site)
        if self.actions is not None:
            self.actions = [*self.actions, *ACTIONS]

    def get_urls(self) -> list[URLPattern]:
        return list(without_request_transaction(super().get_urls(), only="changelist"))

    def get_list_display(self, request: HttpRequest) -> Any:
        ours = self.for_user(request, COLUMNS)
        return list(dict.fromkeys([*super().get_list_display(request), *ours]))

    def get_list_filter(self, request: HttpRequest) -> Any:
        return [*super().get_list_filter(request), filters.QueuedFilter, *filters.FROM_REPORTS]

    def get_readonly_fields(self, request: HttpRequest, obj: Model | None = None) -> Any:
        return [*super().get_readonly_fields(request, obj), *FIELDS, "queue_error_class"]

    def get_fields(self, request: HttpRequest, obj: Model | None = None) -> Any:
        ours = {*FIELDS, "queue_error_class"}
        return [name for name in super().get_fields(request, obj) if name not in ours]

    def get_fieldsets(self, request: HttpRequest, obj: Model | None = None) -> Any:
        ours = [] if obj is None else [(_("Queue"), {"fields": self.for_user(request, FIELDS)})]
        return [*super().get_fieldsets(request, obj), *ours]

    def to_act_on(self, request: HttpRequest, rows: QuerySet[Model]) -> QuerySet[Model]:
        """The same rows with the queue's actions, which the model's own manager does not have."""
        return queued_rows(self.model).filter(pk__in=rows.values("pk"))

    @admin.display(description=_("queue state"), ordering="lastOutcome")
    def queue_state(self, row: Queued) -> str:
        if stopped_time(row):
            return display.badge("held", _("stopped"))
        if row.scheduledAt is None:
            return display.badge(row.lastOutcome, row.get_lastOutcome_display())
        return display.state_badge(row)

    @admin.display(description=_("next attempt"), ordering="scheduledAt")
    def queue_next_attempt(self, row: Queued) -> str | None:
        if was_due := stopped_time(row):
            return format_html(gettext("{}, if resumed"), display.when(was_due))
        return display.when(row.next_attempt_at)

    @admin.display(description=_("last error"))
    def queue_error(self, row: Queued) -> str | None:
        return display.error_cell(row.lastError)

    @admin.display(description=_("last error"))
    def queue_error_class(self, row: Queued) -> str | None:
        return display.error_class(row.lastError) or self.get_empty_value_display()

    @admin.display(description=_("last error"))
    def queue_traceback(self, row: Queued) -> str:
        return format_html("<pre>{}</pre>", row.lastError or self.get_empty_value_display())
