"""The logs and signals for exits that have been stored."""

import logging
from datetime import timedelta

from django.dispatch import Signal

from .. import signals
from ..core import middleware
from . import failure_log
from .attempts import Expired, Failed, Snoozed, Succeeded
from .exits import Exits
from .lease import Lease

logger = logging.getLogger("django_delayqueue")


def of_interest(exits: Exits) -> Exits:
    """Those that `emit` would do anything with. Most projects have no use for a success."""
    types: set[type] = {Failed, Snoozed, Expired}
    if signals.message_succeeded.receivers or logger.isEnabledFor(logging.DEBUG):
        types.add(Succeeded)
    if types.isdisjoint(map(type, exits.values())):
        return {}
    return {row: exit for row, exit in exits.items() if type(exit) in types}


def emit(exits: Exits) -> None:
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
    """Tell middleware and the log, once for each attempt."""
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
        failure_log.log(lease, failure)


def _retried(lease: Lease, error: BaseException, delay_ms: int) -> None:
    _send(signals.message_retried, lease, exception=error, delay=timedelta(milliseconds=delay_ms))


def _send(signal: Signal, lease: Lease, **details: object) -> None:
    if signal.receivers:
        signal.send_robust(lease.store.queue, message=lease.envelope(), **details)
