"""`sleep`: a wait that ends at a time."""

import time
from datetime import datetime

from ..core import clock, validation
from ..core.clock import Duration
from ..exceptions import StepError
from .journal import Journal
from .records import Record, checking

# About what it takes to suspend a handler, claim its message again and replay its records.
REPLAY_MS, RECORDS_PER_MS = 5, 200
LONGEST_RUN = 1.0
"""Seconds after which a run lingers no more, so that other messages get its thread."""


def sleep(
    journal: Journal,
    call: Record,
    earlier: Record | None,
    duration: Duration | None,
    until: datetime | None,
) -> None:
    """Return if the sleep has ended, and otherwise suspend the handler until its end."""
    record = earlier or call._replace(until=_end(call, duration, until))
    if record.finishedAt is not None:
        return
    if record.until is not None and record.until <= (now := clock.now_ms()):
        journal.write(record._replace(finishedAt=now))
        return
    if earlier is None:
        record = journal.write(record)
    raise journal.suspension(record)


def linger(
    journal: Journal, call: Record, duration: Duration | None, until: datetime | None
) -> float:
    """The seconds to spend on a new sleep within the run, if that is quicker than a replay.

    Under exactly-once there are none, since the handler may sleep in order to commit.
    """
    left = _end(call, duration, until) - clock.now_ms()
    if journal.is_exactly_once or not 0 < left <= REPLAY_MS + len(journal.records) / RECORDS_PER_MS:
        return 0
    # The next stretch of work has to fit into the same timeout, so leave it nearly all of that.
    began, limit = journal.began, journal.lease.time_limit
    longest = min(LONGEST_RUN, (limit - began) / 10) if limit else LONGEST_RUN
    return left / 1000 if time.monotonic() + left / 1000 < began + longest else 0


def _end(call: Record, duration: Duration | None, until: datetime | None) -> int:
    if (duration is None) == (until is None):
        raise StepError(f"The sleep {call} needs either a duration or until.")
    with checking(f"The sleep {call} was refused: "):
        if until is not None:
            return validation.moment_ms(until, "until")
        end = call.startedAt + validation.duration_ms(duration, "duration")
        return validation.in_range(end, "duration")
