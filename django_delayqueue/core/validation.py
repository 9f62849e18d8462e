"""Checks on arguments. Each returns the value to store, or raises InvalidArgument.

They run before any SQL, so a refusal leaves a transaction usable.
"""

import math
import re
import reprlib
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from django.conf import settings

from ..exceptions import InvalidArgument
from . import clock, kinds
from .clock import DAY_MS, HOUR_MS

MAX_KEY_LENGTH = 200
MAX_KIND_LENGTH = 100
MAX_OWNER_LENGTH = 200
PRIORITIES = range(-100, 101)


def text(value: object, what: str, max_length: int) -> str:
    if not isinstance(value, str):
        raise InvalidArgument(f"The {what} must be a string, not {type(value).__name__}.")
    if not value:
        raise InvalidArgument(f"The {what} is empty.")
    if len(value) > max_length:
        raise InvalidArgument(
            f"The {what} is too long: {len(value)} characters, and the limit is {max_length}."
        )
    if "\0" in value:
        raise InvalidArgument(f"The {what} {value!r} contains a NUL character.")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InvalidArgument(f"The {what} {value!r} contains a lone surrogate.") from None
    # Drivers write subclasses, such as the members of TextChoices, each in their own way.
    return str.__str__(value)


def key(value: object) -> str:
    return text(value, "key", MAX_KEY_LENGTH)


def group(value: object) -> str:
    return text(value, "group", MAX_KEY_LENGTH)


def campaign(value: object) -> str:
    return text(value, "campaign", MAX_KEY_LENGTH)


def owner(value: object) -> str:
    return text(value, "owner", MAX_OWNER_LENGTH)


def name(value: object, what: str = "queue name") -> str:
    checked = text(value, what, MAX_KIND_LENGTH - 2)
    if kinds.SEPARATOR in checked:
        raise InvalidArgument(f"The {what} {checked!r} contains {kinds.SEPARATOR!r}.")
    return checked


def kind(queue_name: str, serializer_name: object) -> str:
    joined = kinds.kind_of(queue_name, name(serializer_name, "serializer name"))
    return text(joined, "queue name with its serializer's name", MAX_KIND_LENGTH)


def priority(value: object) -> int:
    if type(value) is int and value in PRIORITIES:  # the common case, checked for every offer
        return value
    if not isinstance(value, int) or isinstance(value, bool) or int(value) not in PRIORITIES:
        raise InvalidArgument(
            f"The priority must be a whole number from -100 to 100, not {reprlib.repr(value)}."
        )
    return int(value)


def count(value: object, what: str) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not 0 < value < 2**31:
        raise InvalidArgument(
            f"{what} must be a whole number from 1 to {2**31 - 1}, not {reprlib.repr(value)}."
        )
    return int(value)


def duration_ms(value: object, what: str, *, positive: bool = False) -> int:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float) or isinstance(seconds, bool):
        raise InvalidArgument(
            f"{what} must be a timedelta or a number of seconds, not {type(value).__name__}."
        )
    if seconds < 0 or (positive and seconds == 0):
        least = "above zero" if positive else "zero or more"
        raise InvalidArgument(f"{what} must be {least}, not {seconds} seconds.")
    if not seconds * 1000 < clock.LATEST:  # also true of NaN
        raise InvalidArgument(f"{what} is out of range: {reprlib.repr(seconds)} seconds.")
    return math.ceil(round(seconds * 1000, 3))


def optional_duration_ms(value: object, what: str) -> int | None:
    """None, or a duration above zero."""
    return None if value is None else duration_ms(value, what, positive=True)


def offset_ms(value: object, what: str) -> int:
    """A duration that may be negative."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, int | float) and seconds < 0:
        return -duration_ms(-seconds, what)
    return duration_ms(value, what)


def moment_ms(value: object, what: str = "at") -> int:
    if type(value) is clock.Milliseconds:
        return in_range(int(value), "scheduled_at")
    if not isinstance(value, datetime):
        raise InvalidArgument(f"{what} must be a datetime, not {type(value).__name__}.")
    if value.utcoffset() is None and settings.USE_TZ:
        raise InvalidArgument(f"{what} is a naive datetime ({value}): give it a time zone.")
    return in_range(clock.to_ms(value), what)


def due_ms(at: object, delay: object, now: int) -> int:
    """When a message is due, given at most one of `at` and `delay`."""
    if at is None:
        return now if delay is None else in_range(now + duration_ms(delay, "delay"), "delay")
    if delay is not None:
        raise InvalidArgument("Give either at or delay, not both.")
    return moment_ms(at)


def in_range(ms: int, what: str) -> int:
    if not 0 <= ms <= clock.LATEST:
        raise InvalidArgument(f"{what} is out of range: times run from 1970 to 9999-12-30 UTC.")
    return ms


# Rate limits

MAX_RATE_LENGTH = 16
_UNITS_MS = {"s": 1000, "m": 60_000, "h": HOUR_MS, "d": DAY_MS}
_RATE = re.compile(r"([1-9][0-9]{0,8})/([1-9][0-9]{0,4})?([smhd])")
# A handler starts a moment after its claim, and the limit is a promise about starts.
_START_MARGIN_MS = 25
_LONGEST_AHEAD_MS = 500
# Another consumer's clock may be this far ahead.
_CLOCK_MARGIN_MS = 5000


class Rate(NamedTuple):
    """At most `starts` messages start in any `period_ms`."""

    starts: int
    period_ms: int

    @classmethod
    def parse(cls, rate: object) -> Self:
        if isinstance(rate, cls):
            return rate
        match = _RATE.fullmatch(rate) if isinstance(rate, str) else None
        if match is None:
            raise InvalidArgument(
                f'rate must look like "100/m" or "5/10s", per s, m, h or d, not {rate!r}.'
            )
        starts, units, unit = match.groups()
        return cls(int(starts), int(units or 1) * _UNITS_MS[unit])

    @property
    def ahead_ms(self) -> int:
        """How long a claimed message may wait for a thread. Its start counts that much longer."""
        return min(self.period_ms // 20, _LONGEST_AHEAD_MS)

    def horizon(self, now: int) -> int:
        """A start that counts for longer than this was made under an earlier, slower rate.

        It does not count against this one, or "1000/h" would hold up "100/s" for an hour.
        """
        return now + 2 * self.period_ms + _CLOCK_MARGIN_MS

    def counts_until(self, start_by: int) -> int:
        """When a start stops counting against the rate.

        It is rounded up to a hundredth of the period, so that any rate needs at most 100 rows.
        """
        step = self.period_ms // 100
        return -(-(start_by + self.period_ms + _START_MARGIN_MS) // step) * step
