"""The schedules that the code declares or the database holds, for people to look at."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from ..core import clock, registry
from ..schedules import Schedule
from ..schedules.rules import LOOK_AHEAD, Recurrence
from ..storage.store import Store, app_model, by_table, database_of
from . import ticks
from .states import State
from .ticks import Installed

Status = Literal["active", "paused", "pending", "failing", "undeclared", "invalid"]


@dataclass(frozen=True)
class ScheduleInfo:
    queue: str
    name: str
    description: str
    status: Status
    """Pending: no worker has installed it as it is declared. Undeclared: other code declares it."""
    declared: bool
    """Whether this process's code has it, which `run_now` needs."""
    missed: str | None
    next_runs: list[datetime]
    last_run: datetime | None
    """When a tick last fell due, or it was run by hand. Not tracked for `install_tick`."""

    @property
    def paused(self) -> bool:
        return self.status == "paused"

    @property
    def next_run(self) -> datetime | None:
        return self.next_runs[0] if self.next_runs else None


def declared(queues: Iterable[registry.Declaration]) -> list[Schedule]:
    """Their schedules, with those of the same names under other serializers."""
    given = list(queues)
    names = {queue.name for queue in given}
    namesakes = [queue for queue in registry.kinds.values() if queue.name in names]
    return [each for queue in dict.fromkeys([*given, *namesakes]) for each in queue.schedules]


def schedules(queue: registry.QueueRef | None = None) -> list[ScheduleInfo]:
    """Every schedule of one queue or of all, in order of queue and name."""
    queues = list(registry.kinds.values()) if queue is None else [registry.named(queue)]
    in_code = {(each.queue.name, str(each.name)): each for each in declared(queues)}
    stored = {(state.queue, state.name): state for state in _stored(queues, queue is None)}
    listed = sorted({*in_code, *[key for key, state in stored.items() if state.configHash]})
    installed = _installed([stored[key] for key in listed if key in stored])
    return [_info(key, in_code.get(key), stored.get(key), installed.get(key, [])) for key in listed]


def _stored(queues: Sequence[registry.Declaration], everything: bool) -> list[State]:
    model = app_model("ScheduleState")
    aliases = {Store.of(queue).using for queue in queues}
    rows = model.objects.all()
    if everything:
        aliases.add(database_of(None, model))
    else:
        rows = rows.filter(queue=queues[0].name)
    # A queue that has moved to another database may have left its states behind.
    return [
        state
        for alias in aliases
        for state in rows.using(alias)
        if Store.of(state.queue).using == alias
    ]


def _installed(stored: Sequence[State]) -> dict[tuple[str, str], list[Installed]]:
    found: dict[tuple[str, str], list[Installed]] = {}
    for group in by_table(Store.of(name) for name in {state.queue for state in stored}):
        names = {store.queue.name for store in group}
        here = [state for state in stored if state.queue in names]
        by_id = ticks.find(group[0], here)
        found |= {(state.queue, state.name): by_id[state.pk] for state in here}
    return found


def _info(
    key: tuple[str, str], schedule: Schedule | None, state: State | None, there: list[Installed]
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
    last_run = state.lastRunAt if state and state.declared else None
    return ScheduleInfo(
        *key,
        description=description,
        status=status,
        declared=schedule is not None,
        missed=schedule.missed if schedule else None,
        next_runs=[clock.to_datetime(at) for at in coming[:LOOK_AHEAD]],
        last_run=clock.to_datetime(last_run) if last_run else None,
    )


def _status(schedule: Schedule | None, state: State | None) -> Status:
    if schedule is not None and schedule.problem:
        return "invalid"
    if state is not None and state.paused:
        return "paused"
    if schedule is not None and state is not None and state.error:
        return "failing"
    if schedule is None:
        return "undeclared" if state is not None and state.declared else "active"
    return "active" if state is not None and state.configHash == schedule.config_hash else "pending"
