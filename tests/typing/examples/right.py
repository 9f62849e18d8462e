"""What both checkers accept, with mypy at its strictest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, assert_type

import django_tasks
from django.db.models import Q
from django.tasks import TaskContext, task

from django_delayqueue import JSON, Envelope, Offer, Progress, Queue, Text, Topic
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.task_backend import (
    DelayQueueTask,
    child,
    get_backend,
    get_message,
    schedule,
    task_options,
)

from .models import Invoice


@dataclass
class Contact:
    email: str


plain = Queue("plain")
texts = Queue("texts", serializer=Text())
contacts = Queue("contacts", serializer=JSON(Contact))
counts: Queue[int] = Queue("counts")
invoices = Queue("invoices", model=Invoice)
topic = Topic("topic")

assert_type(plain, Queue[Any])
assert_type(texts, Queue[str])
assert_type(contacts.poll(), Envelope[Contact] | None)
plain.offer_batch([Offer(1), Offer("two")])
contacts.offer_batch([Offer(Contact("a@example.com"), delay=1)])
topic.publish({"any": "thing"})


@contacts.handler
def one(message: Envelope[Contact]) -> str:
    return message.payload.email


@contacts.handler(where=Q(priority=1))
async def one_async(message: Envelope[Contact]) -> int:
    return 1


@contacts.handler(batch=10)
def many(messages: list[Envelope[Contact]]) -> None: ...


@contacts.handler(batch=10)
async def many_async(messages: Sequence[Envelope[Contact]]) -> None: ...


@contacts.handler
@texts.handler
@plain.handler
def of_anything(message: Envelope[Any], verbose: bool = False) -> None: ...


@plain.handler
def says_what_a_plain_queue_holds(message: Envelope[dict[str, int]]) -> None: ...


@contacts.handler
def unannotated(message): ...  # type: ignore[no-untyped-def]


@contacts.handler(batch=10)
async def unannotated_batch(messages): ...  # type: ignore[no-untyped-def]


@invoices.handler
def row(invoice: Invoice) -> None: ...


@invoices.handler(batch=10)
async def rows(batch: list[Invoice]) -> None: ...


@contacts.on_failure
def failed(message: Envelope[Contact], error: Exception) -> None: ...


@contacts.on_retry
def unannotated_hook(message, error): ...  # type: ignore[no-untyped-def]


@invoices.on_success
async def sent(invoice: Invoice, result: str) -> None: ...


class Callback:
    def __call__(self, message: Envelope[int]) -> None: ...


counts.handler(Callback())
counts.handler(lambda message: message.payload + 1)


async def call_handlers_directly(message: Envelope[Contact]) -> None:
    assert_type(one(message=message), str)
    assert_type(await one_async(message), int)
    of_anything(message, verbose=True)
    assert_type(await contacts.apoll(), Envelope[Contact] | None)
    await contacts.aoffer(message.payload, key="k")


@task
def standard(a: int, b: int = 0) -> int:
    return a + b


@task_options(timeout=30)
@task(queue_name="emails")
def with_options(order: int) -> str:
    return ""


@task_options()
@django_tasks.task
def of_the_backport(order: int) -> str:
    return ""


@task_options()
@task(takes_context=True)
def with_context(context: TaskContext[Any, Any], total: int) -> None:
    message = get_message(context)
    message.progress(1, total)
    message.gather("all", [child(standard, 1, b=2), child(of_the_backport, order=1)])


any_task: DelayQueueTask[..., str] = with_options
result = with_options.using(key="k", priority=1).enqueue(7)
assert_type(result.return_value, str)
assert_type(of_the_backport.using(group="g").enqueue(7).return_value, str)
assert_type(task_options(key="k")(standard).enqueue(1).return_value, int)
with_context.using(key="k").enqueue(total=3)
schedule(standard, every=60, args=[1])

backend = get_backend()
backend.enqueue_all([(standard, [1], {}), (with_options, (), {"order": 7})])
assert_type(backend.get_progress(result.id), Progress | None)
assert_type(backend.cancel(result.id), bool)
backend.send_event(result.id, "paid", {"amount": 1})


async def use_the_backend() -> None:
    await backend.aenqueue_all([(standard, [1], {})])
    assert_type(await backend.aget_progress(result.id), Progress | None)


assert_type(DelayedMessage.objects.in_queue(plain).due().filter(priority=1).cancel(), int)
assert_type(DelayedMessage.objects.filter(priority=1).due().get(), DelayedMessage)
assert_type(ArchivedMessage.objects.failed().in_group("g").requeue(), int)
