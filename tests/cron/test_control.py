import json
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from django_delayqueue import DelayQueueError, cron
from django_delayqueue.cron import CronMessage


def command(*arguments):
    call_command("delayqueue", "schedules", *arguments, stdout=(out := StringIO()))
    return out.getvalue()


def test_a_pause_stops_the_ticks_and_is_not_made_up_for(any_queue, timeline):
    queue = any_queue
    queue.every("poll", 600, missed="all")
    timeline.work(queue, 0)
    cron.pause(queue, "poll")
    assert timeline.work(queue, 15) == timeline.installed(queue) == []
    timeline.go(25)
    cron.resume(queue, "poll")
    assert timeline.installed(queue) == [30, 40, 50, 60, 70]
    assert timeline.work(queue, 30) == [30]


def test_pausing_and_resuming_repeats_no_tick(queue, timeline):
    queue.every("poll", 600)
    assert [timeline.work(queue, at) for at in (0, 10)] == [[], [10]]
    for action in (cron.pause, cron.pause, cron.resume, cron.resume):
        action("jobs", "poll")
    assert timeline.installed(queue) == [20, 30, 40, 50, 60]


def test_a_pause_outlasts_a_first_install_and_a_change(queue, timeline):
    queue.every("poll", 600)
    cron.pause(queue, "poll")
    timeline.work(queue, 0)
    queue.schedules.clear()
    queue.every("poll", 1200)
    assert timeline.work(queue, 30) == timeline.installed(queue) == []
    cron.resume(queue, "poll")
    assert timeline.installed(queue)[:2] == [40, 60]


def test_run_now_is_an_extra_message_that_a_pause_leaves_alone(queue, timeline):
    queue.every("poll", 600, payload=lambda at: at.minute)
    timeline.work(queue, 0)
    timeline.go(10)
    cron.run_now(queue, "poll")
    assert timeline.handle(queue) == [10, 10]
    timeline.go(12)
    key = cron.run_now(queue, "poll").key
    cron.pause(queue, "poll")
    assert [(message.key, message.payload) for message in queue.poll_many(5)] == [(key, 12)]
    assert cron.schedules(queue)[0].last_tick == timeline.at(12)


def test_run_now_takes_the_next_generated_payload(queue, timeline):
    queue.schedule("plan", lambda now: [CronMessage(at, timeline.at(at)) for at in (-1, 9, 5)])
    cron.run_now(queue, "plan")
    assert queue.poll().payload == 5


def test_the_list_shows_what_is_declared_and_what_is_stored(queue, timeline):
    for name in ("active", "paused", "undeclared"):
        queue.every(name, 600)
    timeline.work(queue, 0)
    timeline.work(queue, 10)
    queue.schedules.pop()
    queue.every("pending", 1800)
    queue.cron("invalid", "soon")
    cron.pause(queue, "paused")

    listed = cron.schedules()
    assert [each.status for each in listed] == [each.name for each in listed]
    at = timeline.at
    assert {each.name: (each.last_run, each.next_run) for each in listed} == {
        "active": (at(10), at(20)),
        "invalid": (None, None),
        "paused": (at(10), None),
        "pending": (None, at(30)),
        "undeclared": (at(10), at(20)),
    }


def test_the_command_lists_and_acts(queue, timeline, settings):
    settings.TIME_ZONE = "Europe/Berlin"
    assert command() == "There are no schedules.\n"
    queue.cron("nightly", "0 2 * * *")
    queue.every("old", 60)
    cron.refresh([queue])
    queue.schedules.pop()

    assert command("jobs", "--remove", "old") == "Removed 'old' of 'jobs', with 5 ticks.\n"
    heading, row = command().splitlines()
    assert heading.endswith("next runs (Europe/Berlin)")
    assert " ".join(row.split()) == (
        "jobs nightly 0 2 * * * (Europe/Berlin) active - 0 "
        "2031-03-02 02:00:00, 2031-03-03 02:00:00, 2031-03-04 02:00:00"
    )
    assert command("jobs", "--pause", "nightly") == "Paused 'nightly' of 'jobs'.\n"
    assert timeline.installed(queue) == []
    command("jobs", "--resume", "nightly")
    assert queue.has(command("jobs", "--run-now", "nightly").split("'")[1])
    (listed,) = json.loads(command("jobs", "--json"))["schedules"]
    assert listed["next_runs"][0] == "2031-03-02T01:00:00+00:00"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["jobz"], "Did you mean 'jobs'"),
        (["--pause", "poll"], "Name the schedule's queue"),
        (["jobs", "--pause", "Poll"], "has no schedule 'Poll'"),
        (["jobs", "--remove", "poll"], "is declared"),
    ],
)
def test_the_command_names_a_mistake(queue, arguments, complaint):
    queue.every("poll", 60)
    with pytest.raises(CommandError, match=complaint):
        command(*arguments)


def test_a_schedule_that_is_only_stored_cannot_be_run_now(queue):
    cron.install_tick(queue, "rent", "v1", [])
    with pytest.raises(DelayQueueError, match="not declared here"):
        cron.run_now(queue, "rent")
