"""When a stored schedule's ticks are. All times are epoch milliseconds."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import timedelta, tzinfo
from functools import lru_cache
from importlib import import_module
from itertools import takewhile
from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db.models import DateTimeField

from .. import serializers
from ..core import clock, registry, schemas, strict_json, validation
from ..core.kinds import is_task
from ..core.registry import Declaration
from ..db.store import Store
from ..exceptions import InvalidArgument, InvalidPayload
from ..offers import Offer
from . import declaring
from .declaring import Missed
from .rules import Cron, Every, Recurrence

LOOK_EVERY_MS = 2500
"""How long a worker may take to notice a schedule that is new or has been edited."""
LEAST_GRACE_MS = 2 * LOOK_EVERY_MS


class Overdue(NamedTuple):
    ticks: list[int]
    """Those that are to run."""
    leaves_out: bool = False


class Timetable(Recurrence):
    """The ticks of a rule from one time to another, both included."""

    def __init__(self, rule: Recurrence, starts: int, ends: int) -> None:
        self._rule, self._starts, self._ends = rule, starts, ends
        self.description, self.zone = rule.description, rule.zone

    def after(self, moment: int) -> Iterator[int]:
        with suppress(OverflowError):  # the calendar has run past the year 9999
            # Most callers want only the first, which the rule may have kept.
            first = self._rule.first_after(max(moment, self._starts - 1))
            if first is not None and self.covers(first):
                yield first
                yield from takewhile(self.covers, self._rule.after(first))

    def period_ms(self, now: int) -> int:
        return self._rule.period_ms(now)

    def covers(self, at: int) -> bool:
        return self._starts <= at <= self._ends

    def is_missed(self, at: int, now: int) -> bool:
        """Whether a tick that has not been offered yet shows that there was downtime."""
        # The first test is nearly always enough, and spares working out the period.
        return now - at > LEAST_GRACE_MS and now - at > self._grace_ms(now)

    def overdue(self, first: int, mark: int, missed: Missed, now: int) -> Overdue:
        """Of the tick `first` and those since, which run. None of the others is up to `mark`."""
        since = max(first, mark)
        if not self.is_missed(first, now):
            return Overdue([first, *takewhile(lambda at: at <= now, self.after(since))])
        known, second = [first], self.first_after(since)
        if second is not None and second <= now:
            known += self.newest(since, now, declaring.worth_knowing(missed))
        first_kept = declaring.Downtime(missed, now, now - self._grace_ms(now), known).first_kept()
        return Overdue([at for at in known if at >= first_kept], leaves_out=first < first_kept)

    def _grace_ms(self, now: int) -> int:
        return max(declaring.grace_ms(self.period_ms(now)), LEAST_GRACE_MS)


@lru_cache(maxsize=8192)
def cron_of(expression: str, tz: str) -> Cron:
    """Cached, since thousands of schedules tend to share a few expressions."""
    return Cron(expression, tz)


# JOINED What a stored schedule's columns mean: its times, and the message that each tick is.

Row = Any
"""A `StoredSchedule`. The model is in a higher layer, so it cannot be named here."""


def timetable_of(row: Row) -> Timetable:
    if bool(row.cron) == (row.every is not None):
        raise InvalidArgument("Give either a cron expression or a period.")
    zone = row.tz or settings.TIME_ZONE
    return Timetable(
        cron_of(row.cron, zone) if row.cron else Every(row.every, row.starts_at),
        0 if row.starts_at is None else validation.moment_ms(row.starts_at, "The start"),
        clock.LATEST if row.ends_at is None else validation.moment_ms(row.ends_at, "The end"),
    )


def message_of(row: Row) -> tuple[Store, Offer[Any]]:
    """Where a tick goes, and all of it but its key and time."""
    queue: Declaration
    if row.task:
        queue, offer = tasks().offer_of(row.task, row.queue, row.payload)
    else:
        queue, offer = registry.named(row.queue), Offer(row.payload)
    offer.priority = row.priority or offer.priority
    offer.group = row.group or offer.group
    offer.can_update = False
    store = Store.of(queue).require_keys()
    serializers.encode(store.spec.serializer, offer.payload)
    return store, offer


def is_schedulable(path: str) -> bool:
    """Whether the task lets people who are not superusers run it. Nothing is imported."""
    return has_tasks() and tasks().is_schedulable(path)


def has_tasks() -> bool:
    return any(map(is_task, list(registry.kinds)))


def tasks() -> Any:
    """`task_backend.stored`. It is in a higher layer and needs the Tasks framework."""
    if not has_tasks():
        raise InvalidArgument("No task can be scheduled: TASKS has no DelayQueueBackend.")
    return import_module("django_delayqueue.task_backend.stored")


# JOINED Who writes which of a stored schedule's columns, and what each takes.

MAX_TASK_LENGTH = 255

TIMING = frozenset({"cron", "every", "tz", "starts_at", "ends_at", "enabled"})
DEFINITION = TIMING | {"queue", "name", "task", "payload", "priority", "group", "missed"}
"""What people write."""
PROGRESS = frozenset({"next_run_at", "last_run_at", "error", "mark", "look_at"})
"""What workers write. An edit never takes these from its instance, which may be stale."""


def check_payload(value: Any) -> None:
    """Refuse a value that is not JSON once flattened, or whose typed objects would change."""
    with suppress(RecursionError):  # it is cyclic or too deep, as the serializer will say
        value = _flattened(value)
    serializers.encode(serializers.JSON(), value)


def refusal_of(queue: Any, payload: Any) -> InvalidPayload | None:
    """Why the queue's schema refuses a payload's typed objects. Ask before they are flattened."""
    try:
        strict_json.refuse_huge(payload, "payload")
        if isinstance(queue, str) and any(True for _ in _typed_objects(payload)):
            for each in registry.kinds_named(queue):
                if getattr(each.spec.serializer, "schema", None):
                    serializers.encode(each.spec.serializer, payload)
    except InvalidPayload as error:
        return error
    except RecursionError:
        pass  # for `check_payload` to refuse
    return None


def _flattened(payload: Any) -> Any:
    strict_json.refuse_huge(payload, "payload")
    for each in _typed_objects(payload):
        serializers.encode(serializers.JSON(type(each)), each)
    return schemas.flatten(payload)


def _typed_objects(value: Any) -> Iterator[Any]:
    if schemas.is_schema(type(value)):
        yield value
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _typed_objects(item)


def plain(name: str, value: Any) -> Any:
    """The value for a column, from any that a declared schedule's argument of that name takes."""
    match name, value:
        case "cron" | "tz" | "task" | "group", None:
            return ""
        case "queue", registry.Declaration():
            return value.name
        case "tz", tzinfo():
            return str(value)
        case "every", int() | float() if abs(value) < timedelta.max.total_seconds():
            return timedelta(seconds=value)
        case "task", _:
            return getattr(value, "module_path", value)
        case "payload", _:
            # One that is endless or would not read back is left as it is, for the checks to refuse.
            with suppress(InvalidPayload, RecursionError):
                return _flattened(value)
        case "starts_at" | "ends_at", _:
            with suppress(ValidationError, TypeError):  # for the checks to report
                return DateTimeField().to_python(value)
    return value
