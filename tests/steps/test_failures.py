"""A step that raises: retried, or recorded if the handler goes on from it."""

import asyncio
import json
import subprocess
from contextlib import suppress
from decimal import Decimal
from urllib.error import HTTPError

import pytest
from django.core.exceptions import ValidationError
from django.db import transaction

from django_delayqueue import EventTimeout, Fail, Interrupted, Retry, StepError
from django_delayqueue.db.store import Store
from django_delayqueue.models import Step
from django_delayqueue.steps import control
from tests.steps.helpers import Calls, dead_letter, on_both_tables, run, under_both_guarantees
from tests.testapp.models import Effect


class Declined(Exception):
    def __init__(self, card, *, code=None, response=None):
        super().__init__(f"Card {card} was declined.")
        self.code, self.response = code, response


def failing(calls, times=1, name="charge"):
    def function():
        calls(name)
        if calls.count(name) <= times:
            raise Declined(7, code="funds")
        return "paid"

    return function


def order(calls, then=lambda error: None):
    def handle(message):
        try:
            message.step("charge", failing(calls))
        except Declined as error:
            message.step("cancel", calls, "cancel")
            message.sleep("cool off", 10)
            then(error)
            return error.code
        return message.step("ship", calls, "ship")

    return handle


def async_order(calls, then=lambda error: None):
    async def handle(message):
        try:
            await message.astep("charge", failing(calls))
        except Declined as error:
            await message.astep("cancel", calls, "cancel")
            await message.asleep("cool off", 10)
            then(error)
            return error.code
        return await message.astep("ship", calls, "ship")

    return handle


each_handler = pytest.mark.parametrize(
    ("handler", "delivery"),
    [(order, "at-least-once"), (order, "exactly-once"), (async_order, "at-least-once")],
)


def played(flow, handler, until=60, **options):
    queue = flow(handler, keep=600, **options)
    queue.offer(None, key="k")
    run(until=until)
    return queue


@on_both_tables
@each_handler
def test_a_replay_takes_the_branch_that_a_failure_led_to(flow, handler):
    queue = played(flow, handler(calls := Calls()))
    assert (calls, queue.result("k").value) == (["charge", "cancel"], "funds")


def again(error):
    raise error


def wrapped(error):
    raise RuntimeError("No payment.") from error


def put_off(error):
    raise Retry(1) from error


@each_handler
@pytest.mark.parametrize("escape", [again, wrapped, put_off])
def test_one_that_escapes_later_is_a_dead_letter_and_a_requeue_clears_it(flow, handler, escape):
    queue = played(flow, handler(calls := Calls(), escape))
    dead = queue.history.failed().get()
    assert dead.failureCount == 1
    assert "Card 7 was declined." in dead.lastError

    queue.history.requeue()
    assert sorted(Step.objects.values_list("name", flat=True)) == ["cancel", "cool off"]
    run()
    assert calls == ["charge", "cancel", "charge", "ship"]


def test_a_retry_from_a_later_step_keeps_the_failure_for_good(flow):
    calls, ends = Calls(), [again, lambda error: again(Fail("no")), lambda error: None]
    queue = played(flow, order(calls, lambda error: ends.pop(0)(error)))
    assert control.retry_from(queue.history.get(), Step.objects.get(name="cancel").pk)
    run(until=60)
    queue.history.requeue()
    run(until=60)
    assert (calls, queue.result("k").value) == (["charge", "cancel", "cancel"], "funds")


def test_a_requeue_clears_a_timeout_that_escaped_later(flow):
    def handle(message):
        try:
            return message.receive_event("paid", timeout=5)
        except EventTimeout:
            message.step("nudge", int)
            raise

    queue = played(flow, handle)
    queue.history.requeue()
    queue.send_event("k", "paid", 20)
    run()
    assert queue.result("k").value == 20


@each_handler
def test_another_error_on_that_branch_is_retried_and_stays_on_it(flow, handler):
    calls = Calls()
    queue = played(flow, handler(calls, lambda error: failing(calls, 2, "mail")()))
    queue.history.requeue()
    run(until=60)
    assert (calls, queue.result("k").value) == (["charge", "cancel", *["mail"] * 3], "funds")


