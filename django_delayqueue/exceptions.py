from django.core.exceptions import ImproperlyConfigured


class DelayQueueError(Exception):
    """The base of every error that this app raises."""


class InvalidArgument(DelayQueueError, ValueError):
    """A name, key, time or other argument was refused, and nothing was changed."""


class InvalidPayload(InvalidArgument):
    """A payload could not be written or read by its queue's serializer."""


class KeyTaken(DelayQueueError):
    """A move would have replaced a message, so nothing was moved."""


class ConfigurationError(DelayQueueError, ImproperlyConfigured):
    """A setting or a declaration is wrong."""


class WaitInTransaction(DelayQueueError):
    """A call would have blocked while its caller held a transaction open."""


class HandlerTimeout(DelayQueueError, TimeoutError):
    """Recorded as the failure of a handler that ran past its queue's timeout."""

    def __str__(self) -> str:
        return f"The handler ran past its timeout of {self.args[0] / 1000:g} s."


class TooManyLapses(DelayQueueError):
    """Recorded as the failure of a message whose consumers kept dying or going silent."""

    def __str__(self) -> str:
        return (
            f"Its lease lapsed {self.args[0]} times: its consumer was killed, "
            "or did not finish or renew in time."
        )


class ReportedFailure(DelayQueueError):
    """What the retry policy and the signals get when `fail()` is given a string."""
