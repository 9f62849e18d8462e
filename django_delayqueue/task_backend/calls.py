"""The payload of a task's message. Its format is public: other programs may write it."""

from dataclasses import asdict, dataclass, field
from datetime import datetime, timedelta
from typing import Any

from django.utils.module_loading import import_string

from ..core import repeats, strict_json
from ..exceptions import DelayQueueError, InvalidPayload
from ..retry import Backoff
from ..serializers import JSON
from .definitions import DelayQueueTask
from .framework import AnyResult, AnyTask, InvalidTask, Task, normalize_json


class TaskNotFound(DelayQueueError):
    """Recorded as the failure of a message whose path does not lead to a task."""


class TaskCancelled(DelayQueueError):
    """The error of a task that was cancelled, since the standard has no such status."""


@dataclass(slots=True)
class Call:
    path: str
    args: list[Any]
    kwargs: dict[str, Any]
    changes: dict[str, Any] = field(default_factory=dict)
    """The options that `using()` changed and that have no column of their own."""
    group: str | None = None
    """The group that it is to be offered in. It is not read back from the payload."""

    result: AnyResult | None = field(default=None, compare=False, repr=False)
    """Made when it starts, if the task or a signal's receiver will look at it."""
    has_returned: bool = field(default=False, compare=False, repr=False)

    @classmethod
    def of(cls, task: DelayQueueTask, args: Any, kwargs: Any) -> "Call":
        repeats.refuse_huge([args, kwargs], "payload")
        arguments: Any = normalize_json([args, kwargs])
        call = cls(task.module_path, *arguments)
        call.group = task._group_of(call.args, call.kwargs)
        declared = call.declared_or_none()
        # The column cannot tell whether `using()` chose the group, which `get_result` has to know.
        if call.group is not None and task.group != getattr(declared, "group", None):
            call.changes["group"] = call.group
        if task.run_after is not None:
            call.changes["run_after"] = task.run_after
        if task.key is not None:
            call.changes["key"] = task.key
        if {task.delivery, getattr(declared, "delivery", task.delivery)} != {"at-least-once"}:
            call.changes["delivery"] = task.delivery
        # What the declaration says is not stored, so a deploy changes it for waiting tasks too.
        for name in ("retry", "timeout"):
            if getattr(task, name) not in (None, getattr(declared, name, None)):
                call.changes[name] = getattr(task, name)
        if "retry" in call.changes and type(task.retry) is not Backoff:
            raise InvalidTask(
                "using(retry=...) takes a Backoff, because it is stored with the task. "
                "Declare any other policy with @task_options."
            )
        return call

    @property
    def is_at_most_once(self) -> bool:
        return self.changes.get("delivery") == "at-most-once"

    def declared(self) -> AnyTask:
        try:
            found = import_string(self.path)
        except (Exception, SystemExit) as error:
            raise TaskNotFound(f"Cannot import the task {self.path!r}: {error}") from error
        if not isinstance(found, Task):
            raise TaskNotFound(f"{self.path!r} is not a task, so it was not called.")
        return found

    def declared_or_none(self) -> AnyTask | None:
        try:
            return self.declared()
        except TaskNotFound:
            return None

    def option(self, name: str) -> Any:
        return self.changes.get(name) or getattr(self.declared_or_none(), name, None)

    def as_json(self) -> dict[str, Any]:
        changes = {name: _write(name, value) for name, value in self.changes.items()}
        return {"task": self.path, "args": self.args, "kwargs": self.kwargs, **changes}

    @classmethod
    def from_json(cls, stored: Any) -> "Call":
        if isinstance(stored, dict):
            path, args = stored.pop("task", None), stored.pop("args", [])
            kwargs = stored.pop("kwargs", {})
            if isinstance(path, str) and isinstance(args, list) and isinstance(kwargs, dict):
                # Names that a later release may add are passed over.
                changes = {name: _READERS[name](stored[name]) for name in stored.keys() & _READERS}
                return cls(path, args, kwargs, changes)
        raise InvalidPayload('Expected {"task": a path, "args": a list, "kwargs": an object}.')


class CallSerializer(JSON[Any]):
    def dumps(self, payload: Call | dict[str, Any], /) -> bytes:
        return strict_json.dumps(payload.as_json() if isinstance(payload, Call) else payload)

    def loads(self, data: bytes, /) -> Call:
        return Call.from_json(super().loads(data))


def _write(name: str, value: Any) -> Any:
    if name == "retry":
        return {part: _write(part, each) for part, each in asdict(value).items()}
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, datetime) else value


_READERS: dict[str, Any] = {
    "run_after": datetime.fromisoformat,
    "queue_name": str,
    "key": str,
    "retry": lambda parts: Backoff(**parts),
    "timeout": float,
    "delivery": str,
    "group": str,
}
