from itertools import repeat

import pytest
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_delayqueue import ChildFailed, Fail, Groups, InvalidArgument, Queue
from django_delayqueue.db.store import Store
from django_delayqueue.lifecycle.prune import clear_expired
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.steps import children
from django_delayqueue.steps.repair import sweep_workflows
from django_delayqueue.testing import drain
from tests.steps.helpers import (
    Calls,
    dead_letter,
    on_both_tables,
    run,
    stored,
    under_both_guarantees,
)


@pytest.fixture
def family(flow):
    """A parent, with the key "k", that gathers a child for each number in its payload."""

    def declare(handler, numbers=(0, 1, 2), *, gather=(), child=(), **options):
        kids = flow(handler, "kids", **options)

        def handle(message):
            parents.runs += 1
            given = [kids.child(number, **dict(child)) for number in message.payload]
            results = message.gather("all", given, **dict(gather))
            return [r.outcome if isinstance(r, ChildFailed) else r for r in results]

        parents = flow(handle, "parents", keep=60)
        parents.runs = 0
        parents.offer(list(numbers), key="k")
        return parents, kids

    return declare


def double(message):
    return 2 * message.payload


def child_of(kids, number):
    return kids.messages.filter(pKey__endswith=f"00{number}")


@on_both_tables
@under_both_guarantees
def test_a_parent_resumes_once_with_the_results_in_order(family):
    parents, kids = family(None, range(5))
    drain(parents)
    assert (parents.messages.blocked().count(), kids.messages.due().count()) == (1, 5)
    for message in reversed(kids.poll_many(5)):
        assert parents.messages.blocked().exists()
        message.ack(result=message.payload * 2)
        assert not message.ack(result="a second time")

    drain(parents)
    assert (parents.result("k").value, parents.runs) == ([0, 2, 4, 6, 8], 2)
    parents.history.delete()
    assert stored() == 0


@pytest.mark.parametrize(
    "options",
    [{"delivery": "at-most-once"}, {"keep": 60}, {"groups": Groups(ordered=True)}],
    ids=str,
)
def test_children_of_any_queue_with_groups_and_delays(family, options):
    parents, _ = family(double, child={"group": "g", "delay": 5}, **options)
    drain(until=4)
    assert parents.messages.blocked().exists()
    drain(until=5)
    assert parents.result("k").value == [0, 2, 4]


def test_a_parent_goes_on_when_the_stopped_group_of_its_children_does(family):
    calls = Calls()

    def handle(message):
        calls(message.payload)
        if len(calls) == 1:
            raise Fail("no")
        return message.payload

    parents, kids = family(handle, child={"group": "g"}, groups=Groups(ordered=True))
    run(until=60)
    assert (calls, parents.messages.blocked().count()) == ([0], 1)
    kids.history.requeue()
    run(until=60)
    assert parents.result("k").value == [0, 1, 2]


def test_children_that_a_debounce_merges_all_get_its_result(family):
    parents, _ = family(double, child={"group": "g"}, groups=Groups(debounce=1))
    drain(until=5)
    assert parents.result("k").value == [4, 4, 4]


def test_a_batch_of_children_updates_its_parent_once(family, django_assert_max_num_queries):
    parents, kids = family(None, range(200))
    drain(parents)
    messages = kids.poll_many(200)
    with django_assert_max_num_queries(25):
        assert kids.ack(messages) == 200
    assert parents.messages.due().exists()


def test_an_empty_gather_returns_at_once(family):
    parents, _ = family(double, [])
    assert (drain(), parents.result("k").value) == (1, [])


def test_children_that_end_before_their_parent_is_suspended(flow):
    kids = flow(None, "kids")

    def handle(message):
        try:
            return message.gather("all", [kids.child(1)])
        finally:
            kids.ack(kids.poll_many(9), result="early")

    parents = flow(handle, keep=60)
    parents.offer(None, key="k")
    drain()
    assert parents.result("k").value == ["early"]


def lapse(kids, clock):
    for _ in range(6):
        kids.claim(child_of(kids, 1).get().pKey, lease=1)
        clock.shift(1)


