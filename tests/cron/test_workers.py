"""Real workers, in real time."""

import signal
import time
from itertools import groupby
from operator import itemgetter

import pytest

from django_delayqueue.models import DelayedMessage
from tests.support.waiting import wait_until
from tests.testapp.models import Effect

QUEUES = """
    import os
    from django_delayqueue import Queue
    from tests.testapp.models import Effect

    jobs = Queue("jobs", delivery="exactly-once", lease=2)
    {}

    @jobs.handler
    def handle(message):
        at = int(message.scheduled_at.timestamp())
        Effect.objects.create(key=at)
        record(at=at, payload=message.payload, pid=os.getpid())
"""
# So that a stall of a loaded machine, which is downtime, leaves out no tick.
EACH_SECOND = 'jobs.every("second", 1, payload={!r}, missed="all")'


def wait_for_more(project, count, **facts):
    project.wait_for_records(len(project.records(**facts)) + count, **facts)


def assert_each_second_once():
    seconds = sorted(map(int, Effect.objects.values_list("key", flat=True)))
    assert seconds == list(range(seconds[0], seconds[-1] + 1))


def stop_after_a_tick(project, *workers):
    """Stop once every tick so far has been handled, including those of a killed worker."""
    so_far = DelayedMessage.objects.filter(scheduledAtInitially__lte=int(time.time() * 1000))
    wait_until(lambda: not so_far.exists())
    for worker in workers:
        worker.signal(signal.SIGTERM)
    assert [worker.wait() for worker in workers] == [0] * len(workers)
    project.manage("run_delayqueue_worker", "--burst", "--no-cron")


def test_three_workers_fire_each_second_once_though_one_is_killed(project):
    project.write(QUEUES.format(EACH_SECOND.format("x")))
    workers = [project.worker() for _ in range(3)]
    for worker in workers:
        worker.wait_until_started()
    wait_for_more(project, 2)
    last_seen = project.records()[-1]["pid"]
    (victim,) = [worker for worker in workers if worker.pid == last_seen]
    victim.kill_all()
    workers[workers.index(victim)] = project.worker().wait_until_started()
    wait_for_more(project, 6)
    stop_after_a_tick(project, *workers)
    assert_each_second_once()
    assert not [worker.log for worker in workers if "Traceback" in worker.log]


def test_a_rolling_deploy_and_its_rollback_fire_each_second_once(project):
    old = project.write(QUEUES.format(EACH_SECOND.format("old"))).worker().wait_until_started()
    wait_for_more(project, 1, payload="old")
    new = project.write(QUEUES.format(EACH_SECOND.format("new"))).worker().wait_until_started()
    wait_for_more(project, 3, payload="new")
    assert new.stop() == 0
    wait_for_more(project, 1, payload="old")
    stop_after_a_tick(project, old)
    assert_each_second_once()
    in_order = [each["payload"] for each in sorted(project.records(), key=itemgetter("at"))]
    assert [payload for payload, _ in groupby(in_order)] == ["old", "new", "old"]


@pytest.mark.once
def test_a_burst_installs_and_removes_unless_it_is_told_not_to(project):
    project.write(QUEUES.format('jobs.cron("yearly", "@yearly")'))
    project.manage("run_delayqueue_worker", "--burst", "--no-cron")
    assert not DelayedMessage.objects.exists()
    project.manage("run_delayqueue_worker", "--burst")
    assert DelayedMessage.objects.count() == 5
    project.write(QUEUES.format("")).manage("run_delayqueue_worker", "--burst")
    assert not DelayedMessage.objects.exists()


@pytest.mark.once
def test_a_failing_payload_is_logged_and_tried_again_beside_the_others(project):
    flaky = """
    def payload(at):
        if not os.path.exists("mended"):
            raise RuntimeError("no data yet")
        return "flaky"

    jobs.every("flaky", 1, payload=payload)
    jobs.every("sound", 1, payload="sound")
    """
    worker = project.write(QUEUES.format(flaky)).worker()
    project.wait_for_records(2, payload="sound")
    assert "Could not install the schedule 'flaky' of 'jobs'" in worker.log
    assert "RuntimeError: no data yet" in worker.log
    project.add_file("mended", "")
    project.wait_for_records(1, payload="flaky")
