"""How an edit changes a stored schedule's next run. Every way of writing one comes here."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, get_args

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import connections, transaction
from django.db.models import QuerySet
from django.utils.translation import gettext, gettext_lazy

from .. import db
from ..core import clock, registry, validation
from ..db import PerRow, RowRef, app_models
from ..db.store import Store
from ..exceptions import DelayQueueError, InvalidArgument
from .declaring import Missed, Schedule, checked_name
from .rules import period_ms, zone_of
from .timetables import (
    DEFINITION,
    MAX_TASK_LENGTH,
    PROGRESS,
    TIMING,
    Row,
    check_payload,
    cron_of,
    message_of,
    plain,
    refusal_of,
    tasks,
    timetable_of,
)

# JOINED What is wrong with a stored schedule, by field.

NOT_SCHEDULABLE = gettext_lazy(
    "Only a superuser may choose this task or its arguments: it does not have schedulable=True."
)
CRON_OR_PERIOD = gettext_lazy("Give either a cron expression or a period.")


class Problems(dict[str, str]):
    @contextmanager
    def at(self, field: str) -> Iterator[None]:
        """Note an error in the block against this field, unless it has one already."""
        try:
            yield
        except DelayQueueError as error:
            self.setdefault(field, str(error))

    def lacks(self, *fields: str) -> bool:
        return self.keys().isdisjoint(fields)

    @property
    def stop_workers(self) -> bool:
        """A worker offers the ticks whatever the name, and copes with an unknown `missed`."""
        return bool(self.keys() - {"name", "missed"})


def problems_of(row: Row, using: str, *, declared_only: bool) -> Problems:
    """Without `declared_only`, any queue's name will do, as it does for an offer."""
    found = _problems_of_values({name: getattr(row, name) for name in _VALUE_CHECKS})
    _check_times(row, found)
    if not (row.queue or row.task):
        found["queue"] = gettext("Choose a queue or a task.")
    if declared_only or not row.queue:
        _check_declared(row, found)
    _check_message(row, using, found)
    return found


def problems_for_workers(row: Row) -> Problems:
    """Of a stored row. A worker imports any task, but looks only at the declared queues."""
    found = problems_of(row, row._state.db, declared_only=False)
    _check_queue_is_declared(row, found)
    return found


def require_valid(row: Row, using: str) -> None:
    if found := problems_of(row, using, declared_only=False):
        error = ValidationError(dict(found))
        error.add_note(f"In the stored schedule {row.name!r} of {row.queue!r}.")
        raise error


def require_valid_values(values: Mapping[str, Any]) -> None:
    """Before SQL writes them, or the database would refuse some in its own words."""
    known = {name: each for name, each in values.items() if not hasattr(each, "resolve_expression")}
    if found := _problems_of_values(known):
        raise ValidationError(dict(found))


def _check_missed(missed: object) -> None:
    if missed not in get_args(Missed):
        raise InvalidArgument(f"missed must be one of {get_args(Missed)}: {missed!r}.")


_VALUE_CHECKS: dict[str, Callable[[Any], object]] = {
    "tz": lambda tz: tz and zone_of(tz),
    "cron": lambda cron: cron and cron_of(cron, settings.TIME_ZONE),
    "every": lambda every: every is None or period_ms(every, "The period"),
    "starts_at": lambda at: at is None or validation.moment_ms(at, gettext("The start")),
    "ends_at": lambda at: at is None or validation.moment_ms(at, gettext("The end")),
    "name": checked_name,
    "queue": lambda queue: queue == "" or validation.name(queue),
    "task": lambda task: task == "" or validation.text(task, "task's path", MAX_TASK_LENGTH),
    "priority": validation.priority,
    "group": lambda group: group and validation.group(group),
    "payload": check_payload,
    "missed": _check_missed,
}


def _problems_of_values(values: Mapping[str, Any]) -> Problems:
    """What is wrong with each, whatever the other columns hold."""
    found = Problems()
    for field, check in _VALUE_CHECKS.items():
        if field in values:
            with found.at(field):
                check(values[field])
    return found


def _check_times(row: Row, found: Problems) -> None:
    if bool(row.cron) == (row.every is not None):
        found["cron"] = found["every"] = str(CRON_OR_PERIOD)
    has_both = found.lacks("starts_at", "ends_at") and row.starts_at and row.ends_at
    if has_both and validation.moment_ms(row.ends_at) < validation.moment_ms(row.starts_at):
        found["ends_at"] = gettext("The end is before the start.")


def _check_declared(row: Row, found: Problems) -> None:
    if not row.task:
        _check_queue_is_declared(row, found)
    elif found.lacks("task"):
        with found.at("task"):
            tasks().require_registered(row.task)


def _check_queue_is_declared(row: Row, found: Problems) -> None:
    if found.lacks("queue") and not registry.kinds_named(row.queue):
        found["queue"] = gettext("The queue “%s” is not declared.") % row.queue


def _check_message(row: Row, using: str, found: Problems) -> None:
    if row.task and found.lacks("task"):
        with found.at("task"):
            tasks().task_at(row.task)
    if not found.lacks("task", "queue"):
        return
    with found.at("queue"):
        store = _store_of(row, using)
        if any(each.name == row.name for each in _declared_on(store.queue.name)):
            found.setdefault("name", gettext("The code declares a schedule of this name."))
        if found.lacks("payload"):
            with found.at("payload"):
                message_of(row)


