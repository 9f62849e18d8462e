"""Groups with no order: fairness, `concurrency` and `rate`."""

from collections import Counter

import pytest
from django.db.models import Q

from django_delayqueue import Offer
from django_delayqueue.core import clock as queue_clock
from django_delayqueue.db.store import Store
from django_delayqueue.lifecycle.claim import claim_due, look
from django_delayqueue.lifecycle.exits import RELEASED
from django_delayqueue.lifecycle.finish import finish
from django_delayqueue.models import GroupPermit
from django_delayqueue.testing import drain
from tests.groups.helpers import batch, blocked, offer, on_both_tables, payloads, run_all

SORTS = [{}, {"concurrency": 2}, {"rate": "1000/s"}, {"ordered": True}]


@on_both_tables
def test_concurrency_holds_for_each_group(make_queue):
    queue = make_queue(concurrency=2)
    offer(queue, "a1", "a2", "a3", "a4", "b1", "b2", "b3")

    running = queue.poll_many(10)
    assert payloads(running) == ["a1", "b1", "a2", "b2"]
    assert queue.poll() is None

    running[2].ack()
    assert payloads(queue.poll_many(10)) == ["a3"]


def test_a_message_that_waits_for_a_retry_takes_no_place(make_queue, clock):
    queue = make_queue(concurrency=1, retry=lambda *_: 10)
    offer(queue, "a1", "a2", "a3")
    queue.poll().fail("no")
    second = queue.poll()
    clock.shift(10)

    assert (second.payload, queue.poll()) == ("a2", None)
    second.ack()
    assert run_all(queue) == ["a1", "a3"]


def test_a_lapsed_place_is_given_to_another(make_queue, clock):
    queue = make_queue(concurrency=1)
    offer(queue, "a1")
    queue.poll(lease=5)
    offer(queue, "a2", priority=1)
    clock.shift(5)

    second = queue.poll()
    assert (second.payload, queue.poll()) == ("a2", None)
    second.ack()
    assert (queue.poll().attempt, queue.read("a1").lapseCount) == (2, 1)


def test_priority_holds_within_a_group(make_queue):
    queue = make_queue(concurrency=1)
    batch(queue, "a1", "a2", "a3")
    running = queue.poll()
    offer(queue, "a urgent", priority=1)
    assert queue.poll() is None

    running.ack()
    assert run_all(queue) == ["a urgent", "a2", "a3"]


