"""The two Tasks frameworks: Django's own from 6.0, and the django-tasks backport.

They are alike but share no class, signal or exception, and a project on Django 6 has both if one
of its apps imports the backport, as Wagtail does. Each task is answered in its own framework.
"""

import logging
import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar, cast

from django.conf import settings
from django.utils.log import RequireDebugTrue
from django.utils.version import get_version_tuple

from .._compat import has_other_receivers, nearest_calling_module
from ..exceptions import ConfigurationError

BUILT_IN, BACKPORT = "django.tasks", "django_tasks"
OLDEST_BACKPORT = (0, 12)

# Our public classes inherit from Django's own where it has them.
if TYPE_CHECKING or find_spec(BUILT_IN):
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.base import Task, TaskContext, TaskResult
    from django.utils.json import normalize_json
elif find_spec(BACKPORT):
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.base import Task, TaskContext, TaskResult
    from django_tasks.utils import normalize_json
else:
    raise ConfigurationError(
        "Before Django 6.0, DelayQueueBackend needs the django-tasks backport. "
        "Install django-delayqueue with its `tasks` extra."
    )

if TYPE_CHECKING:
    AnyTask = Task[..., Any]
    AnyResult = TaskResult[..., Any]
    AnyContext = TaskContext[..., Any]
else:  # Django's classes take no type arguments at run time
    AnyTask, AnyResult, AnyContext = Task, TaskResult, TaskContext

__all__ = ["AnyContext", "AnyResult", "AnyTask", "BaseTaskBackend", "Task", "normalize_json"]

C = TypeVar("C", bound=type)


class Framework:
    """The classes, signals and backends of one of the two packages."""

    def __init__(self, package: str) -> None:
        base, errors = import_module(f"{package}.base"), import_module(f"{package}.exceptions")
        self.package = package
        self.task_backends = import_module(package).task_backends
        self.signals = import_module(f"{package}.signals")
        self.BaseTaskBackend = import_module(f"{package}.backends.base").BaseTaskBackend
        self.Task: type[AnyTask] = base.Task
        self.TaskContext: type[AnyContext] = base.TaskContext
        self.TaskResult: type[AnyResult] = base.TaskResult
        self.TaskError = base.TaskError
        self.Status = base.TaskResultStatus
        self.TaskResultDoesNotExist: type[Exception] = errors.TaskResultDoesNotExist
        self.InvalidTask: type[Exception] = (
            errors.InvalidTask if package == BUILT_IN else errors.InvalidTaskError
        )

    def is_listening(self) -> bool:
        """Whether a receiver or a log would notice a task's start or its success.

        The framework's own receivers make log records that Django's default logging throws away,
        unless DEBUG is on. Those records, and the TaskResult behind them, cost more than all the
        rest of a quick task.
        """
        signals = self.signals
        return (
            has_other_receivers(signals.task_started, {id(signals.log_task_started)})
            or has_other_receivers(signals.task_finished, {id(signals.log_task_finished)})
            or _shows_info(signals.logger)
        )

    def hears_enqueued(self) -> bool:
        """Whether `task_enqueued` has a receiver besides the framework's own log."""
        return has_other_receivers(self.signals.task_enqueued, {id(self.signals.log_task_enqueued)})


DEFAULT = Framework(Task.__module__.removesuffix(".base"))


def in_use() -> dict[str, Framework]:
    """The frameworks that the project has imported, by package.

    Importing the backport patches Django, so that is left to the project.
    """
    has_both = DEFAULT.package == BUILT_IN and BACKPORT in sys.modules
    return {DEFAULT.package: DEFAULT, **(_backport() if has_both else {})}


@cache
def _backport() -> dict[str, Framework]:
    # An older one has other fields and statuses, so its tasks are made from Django's classes.
    is_recent = get_version_tuple(import_module(BACKPORT).__version__) >= OLDEST_BACKPORT
    return {BACKPORT: Framework(BACKPORT)} if is_recent else {}


def is_task(thing: object) -> bool:
    return isinstance(thing, Task) or of(thing) is not DEFAULT


def of(task: object) -> Framework:
    """The framework of a task, and the default one for anything else."""
    if isinstance(task, Task):
        return DEFAULT
    return next((each for each in in_use().values() if isinstance(task, each.Task)), DEFAULT)


def calling() -> Framework:
    """The framework that is making a backend. Both read TASKS, and neither says who is asking."""
    known = in_use()
    return known.get(nearest_calling_module(known) or "", DEFAULT)


@cache
def version_for(framework: Framework, ours: C) -> C:
    """This framework's version of one of our task or context classes.

    `ours` is a mixin on the default framework's Task or TaskContext.
    """
    if framework is DEFAULT:
        return ours
    mixin = ours.__bases__[0]
    base = framework.Task if issubclass(ours, Task) else framework.TaskContext
    made = type(ours.__name__, (mixin, base), {"__module__": ours.__module__})
    made = dataclass(frozen=True, slots=True, kw_only=True)(made)
    cast(Any, ours).register(made)  # so that `isinstance` holds for the class that we export too
    return cast(C, made)


def _shows_info(logger: logging.Logger) -> bool:
    if not logger.isEnabledFor(logging.INFO):
        return False
    current: logging.Logger | None = logger
    while current is not None:
        for handler in current.handlers:
            if handler.level <= logging.INFO and not _is_muted(handler):
                return True
        current = current.parent if current.propagate else None
    return False


def _is_muted(handler: logging.Handler) -> bool:
    return RequireDebugTrue in map(type, handler.filters) and not settings.DEBUG
