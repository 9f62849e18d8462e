from contextlib import suppress
from importlib import import_module
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core.signals import setting_changed
from django.db.models.signals import pre_migrate
from django.utils.module_loading import autodiscover_modules, import_string
from django.utils.translation import gettext_lazy as _


class DelayQueueConfig(AppConfig):
    name = "django_delayqueue"
    verbose_name = _("Delay queue")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from .migrations._online import prepare_migrations

        import_module("django_delayqueue.checks")
        pre_migrate.connect(prepare_migrations, sender=self)
        _register_reactions()
        has_tasks = declare_task_queues()
        autodiscover_modules("queues")
        if has_tasks:
            autodiscover_modules("tasks")  # for their schedules and their queues' names
        setting_changed.connect(_follow_tasks_setting)


def _register_reactions() -> None:
    from .groups.exits import GROUPS
    from .lifecycle import bulk, finish
    from .steps.exits import STEPS
    from .steps.gathers import PARENTS

    # PARENTS comes before STEPS, which may delete the gathers that it reads.
    finish.reactions[:] = [GROUPS, PARENTS, STEPS]
    bulk.watch_tables()


def declare_task_queues() -> bool:
    """Whether TASKS names a backend of ours. If not, the framework need not be installed."""
    configured, backends = getattr(settings, "TASKS", None), []
    for alias, params in configured.items() if isinstance(configured, dict) else ():
        with suppress(ImportError, KeyError, TypeError):  # for the framework to report
            backend_class = import_string(params["BACKEND"])
            if hasattr(backend_class, "declare_delay_queues"):
                backends.append(backend_class(alias, params))
    for backend in backends:
        backend.declare_delay_queues()
    return bool(backends)


def _follow_tasks_setting(setting: str, **kwargs: Any) -> None:
    if setting == "TASKS":
        declare_task_queues()
