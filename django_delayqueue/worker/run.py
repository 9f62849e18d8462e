"""One delivery to a handler: a message, or a batch handler's list, and how far it has got."""

import time
from collections.abc import Iterable, Sequence
from typing import Protocol

from ..core import clock, middleware
from ..core.spec import QueueSpec
from ..core.utils import grouped
from ..db.columns import chunks
from ..exceptions import HandlerTimeout
from ..lifecycle import announce, handler_context
from ..lifecycle.exits import Failed, Results
from ..lifecycle.lease import Lease
from .log import logger

RecentPauses = dict[str | None, float]
"""By group, or None for the queue: the pauses that this worker's handlers have asked for.

A claim cannot know of one until it commits. So a message of that group must not start if its
claim was informed before this time, by `time.monotonic`.
"""


class Session(Protocol):
    """The database connections that a worker lends to a run."""

    @property
    def is_waiting(self) -> bool:
        """Whether other runs hold all the connections that it could use."""

    def renew(self) -> None:
        """Let the handler's next call start with nothing that the last one left on them."""

    def abandon(self) -> None:
        """From another thread, roll back what a handler that will not be waited for has open."""


class Run:
    """The messages that are delivered together, and what has become of them so far.

    The executor writes here as it goes, so that other threads can see into a run that hangs.
    """

    attempting: Sequence[Lease] = ()
    """Those that the handler has been working on since `began`."""
    began = 0.0
    timeout_ms: int | None = None
    timed_out: HandlerTimeout | None = None
    has_raised = is_abandoned = False
    error: BaseException | None = None
    """What the last call of the handler raised."""
    has_committed = False
    """Whether that call was exactly-once, and has stored its own results."""
    session: Session | None = None
    """None under `drain`, whose handlers use the connections of its caller."""
    informed_at = 0.0
    """Its claim knew of every pause that had committed by then."""
    has_paused: Sequence[str | None] = ()
    """The groups that its own handler has asked to pause."""

    def __init__(self, leases: list[Lease]) -> None:
        self.leases = leases
        self.results: Results = {}
        self.pauses: RecentPauses = {}

    def note_pause(self, group: str | None, until: int) -> None:
        """Keep back the messages that were claimed before a pause could be stored."""
        self.has_paused = [*self.has_paused, group]
        self.pauses[group] = time.monotonic() + max(until - clock.now_ms(), 0) / 1000

    def is_paused(self, lease: Lease) -> bool:
        """Whether a handler here has paused its group or its queue, unknown to its claim."""
        return max(self.pauses.get(None, 0), self.pauses.get(lease.group, 0)) > self.informed_at

    def before_next_call(self) -> None:
        """Clear up after the calls that have ended, in a run that takes more than one."""
        if self.session and self.results:
            self.session.renew()

    async def abefore_next_call(self) -> None:
        self.before_next_call()

    def start_timeout(self) -> None:
        """Tell the leases when their time is up, for `raise_if_interrupted`."""
        for lease in self.attempting:
            lease.time_limit = self.timeout_ms and self.began + self.timeout_ms / 1000


def split(spec: QueueSpec, leases: list[Lease], size: int) -> list[list[Lease]]:
    """Divide a claim's leases into runs of `size`. An ordered or debounced group gets its own."""
    if size == 1:
        return [[lease] for lease in leases]
    is_serial = spec.groups is not None and spec.groups.is_serial
    parts = grouped(leases, lambda lease: lease.group).values() if is_serial else [leases]
    return [list(run) for part in parts for run in chunks(part, size)]


def batches(leases: list[Lease], *, in_order: bool) -> list[list[Lease]]:
    """Divide a run among calls of its handler, by the middleware's `batch_key`.

    With `in_order`, only neighbours share a call, so that no message overtakes another.
    """
    found: list[tuple[object, list[Lease]]] = []
    for lease in leases:
        key = middleware.batch_key(lease.store.queue, lease.row.context)
        for known, batch in found[-1:] if in_order else found:
            if known == key:
                batch.append(lease)
                break
        else:
            found.append((key, [lease]))
    return [batch for _, batch in found]


# How the end of a handler's call reaches the middleware around it


def report_and_raise(run: Run, ended: Iterable[Lease]) -> None:
    """Report failures while the middleware is active, and then let it see the exception."""
    if run.error is None:
        return
    for lease in ended:
        if isinstance(result := run.results[lease], Failed):
            announce.report_failure(lease, result, will_be_stored=_is_still_ours(lease))
    raise run.error


def fails_the_attempt(run: Run, leases: list[Lease], error: BaseException) -> bool:
    """Whether an exception that came out of the middleware still decides the result.

    It cannot undo a commit, or a failure that has been reported.
    """
    if run.error is None and not run.has_committed:
        return True
    if error is not run.error:
        logger.error("Middleware raised too late to change the end of %r.", leases, exc_info=error)
    return False


def _is_still_ours(lease: Lease) -> bool:
    if handler_context.has_left_its_queue(lease):  # its result is stored from a copy
        return True
    return not (handler_context.own_change(lease) or lease.interruption in ("cancelled", "lost"))
