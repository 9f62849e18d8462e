"""Telling the outside world whether work moves, and whether the process is alive."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from ...lifecycle import exits
from ..deadlines import Deadlines
from ..isolation.pool import ProcessPool
from ..options import ErrorBackoff
from ..poller import QueuePoller

# A queue is stalled once its work has not moved for a lease, within these bounds.
SHORTEST_STALL, LONGEST_STALL = 5.0, 30.0
# Work that failed and has not been tried since is no stall: there is none to do.
FORGET_AFTER = 30.0
ALIVE_WITHIN = 10.0


class Loop(Protocol):
    thread: threading.Thread
    turned_at: float
    """When it last came round."""


class Health:
    def __init__(
        self,
        pollers: Sequence[QueuePoller],
        dispatcher: Loop,
        completer: Loop,
        deadlines: Deadlines,
        liveness_file: str | None,
    ) -> None:
        self._liveness_file = liveness_file
        self._touch_at = 0.0
        self._touch_errors = ErrorBackoff("touch the liveness file")
        self._pollers = pollers
        self._loops = {"claimed": dispatcher, "acked or renewed": completer}
        self._deadlines = deadlines

    def stalls(self) -> dict[str, str]:
        """Why work does not move, for each kind where it does not."""
        return {
            poller.store.kind: stall for poller in self._pollers if (stall := self._stall(poller))
        }

    def show_alive(self, *, is_stopping: bool = False) -> None:
        """Touch the liveness file, unless a loop is stuck.

        A loop that waits for a database does not count as stuck, since a restart would not help.
        """
        now = time.monotonic()
        if self._liveness_file is None or now < self._touch_at:
            return
        self._touch_at = now + 0.5
        if is_stopping or all(
            loop.turned_at > now - ALIVE_WITHIN or self._deadlines.is_waiting(loop.thread)
            for loop in self._loops.values()
        ):
            try:
                Path(self._liveness_file).touch()
                self._touch_errors.ended()
            except OSError as error:
                self._touch_errors.failed(error)

    def _stall(self, poller: QueuePoller) -> str | None:
        now, lease = time.monotonic(), poller.lease_ms / 1000
        long_ago = now - min(max(lease, SHORTEST_STALL), LONGEST_STALL)
        for done, loop in self._loops.items():
            if loop.turned_at < long_ago:
                return f"has not {done} anything for {now - loop.turned_at:.0f} s"
        if now - poller.locked_out_for < long_ago:
            return "cannot claim, because another transaction keeps the queue's limits locked"
        claims: tuple[ErrorBackoff, ...] = (poller.table_errors, poller.claim_errors)
        if isinstance(pool := poller.pool, ProcessPool) and not pool.width:
            claims += (pool.errors,)
        for backoff in (*claims, poller.database_errors, poller.ack_errors, poller.renewal_errors):
            is_recent = backoff.failed_at > now - lease - FORGET_AFTER
            if (error := backoff.error) and is_recent and (backoff.began_at or now) < long_ago:
                return f"cannot {backoff.activity}: {exits.summary_of(error)}"
        return None
