from importlib.util import find_spec

from django.conf import settings
from django.contrib import admin
from django.urls import include, path

urlpatterns = [
    path("admin/", admin.site.urls),
    *(path("", include(f"{app}.urls")) for app in settings.SHOP_APPS if find_spec(f"{app}.urls")),
]
