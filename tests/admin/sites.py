"""The default admin site, and one of a project's own that also has its own table."""

from django.contrib import admin
from django.urls import path

from django_delayqueue.admin import MessageAdmin, register
from tests.testapp.models import OwnMessage

site = admin.AdminSite(name="ops")
register(site)


@admin.register(OwnMessage, site=site)
class OwnMessageAdmin(MessageAdmin):
    list_display = [*MessageAdmin.list_display, "effect", "region"]
    list_filter = [*MessageAdmin.list_filter, "region"]

    def get_queryset(self, request):
        return super().get_queryset(request).exclude(region="secret")


urlpatterns = [path("admin/", admin.site.urls), path("ops/", site.urls)]
