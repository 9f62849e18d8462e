"""`unhold` gives a message back the time that it had."""

from datetime import timedelta

import pytest

from django_delayqueue import Backoff, Groups, Offer, Queue
from django_delayqueue.admin import surprises
from django_delayqueue.lifecycle import trail
from django_delayqueue.models import ArchivedMessage
from django_delayqueue.steps import control
from django_delayqueue.testing import drain

HOUR = timedelta(hours=1)


@pytest.fixture
def queue(make_queue, clock):
    return make_queue(retry=Backoff(first=600, jitter=0))


def due_times(queue):
    return dict(queue.messages.values_list("pKey", "scheduledAt"))


def test_each_message_gets_back_its_own_time_and_is_otherwise_unchanged(queue, clock):
    queue.offer(0, key="retrying")
    queue.poll().fail("x")
    queue.offer_batch(Offer(0, key=key, delay=HOUR) for key in ("later", "sooner", "same"))
    queue.messages.filter(pKey="later").shift(72 * HOUR)
    queue.messages.filter(pKey="sooner").reschedule(delay=120)
    before = list(queue.messages.order_by("pk").values())

    assert queue.messages.hold() == 4
    clock.shift(60)
    assert [queue.messages.hold(), queue.messages.shift(HOUR)] == [0, 0]
    assert queue.messages.prioritize(0) == queue.messages.held().count() == 4
    assert queue.messages.unhold() == 4
    assert list(queue.messages.order_by("pk").values()) == before


def test_overdue_messages_keep_their_times_and_their_order(queue, clock, now):
    for key, hours in {"third": 1, "running": 4, "first": 3, "second": 2}.items():
        queue.offer(0, key=key, at=now - hours * HOUR)
    before = due_times(queue)
    assert queue.poll().key == "running"

    queue.messages.hold(force=True)
    clock.shift(60)
    queue.messages.unhold()

    assert due_times(queue) == before
    assert [queue.poll().key for _ in before] == ["running", "first", "second", "third"]


@pytest.mark.parametrize("shift", [0, 1, -24])
def test_a_hold_makes_no_difference_to_a_cancel_and_a_retry(queue, now, shift):
    queue.offer_batch(Offer(0, key=key, delay=24 * HOUR) for key in ("held", "plain"))
    queue.messages.shift(shift * HOUR)
    queue.messages.filter(pKey="held").hold()
    queue.messages.cancel()

    held, plain = (
        [each.name for each in surprises.of_retrying(queue.history.filter(pKey=key))]
        for key in ("held", "plain")
    )

    assert held == plain == ([] if shift < 0 else ["early"])


def test_the_lease_of_a_running_message_is_not_its_due_time(queue, now):
    queue.offer(0, key="k", delay=HOUR)
    queue.messages.reschedule()
    queue.poll(lease=HOUR)
    assert [queue.messages.hold(force=True), queue.messages.unhold()] == [1, 1]
    assert due_times(queue) == {"k": now}


@pytest.mark.parametrize(
    "end_hold",
    [
        lambda q: q.messages.reschedule(delay=2 * HOUR),
        lambda q: q.offer(1, key="k", delay=2 * HOUR),
    ],
    ids=["reschedule", "offer"],
)
def test_a_new_time_ends_a_hold_and_the_old_one_is_forgotten(queue, now, end_hold):
    queue.offer(0, key="k", delay=HOUR)
    queue.messages.hold()
    end_hold(queue)
    assert (due_times(queue), queue.read("k").trail) == ({"k": now + 2 * HOUR}, None)


def test_a_row_that_the_release_held_goes_back_to_its_first_time(queue, now):
    queue.offer(0, key="k", delay=HOUR)
    queue.messages.shift(HOUR)
    queue.messages.update(scheduledAt=None, trail=[1, {"event": "held", "due": "x"}])
    queue.messages.unhold()
    assert due_times(queue) == {"k": now + HOUR}


def test_a_hold_pushes_nothing_out_of_a_full_trail(queue):
    full = [{"event": "started"}, *[{"event": "failed"}] * (trail.MAX_ENTRIES - 1)]
    queue.offer(0, key="k")
    queue.messages.update(trail=full)
    queue.messages.hold()
    queue.messages.unhold()
    assert queue.read("k").trail == full


def test_a_cancel_notes_a_due_time_that_the_archive_would_lose(queue, now):
    queue.offer_batch(Offer(0, key=key, delay=HOUR) for key in ("moved", "same"))
    queue.messages.filter(pKey="moved").shift(HOUR)
    queue.messages.cancel()
    trails = dict(ArchivedMessage.objects.values_list("pKey", "trail"))
    assert (trails["same"], trails["moved"][0]["due"]) == (
        None,
        (now + 2 * HOUR).timestamp() * 1000,
    )


@pytest.mark.usefixtures("db")
class TestWaits:
    def test_an_ordered_group_keeps_its_order_and_its_retry_time(self, clock):
        queue = Queue("hooks", groups=Groups(ordered=True), retry=Backoff(first=600, jitter=0))
        queue.offer_batch(Offer(key, key=key, group="g") for key in "ab")
        queue.poll().fail("x")
        assert (queue.poll(), queue.messages.blocked().count()) == (None, 1)
        assert [queue.messages.hold(), queue.messages.unhold(), queue.poll()] == [2, 2, None]
        clock.shift(600)
        handled = []
        queue.handler(lambda message: handled.append(message.key))
        drain()
        assert handled == ["a", "b"]

    @pytest.mark.parametrize("ends", [False, True])
    @pytest.mark.parametrize("sleeps", [False, True])
    def test_a_wait_goes_on_unless_it_ended_during_the_hold(self, clock, now, sleeps, ends):
        queue = Queue("flows")
        queue.handler(
            lambda m: m.sleep("nap", HOUR) if sleeps else m.receive_event("paid", timeout=HOUR)
        )
        queue.offer(0, key="k")
        drain()
        queue.messages.hold()
        queue.send_event("k", "another")
        if ends:
            assert control.end_sleep(queue.read("k")) if sleeps else queue.send_event("k", "paid")
        queue.messages.unhold()
        assert due_times(queue) == {"k": now if ends else now + HOUR}
