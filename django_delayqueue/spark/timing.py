"""Spreading due times, and keeping them out of quiet hours."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple, Self

from ..core import clock, validation
from ..exceptions import InvalidArgument

LONGEST_SPREAD = timedelta(days=31)

_DAY = timedelta(days=1)


class QuietHours(NamedTuple):
    start: time
    end: time

    @classmethod
    def parse(cls, text: str) -> Self:
        at = r"([01]?\d|2[0-3]|24(?!:0[1-9]|:[1-5]))(?::([0-5]\d))?"
        if found := re.fullmatch(f"{at} ?- ?{at}", text.strip()):
            start, end = (time(int(found[n]) % 24, int(found[n + 1] or 0)) for n in (1, 3))
            if start != end:
                return cls(start, end)
        raise InvalidArgument(
            f"Quiet hours are two different times like 21:00-08:00, not {text!r}."
        )

    def after(self, start_ms: int, wait_ms: int, zone: tzinfo) -> int:
        """When `wait_ms` have passed, on a clock that stands still during the quiet hours."""
        day = (clock.EPOCH + start_ms * clock.MILLISECOND).astimezone(zone).date() - _DAY
        while True:
            begins, ends = _quiet_period(self, day, zone)
            if start_ms + wait_ms < begins:
                return start_ms + wait_ms
            wait_ms -= max(begins - start_ms, 0)
            start_ms, day = max(start_ms, ends), day + _DAY


@lru_cache(maxsize=4096)
def _quiet_period(hours: QuietHours, day: date, zone: tzinfo) -> tuple[int, int]:
    """The one that begins on this day. Where the clocks change, the longer of its readings."""

    def readings(day: date, at: time) -> list[int]:
        return [clock.to_ms(datetime.combine(day, at.replace(fold=n), zone)) for n in (0, 1)]

    last_day = day if hours.start < hours.end else day + _DAY
    return min(readings(day, hours.start)), max(readings(last_day, hours.end))


@dataclass(frozen=True)
class Timing:
    spread_ms: int = 0
    quiet_hours: QuietHours | None = None

    @classmethod
    def parse(cls, spread: str | clock.Duration | None, quiet_hours: str | None) -> Self:
        length = clock.seconds_in(spread) if isinstance(spread, str) else spread or 0
        if length is None:
            raise InvalidArgument(f"The spread must be like 4h, 90m or 2d, not {spread!r}.")
        spread_ms = validation.duration_ms(length, "The spread")
        if spread_ms > LONGEST_SPREAD // clock.MILLISECOND:
            raise InvalidArgument(f"The spread may be up to {LONGEST_SPREAD.days} days.")
        return cls(spread_ms, None if quiet_hours is None else QuietHours.parse(quiet_hours))

    def __bool__(self) -> bool:
        return bool(self.spread_ms or self.quiet_hours)

    def apply(self, due_ms: int, key: str, zone: tzinfo, now_ms: int) -> int:
        # A rerun has to give the times that are stored, so this hash must never change.
        digest = blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest()
        wait_ms = int.from_bytes(digest) * self.spread_ms >> 64
        if self.quiet_hours is None:
            return due_ms + wait_ms
        try:
            due_ms = self.quiet_hours.after(due_ms, wait_ms, zone)
            # A message whose time has passed would go now, and now may be quiet.
            if due_ms < now_ms < self.quiet_hours.after(now_ms, 0, zone):
                return self.quiet_hours.after(now_ms, wait_ms, zone)
        except OverflowError:
            raise InvalidArgument("The time is too near the year 9999 for quiet hours.") from None
        return due_ms
