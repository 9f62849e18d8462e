"""Times as people write them. What could mean two moments is refused, never guessed."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from ...core import clock
from .layout import BadFile

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", re.IGNORECASE)
_SPELLING = re.compile(
    r"""(?P<date>.+?)
    (?: (?:T|,?\ (?:at\ )?) (?P<hour>\d\d?)
        (?: :(?P<minute>\d\d) (?: :(?P<second>\d\d) (?:[.,](?P<fraction>\d+))? )?
          | (?=\ ?[ap]\.?m) )
        (?: \ ?(?P<half>[ap])\.?m\.? )?
        (?: \ ?(?P<zone>[a-z+-].*) )?
    )?""",
    re.VERBOSE | re.IGNORECASE,
)
_OFFSET = re.compile(r"(?:UTC|GMT)?([+-])(\d\d?)(?::?([0-5]\d))?(?: UTC)?", re.IGNORECASE)


@lru_cache(maxsize=4096)
def parse(text: str, tz: str, order: str | None) -> datetime:
    """`tz` is for a time without a zone, and `order` is "dmy" or "mdy"."""
    text = " ".join(text.split())
    if re.fullmatch(r"\d{10}(\.\d+)?|\d{13}(\.0+)?", text):
        ms = float(text) * (1000 if float(text) < 1e10 else 1)
        return clock.EPOCH + round(ms) * clock.MILLISECOND
    if re.fullmatch(r"\d{5}([.,]\d+)?", text):
        raise ValueError(
            f"The time {text!r} looks like a spreadsheet's serial number. "
            "Format the column as dates, and save the file again."
        )
    try:
        moment = _parse(text, order)
    except BadFile:
        raise
    except (ValueError, OverflowError) as error:
        raise ValueError(f"The time {text!r:.60} cannot be read: {error}.") from None
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=ZoneInfo(tz))
    first, second = moment.utcoffset(), moment.replace(fold=1).utcoffset()
    if first != second:
        happens = (
            "never comes" if (first or timedelta()) < (second or timedelta()) else "comes twice"
        )
        raise ValueError(
            f"The time {text!r} {happens} in {moment.tzinfo}, as the clocks change. "
            "Add an offset such as +01:00, or name another zone with --tz."
        )
    return moment


def _parse(text: str, order: str | None) -> datetime:
    if re.fullmatch(r"\d{8}(T\d{4}.*)?", text):
        return datetime.fromisoformat(text)
    found = _SPELLING.fullmatch(_WEEKDAY.sub("", text))
    if found is None:
        raise ValueError("it is empty")
    hour, minute, second = (int(found[part] or 0) for part in ("hour", "minute", "second"))
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("with AM or PM, hours run from 1 to 12")
        hour = hour % 12 + 12 * (found["half"].lower() == "p")
    micros = int((found["fraction"] or "")[:6].ljust(6, "0"))
    of_day = time(hour, minute, second, micros)
    return datetime.combine(_date(found["date"], order), of_day, _zone(found["zone"]))


def _date(text: str, order: str | None) -> date:
    parts = re.split(r"[\s,./-]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text.lower()).strip("."))
    numbers = [part for part in parts if part.isdecimal()]
    months = [
        number
        for number, name in enumerate(_MONTHS, 1)
        if any(len(part) > 2 and name.startswith(part) for part in parts)
    ]
    if len(parts) != 3 or len(numbers) + len(months) != 3 or len(months) > 1:
        raise ValueError("write it like 2027-03-14 09:30")
    if len(numbers[0]) == 4:
        year, month, day = int(numbers[0]), *months, *map(int, numbers[1:])
        return date(year, month, day)
    if len(numbers[-1]) not in (2, 4):
        raise ValueError("write the year with four digits")
    year = int(numbers[-1]) + 2000 * (len(numbers[-1]) == 2)
    if months:
        return date(year, months[0], int(numbers[0]))
    first, second = int(numbers[0]), int(numbers[1])
    order = order or _evident_order(text, first, second, len(numbers[-1]))
    return date(year, second, first) if order == "dmy" else date(year, first, second)


def _evident_order(text: str, first: int, second: int, year_digits: int) -> str:
    if year_digits == 4:
        # Dots put the day first. A file that does otherwise is refused at its first 13th or later.
        if second > 12 and "." not in text:
            return "mdy"
        if second <= 12 and (first > 12 or first == second or "." in text):
            return "dmy"
    raise BadFile(
        f"The date {text!r} may have its day or its month first. "
        "Say which with --date-order dmy or --date-order mdy."
    )


def _zone(text: str | None) -> tzinfo | None:
    if text is None:
        return None
    if text.upper() in ("Z", "UTC", "GMT"):
        return UTC
    if found := _OFFSET.fullmatch(text):
        offset = timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
        return timezone(-offset if found[1] == "-" else offset)
    try:
        if "/" in text:  # short names such as IST and CST each stand for several zones
            return ZoneInfo(text)
    except (ZoneInfoNotFoundError, OSError):
        pass
    raise ValueError(f"write the zone {text!r:.40} as an offset or like Europe/Berlin")