ENDINGS = {
    "failed": lambda kids, _: kids.claim(child_of(kids, 1).get().pKey).fail(Fail("no")),
    "failed by lapses": lapse,
    "cancelled": lambda kids, _: child_of(kids, 1).cancel(),
    "dropped": lambda kids, _: kids.drop(child_of(kids, 1).get().pKey),
    "dropped by the ORM": lambda kids, _: child_of(kids, 1).delete(),
    "replaced": lambda kids, _: kids.offer(9, key=child_of(kids, 1).get().pKey),
    "moved": lambda kids, _: kids.claim(child_of(kids, 1).get().pKey).move("kids"),
    "expired": lambda kids, _: (
        child_of(kids, 1).update(expiresAt=1),
        sum(clear_expired(kids.messages.model, "default")),
    ),
}


@on_both_tables
@pytest.mark.parametrize("how", ENDINGS)
def test_however_a_child_ends_its_parent_hears_of_it_once(family, clock, how):
    parents, kids = family(double, gather={"return_exceptions": True})
    drain(parents)
    ENDINGS[how](kids, clock)
    kids.history.delete()
    drain()
    assert (parents.result("k").value, parents.runs) == ([0, how.split()[0], 4], 2)


def test_a_result_that_is_not_json_is_a_failure_for_the_parent(family):
    parents, _ = family(lambda message: {message.payload}, [0])
    run()
    assert "failed with ResultNotStored: The result is not serializable" in dead_letter(parents)


def test_an_at_most_once_child_whose_worker_died_is_not_run_again(family, clock):
    parents, kids = family(calls := Calls(), [0], delivery="at-most-once")
    drain(parents)
    kids.messages.update(trail=[{"event": "started"}])
    run()
    assert calls == []
    assert "may not run again" in dead_letter(parents)


@under_both_guarantees
@pytest.mark.parametrize("first", ["nothing", "retry the child", "discard the child"])
def test_a_requeue_reruns_only_the_children_that_killed_the_parent(family, first):
    calls, broken = Calls(), [True]

    def handle(message):
        if calls(message.payload) in (1, 2) and broken:
            raise Fail("no")
        return message.payload

    parents, kids = family(handle, range(4))
    run(until=60)
    assert dead_letter(parents) == (
        "ChildFailed: Child 1 of the gather 'all' failed with Fail: no. "
        "2 of its 4 children did not succeed."
    )
    broken.clear()
    if first != "nothing":
        kids.history.requeue() if first == "retry the child" else kids.history.delete()
        drain()

    assert parents.history.requeue() == 1
    drain()
    assert (parents.result("k").value, calls) == ([0, 1, 2, 3], [0, 1, 2, 3, 1, 2])
    assert not ArchivedMessage.objects.failed().exists()


def test_a_child_that_is_retried_in_time_counts_as_a_success(family):
    parents, kids = family(None, [0, 1])
    drain(parents)
    first, second = kids.poll_many(2)
    first.fail(Fail("no"))
    kids.history.requeue()
    second.ack(result="second")
    assert parents.messages.blocked().exists()
    kids.poll().ack(result="first")
    drain(parents)
    assert parents.result("k").value == ["first", "second"]


def test_a_failure_that_the_parent_has_dealt_with_stays_as_it_was(flow):
    kids, seen = flow(None, "kids"), []

    def handle(message):
        seen.append(message.gather("all", [kids.child(0)], return_exceptions=True)[0].error)
        message.sleep("pause", 5)

    flow(handle).offer(None)
    drain()
    kids.poll().fail(Fail("no"))
    drain()
    kids.history.requeue()
    kids.poll().ack()
    drain(until=5)
    assert seen == ["Fail: no"] * 2


@pytest.fixture
def tree(flow):
    """Each message has two children, down to leaves that wait for ten seconds."""
    leaves = Calls()

    def handle(message):
        if not message.payload:
            message.sleep("pause", 10)
            return message.step("leaf", leaves, 1)
        return sum(message.gather("halves", [queue.child(message.payload - 1) for _ in "ab"]))

    queue = flow(handle, keep=60)
    queue.offer(3, key="k")
    drain()
    assert queue.messages.count() == 15
    return queue, leaves


@on_both_tables
def test_cancelling_takes_the_descendants_and_a_requeue_brings_them_back(tree):
    queue, leaves = tree
    assert (queue.cancel("k"), queue.cancel("k")) == (True, False)
    assert list(queue.history.values_list("outcome", flat=True)) == ["cancelled"] * 15
    assert drain(until=20) == 0

    assert queue.history.filter(pKey="k").requeue() == 1
    drain(until=20)
    assert (queue.history.get(pKey="k").result, len(leaves)) == (8, 8)


