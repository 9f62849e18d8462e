"""A backend for django.tasks: ordinary queues whose handler calls the task named in each message.

Tasks are built while models are still loading, so nothing here imports one.
"""

from ..cron import timetables
from . import stored
from .backend import DelayQueueBackend, child, get_backend, schedule
from .calls import TaskCancelled, TaskNotFound
from .definitions import DelayQueueTask, task_options
from .handling import DelayQueueContext, get_message

__all__ = [
    "DelayQueueBackend",
    "DelayQueueContext",
    "DelayQueueTask",
    "TaskCancelled",
    "TaskNotFound",
    "child",
    "get_backend",
    "get_message",
    "schedule",
    "task_options",
]


timetables.task_source = stored
