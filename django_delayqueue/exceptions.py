"""The exceptions that this app raises, or records as a message's failure."""

from typing import Literal

from django.core.exceptions import ImproperlyConfigured


class DelayQueueError(Exception):
    """The base of every error that this app raises. `Interrupted` is not one."""


class InvalidArgument(DelayQueueError, ValueError):
    """A name, key, time or other argument was refused, and nothing was changed."""


class InvalidPayload(InvalidArgument):
    """A payload could not be written or read by its queue's serializer."""


class CannotDecrypt(InvalidPayload):
    """Something was stored encrypted, and none of this process's keys opens it."""


class KeyTaken(DelayQueueError):
    """A move would have replaced a message, so nothing was moved."""


class ResultNotStored(DelayQueueError):
    """A message succeeded, but what its handler returned could not be kept. The text says why."""


class ConfigurationError(DelayQueueError, ImproperlyConfigured):
    """A setting or a declaration is wrong."""


class WaitInTransaction(DelayQueueError):
    """A call would have blocked while its caller held a transaction open."""


class HandlerTimeout(DelayQueueError, TimeoutError):
    """Recorded as the failure of a handler that ran past its queue's timeout."""

    def __str__(self) -> str:
        return f"The handler ran past its timeout of {self.args[0] / 1000:g} s."


class HandlerCrashed(DelayQueueError):
    """Recorded as the failure of an isolated handler whose process died."""

    def __str__(self) -> str:
        return f"The handler's process {self.args[0]}."


class TooManyLapses(DelayQueueError):
    """Recorded as the failure of a message whose consumers kept dying or going silent."""

    def __str__(self) -> str:
        return (
            f"Its lease lapsed {self.args[0]} times: its consumer was killed, "
            "or did not finish or renew in time."
        )


class ReportedFailure(DelayQueueError):
    """What the retry policy and the signals get when `fail()` is given a string."""


class WorkflowError(DelayQueueError):
    """An error that every replay would raise again. If not caught, it makes a dead letter."""


class StepError(WorkflowError, InvalidArgument):
    """A step was misused, does not fit its record, or has a failure that cannot be rebuilt."""


class EventTimeout(WorkflowError, TimeoutError):
    """The timeout of `receive_event` or `receive_any` passed with no event."""


class ChildFailed(WorkflowError):
    """A child of a `gather` did not succeed."""

    index: int
    """Its position among the children."""
    key: str
    outcome: str
    """One of failed, cancelled, expired, dropped, moved, replaced or lost."""
    error: str | None
    """If it failed, the first line of its error."""


Cause = Literal["cancelled", "lost", "timeout", "stopping", "database"]


class Interrupted(BaseException):
    """Raised in a handler that should stop. As with KeyboardInterrupt, let it pass."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause
