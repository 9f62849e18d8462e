"""A message, or its row in either table, as the framework's TaskResult."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

from .. import _compat, serializers
from ..core import clock, encryption
from ..exceptions import InvalidPayload
from . import frameworks, ids, replaced_calls
from .calls import Call, CallSerializer, TaskCancelled, TaskNotFound
from .definitions import DelayQueueTask, OptionsMixin, changed
from .frameworks import AnyResult, AnyTask, Framework

if TYPE_CHECKING:
    from .ids import TaskRow


UNKNOWN = "unknown"

Status = Literal["READY", "RUNNING", "SUCCESSFUL", "FAILED"]


def of_row(row: "TaskRow", backend: str, asking: Framework = frameworks.DEFAULT) -> AnyResult:
    """The result that a row holds.

    It is in the framework of its task, or in the one that is `asking` if the task's code is gone.
    """
    for stored in (getattr(row, "result", None), row.lastError):
        encryption.require_readable(stored)
    encryption.decrypt(row.payload)  # or it would pass for the call of an unknown task
    call, is_running = call_of(row), replaced_calls.is_still_running(row)
    declared = call.declared_or_none() or _missing_task(asking.package, call.path, backend, {})
    task = as_enqueued(declared, call, backend, row.queue_name, row.priority)
    failures, outcome = _failures(row), None if is_running else getattr(row, "outcome", None)
    attempted = (getattr(row, "startedAt", None) or row.lastAttemptAt) if row.attemptCount else None
    # Before version 0.3, only the time at which an attempt failed was recorded.
    first = [clock.to_datetime(each.get("started") or each["at"]) for each in failures[:1]]
    result = build(
        task,
        ids.id_of(row.pKey, row.headers),
        call,
        "RUNNING" if is_running else _status(row, outcome),
        enqueued_at=row.createdAt,
        started_at=attempted and min([attempted, *first]),
        last_attempted_at=attempted,
        finished_at=getattr(row, "finishedAt", None) if outcome else None,
        errors=[
            frameworks.of(task).TaskError(exception_class_path=path, traceback=text)
            for path, text in _errors(row, failures, outcome)
        ],
        worker_ids=_workers(row),
    )
    _compat.set_return_value(result, getattr(row, "result", None))
    return result


def build(task: AnyTask, id: str, call: Call, status: Status, **known: Any) -> AnyResult:
    """Make a TaskResult in the task's own framework. Fields that are not `known` are empty."""
    framework = frameworks.of(task)
    blank = dict.fromkeys(("enqueued_at", "started_at", "last_attempted_at", "finished_at"))
    return framework.TaskResult(
        task=task,
        id=id,
        status=framework.Status[status],
        args=call.args,
        kwargs=call.kwargs,
        backend=task.backend,
        **{**blank, "errors": [], "worker_ids": [], **known},
    )


def signals_of(result: AnyResult) -> ModuleType:
    return frameworks.of(result.task).signals


def mark_successful(result: AnyResult, value: object) -> None:
    """Change a frozen result to a success, as Django's own backends do."""
    object.__setattr__(result, "status", frameworks.of(result.task).Status.SUCCESSFUL)
    object.__setattr__(result, "finished_at", clock.now())
    _compat.set_return_value(result, value)


def as_enqueued(task: AnyTask, call: Call, backend: str, queue_name: str, priority: int) -> AnyTask:
    """The declared task, with what `using()` had changed."""
    changes = {"backend": backend, "queue_name": queue_name, "priority": priority, **call.changes}
    if all(getattr(task, name, None) == value for name, value in changes.items()):
        return task
    return changed(task, changes)


def call_of(row: "TaskRow") -> Call:
    """The call that a row holds, or a blank one if its payload cannot be read."""
    try:
        call: Call = serializers.decode(CallSerializer(), row.payload)
    except InvalidPayload:
        return Call(task=UNKNOWN, args=[], kwargs={})
    return call


def _status(row: "TaskRow", outcome: str | None) -> Status:
    if outcome is not None:
        return "SUCCESSFUL" if outcome == "succeeded" else "FAILED"
    return "RUNNING" if getattr(row, "is_running", False) else "READY"


def _failures(row: "TaskRow") -> list[Mapping[str, Any]]:
    return [entry for entry in row.trail or [] if entry["event"] == "failed"]


def _errors(
    row: "TaskRow", failures: list[Mapping[str, Any]], outcome: str | None
) -> list[tuple[str, str]]:
    """The path of each exception's class, and its traceback."""
    found = [(entry["error"], entry["traceback"]) for entry in failures]
    if found and row.lastError:  # the trail's copy is cut short
        found[-1] = (found[-1][0], row.lastError)
    if outcome in ("cancelled", "expired"):
        path = f"{TaskCancelled.__module__}.{TaskCancelled.__name__}"
        what = "replaced by a later call with its key" if replaced_calls.entry_of(row) else outcome
        found.append((path, f"{path}: The task was {what} before it finished.\n"))
    return found


def _workers(row: "TaskRow") -> list[str]:
    """The worker of each attempt. The framework counts attempts by these."""
    known = {entry.get("attempt"): entry["owner"] for entry in row.trail or [] if "owner" in entry}
    known.setdefault(row.attemptCount, row.lockOwner)
    return [known.get(attempt) or UNKNOWN for attempt in range(1, row.attemptCount + 1)]


@dataclass(frozen=True, kw_only=True)
class _MissingMixin(OptionsMixin[..., Any]):
    __slots__ = ()

    path: str

    def __post_init__(self) -> None:
        pass

    @property
    def module_path(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        options = {each.name: getattr(self, each.name) for each in fields(self)}
        return _missing_task, (frameworks.of(self).package, self.path, self.backend, options)


@dataclass(frozen=True, slots=True, kw_only=True)
class _MissingTask(_MissingMixin, DelayQueueTask[..., Any]):
    """Stands in for code that is gone, so that its result can still be read."""


def _missing_task(package: str, path: str, backend: str, options: Mapping[str, Any]) -> AnyTask:
    framework = frameworks.in_use().get(package, frameworks.DEFAULT)
    task = frameworks.version_for(framework, _MissingTask)(
        path=path, func=_missing, priority=0, backend=backend, queue_name="", run_after=None
    )
    return changed(task, options)


def _missing(*args: object, **kwargs: object) -> None:
    raise TaskNotFound("The code of this task is gone.")
