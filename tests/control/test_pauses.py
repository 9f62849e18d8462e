"""Pausing a queue or a group, by a call and by a handler's `Retry`."""

from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction

from django_delayqueue import ConfigurationError, Groups, InvalidArgument, Offer, Queue, Retry
from django_delayqueue.control import pauses
from django_delayqueue.lifecycle.leftovers import prune_leftovers
from django_delayqueue.models import DelayedMessage, GroupPermit, QueueState
from django_delayqueue.status.overview import Overview
from django_delayqueue.testing import drain
from tests.groups.helpers import batch, offer, payloads, run_all
from tests.support.reading import analyse, multiply, reading, start_afresh

with_any_groups = pytest.mark.parametrize(
    "options", [{}, {"concurrency": 2}, {"rate": "9/s"}, {"ordered": True}], ids=str
)


@with_any_groups
def test_a_paused_group_waits_with_its_later_offers_and_the_others_go_on(make_queue, options):
    queue = make_queue(**options)
    batch(queue, "a1", "a2", "b1")
    queue.pause("a")
    offer(queue, "a3", "b2")

    assert run_all(queue) == ["b1", "b2"]
    assert [queue.is_paused(group) for group in ("a", "b", None)] == [True, False, False]

    queue.resume("a")
    assert not queue.is_paused("a")
    assert run_all(queue) == ["a1", "a2", "a3"]


@with_any_groups
def test_a_group_goes_on_by_itself_and_its_pause_leaves_no_row(make_queue, clock, options):
    queue = make_queue(**options)
    offer(queue, "a1", "a2", "a3")
    running = queue.poll()
    queue.pause("a", duration=60)
    assert running.ack()

    clock.shift(59)
    assert queue.poll() is None
    clock.shift(1.001)
    assert not queue.is_paused("a")
    assert run_all(queue) == ["a2", "a3"]

    clock.shift(2)
    queue.poll()
    assert not GroupPermit.objects.exists()


def test_a_debounced_group_gathers_while_it_is_paused(make_queue, clock):
    queue = make_queue(debounce=1)
    queue.pause("a")
    offer(queue, "a1", "a2")
    clock.shift(5)
    assert queue.poll() is None
    queue.resume("a")
    assert run_all(queue) == ["a2"]


def test_a_queue_is_paused_until_a_time(db, clock, now):
    queue = Queue("jobs")
    queue.offer(1)
    queue.pause(until=now + timedelta(minutes=1))
    assert (queue.poll(), queue.is_paused(), Overview().of("jobs").paused) == (None, True, True)

    clock.shift(60.001)
    assert (queue.is_paused(), Overview().of("jobs").paused) == (False, False)
    assert queue.poll().payload == 1


@pytest.mark.parametrize("group", [None, "a"])
def test_no_pause_shortens_another(make_queue, clock, group):
    queue = make_queue()
    for duration in (10, 60, 30):
        queue.pause(group, duration=duration)
    assert GroupPermit.objects.count() == (group is not None)
    clock.shift(59)
    assert queue.is_paused(group)

    queue.pause(group)
    queue.pause(group, duration=1)
    clock.shift(10**8)
    assert queue.is_paused(group)
    queue.resume(group)
    assert not queue.is_paused(group)


def test_a_pause_is_part_of_the_callers_transaction(make_queue):
    queue = make_queue()
    with transaction.atomic():
        queue.pause("a")
        queue.pause(duration=5)
        transaction.set_rollback(True)
    assert not (queue.is_paused("a"))
    assert not (queue.is_paused())


def test_the_manager_and_the_async_twins(make_queue):
    queue, manager = make_queue(), DelayedMessage.objects
    async_to_sync(manager.apause)("jobs", "a", duration=5)
    async_to_sync(queue.aset_limits)("a", rate="5/s")
    async_to_sync(manager.aset_limits)("jobs", "a", concurrency=3)
    assert async_to_sync(queue.ais_paused)("a")
    assert manager.is_paused("jobs", "a")
    assert async_to_sync(queue.alimits)("a") == manager.limits("jobs", "a") == (3, "5/s")
    manager.resume("jobs", "a")
    assert not queue.is_paused("a")


