"""A key's runs never overlap, and its dead letters never undo what was offered later."""

from contextvars import Context
from io import StringIO

import pytest
from django.core.management import call_command
from django.db.models.signals import pre_delete

from django_delayqueue import Groups, Offer, Queue
from django_delayqueue.core.clock import after
from django_delayqueue.db.store import Store
from django_delayqueue.lifecycle import claim, exits
from django_delayqueue.lifecycle.claim import claim_due, look
from django_delayqueue.models import KeyLease
from django_delayqueue.testing import drain
from django_delayqueue.worker.results import complete
from tests.testapp.models import Effect, Invoice, OwnMessage

LEASE = 30


def start(queue, limit=10, batch=None):
    """Claim as a worker does."""
    store = Store.of(queue)
    options = {"lease_ms": 1000 * LEASE, "by_worker": True, "batch": batch}
    leases = claim_due(*look(store), limit, **options).leases
    assert all(lease.open() for lease in leases)
    return leases


def end(*leases):
    complete(leases[0].store, dict.fromkeys(leases, exits.SUCCEEDED), wait=False)


def payloads(leases):
    return [lease.payload for lease in leases]


def delete_with_a_receiver(queue):
    seen = []

    def receiver(instance, **details):
        seen.append(instance.pKey)

    pre_delete.connect(receiver, sender=queue.messages.model)
    try:
        assert queue.messages.delete()[0] == 1
    finally:
        pre_delete.disconnect(receiver, sender=queue.messages.model)
    assert seen == ["price"]


REMOVALS = {
    "replace": lambda queue: None,
    "replace in a batch": lambda queue: queue.offer_batch(
        [Offer(15, key="price"), Offer(0, key="other", delay=3600)]
    ),
    "drop": lambda queue: queue.drop("price"),
    "cancel": lambda queue: queue.cancel("price"),
    "delete a queryset": lambda queue: queue.messages.delete(),
    "delete an instance": lambda queue: queue.read("price").delete(),
    "delete with a receiver": delete_with_a_receiver,
    "reschedule": lambda queue: queue.messages.reschedule(force=True),
    "unassign": lambda queue: queue.messages.unassign(),
    "ack by receipt": lambda queue: queue.ack(queue.read("price").receipt),
}


@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
def test_the_new_version_starts_when_the_old_run_ends(queue, clock, remove):
    queue.offer(10, key="price")
    [old] = start(queue)
    remove(queue)
    queue.offer(20, key="price")

    assert queue.read("price").decoded_payload == 20
    assert start(queue) == []
    assert queue.poll() is None
    end(old)

    [new] = start(queue)
    assert (new.payload, new.attempt, new.row.lapseCount) == (20, 1, 0)
    assert not KeyLease.objects.exists()


def test_other_keys_do_not_wait(make_queue):
    queue, other = make_queue(), make_queue("other")
    queue.offer(10, key="price")
    start(queue)
    queue.offer_batch([Offer(20, key="price"), Offer(1, key="stock")])
    other.offer(2, key="price")

    assert payloads(start(queue) + start(other)) == [1, 2]


def test_the_new_version_starts_when_the_old_lease_lapses(queue, clock):
    queue.offer(10, key="price")
    start(queue)
    queue.offer(20, key="price")

    clock.shift(LEASE - 1)
    assert start(queue) == []
    clock.shift(1)
    assert payloads(start(queue)) == [20]


def test_the_old_run_goes_on_being_renewed(queue, clock):
    queue.offer(10, key="price")
    [old] = start(queue)
    queue.offer(20, key="price")

    for _ in range(4):
        claim.renew(old.store, [old], after(1000 * LEASE))
        clock.shift(LEASE - 1)
        assert start(queue) == []
    end(old)

    assert payloads(start(queue)) == [20]


def test_the_end_of_the_old_run_brings_no_later_version_forward(queue, clock):
    queue.offer(10, key="price")
    [old] = start(queue)
    queue.offer(20, key="price")
    assert start(queue) == []
    queue.offer(30, key="price", delay=LEASE)

    end(old)

    assert start(queue) == []
    clock.shift(LEASE)
    assert payloads(start(queue)) == [30]


def test_a_polled_message_does_not_keep_its_key(queue):
    queue.offer(10, key="price")
    queue.poll()
    queue.offer(20, key="price")

    assert payloads(start(queue)) == [20]


