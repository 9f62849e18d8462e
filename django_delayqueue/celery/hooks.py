"""What a broker has to learn from Celery itself, since kombu does not pass it on.

Each hook wraps a function of Celery's, and changes nothing for an app with another broker.
"""

import os
from collections.abc import Callable, Iterator
from functools import wraps
from typing import TYPE_CHECKING, Any

from celery import Celery, Task, signals
from celery.result import AsyncResult, ResultBase, ResultSet
from celery.utils.functional import maybe_list
from kombu import Producer, Queue
from kombu.pidbox import Mailbox

from ..exceptions import WaitInTransaction
from ..worker.log import logger
from .broker import Broker, finish_sending, is_continuing, uncommitted_tasks

if TYPE_CHECKING:
    from celery.worker import WorkController

Function = Callable[..., Any]

LOOKS_BEFORE_WARNING = 10

workers_by_pid: "dict[int, WorkController]" = {}


def install() -> None:
    wrap(Mailbox, "_publish", _store_revocation)
    wrap(Producer, "maybe_declare", _declare_once)
    for name in ("retry", "on_replace"):
        wrap(Task, name, _outside_the_transaction)
    for name in ("get", "wait"):
        wrap(AsyncResult, name, _refuse_to_wait)
    for name in ("join_native", "iter_native"):
        wrap(ResultSet, name, _refuse_to_wait)
    wrap(AsyncResult, "_get_task_meta", _warn_of_polling)
    signals.task_postrun.connect(finish_sending)


def wrap(owner: object, name: str, hook: Function) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def is_ours(app: Celery) -> bool:
    return str(app.conf.broker_read_url).startswith("delayqueue:")


def celery_worker() -> "WorkController | None":
    """The worker, if this is its main process."""
    return workers_by_pid.get(os.getpid())


def _declare_once(
    declare: Function, producer: Producer, queue: Queue, *args: Any, **kwargs: Any
) -> Any:
    """Kombu copies a queue before it finds it declared, which is a tenth of a `delay()`."""
    connection = producer.connection
    is_here = connection is not None and connection.transport_cls == "delayqueue"
    if is_here and hash(queue) in connection.declared_entities:
        return False
    return declare(producer, queue, *args, **kwargs)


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
