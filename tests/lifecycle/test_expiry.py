"""No message is given times at which it could never run."""

from datetime import timedelta

import pytest

from django_delayqueue import InvalidArgument, Offer, StepError, Topic
from django_delayqueue.testing import drain

HOUR = timedelta(hours=1)
pytestmark = pytest.mark.usefixtures("clock")


def test_an_offer_that_would_expire_first_is_refused(queue, now):
    topic = Topic("news")
    topic.subscribe(queue)
    for offer in [
        lambda: queue.offer(1, delay=3600, expires=600),
        lambda: queue.offer(1, at=now + HOUR, expires=HOUR),
        lambda: queue.offer_batch([Offer(1), Offer(2, delay=3600, expires=600)]),
        lambda: topic.publish(1, delay=3600, expires=600),
    ]:
        with pytest.raises(InvalidArgument, match="would never run"):
            offer()
    assert not queue.messages.exists()


def test_so_is_a_child(queue):
    queue.handler(lambda message: message.gather("all", [queue.child(1, delay=9, expires=1)]))
    queue.offer(0)

    with pytest.raises(StepError, match="would never run"):
        drain()


def test_a_delayed_reply_has_its_time_from_when_it_is_due(queue, make_queue, clock):
    answers = make_queue("answers")
    queue.offer(1, reply_to=answers, expires=30)
    queue.poll().reply(2, delay=60)
    clock.shift(89)

    assert answers.poll().payload == 2


def test_a_message_cannot_be_rescheduled_past_its_expiry(queue, now):
    queue.offer_batch([Offer(1, key="lasting"), Offer(1, key="brief", expires=HOUR)])
    for put_off in (lambda rows: rows.reschedule(delay=HOUR), lambda rows: rows.shift(2 * HOUR)):
        with pytest.raises(InvalidArgument, match="'brief' expires at"):
            put_off(queue.messages)

    assert {row.scheduledAt for row in queue.messages} == {now}
    assert queue.messages.shift(HOUR / 2) == 2


def test_nor_moved_past_it(queue, make_queue):
    later = make_queue("later")
    queue.offer(1, expires=600)
    message = queue.poll()
    for options in ({}, {"expires": 5}):
        with pytest.raises(InvalidArgument, match="would never run"):
            message.move(later, delay=HOUR, **options)

    assert message.move(later, delay=HOUR, expires=None)
