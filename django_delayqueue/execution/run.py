"""One delivery to a handler: a message, or a batch handler's list, and how far it has got."""

from ..exceptions import HandlerTimeout
from ..lifecycle.attempts import NO_RESULT, Results
from ..lifecycle.lease import Lease


class Run:
    """The executor writes here as it goes, so that other threads can see into a run that hangs."""

    __slots__ = (
        "attempting",
        "began",
        "has_raised",
        "is_abandoned",
        "leases",
        "results",
        "timed_out",
        "timeout_ms",
    )

    def __init__(self, leases: list[Lease]) -> None:
        self.leases = leases
        self.results: Results = dict.fromkeys(leases, NO_RESULT)
        self.attempting: list[Lease] = []
        """Those that the handler has been working on since `began`."""
        self.began = 0.0
        self.timeout_ms: int | None = None
        self.timed_out: HandlerTimeout | None = None
        self.has_raised = self.is_abandoned = False
