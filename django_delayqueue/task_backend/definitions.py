"""A task with the options that the standard lacks."""

import inspect
from abc import ABC
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    SupportsIndex,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    get_args,
)

from asgiref.sync import iscoroutinefunction
from django.utils.module_loading import import_string

from ..core import clock, validation
from ..core.clock import Duration
from ..core.spec import Delivery
from ..exceptions import InvalidArgument
from ..retry import RetryPolicy
from . import frameworks
from .frameworks import AnyTask, Task

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

# To a checker the mixin is a Task, whose attributes it uses. At run time it must not be one.
if TYPE_CHECKING:
    _MixinBase = Task

    class _TaskBase: ...
else:
    _MixinBase, _TaskBase = Generic, Task

TaskGroup = str | Callable[..., str | None]
"""A group's name, or a function of the task's arguments that gives one."""
Keep = Duration | Literal["queue"] | None
"""How long a result is kept. None is for ever, as for a queue."""


class TaskLike(Protocol[P, R_co]):
    """A task of either framework."""

    @property
    def module_path(self) -> str: ...

    def call(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class TaskOptions(TypedDict, total=False):
    """The keywords of `@task_options` and `using()`. `OptionsMixin` says what they mean."""

    key: str | None
    retry: RetryPolicy | None
    timeout: Duration | None
    expires: Duration | None
    keep: Keep
    delivery: Delivery | None
    group: TaskGroup | None
    schedulable: bool | None


@dataclass(frozen=True, kw_only=True)
class OptionsMixin(_MixinBase[P, R]):
    """Adds our options to the Task class of either framework."""

    __slots__ = ()

    key: str | None = None
    """Of this task's calls with this key, one runs at a time, and only the newest waits."""
    retry: RetryPolicy | None = None
    timeout: Duration | None = None
    expires: Duration | None = None
    """Counted from when a call is first due."""
    keep: Keep = "queue"
    delivery: Delivery = "at-least-once"
    group: TaskGroup | None = None
    schedulable: bool = False
    """Whether people other than superusers may choose it for a stored schedule in the admin."""

    def __post_init__(self) -> None:
        try:
            self._check_options()
        except InvalidArgument as error:
            raise invalid(self, f"{self.module_path}: {error}") from None
        self.get_backend().validate_task(self)

    def using(
        self,
        *,
        priority: int | None = None,
        queue_name: str | None = None,
        run_after: datetime | None = None,
        backend: str | None = None,
        **options: Unpack[TaskOptions],
    ) -> Self:
        standard = {"priority": priority, "queue_name": queue_name, "run_after": run_after}
        changes: dict[str, Any] = {**standard, "backend": backend, **options}
        given = {name: new for name, new in changes.items() if new is not None or name == "keep"}
        return replace(self, **given)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickle it as its path and what `using()` changed, so declared options may be lambdas."""
        try:
            declared = import_string(self.module_path)
        except ImportError:
            declared = None
        if getattr(declared, "func", None) is not self.func:
            return super().__reduce_ex__(protocol)
        options = {each.name: getattr(self, each.name) for each in fields(self)}
        changes = {
            name: value for name, value in options.items() if value != getattr(declared, name, None)
        }
        return _unpickled, (self.module_path, changes)

    def _group_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        if not callable(self.group):
            return self.group
        try:
            group = self.group(*args, **kwargs)
        except Exception as error:
            raise invalid(
                self,
                f"{self.module_path}: Its group function, which is called with the task's "
                f"arguments, raised {error!r}.",
            ) from error
        try:
            return None if group is None else validation.group(group)
        except InvalidArgument as error:
            raise invalid(
                self, f"{self.module_path}: Its group function returned {group!r:.60}. {error}"
            ) from None

    def _check_options(self) -> None:
        if iscoroutinefunction(self.group):
            raise InvalidArgument("Its group function is async, and has to be a plain one.")
        if self.group is not None and not callable(self.group):
            validation.group(self.group)
        if self.key is not None:
            validation.key(self.key)
        if not isinstance(self.schedulable, bool):
            raise InvalidArgument(f"schedulable takes True or False, not {self.schedulable!r}.")
        validation.optional_duration_ms(self.timeout, "timeout")
        validation.optional_duration_ms(self.expires, "expires")
        keep_ms(self.keep)
        if self.retry is not None and (inspect.isclass(self.retry) or not callable(self.retry)):
            raise InvalidArgument(f"retry takes a policy, like Backoff(), not {self.retry!r}.")
        if self.delivery not in (deliveries := get_args(Delivery)):
            raise InvalidArgument(f"delivery must be one of {deliveries}: {self.delivery!r}.")
        if self.delivery == "at-most-once" and self.retry is not None:
            raise InvalidArgument("An at-most-once task cannot be retried.")
        if self.delivery == "exactly-once" and iscoroutinefunction(self.func):
            raise InvalidArgument("Django has no async transactions, so it cannot be exactly-once.")


@dataclass(frozen=True, slots=True, kw_only=True)
class DelayQueueTask(OptionsMixin[P, R], _TaskBase, ABC):
    """A task with our options. `@task` makes one under our backend, `@task_options` under any."""


AnyOfOurs = DelayQueueTask[..., Any]


def keep_ms(keep: Keep) -> int | None:
    """Check a task's `keep`, and return it in milliseconds, or None if it is left to the queue."""
    if keep == "queue":
        return None
    return clock.LATEST if keep is None else validation.duration_ms(keep, "keep")


def with_options(task: TaskLike[P, R]) -> DelayQueueTask[P, R]:
    """The task as a `DelayQueueTask`. One declared for another backend has the default options."""
    if isinstance(task, OptionsMixin):
        return cast("DelayQueueTask[P, R]", task)
    framework = frameworks.of(task)
    standard = {field.name: getattr(task, field.name) for field in fields(framework.Task)}
    ours: type[DelayQueueTask[P, R]] = frameworks.version_for(framework, DelayQueueTask)
    return ours(**standard)


def changed(task: AnyTask, changes: Mapping[str, Any]) -> AnyTask:
    """Copy a task without validating it, so what was accepted stays readable under any settings."""
    ours = frameworks.version_for(frameworks.of(task), DelayQueueTask)
    copy: AnyTask = object.__new__(type(task) if isinstance(task, OptionsMixin) else ours)
    for field in fields(copy):
        value = changes.get(field.name, getattr(task, field.name, field.default))
        object.__setattr__(copy, field.name, value)
    return copy


def _unpickled(path: str, changes: Mapping[str, Any]) -> AnyTask:
    return changed(import_string(path), changes)


def invalid(task: object, reason: str) -> Exception:
    """The InvalidTask of the task's own framework."""
    return frameworks.of(task).InvalidTask(reason)


def task_options(
    **options: Unpack[TaskOptions],
) -> Callable[[TaskLike[P, R]], DelayQueueTask[P, R]]:
    """Give a task our options. It goes above `@task`, and Django's own backends ignore them."""

    def declare(task: TaskLike[P, R]) -> DelayQueueTask[P, R]:
        if not frameworks.is_task(task):
            raise invalid(task, f"@task_options goes above @task, and {task!r} is not a task.")
        return with_options(task).using(**options)

    return declare
