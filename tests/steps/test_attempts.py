"""`using(retry=...)`: a step's own attempts."""

import asyncio

import pytest
from django.db import IntegrityError, transaction

from django_delayqueue import Backoff, Fail, Retry
from django_delayqueue.core import clock as queue_clock
from django_delayqueue.db.store import Store
from django_delayqueue.models import Step
from django_delayqueue.steps import control
from tests.steps.helpers import Calls, dead_letter, on_both_tables, run, stored
from tests.testapp.models import Effect

THRICE = Backoff(max_attempts=3, first=10, jitter=0)


class Flaky(list):
    """A step's function that fails so many times, and notes the seconds at which it is called."""

    def __init__(self, times, error=OSError):
        self.times, self.error, self.began = times, error, queue_clock.now_ms()

    def __call__(self):
        self.append((queue_clock.now_ms() - self.began) // 1000)
        if len(self) <= self.times:
            raise self.error(len(self))
        return "shipped"


def plain(ship, undo):
    def handle(message):
        try:
            result = message.using(retry=THRICE).step("ship", ship)
        except (OSError, Fail) as error:
            result = message.step("refund", undo, f"refunded after {error}")
        message.sleep("rest", 100)
        return result

    return handle


def on_the_loop(ship, undo):
    async def handle(message):
        try:
            result = await message.using(retry=THRICE).astep("ship", ship)
        except (OSError, Fail) as error:
            result = await message.astep("refund", undo, f"refunded after {error}")
        await message.asleep("rest", 100)
        return result

    return handle


each_handler = pytest.mark.parametrize(
    ("handler", "delivery"),
    [(plain, "at-least-once"), (plain, "exactly-once"), (on_the_loop, "at-least-once")],
)


def played(flow, handler, until=1000):
    queue = flow(handler, keep=6000)  # its own policy would give up after two failures
    queue.offer(None, key="k")
    run(until=until)
    return queue


@on_both_tables
@each_handler
@pytest.mark.parametrize(("failures", "result"), [(2, "shipped"), (3, "refunded after 3")])
def test_it_is_called_until_its_attempts_are_used_up(flow, handler, failures, result):
    queue = played(flow, handler(ship := Flaky(failures), undo := Calls()))
    assert (ship, queue.result("k").value, len(undo)) == ([0, 10, 30], result, failures - 2)
    assert Step.objects.get(name="ship").details == {"attempts": 3}


@each_handler
def test_fail_ends_the_attempts_and_retry_uses_none(flow, handler):
    queue = played(flow, handler(ship := Flaky(9, Fail), Calls()))
    assert (ship, queue.result("k").value) == ([0], "refunded after 1")
    queue.handlers.clear()
    queue = played(flow, handler(ship := Flaky(4, Retry), Calls()))
    assert (ship, queue.result("k").value) == ([0, 1, 3, 6, 10], "shipped")


@each_handler
def test_a_replay_does_not_bring_an_attempt_forward_but_an_operator_can(flow, handler):
    queue = played(flow, handler(ship := Flaky(1), Calls()), until=0)
    queue.messages.reschedule()
    run()
    assert (ship, queue.messages.scheduled().count()) == ([0], 1)
    queue.messages.hold()
    assert control.end_sleep(queue.read("k"))
    queue.messages.unhold()
    run()
    assert ship == [0, 0]


def test_the_count_survives_a_crash(flow):
    def ship():
        if len(flaky) == 1:  # from here on it can write nothing, as if it were dead
            Store.of(queue).rows.update(lockUuid="a dead worker's")
        flaky()

    flaky = Flaky(9)
    queue = played(flow, plain(ship, Calls()), until=0)
    run(until=1000)
    assert (len(flaky), queue.result("k").value) == (4, "refunded after 4")


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])
def test_the_last_exception_makes_a_dead_letter_and_a_requeue_starts_counting_again(flow):
    ship = Flaky(5)
    queue = played(flow, lambda message: message.using(retry=THRICE).step("ship", ship))
    assert (len(ship), dead_letter(queue)) == (3, "OSError: 3")
    record = Step.objects.get()
    assert (record.result["summary"], record.details) == ("OSError: 3", {"attempts": 3})
    queue.history.requeue()
    run(until=1000)
    assert (len(ship), queue.result("k").value) == (6, "shipped")


@pytest.mark.parametrize("delivery", ["exactly-once"])
def test_exactly_once_keeps_no_write_of_a_failed_attempt(flow):
    def ship():
        Effect.objects.create(key=f"attempt {len(calls)}")
        if calls(len(calls)) < 2:
            with transaction.atomic(savepoint=False):
                raise IntegrityError

    calls = Calls()
    played(flow, plain(ship, Calls()))
    assert Effect.objects.get().key == "attempt 2"


def test_steps_side_by_side_keep_their_own_times(flow):
    quick, slow, calls = Flaky(2), Flaky(1), Calls()

    async def both_at_once(message):
        await message.astep("before", calls, "before")
        rarely, often = message.using(retry=lambda *_: 500), message.using(retry=THRICE)
        return await asyncio.gather(rarely.astep("slow", slow), often.astep("quick", quick))

    assert played(flow, both_at_once).result("k").value == ["shipped"] * 2
    assert (quick, slow, calls) == ([0, 10, 30], [0, 500], ["before"])


def test_an_attempt_is_made_beside_a_wait_for_an_event(flow):
    ship = Flaky(2)

    async def handle(message):
        step = message.using(retry=THRICE).astep("ship", ship)
        return await asyncio.gather(message.areceive_event("paid"), step)

    queue = played(flow, handle)
    assert (ship, queue.messages.blocked().count()) == ([0, 10, 30], 1)
    queue.send_event("k", "paid", 20)
    run()
    assert queue.result("k").value == [20, "shipped"]


def in_atomic(message):
    with transaction.atomic():
        message.using(retry=THRICE).step("ship", pytest.fail)


MISUSES = {
    "retry must be a policy": lambda m: m.using(retry=3),
    "such as Backoff(), not <class": lambda m: m.using(retry=Backoff),
    "policy of the step 'ship' failed": lambda m: m.using(retry=lambda *_: "1h").step("ship", next),
    "result of the step 'odd' is not": lambda m: m.using(retry=THRICE).step("odd", set),
    "cannot be inside atomic()": in_atomic,
}


@pytest.mark.parametrize("complaint", MISUSES)
def test_a_misuse_names_its_cause(flow, complaint):
    queue = played(flow, MISUSES[complaint], until=5)
    assert complaint in dead_letter(queue)
    queue.history.delete()
    assert stored() == 0
