from importlib import import_module

from django.apps import AppConfig
from django.utils.module_loading import autodiscover_modules
from django.utils.translation import gettext_lazy as _


class DelayQueueConfig(AppConfig):
    name = "django_delayqueue"
    verbose_name = _("Delay queue")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        import_module("django_delayqueue.checks")
        autodiscover_modules("queues")
