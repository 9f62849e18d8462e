from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.db.models import Q

from django_delayqueue import Offer, WaitInTransaction
from django_delayqueue.models import ArchivedMessage


def payloads(envelopes):
    return [envelope.payload for envelope in envelopes]


def test_a_message_is_due_at_its_time_and_no_sooner(queue, clock, now):
    queue.offer("x", key="k", delay=60, headers={"trace": 7}, priority=2)
    clock.shift(59.99)
    assert queue.poll() is None
    clock.shift(0.02)

    message = queue.poll(owner="me")

    assert (message.key, message.queue, message.payload) == ("k", "jobs", "x")
    assert (message.headers, message.priority) == ({"trace": 7}, 2)
    assert (message.scheduled_at, message.created_at) == (now + timedelta(seconds=60), now)
    assert (message.attempt, message.is_redelivery) == (1, False)
    assert queue.read("k").lockOwner == "me"
    assert queue.poll() is None


def test_order_is_priority_then_time_then_offering(queue, clock):
    queue.offer("low", priority=-100)
    queue.offer("third", key="z", delay=2)
    queue.offer("fourth", key="a", delay=2)
    queue.offer("second", delay=1)
    queue.offer("first", priority=5, delay=3)
    queue.offer("not due", priority=100, delay=99)
    clock.shift(3)

    assert payloads(queue.poll_many(2)) == ["first", "second"]
    assert payloads(queue.poll_many(9)) == ["third", "fourth", "low"]


def test_never_more_than_the_limit(queue):
    queue.offer_batch(Offer(n) for n in range(1300))

    assert [len(queue.poll_many(limit)) for limit in (2, 1200, 500, 1)] == [2, 1200, 98, 0]


def test_a_lapsed_lease_is_redelivered_and_the_old_holder_is_fenced(queue, clock):
    queue.offer(1, key="k")
    stale = queue.poll()
    clock.shift(299)
    assert queue.poll() is None
    clock.shift(1)

    fresh = queue.poll()

    assert (fresh.attempt, fresh.is_redelivery) == (2, True)
    assert [stale.ack(), stale.reject(), stale.fail("x"), stale.extend(9)] == [False] * 4
    assert (queue.read("k").lapseCount, queue.read("k").failureCount) == (1, 0)
    assert fresh.ack()


def test_a_message_that_keeps_lapsing_goes_alone_and_then_dies_alone(make_queue, clock):
    queue = make_queue(max_lapses=3, lease=1)
    queue.offer_batch([Offer("poison"), Offer("innocent")])
    for _ in range(2):
        assert len(queue.poll_many(9)) == 2
        clock.shift(2)

    assert payloads(queue.poll_many(9)) == ["poison"]
    clock.shift(2)
    (innocent,) = queue.poll_many(9)

    assert (innocent.payload, innocent.attempt) == ("innocent", 3)
    assert queue.poll() is None
    dead = ArchivedMessage.objects.failed().get()
    assert (dead.payload, dead.attemptCount, dead.lapseCount) == (b'"poison"', 3, 3)
    assert "lapsed 3 times" in dead.lastError


def test_an_undecodable_payload_is_a_dead_letter_and_the_next_is_delivered(queue, model):
    queue.offer(0, key="bad")
    queue.offer("good")
    model.objects.filter(pKey="bad").update(payload=b"\xff{", payloadIsJson=False)

    assert queue.poll().payload == "good"
    assert "cannot be decoded" in ArchivedMessage.objects.failed().get(pKey="bad").lastError


def test_a_filter_claims_only_what_matches(queue):
    queue.offer_batch(Offer({"n": n, "odd": n % 2}, priority=n // 5) for n in range(10))

    odd = queue.poll_many(4, where=Q(payload__json__odd=1))

    assert [payload["n"] for payload in payloads(odd)] == [5, 7, 9, 1]
    assert queue.poll(where=Q(pk__in=[])) is None
    assert len(queue.poll_many(99)) == 6


def test_an_expired_message_is_never_delivered(make_queue, clock):
    queue = make_queue(keep=None)
    queue.offer("late", expires=5)
    queue.offer("in time", expires=6)
    clock.shift(5)

    assert queue.poll().payload == "in time"
    assert ArchivedMessage.objects.get().outcome == "expired"


def test_pause_and_resume(queue, make_queue):
    other = make_queue("other")
    queue.pause()
    queue.offer(1)
    other.offer(2)

    assert (queue.is_paused(), queue.poll(), other.poll().payload) == (True, None, 2)
    queue.resume()
    assert (queue.is_paused(), queue.poll().payload) == (False, 1)


def test_waiting(queue):
    assert queue.poll(wait=0.02) is None
    queue.offer(1, delay=0.05)

    assert queue.poll(wait=None).payload == 1


def test_waiting_inside_a_transaction_is_refused(queue):
    queue.offer(1)
    with transaction.atomic():
        with pytest.raises(WaitInTransaction):
            queue.poll(wait=1)
        assert queue.poll().payload == 1


def test_the_async_twins(queue, model):
    async def story():
        await queue.aoffer(1, key="a", delay=0.03)
        assert await (await queue.apoll(wait=30)).aack()
        await queue.aoffer_batch([Offer(2, key="b"), Offer(3, key="c"), Offer(4, key="d")])
        b, c, d = await queue.apoll_many(9)
        assert await queue.aextend([b, c, d], 5) == 3
        assert (await b.areject(delay=60), await c.afail("x"), await queue.aack(d)) == (1, 1, 1)
        assert (await queue.aread("c")).failureCount == 1
        assert (await queue.adrop("c"), await queue.ahas("c")) == (True, False)
        return await model.objects.all().acancel()

    assert async_to_sync(story)() == 1
