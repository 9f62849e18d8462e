from django.contrib import admin

from django_delayqueue.admin import MessageAdmin, QueuedAdminMixin

from .models import CreditNote, RefundRequest


@admin.register(RefundRequest)
class RefundRequestAdmin(MessageAdmin):
    list_display = [*MessageAdmin.list_display, "order"]
    list_select_related = ["order"]


@admin.register(CreditNote)
class CreditNoteAdmin(QueuedAdminMixin, admin.ModelAdmin):
    list_select_related = ["order"]
    raw_id_fields = ["order"]
