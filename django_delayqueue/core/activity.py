"""What became of a queue's messages over some time, as workers counted it."""

from dataclasses import dataclass, field, fields

from .histograms import Histogram

OUTCOMES = ("succeeded", "retried", "failed", "postponed", "expired")


@dataclass(frozen=True)
class Activity:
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
