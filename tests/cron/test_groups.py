from datetime import time

import pytest

from django_delayqueue import CronMessage, Groups, InvalidArgument, Queue, cron
from django_delayqueue.testing import offered
from tests.testapp.models import GroupedMessage

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("timeline")]

one_at_a_time = pytest.mark.parametrize(
    "options", [Groups(ordered=True), Groups(concurrency=1)], ids=["ordered", "concurrency"]
)


def groups_in(queue):
    return {(each.key.split("/")[0], each.group) for each in offered(queue)}


def run_all(queue, timeline):
    ran = []
    while due := timeline.handle(queue):
        ran += due
    return ran


def block_ticks(queue, timeline, minutes):
    """Return a message that has kept the group busy until then, with workers up all along."""
    queue.offer("slow", group="g")
    running = queue.poll(lease=86_400)
    for minute in range(minutes + 1):
        assert timeline.work(queue, minute) == []
    assert queue.messages.blocked().count() == minutes
    return running


@pytest.mark.parametrize("model", [None, GroupedMessage])
def test_every_way_of_declaring_takes_a_group(timeline, model):
    queue = Queue("jobs", model=model)
    messages = [CronMessage(0, timeline.at(1), group="own"), CronMessage(0, timeline.at(2))]
    queue.cron("cron", "* * * * *", group="a")
    queue.every("every", 60, group="b")
    queue.daily("daily", time(8), group="c")
    queue.schedule("generated", lambda now: messages, group="d")
    queue.every("none", 60)
    cron.refresh([queue])
    cron.install_tick(queue, "data", "v1", messages, group="e")
    assert groups_in(queue) == {
        *[("cron", "a"), ("every", "b"), ("daily", "c"), ("none", None)],
        *[("generated", "own"), ("generated", "d"), ("data", "own"), ("data", "e")],
    }
    by_hand = [cron.run_now(queue, name).key for name in ("every", "generated", "none")]
    assert [queue.read(key).group for key in by_hand] == ["b", "own", None]


def test_a_schedule_with_no_group_keeps_its_released_hash(queue, timeline):
    assert queue.every("a", 60, payload={"n": 1}).config_hash == "4c27e8328849"


def test_a_new_group_is_a_new_configuration():
    for group in (None, "a", "b"):
        queue = Queue("jobs")
        queue.every("tick", 60, group=group)
        cron.refresh([queue])
        assert groups_in(queue) == {("tick", group)}


def test_a_bad_group_is_reported(queue, timeline):
    assert "group must be a str" in queue.every("tick", 60, group=7).problem
    with pytest.raises(InvalidArgument, match="group"):
        cron.install_tick(queue, "data", "v1", [CronMessage(0, timeline.at(1), group="")])


def test_a_tick_joins_its_line_when_it_falls_due(timeline):
    queue = Queue("jobs", groups=Groups(ordered=True))
    late = CronMessage(0, timeline.at(1), deliver_at=timeline.at(5))
    cron.install_tick(queue, "data", "v1", [late, CronMessage(0, timeline.at(3))], group="g")
    queue.offer(0, group="g")
    assert run_all(queue, timeline) == [0]
    for minute in (2, 4, 6):
        timeline.go(minute)
        queue.offer(0, group="g")
    assert run_all(queue, timeline) == [2, 3, 4, 1, 6]


@one_at_a_time
def test_blocked_ticks_are_a_backlog_and_not_next_runs(timeline, options):
    queue = Queue("jobs", groups=options)
    queue.every("tick", 60, group="g", missed="skip")
    running = block_ticks(queue, timeline, 3)
    [info] = cron.schedules(queue)
    assert list(map(timeline.minutes, [info.last_tick, *info.next_runs])) == [3, 4, 5, 6, 7, 8]
    running.ack()
    assert run_all(queue, timeline) == [1, 2, 3]


@one_at_a_time
@pytest.mark.parametrize(("missed", "ran"), [("latest", [5]), ("all", [4, 5]), ("skip", [])])
def test_downtime_goes_by_when_ticks_fell_due(timeline, options, missed, ran):
    queue = Queue("jobs", groups=options)
    queue.every("tick", 60, group="g", missed=missed)
    running = block_ticks(queue, timeline, 3)
    timeline.go(5.5)
    running.ack()  # which makes the oldest tick the one with the latest `scheduledAt`
    cron.refresh([queue])
    assert run_all(queue, timeline) == [1, 2, 3, *ran]


@one_at_a_time
def test_a_group_goes_on_when_its_front_tick_is_removed(timeline, options):
    queue = Queue("jobs", groups=options)
    queue.every("tick", 60, group="g")
    running = block_ticks(queue, timeline, 1)
    timeline.go(1.5)
    queue.offer(0, group="g")
    assert queue.poll() is None
    running.ack()
    cron.pause(queue, "tick")
    assert run_all(queue, timeline) == [1.5]


def test_ticks_that_a_debounce_has_merged_finish_with_their_run(timeline):
    queue = Queue("jobs", groups=Groups(debounce=1), keep=None)
    messages = [CronMessage(0, timeline.at(minute)) for minute in (1, 2, 9)]
    cron.install_tick(queue, "data", "v1", messages, group="g")
    timeline.go(3)
    running = queue.poll()
    assert cron.uninstall_tick(queue, "data", "v1") == 1
    running.ack()
    assert queue.history.succeeded().count() == 2
