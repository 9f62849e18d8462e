"""One delivery to a handler: a message, or a batch handler's list, and how far it has got."""

from collections.abc import Sequence

from ..core.iterables import grouped
from ..core.spec import QueueSpec
from ..dialects.rows import chunks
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
    error: BaseException | None = None
    """What the last call of the handler raised."""
    has_committed = False
    """Whether that call was exactly-once, and has stored its own results."""

    def __init__(self, leases: list[Lease]) -> None:
        self.leases = leases
        self.results: Results = {}

    def start_timeout(self) -> None:
        """Let `raise_if_interrupted` know when it passes."""
        for lease in self.attempting:
            lease.time_limit = self.timeout_ms and self.began + self.timeout_ms / 1000


def split(spec: QueueSpec, leases: list[Lease], size: int) -> list[list[Lease]]:
    """What one claim took, as runs. Those of an ordered or debounced group hold no other's."""
    if size == 1:
        return [[lease] for lease in leases]
    is_serial = spec.groups is not None and spec.groups.is_serial
    parts = grouped(leases, lambda lease: lease.group).values() if is_serial else [leases]
    return [list(run) for part in parts for run in chunks(part, size)]
