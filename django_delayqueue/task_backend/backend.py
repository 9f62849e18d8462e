"""The backend that TASKS names, and the calls that go with it."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Any, ParamSpec, Unpack, cast

from django.apps import apps

from ..core.clock import Duration
from ..core.utils import async_twin
from ..cron.options import RunOptions, ScheduleOptions
from ..db import app_models
from ..db.store import Store
from ..exceptions import ConfigurationError, InvalidArgument
from ..lifecycle import bulk
from ..offers import Child, Progress
from ..queues import Queue
from ..steps import events
from . import enqueuing, frameworks, ids, queues, results
from .calls import Call
from .definitions import AnyOfOurs, DelayQueueTask, TaskGroup, TaskLike, invalid, with_options
from .frameworks import AnyResult, AnyTask, BaseTaskBackend
from .handling import TaskHandler

if TYPE_CHECKING:
    from .ids import TaskRow


P = ParamSpec("P")

DEFAULT_QUEUE = "default"


class DelayQueueBackend(BaseTaskBackend):
    """Keeps tasks as messages in the project's database.

    The framework makes a backend for each thread, so the queues are kept in the registry.
    """

    task_class = DelayQueueTask

    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self._framework = framework = frameworks.calling()
        if framework is not frameworks.DEFAULT:
            framework.BaseTaskBackend.register(DelayQueueBackend)
            if self.task_class is DelayQueueTask:  # a subclass may have its own
                self.task_class = frameworks.version_for(framework, DelayQueueTask)

    def declare_delay_queues(self, *names: str) -> None:
        """Make these queues, or those in the settings, known to the worker."""
        own = self.options.get("queues", {})
        if not isinstance(own, dict) or not all(isinstance(each, dict) for each in own.values()):
            raise ConfigurationError(f"TASKS[{self.alias!r}] needs a dict of dicts as `queues`.")
        if self.queues and (unknown := set(own) - self.queues):
            raise ConfigurationError(
                f"TASKS[{self.alias!r}] has options for {min(unknown)!r}, which is not in QUEUES."
            )
        listed = sorted(self.queues or {DEFAULT_QUEUE, *own})
        queues.declare(TaskHandler(type(self), self.alias), names or listed, self.options)

    def validate_task(self, task: AnyTask) -> None:
        try:
            super().validate_task(task)
        except frameworks.DEFAULT.InvalidTask as error:
            raise invalid(task, str(error)) from None
        # With QUEUES = [] any name will do, but a worker can serve only those seen at start-up.
        if not apps.ready:
            known = {queue.name for queue in queues.of_backend(self.alias)}
            if task.queue_name not in known:
                self.declare_delay_queues(task.queue_name)

    def enqueue(self, task: AnyTask, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.enqueue_all([(task, args, kwargs)])[0]

    def enqueue_all(
        self, calls: Iterable[tuple[TaskLike[..., Any], Sequence[Any], Mapping[str, Any]]]
    ) -> list[AnyResult]:
        """Enqueue each `(task, args, kwargs)`, all or none, and return the results in order."""
        entries = [enqueuing.Entry(*self.prepare(*call)) for call in calls]
        return enqueuing.enqueue(type(self), entries)

    def prepare(
        self, task: TaskLike[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[AnyOfOurs, Queue[Any], Call]:
        """Check a call, and return its task, its queue and its payload."""
        if isinstance(args, str) or not isinstance(args, Sequence):
            raise TypeError(f"args must be a list or a tuple, not {type(args).__name__}.")
        if not isinstance(kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}.")
        ours = with_options(task)
        if ours.backend != self.alias:
            ours = ours.using(backend=self.alias)
        self.validate_task(ours)
        queue = queues.of_task(ours, ours.queue_name) or queues.of_task(ours, DEFAULT_QUEUE)
        # An app's __init__.py or apps.py may declare a schedule before the apps are known.
        if queue is None or (apps.apps_ready and not apps.is_installed("django_delayqueue")):
            raise ConfigurationError("DelayQueueBackend needs django_delayqueue in INSTALLED_APPS.")
        call = Call.of(ours, args, kwargs)
        if queue.name != ours.queue_name:
            call["queue_name"] = ours.queue_name
        return ours, queue, call

    def get_result(self, result_id: str) -> AnyResult:
        result = results.of_row(self._row(result_id), self.alias, self._framework)
        object.__setattr__(result, "id", result_id)  # a scheduled run answers to its key as well
        return result

    def get_progress(self, result_id: str) -> Progress | None:
        """What the task last reported through `context.message.progress()`."""
        stored = self._row(result_id).progress
        return None if stored is None else Progress(stored["done"], stored["total"])

    def cancel(self, result_id: str) -> bool:
        """Cancel a task and its descendants, running or not. False if it had finished."""
        which = self._matching(result_id)
        live = self._live(which)
        return any(bulk.cancel(store.with_key(key).filter(which.where)) for store, key in live)

    def send_event(self, result_id: str, event: str, payload: Any = None) -> bool:
        """Send an event for `context.message.receive_event`. False if the task has finished."""
        live = self._live(self._matching(result_id))
        return any(events.send(*each, event, payload) for each in live)

    def child(self, task: TaskLike[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Child:
        """A call for a handler's `gather` to enqueue."""
        return enqueuing.Entry(*self.prepare(task, args, kwargs)).as_child(type(self))

    acancel = async_twin(cancel)
    asend_event = async_twin(send_event)
    aenqueue_all = async_twin(enqueue_all)
    aget_progress = async_twin(get_progress)

    def _stores(self) -> list[Store]:
        return [Store.of(queue) for queue in queues.of_backend(self.alias)]

    def _matching(self, result_id: str) -> ids.Match:
        return ids.matching(self._stores(), result_id)

    def _live(self, which: ids.Match) -> list[tuple[Store, str]]:
        """The store and the key of this task's message, unless it has finished."""
        stores = self._stores()
        kinds = ids.rows_in(app_models.DelayedMessage, stores, which).values_list("pKind", "pKey")
        found = dict(stores[0].run(lambda: list(kinds.all())))
        return [(store, found[store.kind]) for store in stores if store.kind in found]

    def _row(self, result_id: str) -> "TaskRow":
        row = ids.find(self._stores(), self._matching(result_id))
        if row is None:
            raise self._framework.TaskResultDoesNotExist(result_id)
        return row