@pytest.mark.parametrize("leave", [again, wrapped, put_off])
def test_a_failure_that_ends_the_run_is_retried(flow, leave):
    calls = Calls()

    def handle(message):
        try:
            return message.step("charge", failing(calls))
        except Declined as error:
            leave(error)

    assert played(flow, handle).result("k").value == "paid"


@under_both_guarantees
def test_a_loop_around_one_name_makes_each_try_once(flow):
    calls = Calls()

    def handle(message):
        for tries in range(1, 9):
            with suppress(Declined):
                message.step("charge", failing(calls, 3))
                message.sleep("settle", 5)
                return tries
            message.sleep("back off", 5)
        return "gave up"

    assert (played(flow, handle).result("k").value, len(calls)) == (4, 4)


def test_a_run_that_dies_in_the_next_step_has_recorded_the_failure(flow, clock):
    calls = Calls()

    def cancel():
        calls("cancel")
        if calls.count("cancel") == 1:  # from here on it can write nothing, as if it were dead
            Store.of(queue).rows.update(lockUuid="a dead worker's")

    def handle(message):
        try:
            message.step("charge", failing(calls))
        except Declined:
            message.step("cancel", cancel)

    queue = flow(handle)
    queue.offer(None)
    run()
    clock.shift(86_400)
    run()
    assert calls == ["charge", "cancel", "cancel"]


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_rollback_of_the_next_step_does_not_undo_the_failure(flow, is_caught):
    calls = Calls()

    def handle(message):
        try:
            message.step("charge", failing(calls))
        except Declined:
            with suppress(*[Declined] * is_caught), transaction.atomic():
                message.step("cancel", failing(calls, name="cancel"))
            message.sleep("cool off", 5)
            return "cancelled"

    assert (played(flow, handle).result("k").value, calls.count("charge")) == ("cancelled", 1)


@pytest.mark.parametrize("cause", ["timeout", "stopping"])
def test_an_interruption_inside_atomic_does_not_undo_the_failure(flow, cause):
    calls = Calls()

    def handle(message):
        try:
            message.step("charge", failing(calls))
        except Declined:
            with transaction.atomic():
                message.step("cancel", calls, "cancel")
                if calls.count("cancel") == 1:
                    raise Interrupted(cause) from None
            return "cancelled"

    assert (played(flow, handle).result("k").value, calls.count("charge")) == ("cancelled", 1)


@pytest.mark.parametrize("delivery", ["exactly-once"])
def test_exactly_once_rolls_the_failure_back_with_the_branch_that_it_led_to(flow):
    calls = Calls()

    def handle(message):
        try:
            message.step("charge", failing(calls))
        except Declined:
            message.step("cancel", lambda: Effect.objects.create(key="cancelled").key)
            raise OSError from None
        message.step("ship", lambda: Effect.objects.create(key="shipped").key)

    played(flow, handle)
    assert Effect.objects.get().key == "shipped"


def test_a_failure_that_is_the_last_call_is_in_the_history(flow):
    def handle(message):
        with suppress(Declined):
            message.step("charge", failing(Calls()))

    played(flow, handle)
    assert Step.objects.get().sort == "failed"


