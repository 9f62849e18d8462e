"""The tasks that stored schedules can run. This module is `cron.timetables.TaskSource`.

Each function raises InvalidArgument, for a form to show.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..core.registry import Declaration
from ..cron.options import ScheduleOptions
from ..exceptions import InvalidArgument, InvalidPayload
from . import frameworks, queues
from .backend import DEFAULT_QUEUE, DelayQueueBackend, schedule_options
from .calls import Call, TaskNotFound
from .definitions import AnyOfOurs, with_options


def registered() -> list[str]:
    """The paths of the tasks that can be scheduled. The framework keeps no list of its tasks."""
    classes = tuple(framework.Task for framework in frameworks.in_use().values())
    paths = {
        value.module_path
        for module in list(sys.modules.values())
        for value in list(getattr(module, "__dict__", {}).values())
        if issubclass(type(value), classes)  # `isinstance` would wake up lazy objects
    }
    return sorted(path for path in paths if _is_registered(path))


def require_registered(path: str) -> None:
    """Refuse a path that is not a loaded task's. It imports nothing, so it is safe for a form."""
    if _loaded(path) is None:
        raise InvalidArgument(f"{path!r} is not a registered task.")
    task_at(path)


def is_schedulable(path: str) -> bool:
    return bool(getattr(_loaded(path), "schedulable", False))


def task_at(path: str) -> AnyOfOurs:
    """Import a task, and check that a schedule can run it."""
    try:
        task = with_options(Call.from_json({"task": path}).declared())
    except TaskNotFound as error:
        raise InvalidArgument(str(error)) from error
    if not isinstance(task.get_backend(), DelayQueueBackend):
        raise InvalidArgument(f"The task {path!r} is not on a DelayQueueBackend.")
    if task.run_after is not None or task.key is not None:
        raise InvalidArgument(f"The task {path!r} has a key or a time, which a schedule sets.")
    return task


def queue_of(path: str, queue_name: str) -> Declaration:
    """The queue of this name, or if it is empty the task's own."""
    task = task_at(path)
    for name in [queue_name] if queue_name else [task.queue_name, DEFAULT_QUEUE]:
        if queue := queues.of_task(task, name):
            return queue
    raise InvalidArgument(f"{name!r} is not a queue of the task's backend.")


def call_of(
    path: str, queue_name: str, arguments: object
) -> tuple[Declaration, Call, ScheduleOptions]:
    """The queue, the payload and the task's own options, given a stored schedule's payload."""
    task, queue = task_at(path), queue_of(path, queue_name)
    args, kwargs = _checked(task, {} if arguments is None else arguments)
    backend: Any = task.get_backend()
    with _refusing(frameworks.of(task).InvalidTask):
        moved = task if task.queue_name == queue.name else task.using(queue_name=queue.name)
        _, _, call = backend.prepare(moved, args, kwargs)
    return queue, call, schedule_options(task, call)


def _checked(task: AnyOfOurs, arguments: Any) -> tuple[list[Any], dict[str, Any]]:
    is_dict = isinstance(arguments, dict) and arguments.keys() <= {"args", "kwargs"}
    args, kwargs = (arguments.get("args", []), arguments.get("kwargs", {})) if is_dict else (0, 0)
    if not (isinstance(args, list | tuple) and isinstance(kwargs, dict)):
        raise InvalidPayload('Give a task\'s arguments as {"args": [...], "kwargs": {...}}.')
    context = [None] if task.takes_context else []
    with _refusing(TypeError):
        inspect.signature(task.func, follow_wrapped=False).bind(*context, *args, **kwargs)
    return list(args), kwargs


@contextmanager
def _refusing(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise InvalidPayload(f"The task cannot be called like that: {error}") from error


def _loaded(path: str) -> object | None:
    module, _, name = path.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return found if frameworks.is_task(found) else None


def _is_registered(path: str) -> bool:
    try:
        require_registered(path)
    except InvalidArgument:
        return False
    return True
