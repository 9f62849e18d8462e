"""What becomes of a message whose handler raised."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from .core import validation
from .core.clock import Duration
from .exceptions import InvalidArgument

RetryPolicy = Callable[[int, BaseException], Duration | None]
"""From the failures so far and the last exception to a delay, or None for a dead letter."""


class Retry(Exception):
    """Raise in a handler to get the message again after `delay`. It is not a failure.

    With `pause`, its group or its whole queue rests for as long.
    """

    def __init__(self, delay: Duration, *, pause: Literal["group", "queue"] | None = None) -> None:
        super().__init__(delay)
        if pause not in (None, "group", "queue"):
            raise InvalidArgument(f'pause must be "group" or "queue", not {pause!r}.')
        self.delay, self.pause = delay, pause
        self.delay_ms = validation.duration_ms(delay, "delay")


class Fail(Exception):
    """Raise in a handler, with a reason, to make the message a dead letter at once."""


@dataclass(frozen=True)
class Backoff:
    """Wait `first`, then `factor` times longer after each failure, but never more than `cap`."""

    max_attempts: int | None = 25
    first: Duration = 5
    factor: float = 2
    cap: Duration = 3600
    jitter: float = 0.1

    def __post_init__(self) -> None:
        if self.max_attempts is not None:
            validation.count(self.max_attempts, "max_attempts")
        validation.duration_ms(self.first, "first")
        validation.duration_ms(self.cap, "cap")
        if not (isinstance(self.factor, int | float) and 1 <= self.factor < math.inf):
            raise InvalidArgument(f"factor must be a number, 1 or more, not {self.factor!r}.")
        if not (isinstance(self.jitter, int | float) and 0 <= self.jitter <= 1):
            raise InvalidArgument(f"jitter must be a number from 0 to 1, not {self.jitter!r}.")

    def __call__(self, failures: int, exception: BaseException | None = None) -> float | None:
        if self.max_attempts is not None and failures >= self.max_attempts:
            return None
        first = validation.duration_ms(self.first, "first")
        cap = validation.duration_ms(self.cap, "cap")
        try:
            delay = min(first * float(self.factor) ** (failures - 1), cap)
        except OverflowError:
            delay = cap if first else 0
        return min(delay * random.uniform(1 - self.jitter, 1 + self.jitter), cap) / 1000
