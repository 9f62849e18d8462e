"""What an import's flags say: how to read a file, and how to make each row's key and due time."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from functools import cached_property, lru_cache
from hashlib import blake2b
from string import Formatter
from typing import NamedTuple, Self

from ...core import clock, validation
from ...exceptions import InvalidArgument

LONGEST_SPREAD = timedelta(days=31)

_DAY = timedelta(days=1)

TIME_COLUMNS = ("scheduled_at", "at", "scheduledat")


class BadFile(InvalidArgument):
    """The file as a whole is unreadable or ambiguous, so rejecting some rows would not help."""


class KeyTemplate:
    """A key that is made of text and columns, such as "spring/{shop}/{customer}"."""

    def __init__(self, text: str) -> None:
        try:
            parsed = list(Formatter().parse(text))
        except ValueError as error:
            raise InvalidArgument(f"The key's template {text!r} cannot be read: {error}.") from None
        self.parts = [(literal, column) for literal, column, _, _ in parsed]
        """Each text, and the column that follows it if one does."""
        self.columns = [column for _, column in self.parts if column is not None]
        has_formats = any(spec or conversion for _, _, spec, conversion in parsed)
        if not self.columns or not all(self.columns) or has_formats:
            raise InvalidArgument(
                f"The key's template {text!r} has to name columns in braces, and nothing else "
                "there, as in 'spring/{shop}/{customer}'."
            )


class QuietHours(NamedTuple):
    """The part of each day in which no message is to fall due."""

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
        """Return when `wait_ms` have passed, on a clock that stands still in the quiet hours."""
        day = clock.to_utc(start_ms).astimezone(zone).date() - _DAY
        while True:
            begins, ends = _quiet_period(self, day, zone)
            if start_ms + wait_ms < begins:
                return start_ms + wait_ms
            wait_ms -= max(begins - start_ms, 0)
            start_ms, day = max(start_ms, ends), day + _DAY


@lru_cache(maxsize=4096)
def _quiet_period(hours: QuietHours, day: date, zone: tzinfo) -> tuple[int, int]:
    """Return the period that begins on this day. Where the clocks change, the longer reading."""

    def readings(day: date, at: time) -> list[int]:
        return [clock.to_ms(datetime.combine(day, at.replace(fold=n), zone)) for n in (0, 1)]

    last_day = day if hours.start < hours.end else day + _DAY
    return min(readings(day, hours.start)), max(readings(last_day, hours.end))


@dataclass(frozen=True)
class Timing:
    """Spreads due times by their keys, and keeps them out of quiet hours."""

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
        """Delay a due time by a share of the spread that depends only on the key."""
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


@dataclass(frozen=True)
class Layout:
    """The flags of `delayqueue_pipeline import`."""

    tz: str | None
    """None if every row has to name its own, in `tz_column`."""
    key: str = "key"
    key_template: KeyTemplate | None = None
    at: str | None = None
    time_of_day: str | None = None
    """The second column of `--at date,time`."""
    all_at: str | None = None
    tz_column: str | None = None
    date_order: str | None = None
    timing: Timing = Timing()
    priority: str | None = None
    group: str | None = None
    payload: str | None = None
    columns: tuple[str, ...] = ()
    rename: tuple[tuple[str, str], ...] = ()
    json_columns: tuple[str, ...] = ()
    keep_names: bool = False
    format: str | None = None
    encoding: str | None = None
    header_line: int | None = None
    backslash_escapes: bool = False
    sheet: str | None = None
    hidden: str | None = None
    """Whether to "skip" or "include" a sheet's hidden rows and columns."""

    @cached_property
    def key_columns(self) -> list[str]:
        names = self.key_template.columns if self.key_template else [self.key]
        return [plain_name(name) for name in names]

    @cached_property
    def outside_payload(self) -> set[str]:
        """The columns that a flag has taken out of the payload.

        A template's columns stay in it, to spare handlers taking the key apart.
        """
        key = None if self.key_template else self.key
        names = key, self.at, self.time_of_day, self.tz_column, self.priority, self.group
        return {plain_name(name) for name in names if name}

    @cached_property
    def named(self) -> list[tuple[str, str]]:
        """Each column that has to be there, with the flag that names it."""
        flags: dict[str, Sequence[str | None]] = {
            "--key-template" if self.key_template else "--key": self.key_columns,
            "--at": [self.at, self.time_of_day],
            "--tz-column": [self.tz_column],
            "--priority": [self.priority],
            "--group": [self.group],
            "--payload": [self.payload],
            "--columns": self.columns,
            "--rename": [old for old, _ in self.rename],
        }
        return [(plain_name(name), flag) for flag in flags for name in flags[flag] if name]


def typed_name(name: str) -> str:
    """Return a column's name as it was typed, less a byte-order mark and spaces around it."""
    return unicodedata.normalize("NFC", name).replace("\ufeff", "").strip()


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Normalise a name, so that `Send At`, ` send-at` and `SEND_AT` are all `send_at`."""
    return re.sub(r"[\s-]+", "_", typed_name(name).lower())