def get_backend(alias: str = "default") -> DelayQueueBackend:
    """`task_backends[alias]`, for a type checker, which knows only the standard's methods."""
    backend = frameworks.DEFAULT.task_backends[alias]
    if not isinstance(backend, DelayQueueBackend):
        raise ConfigurationError(f"TASKS[{alias!r}] is not a DelayQueueBackend.")
    return backend


def child(task: TaskLike[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Child:
    """A call of the task, on its own backend, for a handler's `gather` to enqueue."""
    if not frameworks.is_task(task):
        raise InvalidArgument(f"child() takes a task and its arguments, not {type(task).__name__}.")
    if not isinstance(backend := cast(AnyTask, task).get_backend(), DelayQueueBackend):
        raise ConfigurationError(f"{task.module_path} is not on a DelayQueueBackend.")
    return backend.child(task, *args, **kwargs)


def schedule(
    task: TaskLike[..., Any],
    *,
    cron: str | None = None,
    every: Duration | None = None,
    tz: str | tzinfo | None = None,
    starts_at: datetime | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    group: TaskGroup | None = None,
    **given: Unpack[RunOptions],
) -> None:
    """Run a task on a schedule. Declare this in an app's tasks.py.

    It is a schedule of the task's queue, with the call as payload. Under another backend, as in
    tests, it does nothing.
    """
    if not frameworks.is_task(task):
        raise invalid(task, f"schedule() takes a task, not {task!r}.")
    if (cron is None) == (every is None) or (cron is None and tz is not None):
        raise InvalidArgument("Give either cron, with or without tz, or every.")
    if cron is not None and starts_at is not None:
        raise InvalidArgument("starts_at goes with every, not with cron.")
    if unknown := given.keys() - RunOptions.__annotations__:
        raise TypeError(f"schedule() got an unexpected keyword argument {unknown.pop()!r}")
    ours = with_options(task)
    if ours.run_after is not None or ours.key is not None:
        raise invalid(task, "A schedule sets the time and the key: leave out run_after and key.")
    backend = ours.get_backend()
    if not isinstance(backend, DelayQueueBackend):
        return
    _, queue, call = backend.prepare(ours.using(group=group), args, kwargs or {})
    name = task.module_path if name is None else name
    options: dict[str, Any] = {**schedule_options(ours, call), **given}
    if cron is not None:
        queue.cron(name, cron, tz=tz, payload=call, **options)
    elif every is not None:
        queue.every(name, every, starts_at=starts_at, payload=call, **options)


def schedule_options(task: AnyOfOurs, call: Call) -> ScheduleOptions:
    """The options that a schedule takes from its task."""
    return ScheduleOptions(priority=int(task.priority), group=call.group, expires=task.expires)
