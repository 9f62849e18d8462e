"""Against a walk through every quarter of an hour that reads the clock on the wall."""

from datetime import UTC, datetime, time, timedelta
from functools import cache
from itertools import takewhile
from zoneinfo import ZoneInfo

import pytest
import time_machine
from dateutil import tz

from django_delayqueue import cron
from django_delayqueue.core import clock
from django_delayqueue.cron.rules import Cron, Daily

STEP = timedelta(minutes=15)
START, END = datetime(2031, 1, 1, tzinfo=UTC), datetime(2032, 1, 1, tzinfo=UTC)
ZONES = ["Europe/Berlin", "America/Los_Angeles", "Australia/Lord_Howe"]
# Santiago changes at midnight, and Troll by two hours.
ODD_ZONES = ["America/Santiago", "Antarctica/Troll"]
FIXED = {
    "0 14 * * *": lambda wall: (wall.hour, wall.minute) == (14, 0),
    "0 0 * * *": lambda wall: (wall.hour, wall.minute) == (0, 0),
    "0 2 * * *": lambda wall: (wall.hour, wall.minute) == (2, 0),
    "15,45 1,2 * * *": lambda wall: wall.hour in (1, 2) and wall.minute in (15, 45),
    "*/15 1-3 * * SUN": lambda wall: 1 <= wall.hour <= 3 and wall.weekday() == 6,
    "0 30 */2 * * *": lambda wall: wall.hour % 2 == 0 and wall.minute == 30,
}
EVERY_HOUR = {
    "30 * * * *": lambda wall: wall.minute == 30,
    "*/15 * * * SUN": lambda wall: wall.weekday() == 6,
}


@cache
def wall_clock(zone):
    moments = [START + STEP * step for step in range((END - START) // STEP)]
    return [(at, at.astimezone(ZoneInfo(zone)).replace(tzinfo=None)) for at in moments]


def walk(zone, matches):
    """The moments at which the clock first reaches or passes a time that matches."""
    (_, reached), *rest = wall_clock(zone)
    found = []
    for moment, wall in rest:
        passed = [reached + STEP * (step + 1) for step in range((wall - reached) // STEP)]
        reached = max(reached, wall)
        if any(map(matches, passed)):
            found.append(moment)
    return found


def year_of(rule):
    times = map(clock.to_datetime, rule.after(clock.to_ms(START)))
    return list(takewhile(lambda at: at < END, times))


@pytest.mark.once
@pytest.mark.parametrize("zone", ZONES + ODD_ZONES)
@pytest.mark.parametrize("expression", FIXED | EVERY_HOUR)
def test_a_year_agrees_with_the_walk_from_wherever_it_is_joined(expression, zone):
    rule, walls = Cron(expression, zone), wall_clock(zone)
    if expression in FIXED:
        expected = walk(zone, FIXED[expression])
    else:
        expected = [at for at, wall in walls[1:] if EVERY_HOUR[expression](wall)]
    assert year_of(rule) == expected

    changes = [i for i in range(1, len(walls)) if walls[i][1] - walls[i - 1][1] != STEP]
    assert len(changes) == 2
    for moment, _ in (each for i in changes for each in walls[i - 12 : i + 12]):
        for joined in (moment, moment - timedelta(milliseconds=1)):
            coming = [clock.to_datetime(at) for at in rule.coming(clock.to_ms(joined))]
            assert coming == [at for at in expected if at > joined][:5]


@pytest.mark.once
@pytest.mark.parametrize("zone", ZONES + ODD_ZONES)
@pytest.mark.parametrize("library", [ZoneInfo, tz.gettz], ids=["zoneinfo", "dateutil"])
def test_daily_agrees_with_the_walk(library, zone):
    times = [time(2, 15), time(0), time(1, 45), time(2), time(23, 30)]
    assert year_of(Daily(times, library(zone))) == walk(zone, lambda wall: wall.time() in times)


@pytest.mark.once
@pytest.mark.parametrize("expression", ["30 2 * * *", "30 * * * *"])
def test_a_dateutil_zone_gives_the_same_ticks(expression):
    zone = "Europe/Berlin"
    assert year_of(Cron(expression, tz.gettz(zone))) == year_of(Cron(expression, zone))


@pytest.mark.once
@pytest.mark.parametrize("zone", ZONES)
def test_a_year_of_installing_and_handling_agrees_with_the_walk(queue, zone):
    queue.cron("night", "15,45 1,2 * * SUN", tz=zone, payload="night")
    queue.daily("day", time(14), tz=zone, payload="day")
    ran = {"night": [], "day": []}
    with time_machine.travel(START, tick=False) as traveller:
        while (now := cron.refresh([queue])) < END:
            traveller.move_to(now)
            for message in queue.poll_many(5):
                assert message.scheduled_at == now
                ran[message.payload].append(now)
                message.ack()
    nightly = FIXED["15,45 1,2 * * *"]
    assert ran["night"] == walk(zone, lambda wall: nightly(wall) and wall.weekday() == 6)
    assert [at.astimezone(ZoneInfo(zone)).time() for at in ran["day"]] == [time(14)] * 365
