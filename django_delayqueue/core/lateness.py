"""How late messages will start, and how many threads they need. Times are in milliseconds.

Messages start in the order in which they fall due, and each takes the same time. The work here
grows with the number of bursts, and not with the number of messages.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from .validation import Rate

HOUR_MS = 3_600_000


class Burst(NamedTuple):
    """Messages that fall due at one time."""

    due_at: int
    messages: int


class Hour(NamedTuple):
    """The forecast for the messages that fall due in one hour."""

    start: int
    due: int
    needs: int | None = None
    """Threads. Like `lateness`, it is None if the queue's run time is unknown."""
    lateness: int | None = None
    """Of the message that waits longest."""
    is_limited: bool = False
    """Whether `concurrency` or `rate` makes it too late with any number of threads."""


class Limit(NamedTuple):
    """At most `width` messages start in any `period`.

    A rate says just that. So do threads, whose period is the run time.
    """

    width: int
    period: float

    def last_starts(self, bursts: Sequence[Burst]) -> Iterator[float]:
        """When the last message of each burst starts.

        The messages are dealt in turn to `width` lanes, each of which starts one in a period. A
        lane's message of round n then starts at the lane's origin plus n periods. A burst that is
        due later than that moves the origin of its first lane and of the lanes after it, so the
        origins form a staircase, and only its steps are kept.
        """
        lanes: list[int] = []
        origins: list[float] = []
        dealt = 0
        for due_at, messages in bursts:
            rounds, lane = divmod(dealt, self.width)
            origin = due_at - rounds * self.period
            if not lanes or origin > origins[bisect_right(lanes, lane) - 1]:
                overtaken = slice(bisect_left(lanes, lane), bisect_right(origins, origin))
                lanes[overtaken], origins[overtaken] = [lane], [origin]
            dealt += messages
            rounds, lane = divmod(dealt - 1, self.width)
            # Nor can it start before the last lane's message of the round before.
            origin = max(origins[bisect_right(lanes, lane) - 1], origins[-1] - self.period)
            yield origin + rounds * self.period


@dataclass(frozen=True)
class Workload:
    """What one queue's messages cost, and what limits them."""

    run_time: float
    """Of one attempt. In a batch, it is one message's share."""
    attempts: float = 1
    batch: int = 1
    concurrency: int | None = None
    rate: Rate | None = None

    def limits(self, threads: int) -> Iterator[Limit]:
        # A batch cannot hold more messages than may run or start at once.
        places = self.concurrency or threads * self.batch
        batch = min(self.batch, places, self.rate.starts if self.rate else places)
        yield Limit(min(threads * batch, places), self.run_time * batch * self.attempts)
        if self.rate:
            yield Limit(self.rate.starts, self.rate.period_ms * self.attempts)


def worst_by_hour(bursts: Sequence[Burst], workload: Workload, threads: int) -> dict[int, int]:
    """The greatest lateness of each hour in which something falls due."""
    worst: dict[int, float] = {}
    for limit in workload.limits(threads):
        for (due_at, _), start in zip(bursts, limit.last_starts(bursts), strict=True):
            hour = hour_of(due_at)
            worst[hour] = max(worst.get(hour, 0), start - due_at)
    return {hour: round(lateness) for hour, lateness in worst.items()}


def by_hour(
    bursts: Sequence[Burst], workload: Workload | None, threads: int, within: int
) -> list[Hour]:
    """Each hour in which something falls due. The bursts must be in order of time.

    An hour needs the fewest threads with which, if they ran from the first burst on, its messages
    would start `within` this time. Where the queue's own limits rule that out, it needs the fewest
    that add no more than this time to the lateness that those limits cause.
    """
    due = Counter[int]()
    for burst in bursts:
        due[hour_of(burst.due_at)] += burst.messages
    if workload is None:
        return [Hour(*each) for each in due.items()]
    # A power of two, so that the searches of all the hours try mostly the same numbers.
    plenty = 2 ** math.ceil(math.log2(due.total() or 1))

    @cache
    def worst(threads: int) -> dict[int, int]:
        return worst_by_hour(bursts, workload, threads)

    def forecast(start: int) -> Hour:
        least = worst(plenty)[start]
        allowed = within + least if least > within else within
        needs = bisect_left(range(plenty), True, 1, key=lambda n: worst(n)[start] <= allowed)
        return Hour(start, due[start], needs, worst(threads)[start], least > within)

    return list(map(forecast, due))


def hour_of(ms: int) -> int:
    return ms - ms % HOUR_MS
