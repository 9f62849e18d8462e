"""Deciding when a lease that has run out may be taken over.

A lease also runs out when its holder is alive but could not write, because the table was locked or
the database was down. So a worker takes over only leases that had already ended when it last wrote
to the table itself, and after any trouble it first gives the holders time to renew.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ..core import clock, conf

# A statement that takes longer than this many seconds was probably waiting for a lock.
HELD_UP = 0.25
# The holders get as long as the trouble lasted, within these bounds, after their next retry.
SHORTEST_GRACE, LONGEST_GRACE = 1.0, 10.0


class Takeover:
    """Remembers how the worker's uses of one table have gone. Claims and renewals both tell it."""

    def __init__(self) -> None:
        self.wrote_at = 0
        self._lock = threading.Lock()
        self._troubled_since: int | None = None
        self._grace_ends: dict[int, float] = {}
        """When the grace for each spell of trouble ends, by the time that the spell began."""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Wrap a use of the table, to notice if it fails or is held up."""
        began, has_failed = time.monotonic(), True
        try:
            yield
            has_failed = False
        finally:
            if (took := time.monotonic() - began) > HELD_UP or has_failed:
                self._troubled(took)

    def wrote(self) -> None:
        """Note that a write has just worked, so that any holder could have renewed too."""
        with self._lock:
            self.wrote_at, self._troubled_since = clock.now_ms(), None

    def lapsed_before(self, lease_ms: int) -> int:
        """Return the time by which a lease must have ended for a claim to take it."""
        with self._lock:
            now = time.monotonic()
            self._grace_ends = {since: end for since, end in self._grace_ends.items() if end > now}
            # The holders' trouble may have begun up to a lease before we met it.
            return min([self.wrote_at, *[since - lease_ms for since in self._grace_ends]])

    @property
    def is_in_grace(self) -> bool:
        """Whether holders are still being given time to renew."""
        return bool(self._grace_ends)

    def _troubled(self, took: float) -> None:
        with self._lock:
            since = self._troubled_since = self._troubled_since or clock.after(-int(took * 1000))
            grace = min(max((clock.now_ms() - since) / 1000, SHORTEST_GRACE), LONGEST_GRACE)
            self._grace_ends[since] = time.monotonic() + conf.options().DB_RETRY_MAX_DELAY + grace
