"""Offers, claims and exits on several connections at once. No sweep repairs what they miss."""

import time
from collections import defaultdict
from itertools import count, product
from threading import Lock

import pytest

from django_delayqueue import Groups, Offer, Queue
from django_delayqueue.db.store import Store
from django_delayqueue.groups.claiming import awaits_limits
from django_delayqueue.models import GroupPermit
from tests.groups.helpers import batch, blocked, offer, run_all
from tests.support.interleaving import PATIENCE, with_row_locks
from tests.support.waiting import TIMEOUT, wait_until

pytestmark = pytest.mark.django_db(transaction=True)

ORDERED, ONE_AT_A_TIME = Groups(ordered=True), Groups(concurrency=1)
DEBOUNCED = Groups(debounce=0.001)
SORTS = {"ordered": ORDERED, "concurrency": ONE_AT_A_TIME, "debounce": DEBOUNCED}
for_each_sort = pytest.mark.parametrize("groups", SORTS.values(), ids=SORTS)


@pytest.fixture
def new_queue():
    """A test that tries many interleavings takes a new queue for each."""
    numbers = count()
    return lambda groups, **options: Queue(f"jobs{next(numbers)}", groups=groups, **options)


def run_to_the_end(queue):
    """A group whose row was locked is looked at again a moment later, so this has to wait."""
    ran = []

    def is_empty():
        ran.extend(run_all(queue))
        return not queue.messages.exclude(scheduledAt=None).exists()

    try:
        wait_until(is_empty, PATIENCE, f"the rest of {queue} to run")
    except TimeoutError:
        left = list(queue.messages.values_list("pKey", "scheduledAt", "lockUuid"))
        permits = GroupPermit.objects.filter(queue=queue.name).values_list("holder", "expiresAt")
        pytest.fail(f"Stranded after {ran}: {left}, with the permits {list(permits)}")
    return ran


def next_message(queue):
    return wait_until(queue.poll, PATIENCE, f"a message of {queue}")


@with_row_locks
class TestAnOfferAsTheLastMessageFinishes:
    @for_each_sort
    @pytest.mark.parametrize("key", [None, "a2"])
    def test_is_claimed_in_the_middle_of_the_ack(self, new_queue, at_every_step, groups, key):
        for interruption in at_every_step:
            offer(queue := new_queue(groups), "a1")
            last = next_message(queue)

            def offer_and_work(queue=queue):
                offer(queue, "a2", key=key)
                return run_all(queue)

            _, early = interruption.run(last.ack, offer_and_work)
            assert early + run_to_the_end(queue) == ["a2"]

    @for_each_sort
    @pytest.mark.parametrize("keyed", [True, False])
    def test_has_the_ack_in_its_own_middle(self, new_queue, at_every_step, groups, keyed):
        for interruption in at_every_step:
            offer(queue := new_queue(groups), "a1")
            last = next_message(queue)

            _, early = interruption.run(
                lambda queue=queue: batch(queue, "a3", "a2", keyed=keyed),
                lambda queue=queue, last=last: last.ack() and run_all(queue),
            )
            ran = early + run_to_the_end(queue)
            ran = sorted(ran, reverse=True) if groups is ONE_AT_A_TIME else ran
            assert ran == (["a2"] if groups is DEBOUNCED else ["a3", "a2"])

    @for_each_sort
    def test_is_being_blocked_as_the_ack_commits(self, new_queue, at_every_step, groups):
        for interruption in at_every_step:
            offer(queue := new_queue(groups), "a1")
            last = next_message(queue)
            offer(queue, "a2")

            early, was_acked = interruption.run(queue.poll, last.ack)
            assert was_acked
            assert (early or next_message(queue)).payload == "a2"


def replace(key):
    return lambda queue, running: queue.offer("a new", key=key, group="a")


# What the transaction does, whether a1 is running by then, and what its commit removes and adds.
OPEN = {
    "offers a new key": (replace("a new"), False, None, True),
    "offers no key": (replace(None), False, None, True),
    "offers beside a running one": (replace("a new"), True, None, True),
    "replaces the front": (replace("a1"), False, "a1", True),
    "replaces a blocked one": (replace("a2"), False, "a2", True),
    "replaces a running one": (replace("a1"), True, None, True),
    "drops the front": (lambda queue, _: queue.drop("a1"), False, "a1", False),
    "drops a blocked one": (lambda queue, _: queue.drop("a2"), False, "a2", False),
    "drops a running one": (lambda queue, _: queue.drop("a1"), True, None, False),
    "holds the front": (
        lambda queue, _: queue.messages.filter(pKey="a1").hold(),
        False,
        "a1",
        False,
    ),
    "acks": (lambda _, running: running.ack(), True, None, False),
}


