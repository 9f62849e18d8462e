"""What happens as Django starts: checks, receivers, and finding the queues and tasks."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

import django
from django.apps import AppConfig
from django.conf import settings
from django.core.signals import setting_changed
from django.db.models.signals import pre_migrate
from django.utils.module_loading import autodiscover_modules, import_string
from django.utils.translation import gettext_lazy as _

from .core import conf
from .lifecycle import deleting


class DelayQueueConfig(AppConfig):
    name = "django_delayqueue"
    verbose_name = _("Delay queue")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        import_module("django_delayqueue.checks")
        if "celery" in sys.modules or conf.celery_database() is not None:
            import_module("django_delayqueue.celery")
        pre_migrate.connect(before_migrate, sender=self)
        deleting.watch_tables()
        has_tasks = declare_task_queues()
        autodiscover_modules("queues")
        if has_tasks:
            autodiscover_modules("tasks")  # for their schedules and their queues' names
        declare_mail_queues()  # last, since the project may have given them options
        setting_changed.connect(_follow_settings)


def declare_task_queues() -> bool:
    """Declare the queues of each backend of ours in TASKS, and return whether there is one.

    If there is none, the Tasks framework need not be installed.
    """
    configured, backends = getattr(settings, "TASKS", None), []
    for alias, params in configured.items() if isinstance(configured, dict) else ():
        with suppress(ImportError, KeyError, TypeError):  # for the framework to report
            backend_class = import_string(params["BACKEND"])
            if hasattr(backend_class, "declare_delay_queues"):
                backends.append(backend_class(alias, params))
    for backend in backends:
        backend.declare_delay_queues()
    return bool(backends)


def declare_mail_queues() -> None:
    """Declare a queue for each mailer that has our backend, or for the one in EMAIL_BACKEND."""
    found: dict[str | None, tuple[str, Any]] = {}
    own = None if any(conf.problems()) else conf.options().MAIL  # the checks report problems
    mailers = getattr(settings, "MAILERS", None) if django.VERSION >= (6, 1) else None
    if mailers is not None:
        for alias, params in mailers.items():
            found[alias] = params.get("BACKEND", ""), params.get("OPTIONS", {})
    elif own is not None:
        found[None] = "django_delayqueue.mail.EmailBackend", own
    elif settings.is_overridden("EMAIL_BACKEND"):  # type: ignore[misc]
        found[None] = settings.EMAIL_BACKEND, {}
    for alias, (path, options) in found.items():
        with suppress(ImportError):  # for Django to report
            backend_class = None if path.startswith("django.") else import_string(path)
            if declare := getattr(backend_class, "declare_delay_queue", None):
                declare(alias, options)


def _follow_settings(setting: str, **kwargs: object) -> None:
    if setting == "TASKS":
        declare_task_queues()
    elif setting in ("MAILERS", "EMAIL_BACKEND"):
        declare_mail_queues()


def before_migrate(**details: Any) -> None:
    """Adapt the plan of `migrate` to tables that are in use."""
    from .migrations._online import prepare_migrations  # only `migrate` needs it

    prepare_migrations(**details)
