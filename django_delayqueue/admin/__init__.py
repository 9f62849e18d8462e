"""The admin's pages. Django imports this only in a project that has its admin installed."""

from django.contrib import admin

from ..models import (
    ArchivedMessage,
    DelayedMessage,
    QueueState,
    ScheduleState,
    StoredSchedule,
    WorkerRecord,
)
from .archive import ArchiveAdmin
from .messages import MessageAdmin
from .queued import QueuedAdminMixin
from .reports import OverviewAdmin, WorkerAdmin
from .schedules import ScheduleAdmin
from .stored_schedules import StoredScheduleAdmin

__all__ = ["ArchiveAdmin", "MessageAdmin", "QueuedAdminMixin", "StoredScheduleAdmin", "register"]


def register(site: admin.AdminSite) -> None:
    """Add the pages to a site. A model that has an admin there already keeps it."""
    pages = {
        QueueState: OverviewAdmin,
        DelayedMessage: MessageAdmin,
        ArchivedMessage: ArchiveAdmin,
        ScheduleState: ScheduleAdmin,
        StoredSchedule: StoredScheduleAdmin,
        WorkerRecord: WorkerAdmin,
    }
    for model, model_admin in pages.items():
        if not site.is_registered(model):
            site.register(model, model_admin)


register(admin.site)
