"""Times as people write them. What could mean two moments is refused, never guessed."""

import re
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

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
_DAY_AND_MONTH = re.compile(r"\D*(\d\d?)([-./ ]) ?(\d\d?)[-./ ] ?\d{4}(?!\d)")
_RANGE = re.compile(r" (\d\d?):\d\d ?-(\d\d?):\d\d$")


class AmbiguousDate(BadFile):
    """A date such as 05/03/2027. Another date in its file may show which order is meant."""


@lru_cache(maxsize=4096)
def parse(text: str, tz: str | tzinfo, order: str | None) -> datetime:
    """Read a time. `tz` is for one without a zone, and `order` is "dmy" or "mdy"."""
    text = " ".join(text.split())
    if re.fullmatch(r"\d{10}(\.\d+)?|\d{13}(\.0+)?", text):
        ms = float(text) * (1000 if float(text) < 1e10 else 1)
        return clock.to_utc(round(ms))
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
        moment = moment.replace(tzinfo=ZoneInfo(tz) if isinstance(tz, str) else tz)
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


def order_shown(text: str) -> str | None:
    """Return "dmy" or "mdy" if a date that `parse` has read unaided could be in no other order."""
    found = _DAY_AND_MONTH.match(text)
    if not found or int(found[1]) == int(found[3]):
        return None
    return "mdy" if int(found[3]) > 12 else "dmy"


def order_proved(text: str) -> str | None:
    """Return "dmy" or "mdy" if one of a date's first two numbers is too large for a month."""
    found = _DAY_AND_MONTH.match(text)
    if not found or not min(numbers := (int(found[1]), int(found[3]))) <= 12 < max(numbers) <= 31:
        return None
    return order_shown(text)


def may_be_range(text: str) -> bool:
    """Whether a time ends like `09:00-11:00`, which seldom means nine o'clock in Samoa."""
    found = _RANGE.search(text)
    return bool(found and int(found[1]) <= int(found[2]))


@lru_cache(maxsize=1024)
def zone_in_cell(text: str) -> tzinfo:
    """Read a row's zone. Unlike --tz, refuse names like EST, which has no summer time."""
    try:
        return _zone(text.strip())
    except ValueError as error:
        raise ValueError(f"The zone cannot be read: {error}.") from None


def _parse(text: str, order: str | None) -> datetime:
    bracketed = re.fullmatch(r"(.+?) ?\[!?(.+)]", text)
    moment = _moment(bracketed[1] if bracketed else text, order)
    if isinstance(moment.tzinfo, timezone) and moment.utcoffset() not in _offsets(moment.year):
        raise ValueError(f"no zone has the offset {moment:%z}. Give one time, and not a range")
    if not bracketed:
        return moment
    zone = _zone(bracketed[2])
    if moment.tzinfo is None:
        return moment.replace(tzinfo=zone)
    if not bracketed[1].endswith("Z") and moment.astimezone(zone).utcoffset() != moment.utcoffset():
        raise ValueError(f"{zone} does not have the offset {moment:%z} then")
    return moment


@lru_cache(maxsize=64)
def _offsets(year: int) -> set[timedelta | None]:
    """Return every offset that some zone has in this year."""
    seasons = datetime(year, 1, 15), datetime(year, 7, 15)
    return {zone.utcoffset(season) for zone in _all_zones() for season in seasons}


@cache
def _all_zones() -> list[tzinfo]:
    return [UTC, *map(ZoneInfo, available_timezones())]


def _moment(text: str, order: str | None) -> datetime:
    if found := re.fullmatch(r"(\d{8})(?:[T _]?(\d{4}(?:\d\d)?(?!\d).*))?", text):
        return datetime.fromisoformat("T".join(filter(None, found.groups())))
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
    zone = _zone(found["zone"]) if found["zone"] else None
    return datetime.combine(_date(found["date"], order), of_day, zone)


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
    raise AmbiguousDate(
        f"The date {text!r} may have its day or its month first. "
        "Say which with --date-order dmy or --date-order mdy."
    )


def _zone(text: str) -> tzinfo:
    if text.upper() in ("Z", "UTC", "GMT"):
        return UTC
    if found := _OFFSET.fullmatch(text):
        offset = timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
        return timezone(-offset if found[1] == "-" else offset)
    try:
        if "/" in text:  # short names such as IST and CST each stand for several zones
            return ZoneInfo(text)
    except (ZoneInfoNotFoundError, OSError, ValueError):
        pass
    raise ValueError(f"write the zone {text!r:.40} as an offset or like Europe/Berlin")
