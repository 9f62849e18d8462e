"""When a schedule's ticks are, for declared and stored schedules alike.

All times are epoch milliseconds, except for "wall" times, which are what a zone's clocks show.
"""

import re
import reprlib
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta, tzinfo
from itertools import count, islice, pairwise, takewhile
from typing import Any, Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from django.conf import settings

from ..core import clock, validation
from ..core.clock import DAY_MS
from ..exceptions import InvalidArgument

# One more than the four that are promised, so that four are left when the first falls due.
LOOK_AHEAD = 5
MAX_MESSAGES = 10_000
MAX_REPLAYS = 1000
MAX_EXPRESSION_LENGTH = 500
MAX_NAME_LENGTH = 100
NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_UNITS = {"d": timedelta(days=1), "h": timedelta(hours=1), "m": timedelta(minutes=1)}
_TICK_KEY = re.compile(rf"(?s)(.{{1,{MAX_NAME_LENGTH}}})/([^/]+)/([0-9]+)(?:-[0-9a-f]{{8}})?")

T = TypeVar("T")
Zone = str | tzinfo | None


@dataclass(frozen=True)
class CronMessage(Generic[T]):
    """One tick. Its `at` identifies it, and is when it is due unless `deliver_at` is given."""

    payload: T
    at: datetime
    deliver_at: datetime | None = None
    group: str | None = None
    """By default, that of its schedule."""


Generate = Callable[[datetime], Iterable[CronMessage[Any]]]


class Tick(NamedTuple):
    """One message of a schedule."""

    at: int
    """The nominal time, which is in its key."""
    due: int
    payload: Any = None
    group: str | None = None


class Rule:
    """The base of the rules that say when a schedule's ticks are."""

    description: str
    """For people."""
    zone: tzinfo

    @property
    def identity(self) -> str:
        """Its part of the configuration hash, whose spelling must not change."""
        return self.description

    def local(self, moment: int) -> datetime:
        """Convert a time to the rule's zone, which is how the project's functions get it."""
        there = self._aware(moment)
        # Django takes a naive time to be in TIME_ZONE, so a time in any other zone stays aware.
        is_naive = not settings.USE_TZ and str(self.zone) == settings.TIME_ZONE
        return there.replace(tzinfo=None) if is_naive else there

    def _aware(self, moment: int) -> datetime:
        return (clock.EPOCH + moment * clock.MILLISECOND).astimezone(self.zone)

    def ticks(self, now: int, *, since: int, visited_at: int, most: int) -> list[Tick]:
        """In order: at least the last `most` past ticks after `since`, then the coming ones."""
        raise NotImplementedError

    def period_ms(self, now: int) -> int:
        """The shortest time between its coming ticks."""
        raise NotImplementedError


class Recurrence(Rule):
    """A rule that can list its times from any moment, without calling the project's code."""

    _known: tuple[int, list[int]] = (0, [])
    _known_first = (0, 0)

    def after(self, moment: int) -> Iterator[int]:
        """Its times after this moment, in order."""
        raise NotImplementedError

    def first_after(self, moment: int) -> int | None:
        """Its next time. The last answer is kept, since thousands of rows may share this rule."""
        asked_at, first = self._known_first
        if not asked_at <= moment < first:
            first = next(self.after(moment), 0)
            self._known_first = moment, first
        return first or None

    def ticks(self, now: int, *, since: int, visited_at: int, most: int) -> list[Tick]:
        return [Tick(at, at) for at in (*self.newest(since, now, most), *self.coming(now))]

    def period_ms(self, now: int) -> int:
        return min((b - a for a, b in pairwise(self.coming(now))), default=clock.LATEST)

    def coming(self, now: int) -> list[int]:
        """Its next `LOOK_AHEAD` times."""
        asked_at, times = self._known
        if not (times and asked_at <= now < times[0]):
            possible = takewhile(lambda at: at <= clock.LATEST, self.after(now))
            times = list(islice(possible, LOOK_AHEAD))
            self._known = now, times
        return times

    def newest(self, since: int, now: int, most: int) -> deque[int]:
        """Its last `most` times after `since` and up to `now`.

        It looks back through ever wider windows, so that years of downtime cost little.
        """
        found: deque[int] = deque()
        start, width = now, 4000
        while start > since and len(found) < most:
            start, width = max(now - width, since), width * 4
            found = deque(takewhile(lambda at: at <= now, self.after(start)), most)
        return found


