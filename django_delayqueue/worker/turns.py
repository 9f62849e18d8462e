"""Which of a pool's queues to look at next, at a cost that does not grow with their number."""

import math
import time
from collections.abc import Sequence
from heapq import heappop, heappush

from .poller import QueuePoller

# A round looks at this many of the queues in line. The pool is usually full before the last.
FRONT = 16


class Turns:
    """A queue is either in line, because it may have something due, or resting until `look_at`."""

    def __init__(self, pollers: Sequence[QueuePoller]) -> None:
        self._pollers = pollers
        self._numbers = {poller: number for number, poller in enumerate(pollers)}
        self._woken: set[QueuePoller] = set(pollers)
        self._resting = set(pollers)
        # Both are heaps, of a time and a poller's number.
        self._line: list[tuple[float, int]] = []
        self._alarms: list[tuple[float, int]] = []
        for poller in pollers:
            poller.wake_list = self._woken

    @property
    def in_line(self) -> int:
        return len(self._line)

    @property
    def look_at(self) -> float:
        return 0.0 if self._line or self._woken else self._first_alarm()

    def take(self, *, everywhere: bool) -> list[QueuePoller]:
        """The front of the line, and those whose rest is over. Each has to be put back."""
        now, rested = time.monotonic(), set(self._resting if everywhere else ())
        while self._first_alarm() <= now:
            rested.add(self._pollers[heappop(self._alarms)[1]])
        for _ in range(len(self._woken)):
            woken = self._woken.pop()
            woken.look_again()
            rested.add(woken)
        rested &= self._resting
        self._resting -= rested
        most = len(self._line) if everywhere else min(len(self._line), FRONT)
        front = [self._pollers[heappop(self._line)[1]] for _ in range(most)]
        return front + sorted(rested, key=self._numbers.__getitem__)

    def put_back(self, poller: QueuePoller) -> None:
        if poller.look_at <= time.monotonic() and poller.is_due():
            heappush(self._line, (poller.turn, self._numbers[poller]))
        else:
            self._resting.add(poller)
            heappush(self._alarms, (poller.look_at, self._numbers[poller]))

    def is_next(self, poller: QueuePoller) -> bool:
        """For one that has been taken: whether none that is still in line has waited longer."""
        return not self._line or poller.turn <= self._line[0][0]

    def _first_alarm(self) -> float:
        while self._alarms:
            look_at, number = self._alarms[0]
            if look_at == self._pollers[number].look_at:
                return look_at
            heappop(self._alarms)  # its queue was woken early
        return math.inf
