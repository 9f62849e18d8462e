"""A delayed message queue that lives in your Django project's own database."""

from .core.groups import Groups
from .envelope import Envelope
from .exceptions import (
    ConfigurationError,
    DelayQueueError,
    HandlerTimeout,
    InvalidArgument,
    InvalidPayload,
    KeyTaken,
    ReportedFailure,
    TooManyLapses,
    WaitInTransaction,
)
from .offers import Offer, OfferResult, Outcome
from .queues import Queue
from .results import Progress, Result
from .retry import Backoff, Fail, Retry
from .schedules import CronMessage
from .serializers import JSON, Bytes, Serializer, Text
from .topics import Topic

__all__ = [
    "JSON",
    "Backoff",
    "Bytes",
    "ConfigurationError",
    "CronMessage",
    "DelayQueueError",
    "Envelope",
    "Fail",
    "Groups",
    "HandlerTimeout",
    "InvalidArgument",
    "InvalidPayload",
    "KeyTaken",
    "Offer",
    "OfferResult",
    "Outcome",
    "Progress",
    "Queue",
    "ReportedFailure",
    "Result",
    "Retry",
    "Serializer",
    "Text",
    "TooManyLapses",
    "Topic",
    "WaitInTransaction",
]
