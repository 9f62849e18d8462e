import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from functools import cached_property, partial
from types import FunctionType
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack, get_args

from asgiref.sync import iscoroutinefunction
from django.apps import apps
from django.conf import settings

from .. import serializers
from ..core import clock, validation
from ..core.clock import Duration
from ..core.registry import Declaration
from ..exceptions import InvalidArgument
from .fingerprints import fingerprint
from .rules import Cron, Daily, Every, Recurrence, Rule, Tick, Zone, period_ms, zone_of

# JOINED Ticks that come from the project's own code.

T = TypeVar("T")

MAX_MESSAGES = 10_000
MAX_REPLAYS = 1000


@dataclass(frozen=True)
class CronMessage(Generic[T]):
    """One tick. `at` tells it from the others, and it is due then unless `deliver_at` is given."""

    payload: T
    at: datetime
    deliver_at: datetime | None = None
    group: str | None = None
    """By default, that of its schedule."""


Generate = Callable[[datetime], Iterable[CronMessage[Any]]]


class Generated(Rule):
    def __init__(self, generate: Generate, interval: clock.Duration, tz: Zone) -> None:
        self._generate = generate
        self.interval = period_ms(interval, "The interval")
        self.description = f"generated every {timedelta(milliseconds=self.interval)}"
        # UTC unless asked for: in a zone whose clocks change, `now` plus an hour may not exist.
        self.zone = zone_of("UTC" if tz is None and settings.USE_TZ else tz)
        if tz is not None:
            self.description += f" ({self.zone})"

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


MAX_NAME_LENGTH = 100

Missed = Literal["latest", "all", "skip"]


@dataclass(eq=False, repr=False)
class Schedule:
    """A declaration. Making one never raises, so that `check` can report every bad one."""

    queue: Declaration
    name: str
    make_rule: Callable[[], Rule]
    source: Any
    """The payload, or the function that gives it: of a tick's time, or `generate`."""
    missed: Missed = "latest"
    priority: int = 0
    config: Any = None
    group: str | None = None

    def __repr__(self) -> str:
        return f"schedule {self.name!r} of {self.queue.name!r}"

    @cached_property
    def rule(self) -> Rule:
        return self.make_rule()

    @cached_property
    def config_hash(self) -> str:
        spec, source = self.queue.spec, self.source
        if not callable(source):
            source = serializers.encode(spec.serializer, source)[0]
        table = spec.own_model._meta.db_table if spec.own_model else None
        parts = [spec.kind, table, self.rule.description, source, self.priority, self.config]
        # A new hash replaces the installed ticks, so only what makes a difference to them goes in.
        if self.group is not None:
            parts.append(self.group)
        if callable(source) and str(self.rule.zone) != "UTC":
            parts.append({"zone": str(self.rule.zone)})
        return fingerprint(*parts)

    @cached_property
    def problem(self) -> str | None:
        """What is wrong with it, in words that name it."""
        try:
            self._validate()
        except InvalidArgument as error:
            return f"The {self} cannot run. {error}"
        return None

    def _validate(self) -> None:
        checked_name(self.name)
        validation.priority(self.priority)
        if self.group is not None:
            validation.group(self.group)
        if self.missed not in get_args(Missed):
            raise InvalidArgument(f"missed must be one of {get_args(Missed)}: {self.missed!r}.")
        if isinstance(self.rule, Recurrence) and not self.rule.coming(clock.now_ms()):
            raise InvalidArgument(f"{self.rule.description!r} never fires.")
        if isinstance(self.rule, Generated) and not callable(self.source):
            raise InvalidArgument(f"generate must be a function, not {type(self.source).__name__}.")
        if iscoroutinefunction(self.source):
            raise InvalidArgument("Its function is async, and has to be a plain one.")
        if isinstance(self.source, FunctionType):
            try:
                inspect.signature(self.source, follow_wrapped=False).bind(clock.now())
            except TypeError as error:
                raise InvalidArgument(f"Its function is called with a time: {error}.") from None
        self.config_hash  # noqa: B018, which tries the payload and the config

    def filled(self, tick: Tick) -> Tick:
        """The tick with its group and its payload, which may take a call of the project's code."""
        tick = tick._replace(group=tick.group or self.group)
        if isinstance(self.rule, Generated):
            return tick
        source = self.source
        payload = source(self.rule.local(tick.at)) if callable(source) else source
        return tick._replace(payload=payload)


