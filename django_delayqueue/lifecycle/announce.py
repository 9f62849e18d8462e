"""Telling the project of exits that have been stored, through the log and the signals."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from django.dispatch import Signal

from .. import signals
from ..core import middleware
from . import handler_context
from .exits import Exits, Expired, Failed, Snoozed, Succeeded
from .lease import Lease
from .tracebacks import site_of

logger = logging.getLogger("django_delayqueue")


def of_interest(exits: Exits) -> Exits:
    """The exits that `emit` would do anything with. Most projects have no use for a success."""
    types: set[type] = {Failed, Snoozed, Expired}
    if signals.message_succeeded.receivers or logger.isEnabledFor(logging.DEBUG):
        types.add(Succeeded)
    if types.isdisjoint(map(type, exits.values())):
        return {}
    return {row: exit for row, exit in exits.items() if type(exit) in types}


def emit(exits: Exits) -> None:
    """Log each exit, and send its signal."""
    for lease, exit in of_interest(exits).items():
        match exit:
            case Succeeded(result):
                logger.debug("Message %r succeeded.", lease)
                _send(signals.message_succeeded, lease, result=result)
            case Failed(error, delay_ms=None):
                report_failure(lease, exit)
                _send(signals.message_failed, lease, exception=error)
            case Failed(error, delay_ms=int(delay_ms)):
                report_failure(lease, exit)
                _retried(lease, error, delay_ms)
            case Snoozed(error=retry) if retry is not None:
                logger.debug(
                    "Message %r asked to be retried in %.1f s.", lease, retry.delay_ms / 1000
                )
                _retried(lease, retry, retry.delay_ms)
            case Expired() if isinstance(lease, Lease):
                logger.info("Message %r expired.", lease)


def report_failure(lease: Lease, failure: Failed, *, will_be_stored: bool = True) -> None:
    """Tell middleware and the log of a failure, once for each attempt."""
    error, delay_ms = failure.error, failure.delay_ms
    if lease.reported_attempt == lease.attempt:
        return
    lease.reported_attempt = lease.attempt
    for each in middleware.installed():
        try:
            each.attempt_failed(lease.envelope(), error, will_be_stored and delay_ms is not None)
        except Exception:
            logger.exception("%s.attempt_failed raised for %r.", type(each).__name__, lease)
    if will_be_stored:
        _log_failure(lease, failure)


def _retried(lease: Lease, error: BaseException, delay_ms: int) -> None:
    _send(signals.message_retried, lease, exception=error, delay=timedelta(milliseconds=delay_ms))


def _send(signal: Signal, lease: Lease, **details: object) -> None:
    if signal.receivers:
        signal.send_robust(lease.store.queue, message=lease.envelope(), **details)


# Counting repeated failures, so that an outage which fails every message does not flood the log

# In each period, one error is logged this many times with its traceback. The rest are counted.
IN_FULL = 10
PERIOD = 10.0
INNER_CALLS = 10
"""Two errors are the same if this many of their innermost calls are."""


@dataclass
class _Repeats:
    """The failures with one error in the present period."""

    since: float
    count: int
    lease: Lease
    """The last to fail, as is `failure`."""
    failure: Failed


_lock = threading.Lock()
_repeats: dict[object, _Repeats] = {}
_workers = 0


def _log_failure(lease: Lease, failure: Failed) -> None:
    if _workers and _count(lease, failure) > IN_FULL:
        return
    if failure.delay_ms is None:
        logger.error("Message %r is a dead letter.", lease, exc_info=failure.error)
    else:
        text = "Message %r failed on attempt %d, and is due again in %.1f s."
        logger.warning(text, lease, lease.attempt, failure.delay_ms / 1000, exc_info=failure.error)


@contextmanager
def counting() -> Iterator[None]:
    """Count repeated failures while a worker runs.

    Elsewhere every failure is logged, since nobody would call `log_counts`.
    """
    global _workers
    with _lock:
        _workers += 1
    try:
        yield
    finally:
        with _lock:
            _workers -= 1
        log_counts()


def log_counts() -> float:
    """Log the failures that were only counted, and return the seconds until the next call."""
    with _lock:
        ended = [each for each in _repeats.values() if each.count > IN_FULL]
        _repeats.clear()
    for each in ended:
        is_dead = each.failure.delay_ms is None
        logger.log(
            logging.ERROR if is_dead else logging.WARNING,
            "The same error %s %d more times in %.1f s. The last was message %r: %s",
            "made a dead letter" if is_dead else "failed an attempt",
            each.count - IN_FULL,
            time.monotonic() - each.since,
            each.lease,
            each.failure.summary,
        )
    return PERIOD


def _count(lease: Lease, failure: Failed) -> int:
    """Count a failure, and return how often the same has happened in this period."""
    # Not by its text, which often names the message, nor by the outer calls, which pile up when
    # one exception object is raised again.
    error = failure.error
    types = type(error), type(error.__cause__ or error.__context__)
    same = lease.store.kind, failure.delay_ms is None, types, site_of(error)[-INNER_CALLS:]
    with _lock:
        if (repeats := _repeats.get(same)) is None:
            repeats = _repeats[same] = _Repeats(time.monotonic(), 0, lease, failure)
        repeats.count, repeats.lease, repeats.failure = repeats.count + 1, lease, failure
        return repeats.count


# Saying in a log record which message it is about

FIELDS = ("queue", "key", "attempt", "task")


class LogFilter(logging.Filter):
    """Gives every record `queue`, `key`, `attempt` and `task`, which are None where none applies.

    They describe the message that the record names, or else the one whose handler is running.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        leases = _named_in(record.args) or handler_context.current.get()
        fields = dict.fromkeys(FIELDS)
        if leases:
            fields["queue"] = leases[0].store.queue.name
        if len(leases) == 1:
            fields.update(key=leases[0].key, attempt=leases[0].attempt, task=leases[0].task_name)
        for name, value in fields.items():
            vars(record).setdefault(name, value)
        return True


def _named_in(arguments: object) -> Sequence[Lease]:
    """The leases among a log record's arguments."""
    for argument in arguments if isinstance(arguments, tuple) else ():
        listed = argument if isinstance(argument, list) else [argument]
        if listed and isinstance(listed[0], Lease):
            return listed
    return ()


# A logger's filters do not apply to its children, so each of ours needs its own.
for _name in ("django_delayqueue", "django_delayqueue.worker"):
    logging.getLogger(_name).addFilter(LogFilter())
