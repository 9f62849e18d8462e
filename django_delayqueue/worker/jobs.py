import copy
import time
from typing import TYPE_CHECKING

from ..exceptions import HandlerTimeout
from ..lifecycle import attempts
from ..lifecycle.lease import Lease
from ..retry import Fail

if TYPE_CHECKING:
    from .poller import QueuePoller


class Job:
    """The messages of one call of a handler: one, or a batch handler's list."""

    __slots__ = (
        "attempting",
        "began",
        "claims",
        "is_abandoned",
        "poller",
        "renew_at",
        "stale_at",
        "timed_out",
        "timeout_ms",
    )

    def __init__(
        self, poller: "QueuePoller", claims: list[Lease], stale_at: float, renew_at: float
    ) -> None:
        self.poller = poller
        self.claims = claims
        self.stale_at = stale_at
        """If it has not started by then, another worker should have the chance."""
        self.renew_at = renew_at
        self.attempting: list[Lease] = []
        """The claims that the handler has been given, since `began`."""
        self.began = 0.0
        self.timeout_ms = poller.store.queue.timeout_ms
        self.timed_out: HandlerTimeout | None = None
        self.is_abandoned = False

    def run(self, now: float) -> None:
        if now > self.stale_at:
            self.give_back()
        else:
            self.poller.runner.run(self)
            self.poller.ran(time.monotonic() - now)

    async def arun(self, now: float) -> None:
        if now > self.stale_at:
            self.give_back()
        else:
            await self.poller.runner.arun(self)
            self.poller.ran(time.monotonic() - now)

    def give_back(self) -> "Job":
        self.poller.forget_pace()
        for claim in self.claims:
            claim.ending = attempts.RELEASED
        return self

    def abandoned(self, *, may_be_victim: bool) -> "Job":
        """What to store for a job whose thread will not be waited for, and may yet wake."""
        self.is_abandoned, claims = True, []
        for original in self.claims:
            claim = copy.copy(original)
            if self.timed_out is not None and original in self.attempting:
                # In a batch there is no telling which message hung, until each runs alone.
                runner, is_unclear = self.poller.runner, may_be_victim or len(self.attempting) > 1
                if is_unclear and runner.may_repeat:
                    claim.ending = attempts.SUSPECTED
                else:
                    claim.ending = runner.failure(claim, self.timed_out)
            elif original in self.attempting and not self.poller.runner.may_repeat:
                claim.ending = attempts.fatal(
                    Fail("The worker stopped before the handler had ended.")
                )
            elif claim.ending is None or original in self.attempting:
                claim.ending = attempts.RELEASED
            claims.append(claim)
        return Job(self.poller, claims, 0, self.renew_at)
