"""The queues behind a backend. Each name has a kind for each way that a task can be run."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from operator import attrgetter
from typing import Any

from asgiref.sync import iscoroutinefunction

from .. import serializers
from ..core import registry, spec, validation
from ..core.clock import Duration
from ..core.kinds import ASYNC, EXACTLY_ONCE, PLAIN, WAYS, kind_of, serializer_name
from ..core.registry import Handler
from ..db.columns import RowRef, chunks
from ..db.store import Store
from ..exceptions import CannotDecrypt, ConfigurationError, InvalidArgument, InvalidPayload
from ..groups.debounce import PAYLOADS_PER_QUERY
from ..groups.options import Groups
from ..lifecycle.exits import AttemptResult, Failed, Succeeded
from ..lifecycle.lease import Lease
from ..queues import Queue
from ..retry import RetryPolicy
from . import replaced_calls
from .calls import Call, CallSerializer
from .definitions import AnyOfOurs
from .handling import Message, TaskHandler

# The queue options that a project may set. The backend sets the others itself.
OPTIONS = tuple(
    name for name in spec.OPTIONS if name not in ("serializer", "delivery", "model", "using")
)
GROUP_OPTIONS = tuple(each.name for each in fields(Groups) if each.init)
KEEP = timedelta(days=7)


def _never(failures: int, exception: BaseException) -> None:
    return None


@dataclass(frozen=True)
class _EachTasksPolicy:
    """A queue's retry policy, which gives way to that of each message's task."""

    default: RetryPolicy

    def __call__(self, failures: int, exception: BaseException) -> Duration | None:
        return self.default(failures, exception)

    def for_message(self, message: Message) -> RetryPolicy:
        call = message.payload
        if call is None or not call.may_retry or call.is_at_most_once:
            return _never
        policy: RetryPolicy = call.option("retry") or self
        return policy


def _groups(given: Groups | Mapping[str, Any] | None) -> Groups | None:
    if not isinstance(given, Mapping):
        return given
    if unknown := [name for name in given if name not in GROUP_OPTIONS]:
        raise InvalidArgument(f"groups has no option {unknown[0]!r}: use {GROUP_OPTIONS}.")
    return Groups(**given)


def _call_in(payload: bytes | memoryview | str) -> Call | None:
    """Decode a payload as a driver gives it, if it can be read."""
    data = payload.encode(errors="replace") if isinstance(payload, str) else bytes(payload)
    try:
        call: Call = serializers.decode(CallSerializer(), data)
    except (InvalidPayload, CannotDecrypt):
        return None
    return call


def _task_of(payload: bytes | memoryview | str) -> Hashable:
    """The path in a payload, so that a debounce merges only calls of one task."""
    call = _call_in(payload)
    return call.path if call else object()  # equal to no other, so that it fails alone


class TaskQueue(Queue[Any]):
    """The queue for one name, one backend, and one way of running a task."""

    _merge_key = staticmethod(_task_of)  # type: ignore[assignment]

    def __init__(
        self,
        name: str,
        way: str,
        handler: TaskHandler,
        *,
        keep: Duration | None = KEEP,
        retry: RetryPolicy = _never,
        timeout: Duration | None = None,
        groups: Groups | Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if timeout is not None:
            validation.duration_ms(timeout, "timeout", positive=True)
        spec.QueueSpec.of(name, retry=retry)  # which checks it, before it is wrapped
        super().__init__(
            name,
            serializer=CallSerializer(name=serializer_name(way, handler.alias)),
            delivery="exactly-once" if way == EXACTLY_ONCE else "at-least-once",
            keep=keep,
            retry=_EachTasksPolicy(retry),
            timeout=lambda message: message.payload.option("timeout") or timeout,
            groups=_groups(groups),
            **options,
        )
        self.alias = handler.alias
        self.handlers.append(
            Handler(
                handler.arun if way == ASYNC else handler.run,
                is_at_most_once=attrgetter("is_at_most_once"),
                obstacle=Call.obstacle,
            )
        )
        self.on_success(handler.succeeded)
        self.on_failure(handler.failed)

    def _record_replaced(self, lease: Lease, result: AttemptResult) -> Succeeded | Failed | None:
        return replaced_calls.record(lease, result)

    def _own_keeps(self, store: Store, rows: Sequence[RowRef]) -> dict[int, int]:
        calls = {row.id: row.payload for row in rows if isinstance(row, Lease) and row.payload}
        unopened = [row for row in rows if row.id not in calls]  # expired, or merged by a debounce
        for part in chunks(unopened, PAYLOADS_PER_QUERY):
            for id, payload in store.table.read(store.kind, part, "payload").items():
                calls[id] = _call_in(payload)
        return {id: ms for id, call in calls.items() if call and (ms := call.keep_ms) is not None}

    def _declare(self) -> None:
        # By kind alone, so that the bare name still means the project's own queue of that name.
        if earlier := registry.kinds.get(self.kind):
            # A tasks.py that was imported before our `ready()` has declared this kind already.
            self.schedules = earlier.schedules
            for schedule in self.schedules:
                schedule.queue = self
        registry.kinds[self.kind] = self


def declare(handler: TaskHandler, names: Iterable[str], options: Mapping[str, Any]) -> None:
    """Declare these queues for a backend.

    `options` are its OPTIONS: those of every queue, and under "queues" each one's own.
    """
    shared = {name: value for name, value in options.items() if name != "queues"}
    for name in names:
        try:
            own = options.get("queues", {}).get(name, {})
            if unknown := (shared | own).keys() - OPTIONS:
                raise InvalidArgument(f"There is no option {min(unknown)!r}: use {OPTIONS}.")
            for way in WAYS:
                TaskQueue(name, way, handler, **shared | own)
        except InvalidArgument as error:
            raise ConfigurationError(f"TASKS[{handler.alias!r}], queue {name!r}: {error}") from None


def of_backend(alias: str | None = None) -> list[TaskQueue]:
    """The queues of one backend, or of all."""
    ours = [queue for queue in list(registry.kinds.values()) if isinstance(queue, TaskQueue)]
    return [queue for queue in ours if alias in (None, queue.alias)]


def of_task(task: AnyOfOurs, name: str) -> Queue[Any] | None:
    """The queue of this name that runs the task in its way, if the name is declared."""
    if task.delivery == "exactly-once":
        way = EXACTLY_ONCE
    else:
        way = ASYNC if iscoroutinefunction(task.func) else PLAIN
    kind = kind_of(name, serializer_name(way, task.backend))
    return Queue.of_kind(kind) if kind in registry.kinds else None
