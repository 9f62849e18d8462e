"""The forecast's arithmetic, against a simulation of every message."""

import heapq
import random

import pytest

from django_delayqueue.core.clock import HOUR_MS as HOUR
from django_delayqueue.core.validation import Rate
from django_delayqueue.models.metrics import Hour
from django_delayqueue.status.forecasts import Burst, Workload, by_hour, hour_of, worst_by_hour

pytestmark = pytest.mark.once

MINUTE = 60_000


def simulate(bursts, workload, threads):
    """Each message takes the first free thread, once a place is free and the rate allows."""
    free, ends, starts, worst = [0] * threads, [], [], {}
    for due_at in [burst.due_at for burst in bursts for _ in range(burst.messages)]:
        start = max(due_at, heapq.heappop(free))
        if workload.concurrency and len(ends) == workload.concurrency:
            start = max(start, heapq.heappop(ends))
        if workload.rate and len(starts) >= workload.rate.starts:
            start = max(start, starts[-workload.rate.starts] + workload.rate.period_ms)
        starts.append(start)
        heapq.heappush(free, start + workload.run_time)
        heapq.heappush(ends, start + workload.run_time)
        worst[hour_of(due_at)] = max(worst.get(hour_of(due_at), 0), start - due_at)
    return worst


def random_bursts(choose):
    times = sorted(choose.sample(range(0, 3 * HOUR, 1000), choose.randint(1, 40)))
    return [Burst(at, choose.choice([1, 1, 2, 3, 5, choose.randint(1, 60)])) for at in times]


def test_lateness_and_needs_are_those_of_the_simulation():
    needs = set()
    for choose in map(random.Random, range(300)):
        bursts, threads = random_bursts(choose), choose.randint(1, 12)
        workload = Workload(choose.choice([300, 7000, 90_000, 25 * MINUTE]))
        within = choose.choice([0, MINUTE, 10 * MINUTE])

        hours = by_hour(bursts, workload, threads, within)

        assert {h.start: h.lateness for h in hours} == simulate(bursts, workload, threads)
        assert sum(h.due for h in hours) == sum(burst.messages for burst in bursts)
        for hour in hours:
            needs.add(hour.needs)
            assert simulate(bursts, workload, hour.needs)[hour.start] <= within
            assert (
                hour.needs == 1 or simulate(bursts, workload, hour.needs - 1)[hour.start] > within
            )
    assert len(needs) > 50


def test_concurrency_is_exact_and_a_rate_is_right_to_one_period():
    for choose in map(random.Random, range(300)):
        bursts, threads = random_bursts(choose), choose.randint(1, 12)
        run_time, places = choose.choice([300, 7000, 90_000]), choose.randint(1, 12)
        limited = Workload(run_time, concurrency=places)
        assert worst_by_hour(bursts, limited, threads) == simulate(bursts, limited, threads)

        rate = Rate(choose.randint(1, 30), choose.choice([1000, MINUTE, 10 * MINUTE]))
        instant = Workload(0, rate=rate)
        assert worst_by_hour(bursts, instant, threads) == simulate(bursts, instant, threads)

        both = Workload(run_time, concurrency=places, rate=rate)
        forecast = worst_by_hour(bursts, both, threads)
        for hour, lateness in simulate(bursts, both, threads).items():
            assert 0 <= lateness - forecast[hour] <= max(rate.period_ms, run_time)


def test_a_burst_needs_more_than_an_even_hour():
    second = Workload(1000)
    even = [Burst(at, 1) for at in range(0, HOUR, 1000)]
    assert by_hour(even, second, 4, MINUTE) == [Hour(0, 3600, needs=1, lateness=0)]
    assert by_hour([Burst(0, 3600)], second, 4, MINUTE) == [Hour(0, 3600, 60, 899_000)]


def test_a_billion_messages_hold_up_the_hours_after_them():
    first, later = by_hour([Burst(0, 10**9), Burst(2 * HOUR, 1)], Workload(10), 100, 0)
    assert (first.needs, first.lateness) == (10**9, 10**8 - 10)
    assert (later.needs, later.lateness) == (1389, 10**8 - 2 * HOUR)


@pytest.mark.parametrize(
    ("workload", "needs", "seconds_late", "is_limited"),
    [
        (Workload(1000), 17, 249, False),
        (Workload(1000, attempts=2), 33, 498, False),
        (Workload(1000, concurrency=20), 17, 249, False),
        (Workload(1000, concurrency=2), 2, 499, True),
        (Workload(1000, rate=Rate(100, MINUTE)), 2, 540, True),
        (Workload(1000, attempts=2, rate=Rate(100, MINUTE)), 2, 1080, True),
        (Workload(1000, batch=50), 10, 200, False),
        (Workload(1000, batch=50, concurrency=10), 1, 990, True),
        (None, None, None, False),
    ],
)
def test_a_thousand_at_once_on_four_threads(workload, needs, seconds_late, is_limited):
    lateness = seconds_late and seconds_late * 1000
    expected = Hour(0, 1000, needs, lateness, is_limited)
    assert by_hour([Burst(0, 1000)], workload, 4, MINUTE) == [expected]
