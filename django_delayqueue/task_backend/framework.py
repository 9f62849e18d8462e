"""The Tasks framework: Django's own from 6.0, and before that the django-tasks backport."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from ..exceptions import ConfigurationError

if TYPE_CHECKING or find_spec("django.tasks"):
    from django.tasks import signals
    from django.tasks.backends.base import BaseTaskBackend
    from django.tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
    from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
    from django.utils.json import normalize_json
elif find_spec("django_tasks"):
    from django_tasks import signals
    from django_tasks.backends.base import BaseTaskBackend
    from django_tasks.base import Task, TaskContext, TaskError, TaskResult, TaskResultStatus
    from django_tasks.exceptions import InvalidTaskError as InvalidTask
    from django_tasks.exceptions import TaskResultDoesNotExist
    from django_tasks.utils import normalize_json
else:
    raise ConfigurationError(
        "Before Django 6.0, DelayQueueBackend needs the django-tasks backport. "
        "Install django-delayqueue with its `tasks` extra."
    )

if TYPE_CHECKING:
    from typing import Any

    AnyTask = Task[..., Any]
    AnyResult = TaskResult[..., Any]
    AnyContext = TaskContext[..., Any]
else:  # Django's classes take no type arguments at run time
    AnyTask, AnyResult, AnyContext = Task, TaskResult, TaskContext

__all__ = [
    "AnyContext",
    "AnyResult",
    "AnyTask",
    "BaseTaskBackend",
    "InvalidTask",
    "Task",
    "TaskError",
    "TaskResult",
    "TaskResultDoesNotExist",
    "TaskResultStatus",
    "normalize_json",
    "signals",
]
