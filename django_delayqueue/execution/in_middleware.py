"""How the end of a handler's call reaches the middleware around it, and what that may change."""

import logging
from collections.abc import Iterable

from ..lifecycle import events, handler_context
from ..lifecycle.attempts import Failed
from ..lifecycle.lease import Lease
from .run import Run

logger = logging.getLogger("django_delayqueue.worker")


def report_and_raise(run: Run, ended: Iterable[Lease]) -> None:
    """Report failures while the middleware is active, and then let it see the exception."""
    if run.error is None:
        return
    for lease in ended:
        if isinstance(result := run.results[lease], Failed):
            events.report_failure(lease, result, will_be_stored=_is_still_ours(lease))
    raise run.error


def fails_the_attempt(run: Run, leases: list[Lease], error: BaseException) -> bool:
    """For what came out of the middleware. It cannot undo a commit, or a failure once reported."""
    if run.error is None and not run.has_committed:
        return True
    if error is not run.error:
        logger.error("Middleware raised too late to change the end of %r.", leases, exc_info=error)
    return False


def _is_still_ours(lease: Lease) -> bool:
    if handler_context.has_left_its_queue(lease):  # its result is stored from a copy
        return True
    return not (handler_context.own_change(lease) or lease.interruption in ("cancelled", "lost"))
