"""The payload of a task's message. Its format is public: other programs may write it."""

from dataclasses import asdict
from datetime import datetime, timedelta
from operator import itemgetter, setitem
from typing import Any

from django.utils.module_loading import import_string

from ..core import repeats, strict_json
from ..exceptions import DelayQueueError, InvalidPayload
from ..retry import Backoff
from ..serializers import JSON
from .definitions import AnyOfOurs, invalid
from .frameworks import AnyResult, AnyTask, is_task, normalize_json


class TaskNotFound(DelayQueueError):
    """Recorded as the failure of a message whose path does not lead to a task."""


class TaskCancelled(DelayQueueError):
    """The error of a task that was cancelled, since the standard has no such status."""


def _item(name: str) -> Any:
    """An attribute that stands for an item of the dict."""
    return property(itemgetter(name), lambda call, value: setitem(call, name, value))


class Call(dict[str, Any]):
    """The dict that is stored, with attributes to read it by."""

    path: str = _item("task")
    args: list[Any] = _item("args")
    kwargs: dict[str, Any] = _item("kwargs")

    group: str | None = None
    """The group that it is to be offered in. It is not read back from the payload."""
    result: AnyResult | None = None
    """Made when it starts, if the task or a signal's receiver will look at it."""
    has_returned = False

    @classmethod
    def of(cls, task: AnyOfOurs, args: Any, kwargs: Any) -> "Call":
        repeats.refuse_huge([args, kwargs], "payload")
        call = cls(task=task.module_path, args=normalize_json(args), kwargs=normalize_json(kwargs))
        call.group = task._group_of(call.args, call.kwargs)
        declared = call.declared_or_none()
        # The column cannot tell whether `using()` chose the group, which `get_result` has to know.
        if call.group is not None and task.group != getattr(declared, "group", None):
            call["group"] = call.group
        if task.run_after is not None:
            call["run_after"] = task.run_after.isoformat()
        if task.key is not None:
            call["key"] = task.key
        if {task.delivery, getattr(declared, "delivery", task.delivery)} != {"at-least-once"}:
            call["delivery"] = task.delivery
        # What the declaration says is not stored, so a deploy changes it for waiting tasks too.
        if task.retry not in (None, getattr(declared, "retry", None)):
            if type(task.retry) is not Backoff:
                raise invalid(
                    task,
                    "using(retry=...) takes a Backoff, because it is stored with the task. "
                    "Declare any other policy with @task_options.",
                )
            call["retry"] = {name: _plain(value) for name, value in asdict(task.retry).items()}
        if task.timeout not in (None, getattr(declared, "timeout", None)):
            call["timeout"] = _plain(task.timeout)
        return call

    @classmethod
    def from_json(cls, stored: Any) -> "Call":
        call = cls(stored if isinstance(stored, dict) else {})
        args, kwargs = call.setdefault("args", []), call.setdefault("kwargs", {})
        if not (type(call.get("task")) is str and type(args) is list and type(kwargs) is dict):
            raise InvalidPayload('Expected {"task": a path, "args": a list, "kwargs": an object}.')
        call.changes  # noqa: B018, which raises for an option that cannot be read
        return call

    def as_json(self) -> dict[str, Any]:
        return dict(self)

    @property
    def changes(self) -> dict[str, Any]:
        """The options that `using()` changed. Names that a later release may add are left out."""
        return {name: _READERS[name](value) for name, value in self.items() if name in _READERS}

    @property
    def is_at_most_once(self) -> bool:
        return self.get("delivery") == "at-most-once"

    def declared(self) -> AnyTask:
        try:
            found: AnyTask = import_string(self.path)
        except (Exception, SystemExit) as error:
            raise TaskNotFound(f"Cannot import the task {self.path!r}: {error}") from error
        if not is_task(found):
            raise TaskNotFound(f"{self.path!r} is not a task, so it was not called.")
        return found

    def declared_or_none(self) -> AnyTask | None:
        try:
            return self.declared()
        except TaskNotFound:
            return None

    def option(self, name: str) -> Any:
        if name in self:
            return _READERS[name](self[name])
        return getattr(self.declared_or_none(), name, None)


class CallSerializer(JSON[Any]):
    def dumps(self, payload: dict[str, Any], /) -> bytes:
        # A plain dict is quicker to check than a subclass.
        return strict_json.dumps(payload.as_json() if isinstance(payload, Call) else payload)

    def loads(self, data: bytes, /) -> Call:
        return Call.from_json(super().loads(data))


def _plain(value: Any) -> Any:
    return value.total_seconds() if isinstance(value, timedelta) else value


_READERS: dict[str, Any] = {
    "run_after": datetime.fromisoformat,
    "queue_name": str,
    "key": str,
    "retry": lambda parts: Backoff(**parts),
    "timeout": float,
    "delivery": str,
    "group": str,
}
