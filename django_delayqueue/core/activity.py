"""What became of a queue's messages over some time, as workers counted it."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from itertools import accumulate, pairwise
from operator import add
from typing import NamedTuple

# In seconds. Stored rows count by these, so they cannot change. One more bucket has no upper bound.
BOUNDS = (
    *(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 21_600, 86_400),
)
# Nor can these. Fine bucket number n ends at SHORTEST * RATIO ** n seconds.
SHORTEST, RATIO = 0.001, 1.2


class Percentile(NamedTuple):
    """The seconds between which a percentile lies."""

    low: float
    high: float
    is_close: bool
    """Whether `estimate` is within a tenth of the truth, or within a millisecond."""

    @property
    def estimate(self) -> float:
        return (self.low + self.high) / 2 if math.isfinite(self.high) else self.low


@dataclass(frozen=True)
class Histogram:
    """Durations counted in fixed buckets, so that those of any workers and minutes add up."""

    counts: tuple[int, ...] = (0,) * (len(BOUNDS) + 1)
    """For each of `BOUNDS`, the durations above the bound before it and up to its own."""
    seconds: float = 0
    """Their sum."""
    fine: Counter[int] = field(default_factory=Counter)
    """The same durations by fine bucket, for percentiles. Those that 0.2.0 counted are missing."""

    @classmethod
    def of(cls, durations: Iterable[float], per_second: int = 1) -> "Histogram":
        """Count durations. Sorting them is far quicker than finding the bucket of each."""
        ordered = sorted(durations)
        ends = [bisect_right(ordered, bound * per_second) for bound in BOUNDS]
        counts = tuple(end - start for start, end in pairwise([0, *ends, len(ordered)]))
        fine, start = Counter[int](), 0
        while start < len(ordered):
            number = math.ceil(math.log(max(ordered[start] / per_second / SHORTEST, 1), RATIO))
            end = bisect_right(ordered, _end_of(number) * per_second, lo=start + 1)
            fine[number] += end - start
            start = end
        return cls(counts, max(sum(ordered), 0) / per_second, fine)

    def __add__(self, other: "Histogram") -> "Histogram":
        if not (self and other):
            return self or other
        counts = tuple(map(add, self.counts, other.counts))
        return Histogram(counts, self.seconds + other.seconds, self.fine + other.fine)

    def __bool__(self) -> bool:
        return any(self.counts)

    def percentile(self, percent: float) -> Percentile | None:
        """The bucket that holds a percentile, or None if nothing was counted."""
        total = sum(self.counts)
        if is_close := self.fine.total() == total:
            numbers = sorted(self.fine)
            buckets = [(_end_of(n - 1) if n else 0, _end_of(n)) for n in numbers]
            so_far = accumulate(self.fine[n] for n in numbers)
        else:
            buckets, so_far = list(pairwise([0, *BOUNDS, math.inf])), accumulate(self.counts)
        for (low, high), reached in zip(buckets, so_far, strict=True):
            if reached >= total * percent / 100:
                return Percentile(low, high, is_close)
        return None


def _end_of(fine_bucket: int) -> float:
    return SHORTEST * RATIO**fine_bucket


OUTCOMES = ("succeeded", "retried", "failed", "postponed", "expired")


@dataclass(frozen=True)
class Activity:
    """Counts of a queue's attempts by their outcome, and of how long they waited and ran."""

    succeeded: int = 0
    retried: int = 0
    """Attempts that failed, and will be followed by another."""
    failed: int = 0
    """Attempts that made a dead letter."""
    postponed: int = 0
    """Attempts that ended in `Retry`, `reject` or a wait."""
    expired: int = 0
    growth: int = 0
    """By how many messages the backlog grew. It is negative if the backlog shrank."""
    lateness: Histogram = field(default_factory=Histogram)
    """From each attempt's due time to its start."""
    run_time: Histogram = field(default_factory=Histogram)
    """Of each call of the handler, so that a batch counts once."""

    def __add__(self, other: "Activity") -> "Activity":
        return Activity(*[getattr(self, f.name) + getattr(other, f.name) for f in fields(self)])

    @property
    def went_out(self) -> int:
        return sum(getattr(self, outcome) for outcome in OUTCOMES)

    @property
    def came_in(self) -> int:
        """How many fell due. Workers do not see offers, so this follows from the other counts."""
        return max(self.went_out + self.growth, 0)

    @property
    def failures(self) -> int:
        return self.retried + self.failed
