import re
from datetime import time, timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_delayqueue import Queue, Text, cron
from django_delayqueue.cron import CronMessage
from django_delayqueue.cron.refreshing import Plan
from django_delayqueue.models import DelayedMessage


def redeclare(queue):
    """As a deploy does."""
    queue.schedules.clear()
    return queue


def test_ticks_are_installed_ahead_and_each_runs_once(any_queue, timeline):
    queue = any_queue
    queue.every("poll", 600, payload=lambda at: {"minute": at.minute}, priority=3)
    assert cron.refresh([queue]) == timeline.at(10)
    assert timeline.installed(queue) == [10, 20, 30, 40, 50]

    timeline.go(10)
    message = queue.poll()
    assert (message.payload, message.priority) == ({"minute": 10}, 3)
    assert re.fullmatch(rf"poll/[0-9a-f]{{12}}/{timeline.at(10).timestamp():.0f}000", message.key)
    message.ack()
    assert [timeline.work(queue, at) for at in (10, 15, 20, 20)] == [[], [], [20], []]
    assert timeline.installed(queue) == [30, 40, 50, 60, 70]


def test_a_payload_function_is_called_once_for_each_tick(queue, timeline):
    calls = []
    queue.every("poll", 600, payload=lambda at: calls.append(timeline.minutes(at)))
    for at in (0, 5, 10, 15):
        timeline.work(queue, at)
    assert calls == [10, 20, 30, 40, 50, 60]


def test_a_look_that_finds_all_in_place_is_one_query(queue, timeline):
    for number in range(20):
        queue.every(f"poll {number}", 600)
    cron.refresh()
    timeline.go(5)
    with CaptureQueriesContext(connection) as queries:
        cron.refresh([queue])
    assert len(queries) == 1


def test_a_tick_handled_before_a_slower_scheduler_installs_it_runs_once(
    queue, timeline, monkeypatch
):
    queue.every("poll", 600)
    handled, install = [], Plan.install

    def overtaken(plan):
        planned = install(plan)
        monkeypatch.undo()
        cron.refresh([queue])
        timeline.go(10)
        handled.extend(timeline.handle(queue))
        return planned

    monkeypatch.setattr(Plan, "install", overtaken)
    cron.refresh([queue])
    assert handled + timeline.handle(queue) == [10]
    assert timeline.installed(queue) == [20, 30, 40, 50, 60]


def test_a_cancelled_tick_does_not_come_back(queue, timeline):
    queue.every("poll", 600)
    cron.refresh([queue])
    DelayedMessage.objects.filter(scheduledAt=timeline.at(20)).cancel()
    assert [timeline.work(queue, at) for at in (10, 20, 30)] == [[10], [], [30]]


def test_a_change_replaces_the_coming_ticks_and_swallows_none(any_queue, timeline):
    queue = any_queue
    queue.daily("report", time(12, 10), payload="old")
    timeline.work(queue, 0)
    timeline.go(10)
    redeclare(queue).every("report", 600, payload="new")
    cron.refresh([queue])
    assert timeline.installed(queue) == [10, 20, 30, 40, 50, 60]
    timeline.go(20)
    assert [message.payload for message in queue.poll_many(5)] == ["old", "new"]


def test_a_change_does_not_repeat_a_tick_that_a_faster_clock_has_run(queue, timeline):
    queue.every("report", 600, payload="old")
    cron.refresh([queue])
    timeline.go(10)
    assert timeline.handle(queue) == [10]
    redeclare(queue).every("report", 600, payload="new")
    assert timeline.work(queue, 9.995) == []
    assert timeline.installed(queue) == [20, 30, 40, 50]


def test_a_change_of_serializer_leaves_no_tick_of_the_old_kind(queue, timeline):
    queue.every("report", 600, payload="x")
    cron.refresh([queue])
    redeclare(queue)
    text = Queue("jobs", serializer=Text())
    text.every("report", 600, payload="x")
    cron.refresh([text])
    assert list(DelayedMessage.objects.values_list("pKind", flat=True)) == ["jobs|text"] * 5