def retrying(queue):
    queue.poll().fail("later")


# What has become of a group's only message, and how a transaction then takes it out of the line.
LAST_LEAVES = {
    "acks": (Queue.poll, lambda _, running: running.ack()),
    "drops a due one": (lambda _: None, lambda queue, _: queue.drop("a1")),
    "drops a retrying one": (retrying, lambda queue, _: queue.drop("a1")),
    "holds a due one": (lambda _: None, lambda queue, _: queue.messages.filter(pKey="a1").hold()),
}

# What keeps a group from running although its front is due, and how that ends.
OBSTACLES = {
    "a pause": (
        lambda queue, running: running.ack() and queue.pause(group="a", duration=10),
        lambda *_: None,
    ),
    "a stop": (
        lambda _, running: running.fail("no"),
        lambda queue, _: queue.history.stopping().skip(),
    ),
    "the place of a dropped message": (
        lambda queue, _: queue.drop("a0") and queue.poll(),
        lambda _, running: running.ack(),
    ),
}


@with_row_locks
class TestAnOpenTransaction:
    def test_of_a_large_claim_holds_up_no_ack(self, new_queue, sessions):
        claimer, other, _ = sessions
        batch(queue := new_queue(ORDERED), "a1", "b1")
        running = queue.poll()
        claimer.begin()
        assert len(claimer(queue.poll_many, 100)) == 1

        assert other(running.ack)

        claimer.end(commits=True)

    @pytest.mark.parametrize("what", OPEN)
    def test_holds_up_nothing_else_and_keeps_the_order(self, new_queue, sessions, what):
        (view, other, _), (action, is_running, removed, adds) = sessions, OPEN[what]
        for groups, commits in product([ORDERED, ONE_AT_A_TIME], [True, False]):
            batch(queue := new_queue(groups), "a1", "a2", "a3")
            running = queue.poll() if is_running else None
            view.begin()
            view(action, queue, running)

            other(offer, queue, "a4", "b1")
            other(lambda queue=queue: batch(queue, "a5", "b2", "a6", keyed=False))
            ran = other(run_all, queue)
            assert [name for name in ran if name[0] == "b"] == ["b1", "b2"]
            view.end(commits)
            if running is not None:
                if what != "acks" or not commits:
                    assert [name for name in ran + run_all(queue) if name[0] == "a"] == []
                running.ack()
            ran = [name for name in ran + run_to_the_end(queue) if name[0] == "a"]

            expected = [f"a{number}" for number in range(1 + is_running, 7)]
            expected = [name for name in expected if not (commits and name == removed)]
            assert sorted(ran) == ["a new"] * (adds and commits) + expected
            if groups is ORDERED:
                assert [name for name in ran if name != "a new"] == expected
                assert "a new" not in ran[: ran.index("a3")]

    @for_each_sort
    @pytest.mark.parametrize("what", LAST_LEAVES)
    def test_that_outlasts_a_timer_strands_nothing(self, new_queue, sessions, clock, groups, what):
        (view, other, _), (before, action) = sessions, LAST_LEAVES[what]
        offer(queue := new_queue(groups, lease=3600, retry=lambda *_: 3600), "a1")
        clock.shift(1)
        last = before(queue)
        view.begin()
        view(action, queue, last)

        other(offer, queue, "a2")
        ran = []
        for _ in range(3):
            clock.shift(1)
            ran += other(run_all, queue)
        view.end(commits=True)
        clock.shift(1)

        assert ran + run_to_the_end(queue) == ["a2"]

    @pytest.mark.parametrize("what", OBSTACLES)
    def test_that_outlasts_an_obstacle_strands_nothing(self, new_queue, sessions, clock, what):
        (view, other, _), (put_up, take_down) = sessions, OBSTACLES[what]
        offer(queue := new_queue(ORDERED, lease=3600, retry=lambda *_: None), "a0")
        put_up(queue, running := queue.poll())
        offer(queue, "a1")
        view.begin()
        view(queue.drop, "a1")

        other(offer, queue, "a2")
        assert (other(queue.poll), blocked(queue)) == (None, ["a2"])
        take_down(queue, running)
        clock.shift(11)
        ran = other(run_all, queue)
        view.end(commits=True)
        clock.shift(1)

        assert ran + run_to_the_end(queue) == ["a2"]

    @pytest.mark.parametrize("what", [name for name in OPEN if "blocked" not in name])
    def test_holds_up_no_offer_that_replaces_the_next_message(self, new_queue, sessions, what):
        (view, other, _), (action, is_running, _, _) = sessions, OPEN[what]
        batch(queue := new_queue(ORDERED), "a1", "a2", "a3")
        running = queue.poll() if is_running else None
        view.begin()
        view(action, queue, running)

        other(lambda: queue.offer("a2 again", key="a2", group="a"))

        view.end(commits=False)
        assert (running or next_message(queue)).ack()
        assert run_to_the_end(queue) == ["a3", "a2 again"]

    @pytest.mark.parametrize("keys", [("a1", "a2"), ("a2", "a1")], ids="-".join)
    @pytest.mark.parametrize("how", ["drop", "move"])
    def test_two_remove_the_first_two_messages(self, new_queue, sessions, keys, how):
        views, worker = dict(zip(keys, sessions, strict=False)), sessions[2]
        endings = product([ORDERED, ONE_AT_A_TIME], [keys, keys[::-1]], [keys, keys[:1], keys[1:]])
        for groups, order_of_ending, committing in endings:
            batch(queue := new_queue(groups), "a1", "a2", "a3", "a4")

            def remove(key, queue=queue):
                queue.drop(key) if how == "drop" else queue.offer("b", key=key, group="b")

            for key, view in views.items():
                view.begin()
                view(remove, key)
            ran = []
            for key in order_of_ending:
                ran += worker(run_all, queue)
                views[key].end(commits=key in committing)
            ran = [name for name in ran + run_to_the_end(queue) if name != "b"]

            expected = [name for name in ("a1", "a2", "a3", "a4") if name not in committing]
            assert (ran if groups is ORDERED else sorted(ran)) == expected


