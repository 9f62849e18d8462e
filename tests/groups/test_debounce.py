import pytest

from django_delayqueue import Fail, Offer, Queue
from django_delayqueue.groups import debounce
from django_delayqueue.models import GroupPermit
from django_delayqueue.testing import drain
from tests.groups.helpers import batch, blocked, offer, on_both_tables, payloads, run_all

GUARANTEES = ["at-least-once", "exactly-once", "at-most-once"]


@pytest.fixture
def queue(make_queue):
    return make_queue(debounce=5, max_wait=20, keep=3600, retry=lambda *_: 60)


def outcomes(queue):
    return {row.pKey: (row.outcome, row.result) for row in queue.history}


@on_both_tables
def test_a_group_runs_once_it_is_quiet_and_the_others_finish_with_the_newest(queue, clock):
    for name in ("a1", "a2", "a3"):
        offer(queue, name)
        clock.shift(4)
        assert queue.poll() is None
    assert blocked(queue) == ["a1", "a2", "a3"]
    clock.shift(1)

    [message] = queue.poll_many(10)
    assert queue.ack(message.receipt, result=message.payload) == 1

    assert outcomes(queue) == dict.fromkeys(["a1", "a2", "a3"], ("succeeded", "a3"))
    assert (queue.poll(), queue.messages.count(), GroupPermit.objects.count()) == (None, 0, 0)


@pytest.mark.parametrize("key", [None, "the same"])
def test_max_wait_ends_a_burst_that_never_pauses(queue, clock, key):
    ran = []
    for second in range(45):
        queue.offer(second, group="a", key=key)
        ran += run_all(queue)
        clock.shift(1)

    assert ran == [20, 41]


def test_an_offer_during_a_run_leads_to_another_run_after_it(queue, clock):
    offer(queue, "a1")
    clock.shift(5)
    first = queue.poll()
    offer(queue, "a2")
    clock.shift(30)

    assert queue.poll() is None
    first.ack()
    assert run_all(queue) == ["a2"]


@pytest.mark.parametrize("is_offered_again", [False, True])
@pytest.mark.parametrize("ending", ["fail", "lapse"])
def test_a_retry_delivers_what_is_newest_by_then(queue, clock, ending, is_offered_again):
    batch(queue, "a2", "a1")
    clock.shift(5)
    message = queue.poll(lease=60)
    assert message.payload == "a1"
    if ending == "fail":
        message.fail("no")
    if is_offered_again:
        offer(queue, "a3")

    clock.shift(59)
    assert queue.poll() is None
    clock.shift(1)
    assert run_all(queue) == ["a3" if is_offered_again else "a1"]
    assert queue.messages.count() == 0


def test_a_delayed_message_joins_when_it_is_due(queue, clock):
    offer(queue, "a later", delay=100)
    offer(queue, "a1")
    clock.shift(5)
    assert run_all(queue) == ["a1"]

    clock.shift(99)
    assert run_all(queue) == []
    clock.shift(1)
    assert run_all(queue) == ["a later"]


def test_if_the_newest_is_dropped_the_others_still_run(queue, clock):
    batch(queue, "a1", "a2", "a3")
    clock.shift(5)
    queue.poll().fail("no")

    queue.drop("a3")

    assert run_all(queue) == ["a2"]


def test_if_it_is_moved_they_are_done(queue, clock):
    batch(queue, "a1", "a2")
    clock.shift(5)

    queue.poll().move(other := Queue("other"))

    assert (run_all(queue), run_all(other)) == ([], ["a2"])


@pytest.mark.parametrize("delivery", GUARANTEES)
@pytest.mark.parametrize("outcome", ["succeeded", "failed"])
def test_each_gets_the_outcome_under_each_guarantee(make_queue, delivery, outcome):
    queue, ran = make_queue(debounce=5, keep=3600, delivery=delivery), []

    @queue.handler
    def handle(message):
        ran.append(message.payload)
        if outcome == "failed":
            raise Fail("no")

    batch(queue, "a1", "a2", "b1", "a3")
    drain(until=60, raise_errors=False)

    assert sorted(ran) == ["a3", "b1"]
    assert outcomes(queue) == dict.fromkeys(["a1", "a2", "a3", "b1"], (outcome, None))
    assert queue.messages.count() == 0


def test_a_batch_handler_gets_all_of_one_group_in_order(make_queue):
    queue, runs = make_queue(debounce=5, rate="1/h"), []

    @queue.handler(batch=100)
    def digest(messages):
        runs.append(payloads(messages))
        if len(runs) == 1:
            raise ValueError

    names = [f"a{number}" for number in range(30, 0, -1)]
    batch(queue, *names)
    offer(queue, "b1", delay=10)
    drain(until=7200, raise_errors=False)

    assert runs == [names, ["b1"], names]


def test_a_burst_beyond_the_limit_ends_with_its_newest(queue, clock, monkeypatch):
    monkeypatch.setattr(debounce, "MOST_MERGED", 25)
    queue.offer_batch(Offer(f"{group}{n}", group=group) for group in "ab" for n in range(60))
    clock.shift(5)

    ran = run_all(queue)

    assert [name for name in ran if name[0] == "a"] == ["a24", "a49", "a59"]
    assert (len(ran), queue.messages.count()) == (6, 0)


@pytest.mark.parametrize("count", [3, 600])
def test_a_requeue_delivers_the_newest_again(make_queue, clock, count):
    queue = make_queue(debounce=1, retry=lambda *_: None)
    batch(queue, *[f"a{number}" for number in range(count)], keyed=False)
    clock.shift(1)
    queue.poll().fail("no")

    assert queue.history.requeue() == count

    clock.shift(1)
    assert run_all(queue) == [f"a{count - 1}"]