def test_similar_names_and_the_users_own_keys_are_left_alone(queue, timeline):
    names = ["report", "Report", "report_1", "report/1", "report ", "rep_rt", "50%", "50", "é"]
    for name in names:
        queue.every(name, 600)
    cron.refresh([queue])
    prefix, at = f"report/{queue.schedules[0].config_hash}", timeline.at(10)
    ms = f"{at.timestamp():.0f}000"
    for key in ("report", "report/1", f"report/x/{ms}", f"{prefix}/1", f"{prefix}/{ms}/copy"):
        queue.offer("mine", key=key, at=at)

    left = set(DelayedMessage.objects.values_list("pKey", "payload"))
    for name in names:
        cron.pause(queue, name)
        gone = left - (left := set(DelayedMessage.objects.values_list("pKey", "payload")))
        assert [key.rsplit("/", 2)[0] for key, _ in gone] == [name] * 5
    assert [payload for _, payload in left] == [b'"mine"'] * 5


def test_a_payload_that_raises_harms_no_other_schedule_and_is_tried_again(queue, timeline):
    broken = [30]

    def payload(at):
        if timeline.minutes(at) in broken:
            raise RuntimeError("no data")

    queue.every("fragile", 600, payload=payload)
    queue.every("sound", 6000)
    with pytest.raises(RuntimeError, match="no data"):
        cron.refresh([queue])
    assert [len(each.next_runs) for each in cron.schedules(queue)] == [2, 5]
    fragile, sound = cron.schedules(queue)
    assert (fragile.status, sound.status) == ("failing", "active")
    assert fragile.description == "every 10m. RuntimeError: no data"
    broken.clear()
    cron.refresh([queue])
    assert cron.schedules(queue)[0].status == "active"
    assert cron.schedules(queue)[0].next_runs == [timeline.at(m) for m in (10, 20, 30, 40, 50)]


def test_a_tick_that_was_never_installed_is_not_listed_as_run_or_coming(queue, timeline):
    queue.every("a", 600, payload=lambda at: 1 / (timeline.minutes(at) - 20), missed="all")
    for minutes in (0, 10, 20):
        timeline.go(minutes)
        with pytest.raises(ZeroDivisionError):
            cron.refresh([queue])
        timeline.handle(queue)

    [listed] = cron.schedules(queue)
    assert (listed.last_run, listed.next_runs) == (timeline.at(10), [])


def test_a_generated_tick_has_a_nominal_time_and_a_due_time(queue, timeline):
    def generate(now):
        hour = now.replace(minute=0, second=0)
        for at in (hour, hour + timedelta(hours=1)):
            yield CronMessage(at.hour, at, deliver_at=at + timedelta(minutes=5))

    queue.schedule("hourly", generate, interval=3600)
    runs = {at: timeline.work(queue, at) for at in (1, 5, 6, 60, 65, 66, 125)}
    assert runs == {1: [], 5: [0], 6: [], 60: [], 65: [60], 66: [], 125: [120]}


@pytest.mark.parametrize("times", [[1], [1, 100]], ids=["mark behind", "mark ahead"])
def test_a_generated_schedule_starts_from_now_when_its_config_changes(queue, timeline, times):
    def generate(now):
        return [CronMessage(None, timeline.at(at)) for at in times]

    queue.schedule("launch", generate, config={"version": 1})
    assert [timeline.work(queue, at) for at in (0, 1, 10)] == [[], [1], []]
    times = [1, 5, 50]
    redeclare(queue).schedule("launch", generate, config={"version": 2})
    cron.refresh([queue])
    assert timeline.installed(queue) == [50]


@pytest.mark.django_db(databases=["default", "other"])
def test_a_queue_in_another_database_keeps_its_schedules_there(timeline):
    queue = Queue("far", using="other")
    queue.every("poll", 600)
    with CaptureQueriesContext(connection) as queries:
        assert [timeline.work(queue, at) for at in (0, 10, 100)] == [[], [10], [100]]
        cron.pause(queue, "poll")
        assert [each.status for each in cron.schedules(queue)] == ["paused"]
    assert not queries


def test_naive_times_are_in_the_projects_zone(queue, timeline, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Europe/Berlin"
    queue.daily("report", time(14), payload=str)
    assert str(cron.refresh([queue])) == "2031-03-01 14:00:00"
    timeline.go(60)
    assert queue.poll().payload == "2031-03-01 14:00:00"
    cron.pause(queue, "report")
    assert DelayedMessage.objects.count() == 1
