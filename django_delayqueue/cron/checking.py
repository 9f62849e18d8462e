"""What a stored schedule's columns take, and what is wrong with a row, by field."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta, tzinfo
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db.models import DateTimeField
from django.utils.translation import gettext, gettext_lazy

from .. import serializers
from ..core import registry, schemas, strict_json, validation
from ..core.encryption import Ciphertext
from ..db.store import Store
from ..exceptions import DelayQueueError, InvalidArgument, InvalidPayload
from . import options
from .declaring import checked_name, declared_on
from .rules import period_ms, zone_of
from .timetables import cron_of, series_of, tasks

if TYPE_CHECKING:
    from ..models import StoredSchedule


MAX_TASK_LENGTH = 255

TIMING = frozenset({"cron", "every", "tz", "starts_at", "ends_at", "enabled"})
DEFINITION = TIMING | {"queue", "name", "task", "payload", *options.DEFAULTS}
"""What people write."""
PROGRESS = frozenset(
    {"next_run_at", "last_run_at", "error", "mark", "look_at", "skipped", "last_skipped_at"}
)
"""What workers write. An edit never takes these from its instance, which may be stale."""

NOT_SCHEDULABLE = gettext_lazy(
    "Only a superuser may choose this task or its arguments: it does not have schedulable=True."
)
CRON_OR_PERIOD = gettext_lazy("Give either a cron expression or a period.")


class Problems(dict[str, str]):
    """What is wrong with a row: a sentence for each field."""

    @contextmanager
    def at(self, field: str) -> Iterator[None]:
        """Note an error in the block against this field, unless it has one already."""
        try:
            yield
        except DelayQueueError as error:
            self.setdefault(field, str(error))

    def none_in(self, *fields: str) -> bool:
        return self.keys().isdisjoint(fields)

    @property
    def stop_workers(self) -> bool:
        """Whether these keep it from running. A worker copes with any name or policy."""
        return bool(self.keys() - {"name", "missed", "overlap"})


def problems_of(row: StoredSchedule, using: str, *, declared_only: bool) -> Problems:
    """Check a row that is to be in this database.

    Without `declared_only`, any queue's name will do, as it does for an offer.
    """
    found = _problems_of_values({name: getattr(row, name) for name in _VALUE_CHECKS})
    _check_times(row, found)
    if not (row.queue or row.task):
        found["queue"] = gettext("Choose a queue or a task.")
    if declared_only or not row.queue:
        _check_declared(row, found)
    _check_message(row, using, found)
    return found


def problems_for_workers(row: StoredSchedule) -> Problems:
    """Check a saved row as a worker sees it, which imports any task but serves only declared
    queues.
    """
    found = problems_of(row, str(row._state.db), declared_only=False)
    _check_queue_is_declared(row, found)
    return found


def require_valid(row: StoredSchedule, using: str) -> None:
    """Raise ValidationError if the row could not run."""
    if found := problems_of(row, using, declared_only=False):
        error = ValidationError(dict(found))
        error.add_note(f"In the stored schedule {row.name!r} of {row.queue!r}.")
        raise error


def require_valid_values(values: Mapping[str, object]) -> None:
    """Check values before SQL writes them, or the database would refuse some in its own words."""
    known = {name: each for name, each in values.items() if not hasattr(each, "resolve_expression")}
    if found := _problems_of_values(known):
        raise ValidationError(dict(found))


def require_fit(payload: object, queues: Iterable[str]) -> None:
    """Check a payload against these queues' schemas, before SQL stores it as flattened JSON."""
    for queue in queues:
        if refusal := refusal_of(queue, payload):
            raise ValidationError({"payload": str(refusal)})


def plain(name: str, value: Any) -> Any:
    """Convert a value for a column, which takes whatever a declared schedule's argument does."""
    match name, value:
        case "cron" | "tz" | "task" | "group", None:
            return ""
        case "queue", registry.Declaration():
            return value.name
        case "tz", tzinfo():
            return str(value)
        case "every" | "expires", int() | float() if abs(value) < timedelta.max.total_seconds():
            return timedelta(seconds=value)
        case "task", _:
            return getattr(value, "module_path", value)
        case "payload", _ if not isinstance(value, Ciphertext):
            # One that is endless or would not read back is left as it is, for the checks to refuse.
            with suppress(InvalidPayload, RecursionError):
                return _flattened(value)
        case "starts_at" | "ends_at", _:
            with suppress(ValidationError, TypeError):  # for the checks to report
                return DateTimeField().to_python(value)
    return value


