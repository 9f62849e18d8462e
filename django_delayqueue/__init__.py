"""A delayed message queue that lives in your Django project's own database."""

from .cron.rules import CronMessage
from .envelope import Envelope
from .exceptions import (
    CannotDecrypt,
    ChildFailed,
    ConfigurationError,
    DelayQueueError,
    EventTimeout,
    HandlerCrashed,
    HandlerTimeout,
    Interrupted,
    InvalidArgument,
    InvalidPayload,
    KeyTaken,
    ReportedFailure,
    ResultNotStored,
    StepError,
    TooManyLapses,
    WaitInTransaction,
)
from .groups.options import Groups
from .lifecycle.announce import LogFilter
from .middleware import Middleware
from .offers import Child, Limits, Offer, OfferContext, OfferResult, Outcome, Progress, Result
from .queues import Queue
from .retry import Backoff, Fail, Retry
from .serializers import JSON, Bytes, Serializer, Text
from .topics import Topic

__all__ = [
    "JSON",
    "Backoff",
    "Bytes",
    "CannotDecrypt",
    "Child",
    "ChildFailed",
    "ConfigurationError",
    "CronMessage",
    "DelayQueueError",
    "Envelope",
    "EventTimeout",
    "Fail",
    "Groups",
    "HandlerCrashed",
    "HandlerTimeout",
    "Interrupted",
    "InvalidArgument",
    "InvalidPayload",
    "KeyTaken",
    "Limits",
    "LogFilter",
    "Middleware",
    "Offer",
    "OfferContext",
    "OfferResult",
    "Outcome",
    "Progress",
    "Queue",
    "ReportedFailure",
    "Result",
    "ResultNotStored",
    "Retry",
    "Serializer",
    "StepError",
    "Text",
    "TooManyLapses",
    "Topic",
    "WaitInTransaction",
]