def replayed(flow, error):
    caught = []

    def handle(message):
        try:
            message.step("charge", again, error)
        except Exception as raised:
            caught.append(raised)
        message.sleep("pause", 1)

    played(flow, handle)
    assert [each is error for each in caught] == [True, False]
    return caught[1]


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (Declined(7, code="funds"), ["code", "response"]),
        (KeyError("é\0"), ["args"]),
        (FileNotFoundError(2, "No such file", "a.txt"), ["errno", "filename"]),
        (ConnectionError(OSError("inner")), []),
        (json.JSONDecodeError("Bad", "{x", 1), ["pos", "doc"]),
        (subprocess.CalledProcessError(3, ["ls"]), ["returncode", "cmd"]),
        (ValidationError({"card": ["Expired."]}), ["message_dict"]),
        (ValidationError("%(n)s is over 1.", "max", {"n": Decimal(2)}), ["messages", "code"]),
        (ValidationError(["Expired.", "Stolen."]), ["messages"]),
        (HTTPError("http://bank.example/", 402, "Pay", None, None), ["code", "reason", "url"]),
        (ExceptionGroup("both", [KeyError(1), Declined(2)]), ["message"]),
        (Retry(5), ["delay_ms"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_exception_is_rebuilt_as_its_own_class(flow, error, attributes):
    rebuilt = replayed(flow, error)
    assert (type(rebuilt), str(rebuilt)) == (type(error), str(error))
    assert all(getattr(rebuilt, name) == getattr(error, name) for name in attributes)


def test_the_error_of_full_clean_keeps_its_fields_and_codes(flow):
    with pytest.raises(ValidationError) as refusal:
        Effect(key="").full_clean()

    rebuilt = replayed(flow, refusal.value)
    assert rebuilt.message_dict == refusal.value.message_dict
    assert rebuilt.error_dict["key"][0].code == "blank"


def test_the_body_of_a_rebuilt_http_error_is_missing_and_not_empty(flow):
    with pytest.raises(ValueError, match="closed"):
        replayed(flow, HTTPError("http://bank.example/", 402, "Pay", None, None)).read()


def test_an_attribute_that_is_not_json_is_missing_and_not_none(flow):
    rebuilt = replayed(flow, Declined(7, code="funds", response=object()))
    assert (rebuilt.code, hasattr(rebuilt, "response")) == ("funds", False)


def test_one_that_cannot_be_rebuilt_is_a_step_error(flow):
    class Local(Exception):
        pass

    rebuilt = replayed(flow, Local("No luck"))
    assert type(rebuilt) is StepError
    assert "'charge' failed earlier with Local: No luck." in str(rebuilt)


def test_a_stored_name_of_something_that_is_no_exception_is_never_called(flow):
    queue = played(flow, order(Calls()), until=0)
    record = Step.objects.get(name="charge")
    Step.objects.filter(pk=record.pk).update(result=record.result | {"class": "pytest:fail"})
    run(until=60)
    assert "cannot be rebuilt as pytest.fail" in dead_letter(queue)


async def chain(message):
    for number in range(3):
        await message.astep(f"other/{number}", asyncio.sleep, 0.01)


async def in_gather(message, charge):
    results = await asyncio.gather(charge, chain(message), return_exceptions=True)
    return again(results[0]) if isinstance(results[0], Exception) else results[0]


async def in_task_group(message, charge):
    async with asyncio.TaskGroup() as group:
        group.create_task(chain(message))
        task = group.create_task(charge)
    return task.result()


async def in_the_background(message, charge):
    task = asyncio.create_task(charge)
    await chain(message)
    return await task


@pytest.mark.parametrize("beside", [in_gather, in_task_group, in_the_background])
@pytest.mark.parametrize(("times", "outcome"), [(1, "succeeded"), (99, "failed")])
def test_steps_beside_a_failure_do_not_make_it_final(flow, beside, times, outcome):
    calls = Calls()

    async def handle(message):
        return await beside(message, message.astep("charge", failing(calls, times)))

    assert played(flow, handle).result("k").outcome == outcome
    # A recorded step starts the count of failures again, so each of the other three may add a try.
    assert 2 <= len(calls) <= min(times + 1, 5)


@pytest.mark.parametrize(("escapes", "outcome"), [(False, "succeeded"), (True, "failed")])
def test_a_nested_task_goes_on_from_the_failure_of_a_task_that_it_started(flow, escapes, outcome):
    calls = Calls()

    async def handle(message):
        async def fulfil():
            charge = message.astep("charge", failing(calls))
            [paid] = await asyncio.gather(charge, return_exceptions=True)
            name = "ship" if paid == "paid" else "cancel"
            await message.astep(name, calls, name)
            return paid

        [paid] = await asyncio.gather(fulfil())
        if message.attempt == 1:
            raise paid if escapes else OSError

    assert (played(flow, handle).result("k").outcome, calls) == (outcome, ["charge", "cancel"])


def test_each_task_keeps_its_own_branch(flow):
    calls = Calls()

    async def handle(message):
        async def pay(name, times):
            try:
                return await message.astep(name, failing(calls, times, name))
            except Declined:
                return await message.astep(f"cancel {name}", str, "cancelled")

        bare = message.astep("c", failing(calls, 1, "c"))
        results = await asyncio.gather(pay("a", 1), pay("b", 0), bare, return_exceptions=True)
        await message.asleep("pause", 5)
        return list(map(str, results))

    assert played(flow, handle).result("k").value == ["cancelled", "paid", "Card 7 was declined."]
    assert sorted(calls) == ["a", "b", "c"]
