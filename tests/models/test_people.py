"""Work done by people, moves and replies."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from threading import Barrier

import pytest
import time_machine
from django.db import connection, transaction
from django.utils import timezone

from django_delayqueue import JSON, InvalidArgument, InvalidPayload, KeyTaken, Offer, Queue, Text
from django_delayqueue.lifecycle import prune
from django_delayqueue.models import DelayedMessage

pytestmark = pytest.mark.django_db


@dataclass
class Refund:
    amount: int


def keys(rows):
    return [row.pKey for row in rows]


def race(*calls):
    start = Barrier(len(calls))

    def run(call):
        connection.ensure_connection()
        start.wait()
        try:
            return call()
        finally:
            connection.close()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


def test_a_day_at_the_desk():
    desk = Queue("desk", lease=timedelta(hours=8), concurrency=3)
    desk.offer_batch(Offer({"n": key}, key=key, priority=int(key == "c")) for key in "abcd")
    assert keys(desk.messages.unassigned()) == list("cabd")

    assert desk.poll(owner="ann").key == "c"
    chosen = desk.claim("a", owner="bo")
    desk.claim("d", owner="ann")
    assert desk.claim("a", owner="ann") is desk.claim("nothing") is None
    anns = desk.messages.owned_by("ann").order_by("pKey")
    assert [row.decoded_payload for row in anns] == [{"n": "c"}, {"n": "d"}]

    assert desk.messages.owned_by("bo").unassign() == 1
    assert (chosen.ack(), keys(desk.messages.unassigned())) == (False, ["a", "b"])
    assert desk.claim("b", owner="bo")

    monday = timezone.now().replace(microsecond=0) + timedelta(days=3)
    assert desk.reject(anns[0].receipt, at=monday) == desk.ack(anns[1].receipt) == 1
    assert (desk.read("c").scheduledAt, desk.read("c").receipt) == (monday, None)
    assert desk.claim("c") is None


@pytest.mark.django_db(transaction=True)
def test_of_several_who_claim_one_item_one_gets_it():
    desk = Queue("desk")
    for key in map(str, range(8)):
        desk.offer(0, key=key)

        got = race(*[lambda key=key, owner=owner: desk.claim(key, owner=owner) for owner in "abc"])

        assert sum(envelope is not None for envelope in got) == 1


def test_a_move_carries_the_message_and_its_trail():
    desk, review = Queue("desk", retry=lambda *_: 0), Queue("review", serializer=JSON(Refund))
    desk.offer({"amount": 5, "why": "late"}, key="k", priority=2, headers={"h": 1}, expires=60)
    before = desk.read("k")
    desk.poll().fail("unsure")
    message = desk.poll(owner="ann")

    assert (message.move(review), message.move(review), desk.has("k")) == (True, False, False)

    row = review.read("k")
    same = ("payload", "priority", "headers", "expiresAt", "createdAt")
    assert [getattr(row, name) for name in same] == [getattr(before, name) for name in same]
    assert [entry["event"] for entry in row.trail] == ["failed", "moved"]
    assert {"owner": "ann", "source": "desk", "to": "review"}.items() <= row.trail[1].items()
    moved = review.poll()
    assert (moved.payload, moved.attempt) == (Refund(5), 1)
    assert review.move(moved.receipt, "desk", key="new", delay=30) == 1
    assert keys(desk.messages.scheduled()) == ["new"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, KeyTaken),
        ({"serializer": Text()}, InvalidPayload),
        ({"serializer": JSON(Refund)}, InvalidPayload),
        ({"using": "other"}, InvalidArgument),
    ],
)
def test_a_refused_move_leaves_everything_where_it_was(options, error):
    desk = Queue("desk")
    desk.offer_batch([Offer({"amount": 1}, key="a"), Offer({"amount": "lots"}, key="k")])
    DelayedMessage.objects.offer("review", "occupant", key="k")
    held = desk.poll_many(2)

    with transaction.atomic():
        with pytest.raises(error):
            desk.move(held, Queue("review", **options))
        assert desk.ack(held) == 2

    assert DelayedMessage.objects.get().payload == b'"occupant"'


@pytest.mark.django_db(transaction=True)
def test_a_move_against_a_lapse_leaves_one_message():
    desk, review = Queue("desk"), Queue("review")
    for key in map(str, range(8)):
        desk.offer(0, key=key)
        lapsing = desk.poll(lease=0.001)

        moved, taken = race(lambda m=lapsing: m.move(review), lambda: desk.poll(wait=0.05))

        assert moved == (taken is None) == review.has(key) == (not desk.has(key))


def test_replies_reach_a_queue_made_on_demand_and_vanish_if_abandoned():
    quotes, messages = Queue("quotes"), DelayedMessage.objects
    for key in ("wanted", "abandoned"):
        quotes.offer(2, key=key, reply_to=f"replies/{key}", expires=60)
        request = quotes.poll()
        request.reply(request.payload * 21)
        request.ack()

    reply = messages.poll("replies/wanted", lease=3600)
    assert (reply.payload, reply.headers) == (42, {"in_reply_to": "wanted"})
    with pytest.raises(InvalidArgument, match="without reply_to"):
        reply.reply("thanks")
    assert list(prune.clear_expired(DelayedMessage, "default")) == []
    with time_machine.travel(timezone.now() + timedelta(seconds=61)):
        assert list(prune.clear_expired(DelayedMessage, "default")) == [1]
    assert reply.ack()
    assert not messages.exists()
