"""The one source of time, in the epoch milliseconds that the tables hold."""

import re
import time
from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.utils import timezone

Duration = timedelta | float
"""A timedelta, or a number of seconds."""

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)
HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
# A day short of datetime's own limit, so that the time can be shown in any zone.
LATEST = (datetime(9999, 12, 30, tzinfo=UTC) - EPOCH) // MILLISECOND
BLOCKED = LATEST + 1
"""The due time of a message that waits for another. It never comes, and nobody can ask for it."""

correction = 0
"""Milliseconds that a worker adds when its machine's clock is not the database's."""


class Milliseconds(int):
    """A time since the epoch, for our own calls to functions that take a datetime."""


def now_ms() -> int:
    return int(time.time() * 1000) + correction


def now() -> datetime:
    return to_datetime(now_ms())


def after(delay_ms: int) -> int:
    """The time that long from now, or the latest that can be stored."""
    return min(now_ms() + delay_ms, LATEST)


def to_ms(moment: datetime) -> int:
    if timezone.is_naive(moment):
        moment = timezone.make_aware(moment, timezone.get_default_timezone())
    return (moment - EPOCH) // MILLISECOND


def to_utc(ms: int) -> datetime:
    """Return an aware time, whatever USE_TZ says."""
    return EPOCH + ms * MILLISECOND


def to_datetime(ms: int) -> datetime:
    # Other programs write these columns too, and one wild value must not break every read.
    moment = EPOCH + (ms if ms == BLOCKED else max(0, min(ms, LATEST))) * MILLISECOND
    if settings.USE_TZ:
        return moment
    return timezone.make_naive(moment, timezone.get_default_timezone())


# Lengths of time as people type them, in the admin and on the command line

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_PART = r"(\d+(?:\.\d+)?) *(s|m|h|d|w|secs?|mins?|seconds?|minutes?|hours?|days?|weeks?) *"


def seconds_in(text: str) -> float | None:
    """Parse text such as "1h 30m" or "-2 days". Returns None if it is no length of time."""
    text = text.strip().lower()
    if len(text) > 50 or not re.fullmatch(rf"[+-]? *(?:{_PART})+", text):
        return None
    seconds = sum(float(n) * _SECONDS[unit[0]] for n, unit in re.findall(_PART, text))
    return -seconds if text.startswith("-") else seconds