class Every(Recurrence):
    """A tick at the start, which is the Unix epoch unless one is given, and after each period."""

    def __init__(self, period: clock.Duration, starts_at: datetime | None = None) -> None:
        self._period = period_ms(period, "The period")
        self._start = 0 if starts_at is None else validation.moment_ms(starts_at, "The start")
        self.zone = zone_of(None)
        self._since = f" from {self._aware(self._start).astimezone(UTC)}" if self._start else ""
        self.description = f"every {period_text(self._period * clock.MILLISECOND)}{self._since}"

    @property
    def identity(self) -> str:
        return f"every {self._period * clock.MILLISECOND}{self._since}"

    def after(self, moment: int) -> Iterator[int]:
        passed = max((moment - self._start) // self._period + 1, 0)
        return count(self._start + passed * self._period, self._period)


class Calendar(Recurrence):
    """A rule in wall-clock time, and what becomes of it when the clocks change.

    A skipped time runs as the clocks jump, and a repeated one runs the first time.

    A rule for every hour of the day runs whenever the clock shows a time that matches instead.
    """

    every_hour = False

    def __init__(self, tz: Zone) -> None:
        self.zone = zone_of(tz)

    def walls_after(self, wall: datetime) -> Iterator[datetime]:
        """The naive times that match, as if the clocks never changed."""
        raise NotImplementedError

    def after(self, moment: int) -> Iterator[int]:
        wall = self._aware(moment).replace(tzinfo=None)
        first, second = self._readings(wall)
        if moment == first < second:  # earlier wall times are about to come round again
            wall -= (second - first) * clock.MILLISECOND
        for at in self._moments(self.walls_after(wall)):
            if at > moment:
                yield (moment := at)

    def _moments(self, walls: Iterator[datetime]) -> Iterator[int]:
        repeats: deque[int] = deque()
        for wall in walls:
            first, second = self._readings(wall)
            while repeats and repeats[0] < first:
                yield repeats.popleft()
            if first <= second:
                yield first
            elif not self.every_hour:
                yield self._jump_between(second, first)
            if first < second and self.every_hour:
                repeats.append(second)

    def _readings(self, wall: datetime) -> tuple[int, int]:
        """The moments that a wall time means by the UTC offsets before and after a clock change.

        They are equal on most days. The first is earlier if it is repeated, and later if skipped.
        """
        # Zones agree on what the clock shows at a moment, but not on what a skipped time means.
        as_utc = clock.to_ms(wall.replace(tzinfo=UTC))
        first, second = (as_utc - self._offset(as_utc + away) for away in (-DAY_MS, DAY_MS))
        if first == second:
            return first, second
        shown = [at for at in (first, second) if at + self._offset(at) == as_utc]
        return (shown[0], shown[-1]) if shown else (first, second)

    def _jump_between(self, early: int, late: int) -> int:
        """The moment at which the clocks change."""
        before, seconds = self._offset(early), range(early, late + 1, 1000)
        jump = bisect_left(seconds, True, key=lambda at: self._offset(at) != before)
        return seconds[jump]

    def _offset(self, moment: int) -> int:
        offset = self._aware(min(moment, clock.LATEST)).utcoffset() or timedelta()
        return offset // clock.MILLISECOND


class Cron(Calendar):
    """A tick whenever the clocks match a cron expression."""

    def __init__(self, expression: str, tz: Zone) -> None:
        super().__init__(tz)
        text = " ".join(validation.text(expression, "expression", MAX_EXPRESSION_LENGTH).split())
        self.expression = NICKNAMES.get(text, text)
        try:
            self.every_hour = len(CronSim(self.expression, clock.EPOCH).hours) == 24
        except (CronSimError, TypeError) as error:
            raise InvalidArgument(f"{text!r} is not a valid cron expression: {error}.") from None
        self.description = f"{text} ({self.zone})"

    def walls_after(self, wall: datetime) -> Iterator[datetime]:
        return CronSim(self.expression, wall)


class Daily(Calendar):
    """A tick at each of some times of every day."""

    def __init__(self, at: time | Iterable[time], tz: Zone) -> None:
        super().__init__(tz)
        times = list(at) if isinstance(at, Iterable) else [at]
        if not times or not all(isinstance(each, time) for each in times):
            raise InvalidArgument(f"at must be one datetime.time or more, not {reprlib.repr(at)}.")
        if any(each.tzinfo or each.microsecond for each in times):
            raise InvalidArgument("Give at in whole seconds and without a zone, which goes in tz.")
        self.times = sorted(set(times))
        listed = [each.isoformat("seconds" if each.second else "minutes") for each in self.times]
        self.description = f"daily at {', '.join(listed)} ({self.zone})"

    def walls_after(self, wall: datetime) -> Iterator[datetime]:
        days = (wall.date() + timedelta(days) for days in count())
        return (datetime.combine(day, at) for day in days for at in self.times)


class Generated(Rule):
    """Ticks that the project's own function returns. It is called at each `interval`."""

    def __init__(self, generate: Generate, interval: clock.Duration, tz: Zone) -> None:
        self._generate = generate
        self.interval = period_ms(interval, "The interval")
        # UTC unless asked for: in a zone whose clocks change, `now` plus an hour may not exist.
        self.zone = zone_of("UTC" if tz is None and settings.USE_TZ else tz)
        self._where = "" if tz is None else f" ({self.zone})"
        period = period_text(self.interval * clock.MILLISECOND)
        self.description = f"generated every {period}{self._where}"

    @property
    def identity(self) -> str:
        return f"generated every {self.interval * clock.MILLISECOND}{self._where}"

    def ticks(self, now: int, *, since: int, visited_at: int, most: int) -> list[Tick]:
        # The calls that downtime left out are made now, each with the time it would have had.
        left_out = range(visited_at + self.interval, now, self.interval)[-MAX_REPLAYS:]
        found = {
            tick.at: tick
            for moment in (*left_out, now)
            for tick in ticks_of(self._generate(self.local(moment)))
        }
        return [found[at] for at in sorted(found)]

    def period_ms(self, now: int) -> int:
        return self.interval


def ticks_of(messages: Iterable[CronMessage[Any]]) -> list[Tick]:
    """Check messages from the project's code, and return them as ticks in order of time."""
    if not isinstance(messages, Iterable):
        raise InvalidArgument(f"Expected CronMessage values, not {type(messages).__name__}.")
    found: dict[int, Tick] = {}
    for message in messages:
        if not isinstance(message, CronMessage):
            raise InvalidArgument(f"Expected a CronMessage, not {type(message).__name__}.")
        at = due = validation.moment_ms(message.at)
        if message.deliver_at is not None:
            due = validation.moment_ms(message.deliver_at, "deliver_at")
        if at in found:
            raise InvalidArgument(f"Two messages are at {message.at}: a time has just one tick.")
        if len(found) == MAX_MESSAGES:
            raise InvalidArgument(f"There are more than {MAX_MESSAGES} messages.")
        group = None if message.group is None else validation.group(message.group)
        found[at] = Tick(at, due, message.payload, group)
    return [found[at] for at in sorted(found)]


def zone_of(tz: object) -> tzinfo:
    """The zone of this name. None is for TIME_ZONE."""
    if isinstance(tz, tzinfo) and not hasattr(tz, "localize"):  # pytz's go by their name
        return tz
    name = settings.TIME_ZONE if tz is None else tz
    try:
        return ZoneInfo(str(name))
    except (KeyError, ValueError, OSError):
        raise InvalidArgument(f"The time zone {reprlib.repr(name)} is unknown.") from None


def period_ms(period: clock.Duration, what: str) -> int:
    """Check a period, and return it in milliseconds. `what` names it in the error."""
    ms = validation.duration_ms(period, what, positive=True)
    if ms < 1000:
        raise InvalidArgument(f"{what} must be one second or more, not {ms / 1000} seconds.")
    return ms


def period_text(period: timedelta) -> str:
    """A period as the admin shows and reads it: "1h 30m"."""
    parts = []
    for unit, size in _UNITS.items():
        count, period = divmod(period, size)
        parts += [f"{count}{unit}"] if count else []
    parts += [f"{period.total_seconds():.6f}".rstrip("0").rstrip(".") + "s"] if period else []
    return " ".join(parts)


def tick_key(name: str, config_hash: str, at: int | str) -> str:
    """The key of a tick's message. Keys are stored, so their spelling must not change."""
    return f"{name}/{config_hash}/{at}"


class TickKey(NamedTuple):
    """The parts of a tick's key."""

    name: str
    config_hash: str
    at: int


def parse_tick_key(key: str) -> TickKey | None:
    found = _TICK_KEY.fullmatch(key)
    return None if found is None else TickKey(found[1], found[2], int(found[3]))