@pytest.mark.parametrize("batch", [None, 5])
def test_nothing_overtakes_it_in_an_ordered_group(make_queue, batch):
    queue = make_queue(groups=Groups(ordered=True))
    queue.offer(10, key="price")
    [old] = start(queue)
    queue.offer(20, key="price", group="shop")
    queue.offer("next", group="shop")

    assert start(queue, batch=batch) + start(queue, batch=batch) == []
    end(old)

    assert payloads(start(queue, batch=batch) or start(queue, batch=batch))[0] == 20


def test_a_cascade_keeps_the_key(db):
    queue, effect = Queue("jobs", model=OwnMessage), Effect.objects.create()
    queue.offer(10, key="price", fields={"effect": effect})
    [old] = start(queue)
    effect.delete()
    queue.offer(20, key="price")

    assert start(queue) == []
    end(old)
    assert payloads(start(queue)) == [20]


def test_a_queued_row_that_is_scheduled_while_it_runs(db):
    queue, invoice = Queue("invoices", model=Invoice), Invoice.objects.create()
    invoice.schedule()
    [old] = start(queue)
    invoice.schedule()

    assert start(queue) == []
    end(old)
    assert payloads(start(queue)) == [invoice]


OWN_CHANGES = {
    "nothing": lambda message: None,
    "ack": lambda message: message.ack(),
    "drop": lambda message: Queue.named(message.queue).drop("price"),
}


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once", "at-most-once"])
@pytest.mark.parametrize("change", OWN_CHANGES.values(), ids=OWN_CHANGES)
def test_a_handler_keeps_its_key_until_it_returns(make_queue, delivery, change):
    queue, seen = make_queue(delivery=delivery), []

    @queue.handler
    def handle(message):
        seen.append(message.payload)
        if message.payload == 10:
            change(message)
            queue.offer(20, key="price")
            seen.append(Context().run(start, queue))

    queue.offer(10, key="price")
    drain(queue)

    assert seen == [10, [], 20]
    assert not KeyLease.objects.exists()


def test_a_running_at_most_once_message_has_no_result(make_queue):
    queue, seen = make_queue(delivery="at-most-once", keep=3600), []

    @queue.handler
    def handle(message):
        seen.append(queue.result("price"))
        return message.payload

    for price in (10, 20):
        queue.offer(price, key="price")
        drain(queue)

    assert seen == [None, None]
    assert queue.result("price").value == 20


def test_one_that_a_crash_has_lost_does_not_get_the_result_before_it(make_queue, clock):
    queue = make_queue(delivery="at-most-once", keep=3600)
    queue.offer(10, key="price")
    queue.poll().ack(result=10)
    queue.offer(20, key="price")
    start(queue)
    queue.drop("price")  # As its worker does, before the handler starts.
    clock.shift(LEASE + 1)

    assert queue.result("price") is None
    queue.offer(30, key="price")
    queue.poll().ack(result=30)
    assert queue.result("price").value == 30


def expire(queue, clock):
    clock.shift(61)
    call_command("delayqueue", "prune", stdout=StringIO())


LATER_FATES = {
    "succeeded": lambda queue, clock: queue.poll().ack(),
    "moved": lambda queue, clock: queue.poll().move("elsewhere"),
    "dropped": lambda queue, clock: queue.drop("price"),
    "deleted": lambda queue, clock: queue.read("price").delete(),
    "expired": expire,
}


@pytest.mark.parametrize("keep", [0, 1])
@pytest.mark.parametrize("fate", LATER_FATES.values(), ids=LATER_FATES)
@pytest.mark.parametrize("first", ["failed", "cancelled"])
def test_a_retry_leaves_out_what_a_later_offer_has_outdated(make_queue, clock, keep, fate, first):
    queue = make_queue(keep=keep, retry=lambda *_: None)
    for key in ("price", "stock"):
        queue.offer(10, key=key)
        assert queue.poll().fail("down") if first == "failed" else queue.cancel(key)
    queue.offer(20, key="price", expires=60)
    fate(queue, clock)
    queue.history.exclude(outcome=first).delete()  # As `keep` does in time.

    assert queue.history.requeue() == 1
    assert [each.pKey for each in queue.messages] == ["stock"]
    assert queue.history.requeue(force=True) == 1
    assert queue.read("price").decoded_payload == 10
