from datetime import timedelta
from random import Random

import pytest
from django.db import transaction

from django_delayqueue import EventTimeout, Groups, InvalidArgument, Offer
from django_delayqueue.models import DelayedMessage, Step
from django_delayqueue.steps import events
from django_delayqueue.testing import drain
from tests.steps.helpers import (
    Calls,
    dead_letter,
    on_both_tables,
    run,
    stored,
    under_both_guarantees,
)
from tests.support.reading import analyse, reading, start_afresh


def receiving(*names, timeout=None):
    def handle(message):
        received = []
        for name in names:
            try:
                received.append(message.receive_event(name, timeout=timeout))
            except EventTimeout:
                received.append("timeout")
        return received

    return handle


@on_both_tables
@under_both_guarantees
def test_a_message_is_blocked_until_its_event_comes(flow):
    queue = flow(receiving("paid"), keep=60)
    queue.offer(None, key="k")
    drain(until=timedelta(days=999))
    assert queue.send_event("k", "other")
    assert (queue.messages.blocked().count(), drain()) == (1, 0)

    assert queue.send_event("k", "paid", {"amount": 20})

    assert (drain(), queue.result("k").value) == (1, [{"amount": 20}])
    assert not queue.send_event("k", "paid")


@under_both_guarantees
def test_early_events_wait_and_each_is_taken_once_in_order(flow):
    queue = flow(receiving("a", "b", "a", "a"), keep=60)
    queue.offer(None, key="k", delay=10)
    for name, payload in [("a", 1), ("a", None), ("b", 3)]:
        queue.send_event("k", name, payload)
    assert drain() == 0
    drain(until=10)
    queue.send_event("k", "a", 4)
    drain()
    assert queue.result("k").value == [1, 3, None, 4]


@under_both_guarantees
def test_a_timeout_is_recorded_and_a_late_event_goes_to_the_next_receiver(flow, clock):
    queue = flow(receiving("paid", "paid", timeout=10), keep=60)
    queue.offer(None, key="k")
    drain(until=15)
    queue.send_event("k", "paid", "late")
    drain()
    assert queue.result("k").value == ["timeout", "late"]


@under_both_guarantees
@pytest.mark.parametrize(("sent_after", "received"), [(10, [7, "timeout"]), (11, ["timeout", 7])])
def test_the_deadline_decides_however_late_the_replay_is(flow, clock, sent_after, received):
    queue = flow(receiving("paid", "paid", timeout=10), keep=600)
    queue.offer(None, key="k")
    drain()
    clock.shift(sent_after)
    queue.send_event("k", "paid", 7)
    clock.shift(60)
    drain(until=10)
    assert queue.result("k").value == received


@under_both_guarantees
@pytest.mark.parametrize("timeout", [None, 0])
def test_an_event_that_comes_while_the_handler_runs(flow, timeout):
    def handle(message):
        message.step("send", queue.send_event, "k", "paid", 7)
        return message.receive_event("paid", timeout=timeout)

    queue = flow(handle)
    queue.offer(None, key="k")
    drain()
    assert (queue.has("k"), stored()) == (False, 0)


def test_an_uncaught_timeout_is_a_dead_letter_at_once_and_a_requeue_waits_again(flow):
    queue = flow(lambda message: message.receive_event("paid", timeout=10))
    queue.offer(None, key="k")
    run(until=60)
    assert dead_letter(queue).startswith(
        "EventTimeout: No event 'paid' came by 2031-03-01 12:00:10"
    )
    assert queue.history.get().failureCount == 1

    queue.history.requeue()
    drain()
    assert queue.send_event("k", "paid")
    drain()
    assert (queue.has("k"), stored()) == (False, 0)


