"""One delivery to a handler: a message, or a batch handler's list, and how far it has got."""

from collections.abc import Sequence

from ..exceptions import HandlerTimeout
from ..lifecycle.attempts import Results
from ..lifecycle.lease import Lease


class Run:
    """The executor writes here as it goes, so that other threads can see into a run that hangs."""

    attempting: Sequence[Lease] = ()
    """Those that the handler has been working on since `began`."""
    began = 0.0
    timeout_ms: int | None = None
    timed_out: HandlerTimeout | None = None
    has_raised = is_abandoned = False

    def __init__(self, leases: list[Lease]) -> None:
        self.leases = leases
        self.results: Results = {}
