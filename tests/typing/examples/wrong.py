"""What both checkers reject."""

from django_delayqueue import Envelope, Offer
from django_delayqueue.task_backend import child, get_backend, schedule, task_options

from .models import Customer, Invoice
from .right import Contact, contacts, counts, invoices, plain, standard, texts, with_options


@contacts.handler  # wrong
def another_payload(message: Envelope[str]) -> None: ...


@contacts.handler()  # wrong
async def another_payload_async(message: Envelope[str]) -> None: ...


@contacts.handler(batch=10)  # wrong
def batch_of_another_payload(messages: list[Envelope[str]]) -> None: ...


@contacts.handler  # wrong
def the_payload_itself(contact: Contact) -> None: ...


@contacts.handler(batch=10)  # wrong
def batch_on_one_message(message: Envelope[Contact]) -> None: ...


@plain.handler(batch=10)  # wrong
async def batch_on_one_message_of_a_plain_queue(message: Envelope[int]) -> None: ...


@invoices.handler(batch=10)  # wrong
def batch_on_one_row(invoice: Invoice) -> None: ...


@contacts.handler  # wrong
def list_without_batch(messages: list[Envelope[Contact]]) -> None: ...


@plain.handler(where=None)  # wrong
def list_without_batch_of_a_plain_queue(messages: list[Envelope[int]]) -> None: ...


@invoices.handler  # wrong
def rows_without_batch(rows: list[Invoice]) -> None: ...


@invoices.handler  # wrong
def a_model_that_is_not_queued(customer: Customer) -> None: ...


@plain.handler  # wrong
def two_arguments(message: Envelope[int], more: int) -> None: ...


@contacts.on_retry  # wrong
def hook_of_another_payload(message: Envelope[str], error: Exception) -> None: ...


@task_options(timeout=30)  # wrong
def not_a_task() -> None: ...


async def offer() -> None:
    await texts.aoffer(1)  # wrong


counts.offer("one")  # wrong
counts.offer(1, dely=5)  # wrong
counts.offer_batch([Offer("one")])  # wrong
counts.child("one")  # wrong
with_options.using(kee="k")  # wrong
with_options.using(delivery="twice")  # wrong
with_options.using(key="k").enqueue("seven")  # wrong
child(standard, "one")  # wrong
schedule(print, every=60)  # wrong
get_backend().enqueue_all([standard])  # wrong
get_backend().get_progress(7)  # wrong