@on_both_tables
@under_both_guarantees
@pytest.mark.parametrize("keep", [0, 60])
@pytest.mark.parametrize("groups", [None, Groups(ordered=True)], ids=["plain", "ordered"])
def test_a_workflow_that_starts_afresh_passes_its_events_on(flow, keep, groups):
    got = Calls()

    def handle(message):
        for _ in range(2):
            message.step("note", got, (message.payload, message.receive_event("item")))
        if message.payload == 0:
            message.step("meanwhile", queue.send_event, "k", "item", "f")
        queue.offer(message.payload + 1, key="k", group="g")
        message.receive_event("item")  # it is the new run's by now
        got("taken twice")

    queue = flow(handle, keep=keep, groups=groups)
    queue.offer(0, key="k", group="g")
    assert all(queue.send_event("k", "item", letter) for letter in "abcde")
    drain()
    queue.send_event("k", "item", "g")
    drain()
    assert got == [(index // 2, letter) for index, letter in enumerate("abcdefg")]
    queue.drop("k")
    queue.history.delete()
    assert stored() == 0


@pytest.mark.parametrize("keys", [["k"], ["k", "other", "k"]], ids=str)
def test_a_replacement_from_outside_gets_the_events_that_were_not_received(flow, keys):
    queue = flow(receiving("a", "go", "a", "b"), keep=60)
    queue.offer(None, key="k")
    for name, payload in [("a", 1), ("b", 2), ("a", 3)]:
        queue.send_event("k", name, payload)
    drain()
    queue.offer_batch(Offer(index, key=key) for index, key in enumerate(keys))
    queue.send_event("k", "a", 4)
    queue.send_event("k", "go", 5)
    drain()
    assert queue.result("k").value == [3, 5, 4, 2]


@on_both_tables
def test_a_message_that_is_moved_takes_its_events_along(flow):
    target = flow(receiving("a"), "target", keep=60, model=None)
    queue = flow(lambda message: [message.receive_event("a"), message.move(target, key="new")])
    queue.offer(None, key="k")
    queue.send_event("k", "a", 1), queue.send_event("k", "a", 2)
    drain()
    assert target.result("new").value == [2]
    assert Step.objects.filter(pKey="new").count() == stored() == 2


def test_an_event_is_dropped_with_its_message_and_rolls_back_with_its_sender(flow):
    queue = flow(receiving("paid"))
    queue.offer(1, key="k")
    queue.send_event("k", "paid")
    queue.drop("k")
    queue.offer(2, key="k")
    drain()
    with transaction.atomic():
        DelayedMessage.objects.send_event("flows", "k", "paid")
        transaction.set_rollback(True)
    assert (drain(), queue.messages.blocked().count()) == (0, 1)


def test_an_event_does_not_end_a_hold(flow):
    queue = flow(receiving("paid"))
    queue.offer(None, key="k")
    drain()
    queue.messages.hold()
    queue.send_event("k", "paid")
    assert drain() == 0
    queue.messages.unhold()
    assert (drain(), queue.has("k")) == (1, False)


def test_too_many_waiting_events_are_refused_and_the_transaction_goes_on(flow, monkeypatch):
    monkeypatch.setattr(events, "MAX_WAITING_EVENTS", 2)
    queue = flow(receiving("a", "b"))
    queue.offer(None, key="k")
    assert [queue.send_event("k", "a") for _ in range(2)] == [True, True]
    with pytest.raises(InvalidArgument, match="has 2 events that it has not received"):
        queue.send_event("k", "b")
    drain()
    assert queue.send_event("k", "b")


def test_bad_events_are_refused(flow):
    queue = flow(receiving("a"))
    queue.offer(None, key="k")
    with pytest.raises(InvalidArgument, match="payload of the event 'a' is not serializable"):
        queue.send_event("k", "a", {1})
    with pytest.raises(InvalidArgument, match="name of an event is too long"):
        queue.send_event("k", "a" * 201)
    assert stored() == 0


def choosing(*choices, timeout=None):
    def handle(message):
        received = []
        for names in choices:
            try:
                received.append(message.receive_any(names, timeout=timeout))
            except EventTimeout:
                received.append("timeout")
        return received

    return handle


@on_both_tables
@under_both_guarantees
@pytest.mark.parametrize("yes", ["yes", "y" * 200], ids=["short", "long"])
def test_only_an_awaited_event_ends_a_wait_for_any(flow, yes):
    queue = flow(choosing({yes, "no"}), keep=60)
    queue.offer(None, key="k")
    drain()
    queue.send_event("k", "other")
    assert drain() == 0
    queue.send_event("k", yes, 1), queue.send_event("k", "no", 2)
    assert (drain(), queue.result("k").value) == (1, [[yes, 1]])


def test_a_wait_for_any_keeps_to_its_deadline_and_outlasts_a_hold(flow, clock):
    queue = flow(choosing(["ab", "c"], ["c", "ab"], ["c", "d"], timeout=10), keep=60)
    queue.offer(None, key="k")
    drain()
    clock.shift(11)
    queue.send_event("k", "c", "late")
    drain()
    for name, runs in [("ab", 0), ("d", 1)]:
        queue.messages.hold()
        queue.send_event("k", name)
        queue.messages.unhold()
        assert drain() == runs
    assert queue.result("k").value == ["timeout", ["c", "late"], ["d", None]]


@pytest.mark.parametrize("seed", range(4))
def test_each_event_goes_once_to_the_first_wait_that_names_it(flow, seed):
    random = Random(seed)
    waits = [random.sample("abcd", random.randint(1, 3)) for _ in range(12)]

    async def handle(message):
        received = []
        for names in waits:
            random.shuffle(names)  # their order may differ in each replay
            if len(names) == 1:
                received.append([names[0], await message.areceive_event(names[0])])
            else:
                received.append(await message.areceive_any(names))
        return received

    queue, sent = flow(handle, keep=60), []
    queue.offer(None, key="k")
    while queue.send_event("k", name := random.choice("abcd"), len(sent)):
        sent.append([name, len(sent)])
        if random.random() < 0.4:
            drain()
    expected = []
    for names in waits:
        expected.append(next(e for e in sent if e[0] in names and e not in expected))
    assert queue.result("k").value == expected


def test_an_event_that_came_since_the_run_began_costs_no_replay(flow):
    def handle(message):
        for number in range(3):
            message.step("send", queue.send_event, "k", "n", number)
            assert message.receive_event("n") == number

    queue = flow(handle)
    queue.offer(None, key="k")
    assert (drain(), queue.has("k")) == (1, False)


def test_sending_reads_no_earlier_events(flow, monkeypatch):
    monkeypatch.setattr(events, "MAX_WAITING_EVENTS", 100)
    start_afresh()
    queue = flow(receiving(*map(str, range(200))))
    queue.offer(None, key="k")
    for number in range(150):
        queue.send_event("k", str(number))
        if number % 50 == 49:
            drain()
    analyse(Step)
    read = reading(lambda: queue.send_event("k", "150"))
    assert read.rows < 75, repr(read)


def test_the_numbered_events_of_0_2_are_still_received_once(flow):
    queue = flow(receiving("a", "a", "a"), keep=60)
    queue.offer(None, key="k")
    queue.send_event("k", "a", "first")
    drain()
    Step.objects.update(details=None)
    Step.objects.filter(sort="event").update(occurrence=1)
    Step.objects.filter(sort="receive", occurrence=1).update(result=1)
    queue.messages.reschedule()
    assert drain() == 1
    queue.send_event("k", "a", "second"), queue.send_event("k", "a", "third")
    drain()
    assert queue.result("k").value == ["first", "second", "third"]
