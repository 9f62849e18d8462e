"""Logging failed attempts, so that an outage which fails every message does not flood the log."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .attempts import Failed
from .lease import Lease
from .tracebacks import site_of

logger = logging.getLogger("django_delayqueue")

# In each period, one error is logged this many times with its traceback. The rest are counted.
IN_FULL = 10
PERIOD = 10.0
INNER_CALLS = 10


@dataclass
class _Repeats:
    since: float
    count: int
    lease: Lease
    """The last to fail, as is `failure`."""
    failure: Failed


_lock = threading.Lock()
_repeats: dict[object, _Repeats] = {}
_workers = 0


def log(lease: Lease, failure: Failed) -> None:
    if _workers and _count(lease, failure) > IN_FULL:
        return
    if failure.delay_ms is None:
        logger.error("Message %r is a dead letter.", lease, exc_info=failure.error)
    else:
        text = "Message %r failed on attempt %d, and is due again in %.1f s."
        logger.warning(text, lease, lease.attempt, failure.delay_ms / 1000, exc_info=failure.error)


@contextmanager
def counting() -> Iterator[None]:
    """For a worker. Elsewhere every failure is logged, since nobody would call `log_counts`."""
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
    """End the period, and return the length of the next."""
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
