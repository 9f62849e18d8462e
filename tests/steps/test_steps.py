"""`step` and `sleep`: replay, records and their limits."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_delayqueue import ConfigurationError, Groups, Offer, Outcome, Queue
from django_delayqueue.db.store import Store
from django_delayqueue.lifecycle.prune import prune_history
from django_delayqueue.models import Step
from django_delayqueue.steps import control, journal, sleeps
from django_delayqueue.testing import drain
from tests.steps.helpers import (
    Calls,
    dead_letter,
    on_both_tables,
    run,
    stored,
    under_both_guarantees,
)
from tests.testapp.models import Effect

DAY = 86_400


def sleeper(calls):
    def handle(message):
        message.step("first", calls, f"first {message.payload}")
        message.sleep("pause", DAY)
        return message.step("second", calls, f"second {message.payload}")

    return handle


@on_both_tables
@under_both_guarantees
def test_a_sleeping_workflow_is_a_message_that_is_due_later(flow, now):
    attempts, calls = [], Calls()

    def handle(message):
        attempts.append((message.attempt, message.is_redelivery))
        sleeper(calls)(message)

    queue = flow(handle)
    queue.offer(1)
    drain(until=DAY - 1)
    assert calls == ["first 1"]
    assert queue.messages.scheduled().get().scheduledAt == now + timedelta(1)

    drain(until=DAY)
    assert (calls, attempts) == (["first 1", "second 1"], [(1, False)] * 2)
    assert (queue.messages.count(), stored()) == (0, 0)


def test_the_first_run_gets_the_value_that_a_replay_gets(flow):
    seen = []

    def handle(message):
        seen.append(message.step("pair", lambda name: (name, 1e20, 2**70, "\0é"), name="x"))
        message.sleep("pause", 1)

    flow(handle).offer(None)
    drain(until=1)
    assert seen == [["x", 1e20, 2**70, "\0é"]] * 2


def test_a_repeated_name_is_numbered_and_steps_can_be_added_around_a_live_run(flow):
    calls, deployed = Calls(), []

    def handle(message):
        for name in deployed:
            message.step(name, calls, name)
        for number in range(3):
            assert message.step("loop", calls, number) == number
            message.sleep("pause", 10)

    flow(handle).offer(None)
    drain(until=15)
    deployed.append("new")
    drain(until=30)
    assert calls == [0, 1, "new", 2]


def test_failures_count_from_the_last_new_step(flow):
    tries = Calls()

    def fail_once(number):
        tries(number)
        if tries.count(number) == 1:
            raise OSError

    def handle(message):
        for number in range(4):
            message.step("try", fail_once, number)

    queue = flow(handle, keep=60)
    queue.offer(None, key="k")
    run(until=10)
    assert (tries, queue.result("k").outcome) == ([0, 0, 1, 1, 2, 2, 3, 3], "succeeded")


@pytest.mark.parametrize(("delivery", "effects"), [("at-least-once", 2), ("exactly-once", 1)])
def test_a_dead_letter_keeps_its_records_and_goes_on_from_them(flow, effects):
    broken = [True]

    def note(name):
        Effect.objects.create(key=name)

    def handle(message):
        message.step("before", note, "before")
        message.sleep("pause", 1)
        message.step("after", note, "after")
        if broken:
            raise OSError

    queue = flow(handle)
    queue.offer(None)
    run(until=10)
    assert (dead_letter(queue), Effect.objects.count()) == ("OSError", effects)

    broken.clear()
    assert queue.history.requeue() == 1
    drain(until=1)
    assert sorted(Effect.objects.values_list("key", flat=True)) == ["after", "before"]
    assert (queue.messages.count(), stored()) == (0, 0)


def test_a_step_in_a_transaction_that_rolls_back_runs_again_and_still_runs_out_of_retries(flow):
    calls = Calls()

    def handle(message):
        with transaction.atomic():
            message.step("write", calls)
            raise OSError

    queue = flow(handle)
    queue.offer(None)
    run(until=60)
    assert (len(calls), dead_letter(queue)) == (2, "OSError")


@pytest.mark.parametrize("swallow", [Exception, BaseException])
def test_a_wait_cannot_be_swallowed(flow, swallow):
    calls = Calls()

    def handle(message):
        with suppress(swallow):
            message.sleep("pause", 10)
        with suppress(swallow):
            message.step("next", calls)

    queue = flow(handle)
    queue.offer(None)
    drain()
    assert (calls, queue.messages.scheduled().count()) == ([], 1)
    drain(until=10)
    assert calls == [None]


def test_async_twins_side_by_side_and_in_a_task_group(flow):
    calls = Calls()

    async def later(value):
        await asyncio.sleep(0)
        return calls(value)

    async def handle(message):
        both = await asyncio.gather(message.astep("n", later, 1), message.astep("n", calls, 2))
        async with asyncio.TaskGroup() as group:
            group.create_task(message.asleep("pause", 5))
        return [*both, await message.astep("n", lambda: later(3))]

    queue = flow(handle, keep=60)
    queue.offer(None, key="k")
    drain(until=5)
    assert (queue.result("k").value, sorted(calls)) == ([1, 2, 3], [1, 2, 3])


def test_a_replay_numbers_the_calls_of_asyncio_tasks_as_the_first_run_did(flow):
    async def handle(message):
        async def twice():
            return [await message.astep("n", int, number) for number in (1, 2)]

        await message.astep("before", int)
        numbers = await asyncio.gather(twice(), message.astep("n", int, 3))
        await message.asleep("pause", 5)
        return numbers

    queue = flow(handle, keep=60)
    queue.offer(None, key="k")
    run(until=10)
    assert queue.result("k").value == [[1, 2], 3]


async def same_names(message):
    async def one(item):
        await message.astep("fetch", str, item)
        await message.astep("store", str, item)

    await asyncio.gather(one(1), one(2), return_exceptions=True)


async def either_event(message):
    waits = [asyncio.create_task(message.areceive_event(name)) for name in ("yes", "no")]
    await asyncio.gather(*waits, return_exceptions=True)


async def timeout_in_a_group(message):
    async with asyncio.TaskGroup() as group:
        group.create_task(message.areceive_event("yes", timeout=0))


@pytest.mark.parametrize(
    ("handler", "complaint"),
    [
        (same_names, "StepError: Two asyncio tasks use the name 'store'"),
        (either_event, "StepError: 'no' waits beside 'yes'"),
        (timeout_in_a_group, "EventTimeout: "),
    ],
)
def test_what_goes_wrong_in_an_asyncio_task_is_a_dead_letter_at_once(flow, handler, complaint):
    queue = flow(handler)
    queue.offer(None)
    run()
    assert dead_letter(queue).startswith(complaint)


@pytest.mark.django_db(databases=["default", "other"])
def test_a_wait_is_refused_in_a_transaction_of_any_database(flow):
    queue = flow(in_atomic, using="other")
    queue.offer(None)
    run(until=10)
    assert "cannot be inside atomic()" in dead_letter(queue)


def test_records_are_read_in_one_query_and_a_plain_handler_makes_none(flow):
    def handle(message):
        for _ in range(message.payload):
            message.step("one", int)
        if message.payload:
            message.sleep("pause", 1)
            message.sleep("pause", 1)

    def reads_of_steps(**options):
        with CaptureQueriesContext(connection) as queries:
            drain(**options)
        return sum(q["sql"].startswith("SELECT") and "queue_step" in q["sql"] for q in queries)

    queue = flow(handle)
    queue.offer(0)
    assert reads_of_steps() == 0
    queue.offer(20)
    assert reads_of_steps() == 0
    assert reads_of_steps(until=1) == 1


LEAVING = {
    "drop": lambda queue: queue.drop("k"),
    "delete": lambda queue: queue.messages.delete(),
    "instance": lambda queue: queue.read("k").delete(),
    "discard": lambda queue: queue.cancel("k") and queue.history.delete(),
    "discard one": lambda queue: queue.cancel("k") and queue.history.get().delete(),
    "move": lambda queue: queue.messages.reschedule() and queue.poll().move("other"),
}


@on_both_tables
@pytest.mark.parametrize("leave", LEAVING.values(), ids=LEAVING)
def test_records_go_with_their_message(flow, leave):
    queue = flow(sleeper(calls := Calls()))
    queue.offer(1, key="k")
    drain()
    assert stored() == 2
    assert leave(queue)
    drain(until=2 * DAY)
    assert (calls, stored()) == (["first 1"], 0)


def test_records_stay_with_the_history_and_a_success_is_sent_again_from_the_start(flow, clock):
    queue = flow(sleeper(calls := Calls()), keep=DAY)
    queue.offer(1)
    drain(until=DAY)
    assert (stored(), queue.history.requeue()) == (3, 1)
    drain(until=DAY)
    assert (calls, stored()) == (["first 1", "second 1"] * 2, 6)

    clock.shift(3 * DAY)
    assert (sum(prune_history([Store.of(queue)])), stored()) == (2, 0)


@on_both_tables
@pytest.mark.parametrize("others", [[], ["new"], ["k"]], ids=str)
@pytest.mark.parametrize("group", [None, "g"])
def test_offering_the_key_again_starts_afresh(flow, now, others, group):
    queue = flow(sleeper(calls := Calls()), groups=group and Groups(ordered=True))
    queue.offer(1, key="k", at=now, group=group)
    drain()
    assert queue.offer(1, key="k", at=now, group=group).outcome is Outcome.IGNORED
    assert queue.offer(9, key="k", can_update=False).outcome is Outcome.IGNORED
    assert stored() == 2

    offers = [Offer(2, key=key, group=group) for key in ["k", *others]]
    assert (queue.offer_batch(offers)[0].outcome, stored()) == (Outcome.UPDATED, 0)

    drain(until=3 * DAY)
    assert sorted(set(calls)) == ["first 1", "first 2", "second 2"]


@under_both_guarantees
def test_a_handler_may_go_on_in_a_new_version_of_its_own_message(flow):
    calls = Calls()

    def handle(message):
        message.step("work", calls, message.payload)
        message.sleep("pause", 1)
        if message.payload < 2:
            message.step("again", lambda: queue.offer(message.payload + 1, key="k").key)

    queue = flow(handle, keep=60)
    queue.offer(0, key="k")
    drain(until=10)
    assert (calls, queue.history.succeeded().count()) == ([0, 1, 2], 3)


@pytest.mark.parametrize("groups", [Groups(ordered=True), Groups(debounce=1)], ids=repr)
@pytest.mark.parametrize("wait", ["sleep", "event"])
def test_a_wait_keeps_the_turn_of_its_group(flow, clock, groups, wait):
    calls = Calls()

    def handle(message):
        message.step("start", calls, f"start {message.payload}")
        message.sleep("pause", 100) if wait == "sleep" else message.receive_event("go")
        message.step("end", calls, f"end {message.payload}")

    queue = flow(handle, groups=groups)
    queue.offer(1, key="1", group="a")
    clock.shift(1)
    drain()
    queue.offer(2, key="2", group="a")
    assert drain(until=50) == 0

    queue.send_event("1", "go"), queue.send_event("2", "go")
    drain(until=300)
    assert calls == ["start 1", "end 1", "start 2", "end 2"]


@pytest.mark.parametrize(
    "options", [{"concurrency": 1}, {"groups": Groups(concurrency=1)}], ids=str
)
def test_a_wait_frees_its_place(flow, options):
    queue = flow(lambda message: message.receive_event("go"), **options)
    queue.offer_batch(Offer(n, key=str(n), group="a") for n in range(3))
    assert drain() == 3
    assert queue.claim("1") is None


def test_an_operator_ends_a_sleep_but_rescheduling_does_not(flow):
    queue = flow(sleeper(calls := Calls()))
    queue.offer(1, key="k")
    drain()
    queue.messages.reschedule()
    drain()
    assert calls == ["first 1"]

    assert control.end_sleep(row := queue.read("k"))
    drain()
    assert calls == ["first 1", "second 1"]
    assert not control.end_sleep(row)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("options", "runs"), [({}, 1), ({"timeout": 30}, 2)], ids=str)
def test_a_sleep_that_is_shorter_than_a_replay_is_spent_in_the_run(
    flow, clock, monkeypatch, is_async, options, runs
):
    async def pass_time(seconds, sleep=asyncio.sleep):
        clock.shift(seconds)
        await sleep(0)

    def plain(message):
        message.sleep("over", 0)
        message.sleep("short", 4)

    async def on_the_loop(message):
        await message.asleep("over", 0)
        await message.asleep("short", 4)

    monkeypatch.setattr(sleeps, "REPLAY_MS", 5000)
    monkeypatch.setattr(sleeps, "LONGEST_RUN", 60)
    monkeypatch.setattr(asyncio, "sleep", pass_time)
    monkeypatch.setattr(time, "sleep", clock.shift)
    flow(on_the_loop if is_async else plain, **options).offer(None)
    assert drain(until=9) == runs


def test_a_sleep_that_has_not_begun_cannot_be_ended(flow):
    answers = []

    def handle(message):
        try:
            message.sleep("pause", DAY)
        finally:
            answers.append(control.end_sleep(queue.read("k")))

    queue = flow(handle)
    queue.offer(None, key="k")
    drain()
    assert (answers, control.end_sleep(queue.read("k"))) == ([False], True)


@pytest.mark.parametrize("state", ["live", "cancelled", "succeeded"])
def test_an_operator_retries_from_a_step(flow, state):
    calls = Calls()

    def handle(message):
        message.step("a", calls, "a")
        message.step("b", calls, message.receive_event("go"))
        message.sleep("pause", 5)

    queue = flow(handle, keep=60)
    queue.offer(None, key="k")
    queue.send_event("k", "go", "b")
    drain(until=5 if state == "succeeded" else 0)
    if state == "cancelled":
        queue.cancel("k")
    row = queue.read("k") or queue.history.get()

    assert not control.retry_from(row, "no such step")
    assert control.retry_from(row, Step.objects.get(sort="receive").pk)

    drain(until=5)
    assert calls == ["a", "b", "b"]
    queue.history.delete()
    assert (queue.messages.count(), stored()) == (0, 0)


def in_atomic(message):
    with transaction.atomic():
        message.sleep("pause", 1)


async def nothing():
    pass


MISUSES = {
    "result of the step 'odd' is not serializable": lambda m: m.step("odd", set),
    "result of the step 'big' is too large": lambda m: m.step("big", lambda: "x" * 5_000_000),
    "'inner' is inside the step 'outer'": lambda m: m.step("outer", m.step, "inner", int),
    "'called' needs a function, not int": lambda m: m.step("called", 3),
    "'late' is async": lambda m: m.step("late", nothing),
    "'n' (call 4) is one step too many": lambda m: [m.step("n", int) for _ in range(9)],
    "cannot be inside atomic()": in_atomic,
}


@under_both_guarantees
@pytest.mark.parametrize("complaint", MISUSES)
def test_a_misuse_names_its_cause(flow, monkeypatch, complaint):
    monkeypatch.setattr(journal, "MAX_STEPS", 3)
    queue = flow(MISUSES[complaint])
    queue.offer(None)
    run(until=10)
    assert complaint in dead_letter(queue)


BAD_ARGUMENTS = {
    "is too long: 201 characters": ("step", ["x" * 201, int], {}),
    "must be a string, not list": ("sleep", [[], 1], {}),
    "contains a NUL": ("receive_event", ["\0"], {}),
    "is empty": ("gather", ["", []], {}),
    "duration must be zero or more": ("sleep", ["pause", -1], {}),
    "duration must be a timedelta": ("sleep", ["pause", "1h"], {}),
    "duration is out of range": ("sleep", ["pause", timedelta(days=365 * 7990)], {}),
    "until must be a datetime": ("sleep", ["pause"], {"until": 5}),
    "either a duration or until": ("sleep", ["pause"], {}),
    "timeout must be zero or more": ("receive_event", ["go"], {"timeout": -1}),
    "a list of names, not str": ("receive_any", ["go"], {}),
    "from 1 to 100 names": ("receive_any", [[]], {}),
    "name of an event must be a string": ("receive_any", [["go", 1]], {}),
    "needs a list, not int": ("gather", ["parts", 3], {}),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("complaint", BAD_ARGUMENTS)
def test_a_bad_argument_is_a_dead_letter_at_once(flow, complaint, is_async):
    call, args, kwargs = BAD_ARGUMENTS[complaint]

    async def on_the_loop(message):
        await getattr(message, f"a{call}")(*args, **kwargs)

    queue = flow(on_the_loop if is_async else lambda m: getattr(m, call)(*args, **kwargs))
    queue.offer(None)
    run()
    assert dead_letter(queue).startswith("StepError: ")
    assert complaint in dead_letter(queue)


def test_a_record_of_another_sort_is_a_dead_letter_at_once(flow):
    calls = Calls()

    def handle(message):
        if calls:
            message.sleep("first", 1)
        sleeper(calls)(message)

    queue = flow(handle)
    queue.offer(1)
    run(until=2 * DAY)
    assert "'first' was recorded as a step, and is now a sleep" in dead_letter(queue)
    assert queue.history.get().failureCount == 1


def test_a_plain_step_in_an_async_handler_is_refused_before_it_runs(flow):
    calls = Calls()

    async def handle(message):
        message.step("plain", calls)

    queue = flow(handle)
    queue.offer(None)
    run(until=10)
    assert calls == []
    assert "astep" in dead_letter(queue)


def test_what_cannot_be_replayed_refuses_steps(db):
    def step(message):
        message.step("first", pytest.fail)

    Queue("once", delivery="at-most-once").handler(step)
    Queue("batch").handler(batch=2)(lambda messages: step(messages[0]))
    for name, reason in {
        "once": "at-most",
        "batch": "batch",
    }.items():
        Queue.named(name).offer(None)
        with pytest.raises(ConfigurationError, match=reason):
            drain(name)
    Queue("polled").offer(None)
    with pytest.raises(ConfigurationError, match="poll"):
        step(Queue.named("polled").poll())


def test_a_stale_run_records_nothing(flow):
    calls = Calls()

    def take_over():
        Store.of(queue).rows.update(lockUuid="another worker's")

    def handle(message):
        message.step("first", take_over)
        calls()

    queue = flow(handle)
    queue.offer(None)
    drain()
    assert (calls, stored(), queue.messages.running().count()) == ([], 0, 1)
