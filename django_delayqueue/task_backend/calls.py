"""The payload of a task's message. Its format is public: other programs may write it."""

import inspect
import json
from collections.abc import Callable
from contextvars import Context
from dataclasses import asdict
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, cast

from django.utils.module_loading import import_string

from ..core import strict_json
from ..exceptions import DelayQueueError, InvalidPayload
from ..retry import Backoff
from ..serializers import JSON
from .definitions import AnyOfOurs, Keep, invalid, keep_ms
from .frameworks import AnyResult, AnyTask, is_task, normalize_json


class TaskNotFound(DelayQueueError):
    """The error of a call whose path led no worker to a task, for a whole day."""


class TaskCancelled(DelayQueueError):
    """The error of a task that was cancelled or replaced, since the standard has no such status."""


class Call(dict[str, Any]):
    """The dict that is stored, with attributes to read it by."""

    group: str | None = None
    """The group that it is to be offered in. It is not read back from the payload."""
    result: AnyResult | None = None
    """Made when it starts, if the task or a signal's receiver will look at it."""
    context: Context | None = None
    """The context variables of its run, in which `task_finished` is sent."""
    may_retry = True
    """False once another attempt could only fail in the same way, or repeat work that is done."""

    @classmethod
    def of(cls, task: AnyOfOurs, args: object, kwargs: object) -> "Call":
        """The payload for a call of a task, with the options that differ from its declaration."""
        strict_json.refuse_huge([args, kwargs], "payload")
        call = cls(task=task.module_path, args=normalize_json(args), kwargs=normalize_json(kwargs))
        call.group = task._group_of(call.args, call.kwargs)
        declared = call.declared_or_none()
        if _misfit(task, call) is not None:
            call["is_invalid"] = True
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
        for name in ("timeout", "expires"):
            if getattr(task, name) not in (None, getattr(declared, name, None)):
                call[name] = _plain(getattr(task, name))
        if task.keep != getattr(declared, "keep", "queue"):
            call["keep"] = _plain(task.keep)
        return call

    @classmethod
    def from_json(cls, stored: object) -> "Call":
        """Check a stored payload, and return it as a call."""
        call = cls(stored if isinstance(stored, dict) else {})
        args, kwargs = call.setdefault("args", []), call.setdefault("kwargs", {})
        if not (type(call.get("task")) is str and type(args) is list and type(kwargs) is dict):
            raise InvalidPayload('Expected {"task": a path, "args": a list, "kwargs": an object}.')
        call.changes  # noqa: B018, which raises for an option that cannot be read
        return call

    @property
    def path(self) -> str:
        return cast(str, self["task"])

    @property
    def args(self) -> list[Any]:
        return cast(list[Any], self["args"])

    @property
    def kwargs(self) -> dict[str, Any]:
        return cast(dict[str, Any], self["kwargs"])

    @property
    def changes(self) -> dict[str, Any]:
        """The options that `using()` changed. Names that a later release may add are left out."""
        return {name: _READERS[name](value) for name, value in self.items() if name in _READERS}

    @property
    def is_at_most_once(self) -> bool:
        return self.get("delivery") == "at-most-once"

    @property
    def keep_ms(self) -> int | None:
        """How long its result is kept, unless that is left to its queue."""
        return keep_ms(self.option("keep", "queue"))

    def declared(self) -> AnyTask:
        """Import the task that it names."""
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

    def obstacle(self) -> Exception | None:
        """Why this process cannot make the call, if one with other code might."""
        try:
            task = self.declared()
        except TaskNotFound as error:
            found: Exception | None = error
        else:
            # Arguments that did not fit the caller's own code are a bug, which no deploy explains.
            found = None if "is_invalid" in self else _misfit(task, self)
        self.may_retry = found is None
        return found

    def has_arguments_of(self, other: "Call") -> bool:
        """Whether both have the same arguments as JSON, in which 1, 1.0 and true differ."""
        ours, theirs = (json.dumps([c.args, c.kwargs], sort_keys=True) for c in (self, other))
        return ours == theirs

    def option(self, name: str, default: object = None) -> Any:
        """An option as `using()` gave it, or else as the task declares it."""
        if name in self:
            return _READERS[name](self[name])
        return getattr(self.declared_or_none(), name, default)


class CallSerializer(JSON[Any]):
    """JSON that is read back as a `Call`."""

    def dumps(self, payload: dict[str, Any], /) -> bytes:
        # A plain dict is quicker to check than a subclass.
        return strict_json.dumps(dict(payload) if isinstance(payload, Call) else payload)

    def loads(self, data: bytes, /) -> Call:
        return Call.from_json(super().loads(data))


def _misfit(task: AnyTask, call: Call) -> TypeError | None:
    reason = _why_unbound(task.func, task.takes_context + len(call.args), tuple(call.kwargs))
    return None if reason is None else TypeError(f"{call.path}() cannot take the call: {reason}")


@lru_cache(maxsize=4096)
def _why_unbound(function: Callable[..., Any], count: int, names: tuple[str, ...]) -> str | None:
    """Why the function would refuse this many arguments with these keywords, if it would."""
    args, kwargs = [None] * count, dict.fromkeys(names)
    try:
        inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        # Behind a decorator an argument may seem to be missing, because the decorator adds it.
        inspect.signature(function).bind_partial(*args, **kwargs)
    except TypeError as error:
        return str(error)
    except ValueError:  # what the decorator wraps has no signature
        pass
    return None


def _plain(value: object) -> object:
    return value.total_seconds() if isinstance(value, timedelta) else value


def _checked_keep(keep: Keep) -> Keep:
    keep_ms(keep)
    return keep


_READERS: dict[str, Callable[[Any], object]] = {
    "run_after": datetime.fromisoformat,
    "queue_name": str,
    "key": str,
    "retry": lambda parts: Backoff(**parts),
    "timeout": float,
    "expires": float,
    "keep": _checked_keep,
    "delivery": str,
    "group": str,
}
