"""What a broker has to learn from Celery itself, since kombu does not pass it on.

Each hook wraps a function of Celery's, and changes nothing for an app with another broker.
"""

import os
from collections.abc import Callable, Iterator
from functools import wraps
from typing import TYPE_CHECKING, Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery import Celery, Task, signals
from celery.exceptions import Ignore, Reject, TaskRevokedError, TimeLimitExceeded
from celery.result import AsyncResult, ResultBase, ResultSet
from celery.utils.functional import maybe_list
from celery.worker import WorkController, state, strategy
from celery.worker.consumer import Consumer, Mingle
from celery.worker.request import Request
from django.db import close_old_connections, connections
from kombu import Producer, Queue
from kombu.pidbox import Mailbox

from ..exceptions import WaitInTransaction
from ..lifecycle import exits
from ..lifecycle.exits import Exit, Removal
from ..worker.log import logger
from ..worker.supervision.surroundings import apply_worker_options, report_missing_settings
from .broker import Broker, finish_sending, is_continuing, uncommitted_tasks
from .consumer import Delivery, workers_by_pid

if TYPE_CHECKING:
    from .transport import Message

Function = Callable[..., Any]

LOOKS_BEFORE_WARNING = 10


def install() -> None:
    _wrap(strategy, "create_request_cls", _with_reporting)
    _wrap(Mailbox, "_publish", _store_revocation)
    _wrap(Producer, "maybe_declare", _declare_once)
    _wrap(Consumer, "on_close", _keep_what_children_have)
    for name in ("retry", "on_replace"):
        _wrap(Task, name, _outside_the_transaction)
    for name in ("get", "wait"):
        _wrap(AsyncResult, name, _refuse_to_wait)
    for name in ("join_native", "iter_native"):
        _wrap(ResultSet, name, _refuse_to_wait)
    _wrap(AsyncResult, "_get_task_meta", _warn_of_polling)
    Mingle.compatible_transports.add("delayqueue")
    signals.worker_init.connect(_on_worker_init)
    signals.task_postrun.connect(finish_sending)


def _wrap(owner: object, name: str, hook: Function) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _is_ours(app: Celery) -> bool:
    return str(app.conf.broker_read_url).startswith("delayqueue:")


def _on_worker_init(sender: WorkController, **details: object) -> None:
    if _is_ours(sender.app):
        workers_by_pid[os.getpid()] = sender
        report_missing_settings([Broker(sender.app.conf.broker_read_url, {}).using])
        connections.close_all()  # before the pool forks
        if sender.use_eventloop:  # under gevent, a wait for SQLite's lock would stop its holder
            apply_worker_options()


def _declare_once(
    declare: Function, producer: Producer, queue: Queue, *args: Any, **kwargs: Any
) -> Any:
    """Kombu copies a queue before it finds it declared, which is a tenth of a `delay()`."""
    connection = producer.connection
    is_ours = connection is not None and connection.transport_cls == "delayqueue"
    if is_ours and hash(queue) in connection.declared_entities:
        return False
    return declare(producer, queue, *args, **kwargs)


# Outcomes


