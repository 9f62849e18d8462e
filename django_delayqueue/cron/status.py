"""The schedules that the code declares or the database holds, for people to look at."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from django.db.models import Model, QuerySet

from ..core import clock, registry
from ..core.utils import grouped
from ..db import app_models
from ..db.store import Store, by_table, database_of
from . import ticks
from .checking import TIMING, problems_for_workers
from .declaring import Schedule, declared_on
from .downtime import MOST_GRACE_MS
from .rules import LOOK_AHEAD, Recurrence
from .runs import last_runs
from .ticks import Installed
from .timetables import series_of, timetable_of

if TYPE_CHECKING:
    from ..models import ScheduleState, StoredSchedule, WorkerRecord
    from ..models.schedules import CountsSkips, ScheduleRun


M = TypeVar("M", bound=Model)

Status = Literal["active", "paused", "pending", "failing", "undeclared", "invalid", "ended"]
Key = tuple[str, str]
"""A schedule's queue and name."""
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
    """The start of the last attempt that has ended."""
    last_outcome: str | None
    """How that ended: "succeeded" or "failed"."""
    last_tick: datetime | None
    """When a tick last fell due, or it was run by hand. Not tracked for `install_tick`."""
    skipped: int
    """How many ticks were skipped because an earlier one was unfinished."""
    last_skipped: datetime | None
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
    states = chain.from_iterable(_rows(app_models.ScheduleState, queues, queue is None))
    found = _declared_infos(_by_key(declared), states)
    for rows in _rows(app_models.StoredSchedule, queues, queue is None) if stored else ():
        found += stored_infos(list(rows))
    return sorted(found, key=lambda info: (info.queue, info.name))


def page(after: Key, most: int) -> tuple[list[ScheduleInfo], Key | None]:
    """The next schedules that are not stored, and where to go on. It reads only so many rows."""
    queues, (queue, name) = list(registry.kinds.values()), after
    in_code = _by_key(each for declaration in queues for each in declaration.schedules)
    states: list[ScheduleState] = []
    for rows in _rows(app_models.ScheduleState, queues, True):
        # Ids first, from the index, or MySQL might sort the whole table.
        ids = rows.order_by("queue", "name").values_list("pk", flat=True)
        later = [
            *ids.filter(queue=queue, name__gt=name)[: most + 1],
            *ids.filter(queue__gt=queue)[: most + 1],
        ]
        states += rows.filter(pk__in=later)
    keys = sorted({*[key for key in in_code if key > after], *map(_key, states)})
    shown = set(keys[:most])
    in_code = {key: each for key, each in in_code.items() if key in shown}
    found = _declared_infos(in_code, [state for state in states if _key(state) in shown])
    return found, max(shown) if len(keys) > most else None


def stored_infos(rows: Sequence[StoredSchedule]) -> list[ScheduleInfo]:
    """How each of these rows of one database stands."""
    keys, staffing = list(map(_key, rows)), Staffing()
    runs = last_runs(str(rows[0]._state.db), keys) if rows else {}
    return [_stored_info(row, runs.get(_key(row)), staffing) for row in rows]


def _key(row: ScheduleState | StoredSchedule) -> Key:
    return row.queue, row.name


def _by_key(declared: Iterable[Schedule]) -> dict[Key, Schedule]:
    return {(each.queue.name, str(each.name)): each for each in declared}


def _declared_infos(
    in_code: dict[Key, Schedule], found: Iterable[ScheduleState]
) -> list[ScheduleInfo]:
    # A queue that has moved to another database may have left its states behind.
    states = {_key(s): s for s in found if Store.of(s.queue).using == s._state.db}
    listed = sorted({*in_code, *[key for key, state in states.items() if state.configHash]})
    coming = _coming([states[key] for key in listed if key in states])
    runs: dict[Key, ScheduleRun] = {}
    staffing = Staffing()
    for using, keys in grouped(listed, lambda key: Store.of(key[0]).using).items():
        runs |= last_runs(using, keys)
    return [
        _info(key, in_code.get(key), states.get(key), coming.get(key, []), runs.get(key), staffing)
        for key in listed
    ]


def _stored_info(row: StoredSchedule, run: ScheduleRun | None, staffing: Staffing) -> ScheduleInfo:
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
        last_tick=row.last_run_at,
        **_history(run, row),
        stored=True,
        problem=problem,
        lacks_worker=status in MEANT_TO_RUN and not staffing.runs(series_of(row)[0].store, awaited),
    )


def _history(run: ScheduleRun | None, counter: CountsSkips | None) -> dict[str, Any]:
    """The fields of a `ScheduleInfo` that say what became of its ticks."""
    return {
        "last_run": run and run.startedAt,
        "last_outcome": run and run.outcome,
        "skipped": counter.skipped if counter else 0,
        "last_skipped": counter and counter.last_skipped_at,
    }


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


def _rows(
    model: type[M], queues: Sequence[registry.Declaration], everything: bool
) -> Iterator[QuerySet[M]]:
    """The rows of these queues, in each of the databases that they are in."""
    aliases = {Store.of(queue).using for queue in queues}
    rows = model._default_manager.all()
    if everything:
        aliases.add(database_of(None, model))
    else:
        rows = rows.filter(queue=queues[0].name)
    return map(rows.using, aliases)


def _coming(states: Sequence[ScheduleState]) -> dict[Key, list[Installed]]:
    found: dict[Key, list[Installed]] = {}
    for group in by_table(Store.of(name) for name in {state.queue for state in states}):
        names = {store.queue.name for store in group}
        here = [state for state in states if state.queue in names]
        by_id = ticks.find(group[0], here, backlog=False)
        found |= {_key(state): by_id[state.pk] for state in here}
    return found


def _info(
    key: Key,
    schedule: Schedule | None,
    state: ScheduleState | None,
    there: list[Installed],
    run: ScheduleRun | None,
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
    last_tick = state.lastRunAt if state and state.declared else None
    store = Store.of(schedule.queue if schedule else key[0])
    awaited = state.nextRunAt if state and state.declared and status == "active" else None
    return ScheduleInfo(
        *key,
        description=description,
        status=status,
        declared=schedule is not None,
        missed=schedule.options.missed if schedule else None,
        next_runs=[clock.to_datetime(at) for at in coming[:LOOK_AHEAD]],
        last_tick=clock.to_datetime(last_tick) if last_tick else None,
        **_history(run, state),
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
