"""The schedules that the code declares or the database holds, for people to look at."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Literal, TypeVar

from django.db.models import Model

from ..core import clock, registry
from ..db import app_models
from ..db.store import Store, by_table, database_of
from . import ticks
from .checking import TIMING, problems_for_workers
from .declaring import Schedule, declared_on
from .downtime import MOST_GRACE_MS
from .rules import LOOK_AHEAD, Recurrence
from .ticks import Installed
from .timetables import message_of, timetable_of

if TYPE_CHECKING:
    from ..models import ScheduleState, StoredSchedule, WorkerRecord


M = TypeVar("M", bound=Model)

Status = Literal["active", "paused", "pending", "failing", "undeclared", "invalid", "ended"]
MEANT_TO_RUN = ("active", "pending")


@dataclass(frozen=True)
class ScheduleInfo:
    """A schedule and how it stands, as `schedules` lists it."""

    queue: str
    name: str
    description: str
    status: Status
    """Pending: no worker has installed it as it is declared. Undeclared: other code declares it."""
    declared: bool
    """Whether this process's code has it."""
    missed: str | None
    next_runs: list[datetime]
    last_run: datetime | None
    """When a tick last fell due, or it was run by hand. Not tracked for `install_tick`."""
    stored: bool = False
    """Whether it is a `StoredSchedule`."""
    lacks_worker: bool = False
    """It is meant to run, but no live worker serves its queue, or none is keeping up with it."""
    problem: str | None = None
    """Why it is invalid or failing, or what is amiss with a stored one that runs all the same."""

    @property
    def paused(self) -> bool:
        return self.status == "paused"

    @property
    def next_run(self) -> datetime | None:
        return self.next_runs[0] if self.next_runs else None


def schedules(queue: registry.QueueRef | None = None, *, stored: bool = True) -> list[ScheduleInfo]:
    """Every schedule of one queue or of all, in order of queue and name.

    Without `stored`, it leaves out the rows of `StoredSchedule`, which may be very many.
    """
    queues = list(registry.kinds.values()) if queue is None else [registry.named(queue)]
    declared = [s for q in queues for s in q.schedules] if queue is None else declared_on(queues[0])
    in_code = {(each.queue.name, str(each.name)): each for each in declared}
    # A queue that has moved to another database may have left its states behind.
    states = {
        (state.queue, state.name): state
        for state in _rows(app_models.ScheduleState, queues, queue is None)
        if Store.of(state.queue).using == state._state.db
    }
    listed = sorted({*in_code, *[key for key, state in states.items() if state.configHash]})
    installed = _installed([states[key] for key in listed if key in states])
    staffing = Staffing()
    found = [
        _info(key, in_code.get(key), states.get(key), installed.get(key, []), staffing)
        for key in listed
    ]
    if stored:
        rows = _rows(app_models.StoredSchedule, queues, queue is None)
        found += [stored_info(row, staffing) for row in rows]
    return sorted(found, key=lambda info: (info.queue, info.name))


def stored_info(row: StoredSchedule, staffing: Staffing) -> ScheduleInfo:
    problems = problems_for_workers(row)
    status = _stored_status(row, is_valid=not problems.stop_workers)
    has_times = problems.none_in(*TIMING)
    reasons = [row.error if status != "invalid" else "", *problems.values()]
    problem = " ".join(dict.fromkeys(filter(None, reasons))) or None
    description = [timetable_of(row).description if has_times else "", problem]
    awaited = clock.to_ms(row.next_run_at) if row.next_run_at else None
    return ScheduleInfo(
        row.queue,
        row.name,
        description=". ".join(filter(None, description)),
        status=status,
        declared=False,
        missed=row.missed,
        next_runs=row.next_runs() if status in MEANT_TO_RUN else [],
        last_run=row.last_run_at,
        stored=True,
        problem=problem,
        lacks_worker=status in MEANT_TO_RUN and not staffing.runs(message_of(row)[0], awaited),
    )


