"""Handlers that end their own message, in every way that they can."""

import pytest
from django.db import connection

from django_delayqueue import Fail, InvalidArgument, Offer, Queue, Retry
from django_delayqueue.testing import drain
from tests.testapp.models import Effect, Invoice, OwnMessage

pytestmark = pytest.mark.django_db


def test_a_cascade_may_take_an_exactly_once_handlers_own_row():
    queue = Queue("jobs", model=OwnMessage, delivery="exactly-once", keep=None)
    queue.handler(lambda message: Effect.objects.all().delete()[0])
    queue.offer(0, fields={"effect": Effect.objects.create()})

    assert drain() == 1

    assert not Effect.objects.exists()
    assert queue.history.succeeded().get().result == 2


def test_an_exactly_once_handler_may_delete_the_row_that_it_was_given():
    Queue("invoices", model=Invoice, delivery="exactly-once").handler(lambda row: row.delete())
    Invoice.objects.create().schedule()

    assert drain() == 1
    assert not Invoice.objects.exists()


def test_a_handlers_own_receipt_acts_as_its_envelope():
    queue = Queue("jobs", delivery="exactly-once")
    queue.handler(lambda message: queue.move(message.receipt, "review"))
    queue.offer(7)

    assert drain() == 1
    assert Queue.named("review").poll().payload == 7


def test_a_deletion_that_the_queue_cannot_see_fails_at_once_with_its_cause():
    queue = Queue("jobs", delivery="exactly-once")
    queue.handler(lambda _: connection.cursor().execute("DELETE FROM delayed_queue") and None)
    queue.offer(0)

    with pytest.raises(Fail, match="its own message"):
        drain()
    assert queue.history.failed().count() == 1


@pytest.mark.parametrize("call", [("move", "review"), ("fail", "bad"), ("reject",)])
def test_an_at_most_once_handler_has_no_message_left_to_end(call):
    queue = Queue("jobs", delivery="at-most-once")
    queue.handler(lambda message: getattr(message, call[0])(*call[1:]))
    queue.offer(7)

    with pytest.raises(InvalidArgument, match="is at-most-once"):
        drain()
    assert queue.history.failed().get().decoded_payload == 7


def test_retry_puts_off_a_whole_batch():
    queue, sizes = Queue("jobs"), []

    @queue.handler(batch=5)
    def handle(messages):
        sizes.append(len(messages))
        raise Retry(60)

    queue.offer_batch(map(Offer, range(5)))
    drain()

    assert sizes == [5]
    assert queue.messages.scheduled().count() == 5
