"""How to read a file, and what can be wrong with one."""

import codecs
import io
import os
import re
import unicodedata
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from functools import cached_property, lru_cache
from hashlib import blake2b
from string import Formatter
from typing import Any, NamedTuple, Self

from pyarrow import fs

from ...core import clock, validation
from ...exceptions import InvalidArgument

# JOINED Keys that are made of several columns, or have a prefix.


class KeyTemplate:
    """Such as "spring/{shop}/{customer}"."""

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


# JOINED Spreading due times, and keeping them out of quiet hours.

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


TIME_COLUMNS = ("scheduled_at", "at", "scheduledat")


class BadFile(InvalidArgument):
    """The file as a whole is unreadable or ambiguous, so rejecting some rows would not help."""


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
        """A template's columns stay in the payload, to spare handlers taking the key apart."""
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


class Record(NamedTuple):
    number: int
    """The line on which it starts, or its number among the rows. Both count from 1."""
    raw: Any


def typed_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\ufeff", "").strip()


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`Send At`, ` send-at` and `SEND_AT` are all `send_at`."""
    return re.sub(r"[\s-]+", "_", typed_name(name).lower())


# JOINED Opening a file, here or at a URL, as bytes or as text.

BLOCK = 1 << 20

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}

# A decoder works on blocks, so its own error could not say which line holds the bad bytes.
_BAD_BYTES = "\udcff"
codecs.register_error("delayqueue.mark", lambda error: (_BAD_BYTES, error.end))


class File(NamedTuple):
    system: Any
    path: str
    size: int
    partition: dict[str, str | None]
    """The columns in folder names such as `country=de`, below the folder that was named."""

    def open(self) -> Any:
        compression = _COMPRESSIONS.get(os.path.splitext(self.path)[1].lower())
        return self.system.open_input_stream(self.path, compression, buffer_size=BLOCK)

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return bytes(stream.read(size))

    def encoding(self, given: str | None) -> str:
        """Return what its byte-order mark says, or else the given encoding, or else UTF-8."""
        head = self.head(4)
        marked = (name for name, marks in _BYTE_ORDER_MARKS.items() if head.startswith(marks))
        return next(marked, given or "utf-8")

    def lines(self, encoding: str, most: int | None = None) -> Generator[str, None, None]:
        """Decode the file, or its first `most` characters. Bytes that do not fit are refused."""
        with io.TextIOWrapper(self.open(), encoding, "delayqueue.mark", newline="") as text:
            lines = io.StringIO(text.read(most), newline="") if most else text
            for number, line in enumerate(lines, 1):
                if _BAD_BYTES in line or (number == 1 and "\0" in line):
                    name = encoding.removesuffix("-sig").upper()
                    raise BadFile(
                        f"The text on line {number} is not {name}. Mend that line, or name the "
                        "file's encoding with --encoding. For a file from Excel, that is usually "
                        "--encoding cp1252."
                    )
                yield line


def locate(path: str) -> tuple[Any, str]:
    if "://" not in path:
        return fs.LocalFileSystem(), os.path.abspath(path)
    system, inner = fs.FileSystem.from_uri(re.sub(r"^s3[an]:", "s3:", path))
    return system, inner
