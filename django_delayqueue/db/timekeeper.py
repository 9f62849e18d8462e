"""Following the database's clock, so that a machine whose own is off steals no lease."""

import logging
import time

from django.db import Error, connections

from .. import db
from ..core import clock

logger = logging.getLogger("django_delayqueue.worker")

ASK_EVERY = 30.0
TOLERANCE_MS = 100
WARN_MS = 1000
_IS_OFF = "This machine's clock is %+.1f s from the database's. Following the database."


class Timekeeper:
    """Sets `clock.correction` to the difference between the database's clock and ours."""

    def __init__(self, alias: str, *, enabled: bool) -> None:
        self._enabled = enabled
        self._alias = alias
        self._ask_at = 0.0
        self._epoch = 0.0

    def keep_time(self) -> None:
        """Ask the database now and then, or if our clock has jumped. Call it before a claim."""
        if not self._enabled:
            return
        epoch = _epoch()
        has_jumped = abs(epoch - self._epoch) * 1000 >= TOLERANCE_MS
        if has_jumped or time.monotonic() >= self._ask_at:
            try:
                self._ask()
            except Error:
                if has_jumped:
                    raise
                # The last answer still holds, and queues in other databases can go on.
            self._ask_at, self._epoch = time.monotonic() + ASK_EVERY, _epoch()

    def _ask(self) -> None:
        connection = connections[self._alias]
        connection.ensure_connection()
        before = clock.now_ms()
        theirs = db.server(connection).now_ms()
        after = clock.now_ms()
        if not before - TOLERANCE_MS <= theirs <= after + TOLERANCE_MS:
            # They answered no later than `after`, so this errs on the side of lateness.
            clock.correction += theirs - after
            if abs(theirs - after) >= WARN_MS:
                logger.warning(_IS_OFF, -clock.correction / 1000)

    def close(self) -> None:
        clock.correction = 0


def _epoch() -> float:
    """It changes if the clock jumps, or another worker in this process drops the correction."""
    return time.time() + clock.correction / 1000 - time.monotonic()
