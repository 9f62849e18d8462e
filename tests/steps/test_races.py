"""Events and children against the start of a wait, at every statement. No sweep runs."""

import pytest

from django_delayqueue import EventTimeout
from django_delayqueue.lifecycle.exits import SUCCEEDED
from django_delayqueue.models import Step
from django_delayqueue.testing import drain
from django_delayqueue.worker.results import complete
from tests.steps.helpers import stored, under_both_guarantees
from tests.support.interleaving import with_row_locks

pytestmark = pytest.mark.django_db(transaction=True)


@under_both_guarantees
@pytest.mark.parametrize("has_records", [True, False])
def test_an_event_at_any_point_of_the_run_is_received_once(flow, at_every_step, has_records):
    def handle(message):
        if has_records:
            message.step("first", int)
        return message.receive_event("paid")

    queue = flow(handle, keep=60)
    for number, interruption in enumerate(at_every_step):
        queue.offer(None, key="k")
        _, was_live = interruption.run(drain, lambda n=number: queue.send_event("k", "paid", n))
        drain()
        assert (was_live, queue.result("k").value) == (True, number)


@with_row_locks
def test_a_whole_run_at_any_point_of_sending(flow, at_every_step, clock):
    queue = flow(lambda message: message.receive_event("paid"), keep=60)
    for number, interruption in enumerate(at_every_step):
        queue.offer(None, key="k")
        interruption.run(lambda n=number: queue.send_event("k", "paid", n), drain)
        drain()
        assert queue.result("k").value == number


@under_both_guarantees
def test_an_event_as_the_wait_times_out_has_one_outcome(flow, at_every_step, clock):
    seen = []

    def handle(message):
        try:
            seen.append(message.receive_event("paid", timeout=1))
        except EventTimeout:
            seen.append("timeout")
        message.sleep("pause", 1)

    queue, outcomes = flow(handle), set()
    for interruption in at_every_step:
        queue.offer(None, key="k")
        drain()
        clock.shift(1)
        interruption.run(drain, lambda: queue.send_event("k", "paid", "event"))
        drain(until=1)
        assert seen in (["event"] * 2, ["timeout"] * 2)
        assert stored() == 0
        outcomes.add(seen.pop())
        seen.clear()
    assert outcomes == {"event", "timeout"}


@under_both_guarantees
@pytest.mark.parametrize("has_records", [True, False])
def test_an_event_at_any_point_of_starting_afresh_reaches_the_new_run(
    flow, at_every_step, has_records
):
    def handle(message):
        if message.payload == "new":
            return message.receive_event("paid")
        if has_records:
            message.step("first", int)
        return queue.offer("new", key="k").key

    queue = flow(handle, keep=60)
    for number, interruption in enumerate(at_every_step):
        queue.offer("old", key="k")
        _, was_live = interruption.run(drain, lambda n=number: queue.send_event("k", "paid", n))
        drain()
        assert (was_live, queue.result("k").value) == (True, number)


def test_an_event_as_the_run_ends_never_reaches_the_next_message(flow, at_every_step):
    queue, answers = flow(lambda message: message.step("only", int)), set()
    for interruption in at_every_step:
        queue.offer(None, key="k")
        answers.add(interruption.run(drain, lambda: queue.send_event("k", "paid"))[1])
        drain()
        assert (queue.has("k"), Step.objects.count()) == (False, 0)
    assert answers == {True, False}


@under_both_guarantees
def test_the_children_end_at_any_point_of_their_parents_run(flow, at_every_step):
    kids = flow(None, "kids")
    parents = flow(lambda message: message.gather("all", [kids.child(0), kids.child(1)]))

    def end_children():
        return kids.ack(kids.poll_many(2))

    for interruption in at_every_step:
        parents.offer(None)
        _, early = interruption.run(drain, end_children)
        assert early + end_children() == 2
        drain()
        assert (parents.messages.count(), stored()) == (0, 0)


@with_row_locks
def test_the_last_two_children_end_together(flow, at_every_step):
    kids = flow(None, "kids")
    parents = flow(lambda message: message.gather("all", [kids.child(0), kids.child(1)]))
    for interruption in at_every_step:
        parents.offer(None)
        drain()
        one, other = kids.poll_many(2)
        assert interruption.run(one.ack, other.ack) == (True, True)
        assert (drain(), stored()) == (1, 0)


@with_row_locks
def test_a_view_that_has_locked_a_parent_holds_up_only_its_last_child(flow, sessions):
    (view, worker, _), kids = sessions, flow(None, "kids")
    parents = flow(lambda message: message.gather("all", [kids.child(0), kids.child(1)]))
    parents.offer(None, key="k")
    drain()
    kids.offer("unrelated")
    first, last, unrelated = [message._lease for message in kids.poll_many(3)]

    def ack(*leases):
        return worker(lambda: complete(first.store, dict.fromkeys(leases, SUCCEEDED), wait=False))

    view.begin()
    view(parents.send_event, "k", "note")
    assert list(ack(first).stored) == [first]
    done = ack(last, unrelated)
    assert (list(done.stored), done.locked) == ([unrelated], [last])
    view.end(commits=True)

    assert list(ack(last).stored) == [last]
    assert (drain(), stored()) == (1, 0)


def test_a_run_whose_records_are_deleted_under_it_repeats_and_invents_nothing(flow, at_every_step):
    kids, seen = flow(lambda message: message.payload, "kids"), []

    def handle(message):
        message.step("first", seen.append, "first")
        message.step("report", seen.append, message.gather("all", map(kids.child, [1, 2])))

    parents = flow(handle)
    for interruption in at_every_step:
        parents.offer(None, key="k")
        drain(parents), drain(kids)
        interruption.run(lambda: drain(parents), lambda: parents.drop("k"))
        assert seen in (["first"], ["first", [1, 2]])
        seen.clear()


def test_a_drop_at_any_point_of_a_run_stops_its_steps_and_leaves_no_record(flow, at_every_step):
    seen = []
    queue = flow(lambda message: [message.step(name, seen.append, name) for name in "abc"])
    stopped_after = set()
    for interruption in at_every_step:
        queue.offer(None, key="k")
        interruption.run(drain, lambda: queue.drop("k"))
        assert stored() == 0
        stopped_after.add("".join(seen))
        seen.clear()
    assert stopped_after >= {"a", "ab", "abc"}
