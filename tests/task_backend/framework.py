"""django.tasks, or its backport, under one set of names."""

import django

if django.VERSION >= (6, 0):
    from django.tasks import TaskResultStatus, default_task_backend, signals, task, task_backends
    from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch

    PACKAGE = "django.tasks"
else:
    from django_tasks import TaskResultStatus, default_task_backend, signals, task, task_backends
    from django_tasks.exceptions import InvalidTaskError as InvalidTask
    from django_tasks.exceptions import TaskResultDoesNotExist, TaskResultMismatch

    PACKAGE = "django_tasks"

BACKEND = "django_delayqueue.task_backend.DelayQueueBackend"
IMMEDIATE = {"BACKEND": f"{PACKAGE}.backends.immediate.ImmediateBackend"}


def backend(names=("default", "emails"), **options):
    return {"BACKEND": BACKEND, "QUEUES": list(names), "OPTIONS": options}


__all__ = [
    "InvalidTask",
    "TaskResultDoesNotExist",
    "TaskResultMismatch",
    "TaskResultStatus",
    "default_task_backend",
    "signals",
    "task",
    "task_backends",
]
