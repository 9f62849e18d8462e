from datetime import timedelta

import pytest

from django_delayqueue import Groups, Queue, cron
from django_delayqueue.cron import CronMessage, refreshing
from django_delayqueue.db.store import Store
from django_delayqueue.models import DelayedMessage


def declare(queue, how, missed):
    def generate(now):
        at = now.replace(minute=now.minute // 10 * 10, second=0, microsecond=0)
        return [CronMessage(None, at + timedelta(minutes=10))]

    if how == "every":
        queue.every("poll", 600, missed=missed)
    elif how == "cron":
        queue.cron("poll", "*/10 * * * *", missed=missed)
    else:
        queue.schedule("poll", generate, interval=600, missed=missed)


@pytest.mark.parametrize("gate", [False, True], ids=["", "after the gate"])
@pytest.mark.parametrize("how", ["every", "cron", "generated"])
@pytest.mark.parametrize("back_at", [35, 95], ids=["installed", "never installed"])
@pytest.mark.parametrize("missed", ["latest", "all", "skip"])
def test_the_policy_decides_which_missed_ticks_run(queue, timeline, missed, back_at, how, gate):
    declare(queue, how, missed)
    timeline.work(queue, 0)
    ticks, early = list(range(10, back_at, 10)), []
    if gate:  # a worker with --no-cron is back first
        timeline.go(back_at)
        refreshing.drop_missed(Store.of(queue))
        early = timeline.handle(queue)
    ran = early + timeline.work(queue, back_at)
    assert ran == {"latest": ticks[-1:], "all": ticks, "skip": []}[missed]
    assert timeline.work(queue, back_at + 5) == [back_at + 5]


def test_all_stops_at_the_newest_thousand(queue, timeline, caplog):
    queue.every("poll", 60, missed="all")
    timeline.work(queue, 0)
    assert timeline.work(queue, 5_000_000) == list(range(4_999_001, 5_000_001))
    assert "'poll' of 'jobs' leaves out ticks" in caplog.text


def test_a_worker_that_is_a_little_late_has_missed_nothing(queue, timeline):
    queue.every("poll", 600, missed="skip")
    assert [timeline.work(queue, at) for at in (0, 10.9, 21.1, 100.5)] == [[], [10], [], [100]]


def test_a_backlog_is_not_downtime(queue, timeline):
    queue.every("poll", 600, missed="skip")
    for at in (0, 10, 20):
        timeline.go(at)
        cron.refresh([queue])
    assert timeline.work(queue, 29) == [10, 20]


def test_ticks_that_ran_without_a_scheduler_are_not_caught_up(queue, timeline):
    queue.every("poll", 600)
    timeline.work(queue, 0)
    timeline.go(20)
    assert timeline.handle(queue) == [10, 20]
    assert timeline.work(queue, 25) == []


def test_a_catch_up_that_never_ran_is_not_missed_a_second_time(queue, timeline):
    queue.every("poll", 600)
    for at in (0, 95):
        timeline.go(at)
        cron.refresh([queue])
    assert timeline.work(queue, 195) == [90, 190]


def test_a_tick_that_was_started_or_held_is_never_missed(queue, timeline):
    queue.every("poll", 600, missed="skip")
    timeline.work(queue, 0)
    timeline.go(20)
    queue.poll().fail("once")
    queue.poll(lease=1)  # and its worker dies
    DelayedMessage.objects.filter(scheduledAt=timeline.at(30)).hold()
    assert sorted(timeline.work(queue, 95)) == [10, 20]
    assert timeline.installed(queue)[0] == 30


@pytest.mark.parametrize(("missed", "expected"), [("latest", [90]), ("all", range(10, 91, 10))])
def test_a_deploy_after_downtime_still_catches_up(queue, timeline, missed, expected):
    queue.every("poll", 600, payload="old", missed=missed)
    timeline.work(queue, 0)
    queue.schedules.clear()
    queue.every("poll", 600, payload="new", missed=missed)
    assert timeline.work(queue, 95) == list(expected)


def test_a_payload_that_fails_during_a_catch_up_loses_no_tick(queue, timeline):
    broken = [70]
    queue.every("poll", 600, missed="all")
    timeline.work(queue, 0)
    queue.schedules.clear()
    queue.every(
        "poll", 600, missed="all", payload=lambda at: 1 / (timeline.minutes(at) not in broken)
    )
    with pytest.raises(ZeroDivisionError):
        timeline.work(queue, 95)
    broken.clear()
    assert timeline.work(queue, 96) == list(range(10, 91, 10))


@pytest.mark.parametrize("gate", [False, True], ids=["", "after the gate"])
@pytest.mark.parametrize("how", ["every", "cron", "generated"])
@pytest.mark.parametrize(
    ("missed", "made_up"), [("latest", [90]), ("all", [80, 90]), ("skip", [])], ids=str
)
def test_ticks_that_waited_before_the_downtime_all_run(queue, timeline, missed, made_up, how, gate):
    declare(queue, how, missed)
    queue.pause()
    for at in range(0, 71, 10):
        assert timeline.work(queue, at) == []
    timeline.go(95)
    if gate:
        refreshing.drop_missed(Store.of(queue))
    cron.refresh([queue])
    queue.resume()
    assert timeline.handle(queue) == [*range(10, 71, 10), *made_up]


@pytest.mark.parametrize(
    "limit",
    [{"concurrency": 1}, {"groups": Groups(ordered=True)}, {"groups": Groups(concurrency=1)}],
    ids=["limit", "ordered group", "group's limit"],
)
def test_ticks_that_waited_their_turn_before_the_downtime_all_run(db, timeline, limit):
    queue = Queue("jobs", **limit)
    queue.every("poll", 600, group="shop")
    queue.offer("slow", group="shop")
    slow = queue.poll(lease=86400)
    for at in (*range(0, 71, 10), 95):
        assert timeline.work(queue, at) == []
    slow.ack()
    ran = [at for _ in range(9) for at in timeline.handle(queue)]
    assert sorted(ran) == [*range(10, 71, 10), 90]


def test_ticks_that_fall_due_while_generate_fails_are_not_missed(queue, timeline):
    def generate(now):
        if now > timeline.at(5) and not mended:
            raise RuntimeError("no data")
        return [CronMessage(None, timeline.at(at)) for at in (10, 20, 30, 40)]

    mended = False
    queue.schedule("poll", generate, interval=600)
    timeline.work(queue, 0)
    for at in (10, 20, 30, 32):
        timeline.go(at)
        with pytest.raises(RuntimeError):
            cron.refresh([queue])
    mended = True
    assert timeline.work(queue, 35) == [10, 20, 30]