def checked_name(name: object) -> str:
    return validation.text(name, "schedule name", MAX_NAME_LENGTH)


from_startup: list[Schedule] = []
"""Every schedule declared while Django started, so that a check can find displaced ones."""


class ScheduleOptions(TypedDict, total=False):
    missed: Missed
    priority: int
    config: Any
    group: str | None


class Schedulable(Declaration):
    """The part of `Queue` that declares schedules.

    A `payload` is a value, or a function of the tick's time in the schedule's zone. That is called
    when the tick is installed.
    """

    def cron(
        self,
        name: str,
        expression: str,
        *,
        tz: Zone = None,
        payload: Any = None,
        **options: Unpack[ScheduleOptions],
    ) -> Schedule:
        """A message whenever the clocks of `tz` match a cron expression."""
        return self._add(name, partial(Cron, expression, tz), payload, options)

    def every(
        self,
        name: str,
        period: Duration,
        *,
        starts_at: datetime | None = None,
        payload: Any = None,
        **options: Unpack[ScheduleOptions],
    ) -> Schedule:
        """A message at each multiple of the period, counted from `starts_at` or the Unix epoch."""
        return self._add(name, partial(Every, period, starts_at), payload, options)

    def daily(
        self,
        name: str,
        at: time | Iterable[time],
        *,
        tz: Zone = None,
        payload: Any = None,
        **options: Unpack[ScheduleOptions],
    ) -> Schedule:
        """A message at each of these times of every day."""
        return self._add(name, partial(Daily, at, tz), payload, options)

    def schedule(
        self,
        name: str,
        generate: Generate,
        *,
        interval: Duration = 60,
        tz: Zone = None,
        **options: Unpack[ScheduleOptions],
    ) -> Schedule:
        """The messages that `generate(now)` returns. It should look at least `interval` ahead."""
        return self._add(name, partial(Generated, generate, interval, tz), generate, options)

    def _add(
        self, name: str, make_rule: Callable[[], Rule], source: Any, options: ScheduleOptions
    ) -> Schedule:
        schedule = Schedule(self, name, make_rule, source, **options)
        self.schedules.append(schedule)
        if not apps.ready:
            from_startup.append(schedule)
        return schedule


def problems(schedules: Iterable[Schedule]) -> Iterator[str]:
    seen = set()
    for schedule in schedules:
        if schedule.problem:
            yield schedule.problem
        elif (schedule.queue.name, schedule.name) in seen:
            yield f"The {schedule} is declared more than once."
        else:
            seen.add((schedule.queue.name, schedule.name))


# JOINED Which overdue ticks still run after a period with no worker.

MAX_CATCH_UP = 1000
LEAST_GRACE_MS = 2000
MOST_GRACE_MS = 60_000


def grace_ms(period_ms: int) -> int:
    """How late a worker may come to a tick without that being downtime."""
    return min(max(period_ms // 4, LEAST_GRACE_MS), MOST_GRACE_MS)


def worth_knowing(missed: Missed) -> int:
    """How many of the newest overdue ticks `first_kept` needs. Three fit in the least grace."""
    return MAX_CATCH_UP + 1 if missed == "all" else 4


@dataclass(frozen=True)
class Downtime:
    missed: Missed
    now: int
    late_before: int
    uninstalled: list[int]
    """The due times of the overdue ticks that never were installed."""

    def first_kept(self, installed: Iterable[int] = ()) -> int:
        """The due time before which ticks are left out. `installed` are those in the table."""
        overdue = sorted(due for due in (*self.uninstalled, *installed) if due <= self.now)
        kept = overdue[-MAX_CATCH_UP:] if self.missed == "all" else overdue[-1:]
        first = kept[0] if kept else self.now
        return max(first, self.late_before) if self.missed == "skip" else first


# JOINED Recurring messages, as a queue declares them. `cron` is what installs their ticks.
