"""Limits that are set at run time."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_delayqueue import InvalidArgument, Limits, Offer, Queue
from django_delayqueue.db.store import Store
from django_delayqueue.groups import permits
from django_delayqueue.lifecycle.claim import LaneSize, claim_due, look
from django_delayqueue.lifecycle.exits import RELEASED
from django_delayqueue.models import GroupPermit, Permit
from django_delayqueue.worker.results import complete
from tests.groups.helpers import batch, offer, payloads, run_all
from tests.support.reading import analyse, reading, start_afresh


@pytest.fixture(params=["queue", "group"])
def scope(request):
    return "a" if request.param == "group" else None


@pytest.fixture
def filled(make_queue, scope):
    """A queue with 20 messages in the group "a". Its limits are declared where `scope` says."""

    def make(**limits):
        queue = make_queue(**limits) if scope else Queue("jobs", **limits)
        queue.offer_batch(Offer(n, key=str(n), group="a") for n in range(20))
        return queue

    return make


def test_raising_wakes_lowering_interrupts_nothing_and_none_restores(filled, scope):
    queue = filled(concurrency=2)
    running = queue.poll_many(9)
    assert (len(running), queue.poll()) == (2, None)

    queue.set_limits(scope, concurrency=5)
    running += queue.poll_many(9)
    assert (len(running), queue.limits(scope)) == (5, Limits(5, None))

    queue.set_limits(scope, concurrency=1)
    assert queue.ack(running[:4]) == 4
    assert queue.poll() is None

    queue.set_limits(scope, concurrency=None)
    assert (len(queue.poll_many(9)), queue.limits(scope)) == (1, Limits(2, None))
    assert not GroupPermit.objects.filter(setAt__isnull=False).exists()


def test_a_first_limit_counts_what_was_running_before_it(filled, scope, clock):
    queue = filled()
    earlier = queue.poll_many(4)
    queue.set_limits(scope, concurrency=3)
    assert queue.poll() is None
    clock.shift(100)
    assert queue.poll() is None

    queue.ack(earlier[:2])
    clock.shift(30)
    [later] = queue.poll_many(9)

    queue.ack(earlier[2:])
    clock.shift(30)
    rest = queue.poll_many(9)
    assert len(rest) == 2
    queue.ack([later, *rest])
    assert len(run_all(queue)) == 13
    assert not Permit.objects.exists()
    assert GroupPermit.objects.count() == (scope is not None)


def test_a_claim_that_had_not_heard_of_a_first_limit_is_counted_too(filled, scope, clock):
    queue = filled()
    uninformed = look(Store.of(queue))
    queue.set_limits(scope, concurrency=3)
    queue.poll().ack()
    assert len(claim_due(*uninformed, 3, lease_ms=600_000).leases) == 3
    clock.shift(30)
    assert queue.poll() is None


def test_a_replaced_message_counts_while_its_handler_runs(db, clock):
    queue = Queue("jobs")
    queue.offer(1, key="k")
    claim_due(*look(Store.of(queue)), 1, lease_ms=30_000, by_worker=True)
    queue.drop("k")
    queue.offer(2)
    queue.set_limits(concurrency=1)
    assert queue.poll() is None


def test_a_place_is_extended_and_freed_by_whoever_has_the_receipt(filled, scope, clock):
    queue = filled()
    queue.set_limits(scope, concurrency=1)
    receipt = queue.poll(lease=10).receipt
    assert queue.extend(receipt, 600) == 1
    clock.shift(300)
    assert queue.poll() is None

    assert queue.ack(receipt) == 1
    running = queue.poll()
    queue.set_limits(scope, concurrency=None)
    running.ack()
    assert len(queue.poll_many(99)) == 18
    assert not (Permit.objects.exists())
    assert not (GroupPermit.objects.filter(amount__gt=0).exists())


@pytest.mark.parametrize("declared", [{}, {"rate": "100/m"}, {"concurrency": 9}], ids=str)
def test_a_rate(filled, scope, clock, declared):
    queue = filled(**declared)
    queue.set_limits(scope, rate="3/m")
    assert len(run_all(queue)) == 3
    clock.shift(59)
    assert queue.poll() is None
    clock.shift(2)
    assert len(run_all(queue)) == 3
    queue.set_limits(scope, rate=None)
    assert len(run_all(queue)) == 14


def test_starts_under_a_slower_rate_do_not_hold_up_a_quicker_one(filled, scope):
    queue = filled(rate="10/h")
    assert len(run_all(queue)) == 10
    queue.set_limits(scope, rate="5/s")
    assert len(run_all(queue)) == 5


def test_each_limit_is_set_by_itself(filled, scope):
    queue = filled(rate="10/h")
    queue.set_limits(scope, concurrency=4)
    assert queue.limits(scope) == (4, "10/h")
    queue.set_limits(scope, rate="1/s")
    assert queue.limits(scope) == (4, "1/s")
    queue.set_limits(scope, concurrency=None)
    assert queue.limits(scope) == (None, "1/s")


def test_other_groups_keep_the_declared_limits(make_queue):
    queue = make_queue()
    queue.set_limits("a", concurrency=1)
    queue.set_limits("b", rate="2/h")
    batch(queue, "a1", "a2", "b1", "b2", "b3", "c1", "c2", "c3")
    queue.offer("none")
    running = queue.poll_many(20)
    assert sorted(payloads(running)) == ["a1", "b1", "b2", "c1", "c2", "c3", "none"]
    queue.ack(running)
    assert run_all(queue) == ["a2"]


@pytest.mark.parametrize("options", [{"ordered": True}, {"threads": 1}], ids=str)
def test_a_lane_does_not_carry_a_group_past_its_own_rate(make_queue, options):
    queue = make_queue(**options)
    queue.set_limits("a", rate="2/h")
    offer(queue, "a1", "a2", "a3", "a4")
    claimed = claim_due(*look(Store.of(queue)), 1, lease_ms=30_000, lanes=LaneSize(10, 100))
    leases = [*claimed.leases, *[x for each in claimed.followers.values() for x in each]]
    queue.ack([lease.envelope() for lease in leases])
    assert len(leases) + len(run_all(queue)) == 2


def test_a_lane_leaves_no_place_of_a_group_behind(make_queue):
    queue = make_queue(threads=1)
    queue.set_limits("a", concurrency=3)
    offer(queue, "a1", "a2", "b1", "b2")
    store = Store.of(queue)
    claimed = claim_due(*look(store), 1, lease_ms=30_000, by_worker=True, lanes=LaneSize(10, 100))
    assert (len(claimed.leases), claimed.followers) == (1, {})

    complete(store, dict.fromkeys([*claimed.leases, *claimed.unwanted], RELEASED))
    assert not GroupPermit.objects.filter(holder__startswith=permits.PLACE).exists()
    assert len(run_all(queue)) == 4


def test_bad_limits_are_refused(make_queue):
    queue = make_queue(ordered=True)
    for group in (None, "a"):
        for limits in ({}, {"concurrency": 0}, {"concurrency": "2"}, {"rate": 5}, {"threads": 1}):
            with pytest.raises(InvalidArgument):
                queue.set_limits(group, **limits)
    with pytest.raises(InvalidArgument, match="one run at a time"):
        queue.set_limits("a", concurrency=2)
    assert (queue.limits(), queue.limits("a")) == ((None, None), (1, None))


def test_ten_thousand_overrides_do_not_slow_a_claim(make_queue):
    start_afresh()
    queue = make_queue(concurrency=1)
    GroupPermit.objects.bulk_create(
        GroupPermit(f"{permits.LIMITS}{n}", "jobs", f"tenant {n}", 2, permits.NEVER)
        for n in range(10_000)
    )
    analyse(GroupPermit)
    queue.offer_batch(Offer(n, group="tenant 7") for n in range(5))

    read = reading(lambda: queue.ack(running) if len(running := queue.poll_many(9)) == 2 else 0)
    assert queue.messages.count() == 3
    assert read.rows < 400, repr(read)


def test_what_is_set_for_one_queue_costs_another_no_statement(db):
    def statements():
        plain.offer(1)
        with CaptureQueriesContext(connection) as queries:
            plain.poll().ack()
        return len(queries)

    plain, other = Queue("plain"), Queue("other")
    statements()
    before = statements()
    other.set_limits(concurrency=1)
    other.pause(duration=60)
    assert statements() == before
