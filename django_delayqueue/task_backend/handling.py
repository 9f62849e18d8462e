"""Running the task that a message names, and telling the framework about it."""

from abc import ABC
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any

from asgiref.sync import sync_to_async

from ..core import clock, strict_json
from ..envelope import Envelope
from ..exceptions import InvalidArgument
from ..lifecycle import exits, handler_context
from . import frameworks, ids, results
from .calls import Call
from .frameworks import AnyContext, AnyResult, AnyTask, normalize_json

Message = Envelope[Call]


@dataclass(frozen=True, kw_only=True)
class _MessageMixin:
    __slots__ = ()

    message: Message
    """For steps and `progress()`, and for the `scheduled_at` of a task on a schedule."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DelayQueueContext(_MessageMixin, AnyContext, ABC):  # type: ignore[misc]  # the stubs omit that it is frozen
    """What a task with `takes_context=True` is given."""


def get_message(context: object) -> Envelope[Any]:
    """`context.message`, for a type checker, which knows the context only as the framework's."""
    if not isinstance(context, DelayQueueContext):
        raise InvalidArgument(
            "get_message() takes the context of a task that runs on a DelayQueueBackend, "
            f"not {type(context).__name__}."
        )
    return context.message


@dataclass(frozen=True)
class TaskHandler:
    """The handler and the hooks of all of one backend's queues."""

    sender: type
    """The backend's class."""
    alias: str

    def run(self, message: Message) -> Any:
        call = message.payload
        task = self._begin(message)
        if call.result is not None:
            self._started(call, call.result)
        try:
            value = task.call(*_arguments(message, task), **call.kwargs)
        finally:
            _keep_context(call)
        return _checked_value(call, value)

    async def arun(self, message: Message) -> Any:
        call = message.payload
        if message.is_redelivery:  # it needs the database
            task = await sync_to_async(self._begin)(message)
        else:
            task = self._begin(message)
        if call.result is not None and frameworks.of(task).is_listening():
            # Not `asend`, which would keep from the task the context variables that receivers set.
            await sync_to_async(self._started)(call, call.result)
        try:
            value = await task.acall(*_arguments(message, task), **call.kwargs)
        finally:
            _keep_context(call)
        return _checked_value(call, value)

    def succeeded(self, message: Message, value: object) -> None:
        result = getattr(message.payload, "result", None)
        if result is not None:
            results.mark_successful(result, value)
            self._finished(message, result)

    def failed(self, message: Message, error: BaseException) -> None:
        result, traceback = self._stored(message), error.__traceback__
        if result is None:
            return
        try:
            raise error  # receivers, and Django's own among them, look at sys.exc_info()
        except BaseException:
            error.__traceback__ = traceback
            self._finished(message, result)

    def _started(self, call: Call, result: AnyResult) -> None:
        results.signals_of(result).task_started.send_robust(self.sender, task_result=result)
        _keep_context(call)  # already, in case the task hangs and never gets to the end

    def _finished(self, message: Message, result: AnyResult) -> None:
        """Send the signal in the run's context, where a logger finds what was bound for it."""
        kept: Context | None = getattr(message.payload, "context", None)
        context = copy_context() if kept is None else kept.copy()
        context.run(handler_context.current.set, ())  # a receiver is no part of the handler
        signal = results.signals_of(result).task_finished
        context.run(signal.send_robust, self.sender, task_result=result)

    def _begin(self, message: Message) -> AnyTask:
        """Find the message's task, and make its result if anything will look at that."""
        call = message.payload
        task = call.declared()
        if task.takes_context or frameworks.of(task).is_listening():
            call.result = self._running(message, task)
        return task

    def _running(self, message: Message, declared: AnyTask) -> AnyResult:
        call, now = message.payload, clock.now()
        task = results.as_enqueued(declared, call, self.alias, message.queue, message.priority)
        earlier = self._stored(message) if message.is_redelivery else None
        workers = earlier.worker_ids[: message.attempt - 1] if earlier else []
        return results.build(
            task,
            ids.id_of(message.key, message.headers),
            call,
            "RUNNING",
            enqueued_at=message.created_at,
            started_at=earlier.started_at if earlier else now,
            last_attempted_at=now,
            errors=earlier.errors if earlier else [],
            worker_ids=[*workers, message._lease.owner or results.UNKNOWN],
        )

    def _stored(self, message: Message) -> AnyResult | None:
        row = ids.find([message._lease.store], ids.of_run(message.key, message.headers))
        return None if row is None else results.of_row(row, self.alias)


def _keep_context(call: Call) -> None:
    if call.result is not None:
        call.context = copy_context()


def _arguments(message: Message, task: AnyTask) -> list[object]:
    call = message.payload
    if task.takes_context and call.result is not None:
        context = frameworks.version_for(frameworks.of(task), DelayQueueContext)
        return [context(task_result=call.result, message=message), *call.args]
    return call.args


def _checked_value(call: Call, value: object) -> object:
    """Return a task's value as JSON, or raise, so that it fails as on other backends."""
    call.may_retry = False  # which would do the work again
    strict_json.refuse_huge(value, "result")
    return None if value is None else exits.returned(normalize_json(value)).result