class Staffing:
    """Tells whether any worker is there to run a schedule. It reads each database once."""

    def __init__(self) -> None:
        self._workers: dict[str, list[WorkerRecord]] = {}

    def runs(self, store: Store, next_run: int | None, declared: Schedule | None = None) -> bool:
        """Whether a live worker looks after a schedule of this queue, and keeps up with it.

        `next_run` is what workers last stored. It stays behind if all have --no-cron.
        """
        if next_run is not None and next_run < clock.after(-MOST_GRACE_MS):
            return False
        workers = self._alive(store)
        if store.queue.handlers:
            return any(store.kind in worker.kinds for worker in workers)
        # Its messages are polled, so a worker only has to offer them.
        if declared is not None:
            return any(
                declared.name in each.schedules.get(store.queue.name, ()) for each in workers
            )
        return bool(workers)

    def _alive(self, store: Store) -> list[WorkerRecord]:
        if store.using not in self._workers:
            records = app_models.WorkerRecord.objects.using(store.using)
            self._workers[store.using] = list(records.alive())
        return self._workers[store.using]


def _rows(model: type[M], queues: Sequence[registry.Declaration], everything: bool) -> Iterator[M]:
    """The rows of these queues, from whichever databases they are in."""
    aliases = {Store.of(queue).using for queue in queues}
    rows = model._default_manager.all()
    if everything:
        aliases.add(database_of(None, model))
    else:
        rows = rows.filter(queue=queues[0].name)
    for alias in aliases:
        yield from rows.using(alias)


def _installed(states: Sequence[ScheduleState]) -> dict[tuple[str, str], list[Installed]]:
    found: dict[tuple[str, str], list[Installed]] = {}
    for group in by_table(Store.of(name) for name in {state.queue for state in states}):
        names = {store.queue.name for store in group}
        here = [state for state in states if state.queue in names]
        by_id = ticks.find(group[0], here)
        found |= {(state.queue, state.name): by_id[state.pk] for state in here}
    return found


def _info(
    key: tuple[str, str],
    schedule: Schedule | None,
    state: ScheduleState | None,
    there: list[Installed],
    staffing: Staffing,
) -> ScheduleInfo:
    now, status = clock.now_ms(), _status(schedule, state)
    coming = sorted(t.due for t in there if t.due > now and not (t.is_started or t.is_held))
    description = state.description if state else ""
    if schedule is not None:
        description = schedule.problem or schedule.rule.description
        runs_as_declared = status == "pending" or (status == "active" and not coming)
        if runs_as_declared and isinstance(schedule.rule, Recurrence):
            coming = schedule.rule.coming(now)
    if state and status == "failing":
        description += f". {state.error}"
    problem = (schedule and schedule.problem) or (state and state.error) or None
    last_run = state.lastRunAt if state and state.declared else None
    store = Store.of(schedule.queue if schedule else key[0])
    awaited = state.nextRunAt if state and state.declared and status == "active" else None
    return ScheduleInfo(
        *key,
        description=description,
        status=status,
        declared=schedule is not None,
        missed=schedule.missed if schedule else None,
        next_runs=[clock.to_datetime(at) for at in coming[:LOOK_AHEAD]],
        last_run=clock.to_datetime(last_run) if last_run else None,
        problem=problem,
        lacks_worker=status in MEANT_TO_RUN and not staffing.runs(store, awaited, schedule),
    )


def _status(schedule: Schedule | None, state: ScheduleState | None) -> Status:
    if schedule is not None and schedule.problem:
        return "invalid"
    if state is not None and state.paused:
        return "paused"
    if schedule is not None and state is not None and state.error:
        return "failing"
    if schedule is None:
        return "undeclared" if state is not None and state.declared else "active"
    return "active" if state is not None and state.configHash == schedule.config_hash else "pending"


def _stored_status(row: StoredSchedule, *, is_valid: bool) -> Status:
    if not row.enabled:
        return "paused"
    if row.look_at is None:
        return "ended"
    if not is_valid:
        return "invalid"
    if row.error:
        return "failing"
    return "active" if row.next_run_at else "pending"