@with_row_locks
@pytest.mark.parametrize("is_claim_interrupted", [True, False])
@pytest.mark.parametrize("action", ["requeue", "skip"])
def test_a_stopped_group_goes_on_as_it_is_claimed(
    new_queue, at_every_step, action, is_claim_interrupted
):
    for interruption in at_every_step:
        offer(queue := new_queue(ORDERED, retry=lambda *_: None), "a1", "a2")
        queue.poll().fail("no")
        assert (queue.poll(), blocked(queue)) == (None, ["a2"])
        offer(queue, "a3")  # which brings the group to the next claim
        go_on = getattr(queue.history.stopping(), action)

        if is_claim_interrupted:
            early, _ = interruption.run(queue.poll, go_on)
        else:
            _, early = interruption.run(go_on, queue.poll)

        ran = [early.payload] if early and early.ack() else []
        assert ran + run_to_the_end(queue) == ["a1", "a2", "a3"][action == "skip" :]


@pytest.mark.parametrize("groups", [ORDERED, Groups(concurrency=2)], ids=["ordered", "concurrency"])
def test_three_consumers_that_block_and_finish_at_once_strand_nothing(new_queue, sessions, groups):
    queue, total, lock = new_queue(groups), 2000, Lock()
    started, running, most = defaultdict(list), defaultdict(int), defaultdict(int)
    deadline = time.monotonic() + 2 * TIMEOUT

    def consume(size):
        while sum(map(len, list(started.values()))) < total and time.monotonic() < deadline:
            messages = queue.poll_many(size, wait=0.05, lease=10 * TIMEOUT)
            with lock:
                for message in messages:
                    started[message.group].append(message.payload)
                    running[message.group] += 1
                    most[message.group] = max(most[message.group], running[message.group])
            queue.messages.exists()  # the work, during which the others go on
            with lock:
                for message in messages:
                    running[message.group] -= 1
            assert queue.ack(messages) == len(messages)

    consumers = [s.thread.submit(consume, n) for s, n in zip(sessions, [5, 20, 50], strict=True)]
    # One message for each group at a time, so that all are stored due, and a claim blocks them.
    for first in range(0, total, 40):
        numbers = range(first, first + 40)
        queue.offer_batch(
            Offer(n, group=f"{n // 400} {n % 40}", key=str(-n) if first % 3 else None)
            for n in numbers
        )
    for consumer in consumers:
        consumer.result()

    assert sorted(n for numbers in started.values() for n in numbers) == list(range(total))
    assert max(most.values()) <= (groups.concurrency or 1)
    if groups.ordered:
        assert [numbers for numbers in started.values() if numbers != sorted(numbers)] == []
    wait_until(lambda: queue.poll() is None and not GroupPermit.objects.exists())


@with_row_locks
def test_a_burst_waits_for_a_front_that_was_locked_as_its_turn_came(sessions):
    queue, other = Queue("jobs", groups=ORDERED), sessions[0]
    queue.offer_batch(Offer(n, group="g") for n in range(2))
    first = queue.poll()
    other.begin()
    other(list, queue.messages.blocked().select_for_update())

    assert first.ack()
    other.end(commits=True)

    assert queue.messages.blocked().count() == 1
    assert awaits_limits(Store.of(queue))
