from . import celery as celery  # its tables are internal
from . import pipeline as pipeline  # and so are these
from .admin_records import LoggedKeys, Submission
from .archive import ArchivedMessage, ArchiveQuerySet
from .manager import MessageManager
from .messages import AbstractDelayedMessage, DelayedMessage
from .metrics import HourlyBreakdown, HourlyStatistic, QueueForecast, QueueMetric
from .querysets import MessageQuerySet
from .queued import Queued, QueuedQuerySet
from .schedules import ScheduleState, StoredSchedule, StoredScheduleQuerySet
from .state import GroupPermit, KeyLease, Permit, QueueState, WorkerRecord
from .steps import ChildResult, Gather, Step

__all__ = [
    "AbstractDelayedMessage",
    "ArchiveQuerySet",
    "ArchivedMessage",
    "ChildResult",
    "DelayedMessage",
    "Gather",
    "GroupPermit",
    "HourlyBreakdown",
    "HourlyStatistic",
    "KeyLease",
    "LoggedKeys",
    "MessageManager",
    "MessageQuerySet",
    "Permit",
    "QueueForecast",
    "QueueMetric",
    "QueueState",
    "Queued",
    "QueuedQuerySet",
    "ScheduleState",
    "Step",
    "StoredSchedule",
    "StoredScheduleQuerySet",
    "Submission",
    "WorkerRecord",
]