@pytest.mark.parametrize("how", ["drop", "replace", "expire"])
def test_children_do_not_outlive_a_parent_that_has_gone(tree, how):
    queue, leaves = tree
    if how == "expire":
        queue.messages.filter(pKey="k").update(expiresAt=1)
        sum(clear_expired(DelayedMessage, "default"))
    else:
        queue.drop("k") if how == "drop" else queue.offer(0, key="k", delay=99)
    drain(until=20)
    assert (leaves, queue.history.filter(outcome="cancelled").count()) == ([], 14)
    queue.history.delete()
    assert stored() == 0


def test_the_sweep_repairs_what_went_behind_the_queues_back(family):
    parents, kids = family(double, gather={"return_exceptions": True})
    drain(parents)
    stores = [Store.of(parents)]
    assert sum(sweep_workflows(stores, whole=False)) == 0
    kids.poll().ack(result="acked")
    Store.of(kids).rows._raw_delete("default")

    assert sum(sweep_workflows(stores, whole=False)) == 1

    drain()
    assert parents.result("k").value == ["acked", "lost", "lost"]
    assert sum(sweep_workflows(stores, whole=True)) == 0
    ArchivedMessage._base_manager.all().delete()
    call_command("delayqueue", "prune")
    assert stored() == 0


REFUSED = {
    "too many children: the limit is 250,000": lambda queue: repeat(queue.child(0)),
    "takes what queue.child() returns, not int": lambda queue: [queue.child(0), 1],
    "needs a list, not Child": lambda queue: queue.child(0),
    "Offer 1 of the batch: The payload is not": lambda queue: [queue.child(0), queue.child({1})],
    "it would wait behind its ancestor for ever": lambda queue: [queue.child(0, group="a")],
    "not in the same database": lambda _: [Queue("far", using="other").child(0)],
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_a_bad_gather_offers_nothing_and_names_its_cause(flow, complaint):
    queue = flow(lambda m: m.gather("all", REFUSED[complaint](queue)), groups=Groups(ordered=True))
    queue.offer(None, group="a")
    run(until=10)
    assert complaint in dead_letter(queue)
    assert (queue.messages.count(), stored()) == (0, 0)


def test_a_grandchild_cannot_join_the_group_that_its_ancestor_holds_up(flow):
    middle = flow(lambda message: message.gather("all", [top.child(0, group="a")]), "middle")
    top = flow(lambda m: m.gather("all", [middle.child(0)]), groups=Groups(ordered=True))
    top.offer(None, group="a")
    run()
    assert "behind its ancestor" in dead_letter(middle)


def test_a_child_that_fails_again_before_its_parents_replay_is_not_started_afresh(family):
    calls = Calls()

    def handle(message):
        message.step("charge", calls)
        raise Fail("no")

    parents, kids = family(handle, [0])
    run()
    parents.history.requeue()
    run(kids), run()
    assert (len(calls), kids.history.count(), parents.history.failed().count()) == (1, 1, 1)


def test_a_requeued_parent_does_not_wait_for_children_that_were_discarded(family):
    parents, kids = family(double, [0], gather={"return_exceptions": True})
    drain(parents)
    parents.cancel("k")
    kids.history.delete()
    parents.history.requeue()
    drain()
    assert parents.result("k").value == ["lost"]


def test_depth_is_limited(flow, monkeypatch):
    monkeypatch.setattr(children, "MAX_DEPTH", 2)
    queue = flow(lambda message: message.gather("down", [queue.child(None)]))
    queue.offer(None)
    run()
    summaries = [row.errorSummary for row in queue.history.order_by("pk")]
    assert len(summaries) == 3
    assert "nested too deep: the limit is 2 levels" in summaries[0]


def test_a_child_takes_no_key(flow):
    with pytest.raises(InvalidArgument, match="cannot be given a key"):
        flow(None).child(0, key="mine")


def test_a_replay_reads_its_finished_gathers_together(flow):
    parts, queries = flow(lambda message: message.payload, "parts"), []

    def handle(message):
        with CaptureQueriesContext(connection) as made:
            sums = [sum(message.gather("g", [parts.child(n), parts.child(1)])) for n in range(6)]
        queries.append(len(made))
        return sums

    flows = flow(handle, keep=60)
    flows.offer(None, key="k")
    run(flows, parts)

    assert flows.history.get().result == [1, 2, 3, 4, 5, 6]
    assert queries == [3]  # the records, the gathers and the results
