"""Schedules as the code declares them, with `queue.cron`, `every`, `daily` and `schedule`."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, time
from functools import cached_property, partial
from types import FunctionType
from typing import Any, Unpack

from asgiref.sync import iscoroutinefunction
from django.apps import apps

from .. import serializers
from ..core import clock, encryption, registry, validation
from ..core.clock import Duration
from ..core.registry import Declaration
from ..exceptions import InvalidArgument
from .fingerprints import fingerprint
from .options import Options, ScheduleOptions, set_on
from .rules import (
    MAX_NAME_LENGTH,
    Cron,
    Daily,
    Every,
    Generate,
    Generated,
    Recurrence,
    Rule,
    Tick,
    Zone,
)

# These three are hashed in their own way, or not at all, as they were before there were others.
_FIRST_OPTIONS = ("missed", "priority", "group")


@dataclass(eq=False, repr=False)
class Schedule:
    """A declared schedule. Making one never raises, so that `check` can report every bad one."""

    queue: Declaration
    name: str
    make_rule: Callable[[], Rule]
    source: Any
    """The payload, or the function that gives it: of a tick's time, or `generate`."""
    options: Options
    config: object = None

    def __repr__(self) -> str:
        return f"schedule {self.name!r} of {self.queue.name!r}"

    @cached_property
    def rule(self) -> Rule:
        return self.make_rule()

    @cached_property
    def config_hash(self) -> str:
        """A hash of all that decides its ticks. It is in their keys, so it must stay stable."""
        spec, source, options = self.queue.spec, self.source, self.options
        if not callable(source):
            source = serializers.encode(spec.serializer, source)[0]
        table = spec.own_model._meta.db_table if spec.own_model else None
        parts = [spec.kind, table, self.rule.identity, source, options.priority, self.config]
        # A new hash replaces the installed ticks, so only what makes a difference to them goes in.
        if options.group is not None:
            parts.append(options.group)
        if callable(source) and str(self.rule.zone) != "UTC":
            parts.append({"zone": str(self.rule.zone)})
        parts += [each for each in set_on(options).items() if each[0] not in _FIRST_OPTIONS]
        if spec.encrypted:  # or the hash would confirm a guess at the payload
            parts.append(encryption.keyring()[0].salt)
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
        self.options.check()
        if isinstance(self.rule, Generated) and self.options.overlap == "skip":
            raise InvalidArgument(
                'overlap="skip" goes with cron, every and daily. To run generated ticks one at a '
                "time, put them in an ordered group."
            )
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
        """Give the tick its payload, which may take a call of the project's code."""
        if isinstance(self.rule, Generated):
            return tick
        source = self.source
        payload = source(self.rule.local(tick.at)) if callable(source) else source
        return tick._replace(payload=payload)


from_startup: list[Schedule] = []
"""Every schedule declared while Django started, so that a check can find displaced ones."""


class DeclaredOptions(ScheduleOptions, total=False):
    """The keywords that all four ways of declaring take."""

    config: object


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
        payload: object = None,
        **options: Unpack[DeclaredOptions],
    ) -> Schedule:
        """A message whenever the clocks of `tz` match a cron expression."""
        return self._add(name, partial(Cron, expression, tz), payload, options)

    def every(
        self,
        name: str,
        period: Duration,
        *,
        starts_at: datetime | None = None,
        payload: object = None,
        **options: Unpack[DeclaredOptions],
    ) -> Schedule:
        """A message at each multiple of the period, counted from `starts_at` or the Unix epoch."""
        return self._add(name, partial(Every, period, starts_at), payload, options)

    def daily(
        self,
        name: str,
        at: time | Iterable[time],
        *,
        tz: Zone = None,
        payload: object = None,
        **options: Unpack[DeclaredOptions],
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
        **options: Unpack[DeclaredOptions],
    ) -> Schedule:
        """The messages that `generate(now)` returns. It should look at least `interval` ahead."""
        return self._add(name, partial(Generated, generate, interval, tz), generate, options)

    def _add(
        self, name: str, make_rule: Callable[[], Rule], source: object, given: DeclaredOptions
    ) -> Schedule:
        options: dict[str, Any] = {**given}
        config = options.pop("config", None)
        schedule = Schedule(self, name, make_rule, source, Options(**options), config)
        self.schedules.append(schedule)
        if not apps.ready:
            from_startup.append(schedule)
        return schedule


def declared_on(queue: Declaration) -> list[Schedule]:
    """A queue's schedules, with those of its name under other serializers."""
    namesakes = dict.fromkeys([queue, *registry.kinds_named(queue.name)])
    return [schedule for each in namesakes for schedule in each.schedules]


def problems(schedules: Iterable[Schedule]) -> Iterator[str]:
    """Say what is wrong with each of these that cannot run, or that is declared twice."""
    seen = set()
    for schedule in schedules:
        if schedule.problem:
            yield schedule.problem
        elif (schedule.queue.name, schedule.name) in seen:
            yield f"The {schedule} is declared more than once."
        else:
            seen.add((schedule.queue.name, schedule.name))


def checked_name(name: object) -> str:
    return validation.text(name, "schedule name", MAX_NAME_LENGTH)
