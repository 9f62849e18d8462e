from .abstract import AbstractDelayedMessage
from .archive import ArchivedMessage, ArchiveQuerySet
from .extended import ExtendedMessageMixin
from .manager import MessageManager
from .messages import DelayedMessage
from .querysets import MessageQuerySet
from .queued import Queued, QueuedQuerySet
from .schedules import ScheduleState
from .state import GroupPermit, Permit, QueueState
from .statistics import HourlyStatistic
from .steps import ChildResult, Gather, Step
from .workers import WorkerRecord

__all__ = [
    "AbstractDelayedMessage",
    "ArchiveQuerySet",
    "ArchivedMessage",
    "ChildResult",
    "DelayedMessage",
    "ExtendedMessageMixin",
    "Gather",
    "GroupPermit",
    "HourlyStatistic",
    "MessageManager",
    "MessageQuerySet",
    "Permit",
    "QueueState",
    "Queued",
    "QueuedQuerySet",
    "ScheduleState",
    "Step",
    "WorkerRecord",
]
