"""Which overdue ticks still run after a time with no worker: a schedule's `missed` option."""

from collections.abc import Iterable
from dataclasses import dataclass

from .options import Missed

MAX_CATCH_UP = 1000
LEAST_GRACE_MS = 2000
MOST_GRACE_MS = 60_000


@dataclass(frozen=True)
class Downtime:
    """One schedule's time with no worker, as seen at `now`."""

    missed: Missed
    now: int
    late_before: int
    """A tick that was due before this is later than the grace allows."""
    uninstalled: list[int]
    """The due times of the overdue ticks that never were installed."""

    def first_kept(self, installed: Iterable[int] = ()) -> int:
        """The due time before which ticks are left out. `installed` are those in the table."""
        overdue = sorted(due for due in (*self.uninstalled, *installed) if due <= self.now)
        kept = overdue[-MAX_CATCH_UP:] if self.missed == "all" else overdue[-1:]
        first = kept[0] if kept else self.now
        return max(first, self.late_before) if self.missed == "skip" else first


def grace_ms(period_ms: int) -> int:
    """How late a worker may come to a tick without that being downtime."""
    return min(max(period_ms // 4, LEAST_GRACE_MS), MOST_GRACE_MS)


def worth_knowing(missed: Missed) -> int:
    """How many of the newest overdue ticks `first_kept` needs. Three fit in the least grace."""
    return MAX_CATCH_UP + 1 if missed == "all" else 4
