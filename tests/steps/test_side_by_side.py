"""Steps in several asyncio tasks replay as they first ran."""

import asyncio
from contextlib import suppress

import pytest

from django_delayqueue.steps import calls, side_by_side
from tests.steps.helpers import Calls, dead_letter, run


@pytest.fixture
def impatient(monkeypatch):
    for module in (calls, side_by_side):
        monkeypatch.setattr(module, "PATIENCE", 0.02)


def played(flow, handler):
    queue = flow(handler, keep=600)
    queue.offer(None, key="k")
    run(until=60)
    return queue


def racers(message, calls, *, fast_fails=False):
    """The one that starts second wins."""
    won = asyncio.Event()

    async def slow():
        calls("slow")
        await won.wait()
        return "slow"

    async def fast():
        calls("fast")
        if fast_fails:
            raise KeyError("fast")
        return "fast"

    return won, [asyncio.create_task(message.astep(f.__name__, f)) for f in (slow, fast)]


async def as_completed(tasks):
    try:
        return await next(iter(asyncio.as_completed(tasks)))
    except KeyError as error:
        return error.args[0]


async def first_completed(tasks):
    [done], _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    return done.exception().args[0] if done.exception() else done.result()


@pytest.mark.parametrize("race", [as_completed, first_completed])
@pytest.mark.parametrize("loser", ["awaited", "left running", "cancelled"])
@pytest.mark.parametrize("fast_fails", [False, True])
def test_a_race_has_the_same_winner_in_every_replay(flow, race, loser, fast_fails):
    calls, winners = Calls(), []

    async def handle(message):
        won, tasks = racers(message, calls, fast_fails=fast_fails)
        winners.append(await race(tasks))
        tasks[0].cancel() if loser == "cancelled" else won.set()
        if loser == "awaited":
            await tasks[0]
        await message.asleep("pause", 5)
        await message.asleep("pause", 5)

    assert played(flow, handle).result("k").outcome == "succeeded"
    assert (winners, calls) == (["fast"] * 3, ["slow", "fast"])


def test_a_winner_that_is_slower_to_ask_in_the_replay_still_wins(flow):
    winners = []

    async def handle(message):
        async def racer(name, delay):
            await asyncio.sleep(delay)
            return await message.astep(name, str, name)

        delays = (0.05, 0) if winners else (0, 0.05)
        both = list(map(racer, "ab", delays))
        winners.append([await each for each in asyncio.as_completed(both)])
        await message.asleep("pause", 5)

    played(flow, handle)
    assert winners == [["a", "b"]] * 2


def test_a_replay_that_takes_another_path_waits_for_no_record_for_ever(flow, impatient):
    paths = [["a", "gone", "b", "c"], ["c", "new", "b", "a"]]

    async def handle(message):
        names = paths.pop(0)
        got = [await asyncio.create_task(message.astep(name, str, name)) for name in names]
        await message.asleep("pause", 5)
        return got

    assert played(flow, handle).result("k").value == ["c", "new", "b", "a"]


@pytest.mark.parametrize("has_timeout_later", [True, False])
def test_a_step_that_timed_out_does_so_again_unless_the_timeout_is_gone(
    flow, request, has_timeout_later
):
    calls = Calls()
    if not has_timeout_later:
        request.getfixturevalue("impatient")

    async def handle(message):
        async def quote():
            calls("quote")
            if len(calls) == 1:
                limit.reschedule(0)
                await asyncio.Event().wait()
            return "quoted"

        answer = "timed out"
        with suppress(TimeoutError):
            async with asyncio.timeout(0.1 if calls and has_timeout_later else None) as limit:
                answer = await message.astep("quote", quote)
        await message.asleep("pause", 5)
        return answer

    expected = ("timed out", 1) if has_timeout_later else ("quoted", 2)
    assert (played(flow, handle).result("k").value, len(calls)) == expected


def test_a_wait_lets_the_steps_beside_it_end(flow):
    calls = Calls()

    async def slow(name):
        calls(name)
        await asyncio.sleep(0.05)

    async def handle(message):
        async def twice():
            await message.astep("first", asyncio.sleep, 0.02)
            await message.astep("second", slow, "second")

        async with asyncio.TaskGroup() as group:
            group.create_task(message.astep("slow", slow, "slow"))
            group.create_task(twice())
            group.create_task(message.asleep("pause", 5))

    assert played(flow, handle).result("k").outcome == "succeeded"
    assert calls == ["slow", "second"]


def test_tasks_that_reach_one_name_in_no_fixed_order_are_refused(flow):
    async def handle(message):
        stored = asyncio.Event()

        async def one(item):
            if item:
                await stored.wait()
            await message.astep("store", str, item)
            stored.set()

        await asyncio.gather(one(1), one(0))

    assert "Two asyncio tasks use the name 'store'" in dead_letter(played(flow, handle))


def test_tasks_may_use_one_name_one_after_the_other(flow):
    async def handle(message):
        got = []
        for pair in ((1, 2), (3, 4)):
            got += await asyncio.gather(*(message.astep("n", int, number) for number in pair))
        await message.asleep("pause", 5)
        return got

    assert played(flow, handle).result("k").value == [1, 2, 3, 4]
