"""What became of a queue's messages over some time, as workers counted it."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from itertools import accumulate, pairwise
from operator import add

# In seconds. Stored rows count by these, so they cannot change. One more bucket has no upper bound.
BOUNDS = (
    *(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 21_600, 86_400),
)


@dataclass(frozen=True)
class Histogram:
    """Durations counted in fixed buckets, so that those of any workers and minutes add up."""

    counts: tuple[int, ...] = (0,) * (len(BOUNDS) + 1)
    """For each bucket, the durations above the bound before it and up to its own."""
    seconds: float = 0
    """Their sum."""

    @classmethod
    def of(cls, durations: Iterable[float], per_second: int = 1) -> "Histogram":
        """Count durations. Sorting them is far quicker than finding the bucket of each."""
        ordered = sorted(durations)
        ends = [bisect_right(ordered, bound * per_second) for bound in BOUNDS]
        counts = tuple(end - start for start, end in pairwise([0, *ends, len(ordered)]))
        return cls(counts, max(sum(ordered), 0) / per_second)

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(tuple(map(add, self.counts, other.counts)), self.seconds + other.seconds)

    def __bool__(self) -> bool:
        return any(self.counts)

    def percentile(self, percent: float) -> float | None:
        """In seconds, estimated as if each bucket's durations were spread evenly over it."""
        rank = sum(self.counts) * percent / 100
        buckets = pairwise([0, *BOUNDS, BOUNDS[-1]])
        so_far = accumulate(self.counts)
        for (low, high), count, reached in zip(buckets, self.counts, so_far, strict=True):
            if count and reached >= rank:
                return float(high - (high - low) * (reached - rank) / count)
        return None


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