def test_bad_pauses_are_refused(make_queue, now):
    queue, plain = make_queue(), Queue("plain")
    for call in (plain.pause, plain.resume, plain.is_paused, plain.limits):
        with pytest.raises(ConfigurationError, match=r"groups=Groups\(\)"):
            call("a")
    for options in ({"duration": 1, "until": now}, {"duration": -1}, {"until": 5}, {"group": 60}):
        with pytest.raises(InvalidArgument):
            queue.pause(**options)
    with pytest.raises(InvalidArgument, match='"group" or "queue"'):
        Retry(1, pause=True)
    assert not (GroupPermit.objects.exists())
    assert not (queue.is_paused())


@pytest.mark.parametrize(
    ("pause", "at_once"), [("group", ["a1", "b1"]), ("queue", ["a1"]), (None, ["a1", "b1", "a2"])]
)
def test_a_retry_rests_its_group_or_its_queue_for_as_long(make_queue, pause, at_once):
    queue, calls = make_queue(), []

    @queue.handler
    def call(message):
        calls.append(message.payload)
        if len(calls) == 1:
            raise Retry(60, pause=pause)

    offer(queue, "a1", "b1", "a2")
    drain(queue, until=59)
    assert calls == at_once
    drain(queue, until=61)
    assert sorted(calls) == ["a1", "a1", "a2", "b1"]


@pytest.mark.parametrize("pause", ["group", "queue"])
def test_a_retry_and_its_pause_commit_together(transactional_db, monkeypatch, pause):
    queue = Queue("jobs", groups=Groups())
    offer(queue, "a1")
    message, add = queue.poll(), pauses.add

    def add_and_fail(*arguments):
        add(*arguments)
        raise ZeroDivisionError

    monkeypatch.setattr(pauses, "add", add_and_fail)
    with pytest.raises(ZeroDivisionError):
        message.fail(Retry(60, pause=pause))
    monkeypatch.undo()
    assert queue.messages.running().exists()
    assert not (queue.is_paused())
    assert not (queue.is_paused("a"))

    assert message.fail(Retry(60, pause=pause))
    assert queue.is_paused("a" if pause == "group" else None)


def test_an_at_most_once_message_cannot_run_again_but_rests_its_group(make_queue):
    queue = make_queue(delivery="at-most-once")

    @queue.handler
    def call(message):
        raise Retry(60, pause="group")

    offer(queue, "a1", "a2")
    assert drain(queue, raise_errors=False) == 1
    assert queue.is_paused("a")
    assert queue.history.failed().count() == queue.messages.count() == 1


def test_a_retry_that_has_no_group_to_pause(make_queue):
    grouped, plain = make_queue(), Queue("plain")
    for queue, group in ((grouped, None), (plain, "a")):
        queue.offer(1, key="k", group=group)
        queue.poll().fail(Retry(60, pause="group"))
        assert not queue.is_paused()
    assert grouped.read("k").failureCount == 0
    assert "needs a queue with groups" in plain.read("k").lastError


def test_a_paused_backlog_costs_other_groups_no_reads_and_is_not_late(make_queue, clock):
    start_afresh()
    queue = make_queue()
    queue.pause("a")
    offer(queue, "a1")
    assert queue.poll() is None
    multiply(queue.messages.all(), 12)
    clock.shift(600)
    assert Overview().of("jobs", cap=10).oldest_due_age is None
    queue.offer_batch([Offer("b1", group="b")])
    analyse(DelayedMessage)

    read = reading(lambda: payloads(queue.poll_many(10)))
    assert queue.messages.running().count() == 1
    assert read.rows < 400, repr(read)


def test_what_was_set_for_a_queue_that_has_gone_is_pruned_after_a_month(db, clock):
    gone = DelayedMessage.objects
    gone.pause("rested", duration=60)
    gone.pause("resting", duration=timedelta(days=40))
    gone.set_limits("limited", concurrency=1)

    def left_after(days):
        clock.shift(timedelta(days=days))
        sum(prune_leftovers("default"))
        return set(QueueState.objects.values_list("name", flat=True))

    assert left_after(1) == {"resting", "limited"}
    assert left_after(31) == {"resting"}
    assert left_after(10) == set()