class Reporting(Request):
    """Tells a task's `Delivery` what became of it. Celery's ack does not say, or come last."""

    _outcome: Exit | None = None

    def __init__(self, message: "Message", *args: Any, **kwargs: Any) -> None:
        assert message.delivery is not None
        self._delivery: Delivery = message.delivery
        ours = {"on_ack": lambda *_: self._delivery.ack(), "on_reject": self._on_rejected}
        super().__init__(message, *args, **kwargs | ours)
        self._delivery.is_followed = True
        if "task" in message.headers:
            self._eta = None  # it has waited in the table, where it may have been moved

    def execute_using_pool(self, pool: object, **kwargs: Any) -> Any:
        if not self._delivery.is_still_ours():
            state.task_ready(self)
            raise TaskRevokedError(self.id)  # which makes Celery pass over it
        if self._delivery.may_execute(self):
            return super().execute_using_pool(pool, **kwargs)
        return None  # it keeps its slot in the pool until it is tried again

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self._delivery.start()
        super().on_accepted(pid, time_accepted)

    def expect_outcome(self) -> None:
        """If a child has been sent this task, have the pool treat it as running."""
        job = self._apply_result and self._apply_result()
        if getattr(job, "_write_to", None) and not job._accepted:
            job._accepted = True
            self._delivery.start()

    def on_success(self, outcome: tuple[int, object, float], **kwargs: Any) -> None:
        try:
            super().on_success(outcome, **kwargs)  # which passes a failure on to `on_failure`
        except BaseException as error:  # a pool of threads would swallow it, and keep the task
            state.task_ready(self)
            self._delivery.fail(error)
            raise
        self._delivery.end(exits.SUCCEEDED)

    def on_failure(self, exc_info: ExceptionInfo, *args: Any, **kwargs: Any) -> None:
        close_old_connections()  # Celery may store a result next, and never does this here
        try:
            super().on_failure(exc_info, *args, **kwargs)
        finally:  # if the result backend is down, the lease must not be renewed for ever
            self._report_failure(exc_info)

    def _report_failure(self, exc_info: ExceptionInfo) -> None:
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        if self._outcome is Removal.RETRIED and self.id in state.revoked:
            self._delivery.consumer.revoke(self.id)  # which makes its retry due, to be discarded
        if self._outcome is not None:
            self._delivery.end(self._outcome)
        elif self._already_cancelled:  # by a cold shutdown
            self._delivery.interrupt()
        elif isinstance(error, Ignore):
            self._delivery.end(exits.SUCCEEDED)
        else:
            self._delivery.fail(error, exc_info.traceback)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        close_old_connections()
        try:
            super().on_timeout(soft, timeout)
        finally:
            if not soft:
                self._delivery.fail(TimeLimitExceeded(timeout))

    def send_event(self, type: str, **fields: Any) -> None:
        """Only its events show that Celery has retried a lost task, or found its result."""
        if type == "task-retried":
            self._outcome = Removal.RETRIED
        elif type == "task-succeeded":
            self._outcome = exits.SUCCEEDED
        super().send_event(type, **fields)

    def _announce_revoked(self, reason: str, terminated: bool, signum: int, expired: bool) -> None:
        close_old_connections()
        try:
            super()._announce_revoked(reason, terminated, signum, expired)
        except Exception:  # the result backend is down, and a later delivery has to settle it
            self._delivery.interrupt()
            raise
        self._delivery.end(exits.EXPIRED if expired else Removal.CANCELLED)

    def _on_rejected(self, logger: object, errors: object, requeue: bool) -> None:
        if requeue:
            self._delivery.end(exits.RELEASED)
        elif not self._delivery.is_executing:
            self._delivery.fail(Reject("It was rejected before it ran."))


def _with_reporting(create: Function, base: type, task: Task, *args: Any, **kwargs: Any) -> type:
    theirs: type = create(base, task, *args, **kwargs)
    return type("Request", (Reporting, theirs), {}) if _is_ours(task.app) else theirs


def _keep_what_children_have(close: Function, consumer: Consumer) -> None:
    """As it stops, Celery forgets the tasks that no child has yet confirmed, though they run."""
    for request in list(state.reserved_requests):
        if isinstance(request, Reporting):
            request.expect_outcome()
    close(consumer)


def _store_revocation(
    publish: Function, mailbox: Mailbox, command: str, arguments: Any, *args: Any, **kwargs: Any
) -> None:
    """Workers would only keep it in memory."""
    publish(mailbox, command, arguments, *args, **kwargs)
    broker = getattr(mailbox.connection and mailbox.connection.transport, "broker", None)
    if isinstance(broker, Broker) and command in ("revoke", "terminate"):
        broker.revoke(list(maybe_list(arguments.get("task_id")) or ()))
    elif isinstance(broker, Broker) and command == "revoke_by_stamped_headers":
        stamps = arguments["headers"]  # a list, from the command line
        is_list = isinstance(stamps, list)
        broker.revoke(stamps=dict(each.split("=")[:2] for each in stamps) if is_list else stamps)


# Transactions


def _outside_the_transaction(send: Function, *args: Any, **kwargs: Any) -> Any:
    token = is_continuing.set(True)
    try:
        return send(*args, **kwargs)
    finally:
        is_continuing.reset(token)


def _refuse_to_wait(wait: Function, result: ResultBase, *args: Any, **kwargs: Any) -> Any:
    if (unsent := uncommitted_tasks()) and not getattr(result, "ignored", False):
        for task_id in unsent.keys() & set(_task_ids(result)):
            raise WaitInTransaction(
                f"The task {task_id} was sent in a transaction that is still open, so it cannot "
                "run yet. Wait for its result after the commit. Under ATOMIC_REQUESTS, mark the "
                "view with @transaction.non_atomic_requests."
            )
    return wait(result, *args, **kwargs)


def _task_ids(result: ResultBase | None) -> Iterator[str]:
    """Those of all the tasks that have to run before this result is ready."""
    while result is not None:
        yield getattr(result, "id", "")
        for child in getattr(result, "results", None) or ():
            yield from _task_ids(child)
        result = result.parent


def _warn_of_polling(look: Function, result: AsyncResult) -> Any:
    """One look at a task's state is harmless, but a loop around `ready()` would never end."""
    if unsent := uncommitted_tasks():
        for task_id in unsent.keys() & set(_task_ids(result)):
            unsent[task_id].looks += 1
            if unsent[task_id].looks == LOOKS_BEFORE_WARNING:
                text = "The task %s is being polled in the transaction that has yet to commit it."
                logger.warning(text, task_id, stack_info=True)
    return look(result)
