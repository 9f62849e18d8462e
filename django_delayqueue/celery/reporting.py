"""The hooks in Celery's worker, which tell what becomes of each task. Only a worker loads them."""

import os
from functools import cache
from typing import TYPE_CHECKING, Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery import Task
from celery.exceptions import Ignore, Reject, TaskRevokedError, TimeLimitExceeded
from celery.worker import WorkController, state, strategy
from celery.worker.consumer import Consumer, Mingle
from celery.worker.request import Request
from django.db import close_old_connections, connections

from ..lifecycle import exits
from ..lifecycle.exits import Exit, Removal
from ..worker.supervision.surroundings import apply_worker_options, report_missing_settings
from .broker import Broker
from .consumer import Delivery
from .hooks import Function, is_ours, workers_by_pid, wrap

if TYPE_CHECKING:
    from .transport import Message


def prepare(worker: WorkController) -> None:
    _install()
    workers_by_pid[os.getpid()] = worker
    report_missing_settings([Broker(worker.app.conf.broker_read_url, {}).using])
    connections.close_all()  # before the pool forks
    if worker.use_eventloop:  # under gevent, a wait for SQLite's lock would stop its holder
        apply_worker_options()


@cache
def _install() -> None:
    wrap(strategy, "create_request_cls", _with_reporting)
    wrap(Consumer, "on_close", _keep_what_children_have)
    Mingle.compatible_transports.add("delayqueue")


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
    return type("Request", (Reporting, theirs), {}) if is_ours(task.app) else theirs


def _keep_what_children_have(close: Function, consumer: Consumer) -> None:
    """As it stops, Celery forgets the tasks that no child has yet confirmed, though they run."""
    for request in list(state.reserved_requests):
        if isinstance(request, Reporting):
            request.expect_outcome()
    close(consumer)
