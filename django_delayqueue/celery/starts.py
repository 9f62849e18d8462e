"""The start of a task without `acks_late` is committed before it runs, so it never runs twice.

A commit for each would halve the rate of quick tasks. So while tasks are quick, the next few are
marked ahead. A mark that is not used soon is taken back: should the worker die, it would make a
dead letter of a task that never ran.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from itertools import accumulate

from ..core.utils import grouped
from ..lifecycle.lease import Lease
from .courier import Chore

STARTED = '{"done": 0, "total": null}'
"""The mark, in a row's `progress`."""

# This many seconds of work are marked ahead, or more if a commit takes nearly as long.
AHEAD = 0.02
MOST_AHEAD = 64
# A mark is taken back after this many seconds.
PATIENCE = 0.1
# A row that is locked is tried again after this many.
LOCKED_RETRY = 0.02


class Starts:
    """The marks of one consumer's tasks. They are written on the courier's thread."""

    def __init__(self, upcoming: Callable[[int], list[Lease]], ring: Callable[[], None]) -> None:
        self._upcoming, self._ring = upcoming, ring
        self.ready: deque[Callable[[], None]] = deque()
        """The calls that go on with tasks which have waited for their marks."""
        self._lock = threading.Lock()
        self._awaited: dict[Lease, Callable[[], None]] = {}
        self._unused: dict[Lease, float] = {}
        """With the time at which each was committed."""
        self._low_water = 0
        self._paces: deque[float] = deque(maxlen=MOST_AHEAD)
        """The seconds of the whole pool's time that the latest tasks took, newest first."""
        self._write_took = 0.0
        self._writing = Chore("store the starts of Celery's tasks", self._write)

    def use(self, lease: Lease, try_again: Callable[[], None]) -> bool:
        """Use up a task's mark. If it has none yet, `try_again` will turn up in `ready`."""
        with self._lock:
            if not (is_marked := self._unused.pop(lease, None) is not None):
                self._awaited[lease] = try_again
        if not is_marked or len(self._unused) < self._low_water:
            self._low_water = 0
            self._writing.run_within(0)
        return is_marked

    def note_claim(self) -> None:
        """Mark those that are about to start, while Celery is still taking them in."""
        self._writing.run_within(0)

    def note_run(self, seconds: float, slots: int) -> None:
        self._paces.appendleft(seconds / slots)

    def stop_waiting(self, lease: Lease) -> None:
        if try_again := self._awaited.pop(lease, None):
            self.ready.append(try_again)
            self._ring()

    def _write(self) -> float | None:
        now, horizon = time.monotonic(), min(max(AHEAD, 3 * self._write_took), PATIENCE)
        ahead = sum(total < horizon for total in accumulate(self._paces.copy()))
        with self._lock:
            stale = [lease for lease, at in self._unused.items() if at < now - PATIENCE]
            for lease in stale:
                del self._unused[lease]
            wanted = set(self._awaited)
        _set_progress(stale, None)
        wanted.update(each for each in self._upcoming(ahead) if not each.is_marked)  # once each
        for lease in wanted:
            lease.is_marked = True  # beforehand, since the write may commit and still raise
        if marked := _set_progress(wanted, STARTED):
            self._write_took = time.monotonic() - now
        with self._lock:
            self._unused |= dict.fromkeys(marked, time.monotonic())
            self._low_water = len(self._unused) // 2 if ahead else 0
            over = [each for each in self._awaited if each in self._unused or each.interruption]
        for lease in over:
            self.stop_waiting(lease)
        return LOCKED_RETRY if self._awaited else PATIENCE if self._unused else None


def _set_progress(leases: Iterable[Lease], progress: str | None) -> list[Lease]:
    """Return those whose rows were neither locked nor lost."""
    reached = []
    for store, some in grouped(leases, lambda lease: lease.store).items():
        ids = store.table.update(store.kind, some, {"progress": progress}, wait=False)
        reached += [lease for lease in some if lease.id in ids]
    return reached
