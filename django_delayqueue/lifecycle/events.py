"""Logs and signals for endings that have been stored."""

import logging
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from .. import signals
from ..envelope import Envelope
from .attempts import Expired, Failed, Snoozed, Succeeded
from .lease import Lease

logger = logging.getLogger("django_delayqueue")


def wants_successes() -> bool:
    """Most projects do not, and then a success costs nothing here."""
    return bool(signals.message_succeeded.receivers) or logger.isEnabledFor(logging.DEBUG)


def announce(claims: Iterable[Lease]) -> None:
    for claim in claims:
        queue = claim.store.queue
        match claim.ending:
            case Succeeded(result):
                logger.debug("Message %r succeeded.", claim)
                signals.message_succeeded.send_robust(
                    queue, message=_envelope(claim), result=result
                )
            case Failed(error, _, _, None):
                logger.error("Message %r is a dead letter.", claim, exc_info=error)
                signals.message_failed.send_robust(queue, message=_envelope(claim), exception=error)
            case Failed(error, _, _, int(delay_ms)):
                text = "Message %r failed on attempt %d, and is due again in %.1f s."
                logger.warning(text, claim, claim.attempt, delay_ms / 1000, exc_info=error)
                _retried(claim, error, delay_ms)
            case Snoozed(_, retry) if retry is not None:
                delay_ms = retry.delay_ms
                logger.debug("Message %r asked to be retried in %.1f s.", claim, delay_ms / 1000)
                _retried(claim, retry, delay_ms)
            case Expired():
                logger.info("Message %r expired.", claim)


def _retried(claim: Lease, error: BaseException, delay_ms: int) -> None:
    signals.message_retried.send_robust(
        claim.store.queue,
        message=_envelope(claim),
        exception=error,
        delay=timedelta(milliseconds=delay_ms),
    )


def _envelope(claim: Lease) -> Envelope[Any]:
    """The payload is None if it was never decoded."""
    return Envelope(claim, claim.payload)