def test_rate_holds_for_each_group_and_is_then_forgotten(make_queue, clock):
    queue, starts = make_queue(rate="2/m"), []
    began = queue_clock.now_ms()
    queue.handler(lambda m: starts.append((m.payload, (queue_clock.now_ms() - began) // 60_000)))
    offer(queue, "a1", "a2", "a3", "a4", "a5", "b1")

    drain(until=3600)

    assert dict(starts) == {"a1": 0, "a2": 0, "b1": 0, "a3": 1, "a4": 1, "a5": 2}
    assert GroupPermit.objects.count() == 0


def claim_ahead(queue, limit, **options):
    """As a worker does that has no free thread."""
    store = Store.of(queue)
    return claim_due(*look(store), limit, lease_ms=60_000, ahead=limit, **options)


def test_a_start_that_is_claimed_ahead_counts_from_its_latest_time(make_queue, clock):
    queue = make_queue(rate="1/10s")
    batch(queue, "a1", "a2")

    assert claim_ahead(queue, 10).start_by == queue_clock.after(500)

    clock.shift(10.49)
    assert queue.poll() is None
    clock.shift(0.2)
    assert queue.poll().payload == "a2"


@pytest.mark.parametrize("ordered", [False, True])
def test_only_an_unstarted_message_returns_its_start(make_queue, clock, ordered):
    queue = make_queue(rate="2/m", ordered=ordered)
    batch(queue, "a1", "a2", "a3", "a4")
    started, unstarted = claim_ahead(queue, 10, batch=5).leases
    started.started_at = queue_clock.now_ms()

    finish(Store.of(queue), {started: RELEASED, unstarted: RELEASED})

    assert run_all(queue) == ["a1"]
    clock.shift(62)
    assert run_all(queue) == ["a2", "a3"]


def test_an_expired_message_holds_up_no_other_under_a_rate(make_queue, clock):
    queue = make_queue(rate="1/h")
    offer(queue, "a1", expires=1)
    offer(queue, "a2")
    clock.shift(2)

    assert run_all(queue) == ["a2"]


@pytest.mark.parametrize("options", [{"ordered": True}, {"debounce": 1}], ids=str)
def test_a_claim_of_short_batches_takes_many_whole_runs(make_queue, clock, settings, options):
    settings.DELAYQUEUE = {**settings.DELAYQUEUE, "MAX_BATCH_SIZE": 14}
    queue = make_queue(**options)
    batch(queue, *[f"{group}{number}" for group in "abcdef" for number in range(3)])
    clock.shift(1)

    def groups_claimed():
        return Counter(lease.group for lease in claim_ahead(queue, 140, batch=10).leases)

    assert groups_claimed() == dict.fromkeys("abcd", 3)
    assert groups_claimed() == dict.fromkeys("ef", 3)


def test_a_rate_needs_few_rows(make_queue):
    queue = make_queue(rate="100/h")
    batch(queue, *[f"a{number}" for number in range(30)])

    assert len(run_all(queue)) == 30
    assert GroupPermit.objects.get().amount == 30


def test_an_ordered_batch_keeps_to_its_rate(make_queue):
    queue, runs = make_queue(ordered=True, rate="2/m"), []
    queue.handler(batch=10)(lambda messages: runs.append(payloads(messages)))
    batch(queue, "a1", "a2", "a3")

    drain(until=3600)

    assert runs == [["a1", "a2"], ["a3"]]


def test_the_queues_own_limits_hold_too(make_queue):
    queue = make_queue(concurrency=2, queue={"concurrency": 3})
    batch(queue, "a1", "a2", "a3", "b1", "b2", "b3")

    running = queue.poll_many(10)
    assert Counter(message.group for message in running) == {"a": 2, "b": 1}
    assert queue.poll() is None
    queue.ack(running)
    assert len(run_all(queue)) == 3


@pytest.mark.parametrize("options", SORTS, ids=str)
@pytest.mark.parametrize("in_a_batch", [True, False])
def test_groups_take_turns(make_queue, clock, options, in_a_batch):
    queue, names = make_queue(**options), [f"{group}{n}" for group in "ab" for n in range(40)]
    batch(queue, *names) if in_a_batch else offer(queue, *names)
    offer(queue, "c1")

    ran = run_all(queue, clock)

    assert sorted(ran) == sorted([*names, "c1"])
    assert ran.index("c1") <= 3
    assert {tuple(sorted(name[0] for name in ran[n : n + 2])) for n in range(6, 70)} == {("a", "b")}


@pytest.mark.parametrize("options", SORTS, ids=str)
def test_a_batch_is_stored_blocked_behind_its_first(make_queue, options):
    queue = make_queue(**options)

    batch(queue, "a1", "a2", "b1", "a3")
    queue.offer_batch([Offer("c", group="c", delay=5), Offer("c", group="c", delay=5)])

    assert blocked(queue) == ["a2", "a3"]


@pytest.mark.parametrize("options", SORTS, ids=str)
def test_a_batch_whose_first_is_ignored_still_runs(make_queue, options):
    queue = make_queue(**options)
    queue.offer("old", key="a1", delay=3600)

    queue.offer_batch(Offer(key, key=key, group="a", can_update=False) for key in ("a1", "a2"))

    assert run_all(queue) == ["a2"]


def test_one_group_can_fill_a_claim(make_queue):
    queue = make_queue()
    batch(queue, *[f"a{number}" for number in range(60)], keyed=False)

    assert payloads(queue.poll_many(50)) == [f"a{number}" for number in range(50)]


@pytest.mark.parametrize("options", SORTS[:3], ids=str)
def test_a_filter_finds_a_blocked_message_whose_group_has_room(make_queue, options):
    queue = make_queue(**options)
    batch(queue, "a1", "a2", "a3")

    assert queue.claim("a3").ack()
    assert queue.poll(where=Q(payload__json="a2")).reject()
    assert sorted(run_all(queue)) == ["a1", "a2"]


def test_a_paused_queue_starts_nothing(make_queue, clock):
    queue = make_queue(rate="1/s")
    batch(queue, "a1", "a2")
    run_all(queue)
    queue.pause()
    clock.shift(2)

    assert queue.poll() is None
    queue.resume()
    assert run_all(queue) == ["a2"]