def refusal_of(queue: object, payload: object) -> InvalidPayload | None:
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
        pass  # for `_check_payload` to refuse
    return None


def _check_payload(value: object) -> None:
    """Refuse a value that is not JSON once flattened, or whose typed objects would change."""
    with suppress(RecursionError):  # it is cyclic or too deep, as the serializer will say
        value = _flattened(value)
    serializers.encode(serializers.JSON(), value)


_VALUE_CHECKS: dict[str, Callable[[Any], object]] = {
    "tz": lambda tz: tz and zone_of(tz),
    "cron": lambda cron: cron and cron_of(cron, settings.TIME_ZONE),
    "every": lambda every: every is None or period_ms(every, "The period"),
    "starts_at": lambda at: at is None or validation.moment_ms(at, gettext("The start")),
    "ends_at": lambda at: at is None or validation.moment_ms(at, gettext("The end")),
    "name": checked_name,
    "queue": lambda queue: queue == "" or validation.name(queue),
    "task": lambda task: task == "" or validation.text(task, "task's path", MAX_TASK_LENGTH),
    "payload": _check_payload,
    **options.CHECKS,
    "group": lambda group: group and validation.group(group),  # its column is blank for none
}


def _problems_of_values(values: Mapping[str, object]) -> Problems:
    """Check each value by itself, whatever the other columns hold."""
    found = Problems()
    for field, check in _VALUE_CHECKS.items():
        if field in values:
            with found.at(field):
                check(values[field])
    return found


def _check_times(row: StoredSchedule, found: Problems) -> None:
    if bool(row.cron) == (row.every is not None):
        found["cron"] = found["every"] = str(CRON_OR_PERIOD)
    start, end = (
        (row.starts_at, row.ends_at) if found.none_in("starts_at", "ends_at") else (None, None)
    )
    if start and end and validation.moment_ms(end) < validation.moment_ms(start):
        found["ends_at"] = gettext("The end is before the start.")


def _check_declared(row: StoredSchedule, found: Problems) -> None:
    if not row.task:
        _check_queue_is_declared(row, found)
    elif found.none_in("task"):
        with found.at("task"):
            tasks().require_registered(row.task)


def _check_queue_is_declared(row: StoredSchedule, found: Problems) -> None:
    if found.none_in("queue") and not registry.kinds_named(row.queue):
        found["queue"] = gettext("The queue “%s” is not declared.") % row.queue


def _check_message(row: StoredSchedule, using: str, found: Problems) -> None:
    if row.task and found.none_in("task"):
        with found.at("task"):
            tasks().task_at(row.task)
    if not found.none_in("task", "queue"):
        return
    with found.at("queue"):
        store = _store_of(row, using)
        if any(each.name == row.name for each in declared_on(store.queue)):
            found.setdefault("name", gettext("The code declares a schedule of this name."))
        if found.none_in("payload"):
            with found.at("payload"):
                series_of(row)


def _store_of(row: StoredSchedule, using: str) -> Store:
    """Where the row's ticks would go. Raises if they cannot go there."""
    if row.task:
        store = Store.of(tasks().queue_of(row.task, row.queue))
    elif row.queue not in registry.declared and registry.kinds_named(row.queue):
        raise InvalidArgument(gettext("“%s” is a queue of tasks: choose a task.") % row.queue)
    else:
        store = Store.of(row.queue).require_keys()
    # A tick is offered and its schedule moved on in one transaction. An undeclared queue may be
    # in any database, for all that this process knows.
    if store.using != using and store.kind in registry.kinds:
        raise InvalidArgument(
            f"The queue {store.queue.name!r} is in the database {store.using!r}, so its schedules "
            f"are stored there and not in {using!r}. Use StoredSchedule.objects.in_queue()."
        )
    return store


def _flattened(payload: object) -> object:
    strict_json.refuse_huge(payload, "payload")
    for each in _typed_objects(payload):
        serializers.encode(serializers.JSON(type(each)), each)
    return schemas.flatten(payload)


def _typed_objects(value: object) -> Iterator[object]:
    if schemas.is_schema(type(value)):
        yield value
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _typed_objects(item)