def _store_of(row: Row, using: str) -> Store:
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


def _declared_on(queue_name: str) -> Iterator[Schedule]:
    for queue in registry.kinds_named(queue_name):
        yield from queue.schedules


def table(using: str) -> db.Table:
    return db.of(connections[using], app_models.StoredSchedule).table


def rows_in(using: str) -> QuerySet[Row]:
    rows: QuerySet[Row] = app_models.StoredSchedule._base_manager.using(using)
    return rows


@contextmanager
def edit_transaction(using: str) -> Iterator[None]:
    """Django begins it, so that a slow receiver of `post_save` meets no idle limit."""
    with transaction.atomic(using), table(using).transaction():
        yield


def locked(rows: QuerySet[Row], *, skip: bool = False) -> QuerySet[Row]:
    # On PostgreSQL a full lock would conflict with inserting a row that has a foreign key to it.
    no_key = connections[rows.db].features.has_select_for_no_key_update
    return rows.select_for_update(skip_locked=skip, no_key=no_key)


def make_plain(row: Row, names: Iterable[str]) -> None:
    for name in names:
        setattr(row, name, plain(name, getattr(row, name)))


def tidy(row: Row) -> None:
    make_plain(row, DEFINITION - {"payload"})
    if row.task or not refusal_of(row.queue, row.payload):  # or it stays, for the checks to refuse
        make_plain(row, ["payload"])
    if row.task and not row.queue:
        with suppress(DelayQueueError):
            tasks().require_registered(row.task)  # a path from a form must not be imported
            row.queue = tasks().queue_of(row.task, "").name


def require_fit(payload: Any, queues: Iterable[str]) -> None:
    """For a write in SQL, after which the rows are checked only as flattened JSON."""
    for queue in queues:
        if refusal := refusal_of(queue, payload):
            raise ValidationError({"payload": str(refusal)})


def follow_edit(row: Row, before: Row | None, using: str, *, check: bool = True) -> None:
    """Set the row's progress, given what was stored before the edit. That has to be locked."""
    if before is None:
        changed = set(DEFINITION)
        row.next_run_at = row.last_run_at = row.mark = None
    else:
        changed = {name for name in DEFINITION if getattr(row, name) != getattr(before, name)}
        copy_fields(before, row, PROGRESS)
    # Even a schedule that has stopped being valid can be paused and resumed.
    if check and changed - {"enabled"}:
        require_valid(row, using)
    now = clock.now_ms()
    if changed & TIMING:
        _start_afresh(row, before and _owed(before, now), now)
    if changed:
        row.error = ""
        if is_put_off(row):
            row.look_at = max(row.next_run_at, clock.to_datetime(now))


def is_put_off(row: Row) -> bool:
    """Whether a worker has failed to offer its next run."""
    return row.next_run_at is not None and row.look_at != row.next_run_at


def _owed(row: Row, now: int) -> int | None:
    """The latest tick whose time has come, if no worker has got to it yet."""
    first = clock.to_ms(row.next_run_at) if row.next_run_at else None
    if first is None or first > now:
        return None
    with suppress(DelayQueueError):
        return max([first, *timetable_of(row).newest(max(first, row.mark or 0), now, 1)])
    return first


def _start_afresh(row: Row, owed: int | None, now: int) -> None:
    """Go on with the tick that is owed, and then with those after `now` and after any offered."""
    row.mark = max(row.mark or now, now)
    row.next_run_at = row.look_at = None
    if not row.enabled:
        return
    try:
        timetable = timetable_of(row)
    except DelayQueueError:
        row.look_at = clock.to_datetime(now)  # for a worker to report
        return
    move_on(row, owed if owed and timetable.covers(owed) else timetable.first_after(row.mark))


def move_on(row: Row, next_run: int | None) -> None:
    row.next_run_at = row.look_at = None if next_run is None else clock.to_datetime(next_run)


@contextmanager
def following_edits(rows: QuerySet[Row]) -> Iterator[None]:
    """Around SQL that may edit these rows. Call it in a transaction, which a bad edit undoes."""
    before = {row.pk: row for row in locked(rows.order_by("pk"))}
    yield
    edited = list(rows_in(rows.db).filter(pk__in=before))
    for row in edited:
        had_queue = bool(row.queue)
        tidy(row)
        follow_edit(row, before[row.pk], rows.db)
        if not had_queue:  # it has now been given its task's
            rows_in(rows.db).filter(pk=row.pk).update(queue=row.queue)
    save_progress(rows.db, edited)


def save_progress(using: str, rows: Sequence[Row]) -> None:
    """Write locked rows. Not with `bulk_update`, which takes a second for a thousand."""
    sql = table(using)
    changes: dict[str, Any] = {
        name: PerRow({row.pk: sql.fields[name].get_prep_value(getattr(row, name)) for row in rows})
        for name in sorted(PROGRESS)
    }
    # Without waiting, since MySQL may scan a small table, and meet a row that a view has locked.
    sql.update("", [RowRef(row.pk, str(row.pk), None) for row in rows], changes, wait=False)


def copy_fields(source: Row, target: Row, names: Iterable[str]) -> None:
    for name in names:
        setattr(target, name, getattr(source, name))
