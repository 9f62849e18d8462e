"""`overlap="skip"`, `expires` and the last run, alike for declared and stored schedules."""

from dataclasses import fields
from datetime import timedelta
from itertools import pairwise
from operator import itemgetter

import pytest
from django.core.exceptions import ValidationError
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_delayqueue import Backoff, Groups, InvalidArgument, Queue, cron
from django_delayqueue.cron import options
from django_delayqueue.lifecycle.leftovers import prune_leftovers
from django_delayqueue.models import DelayedMessage, ScheduleState, StoredSchedule
from django_delayqueue.models.schedules import ScheduleRun
from django_delayqueue.testing import drain
from tests.support.reading import analyse, multiply, reading, start_afresh
from tests.support.waiting import wait_until

_at = itemgetter("at")


@pytest.fixture(params=["declared", "stored"])
def every(request, timeline):
    """Gives a queue a schedule of ten minutes, which a worker has seen at noon."""

    def add(queue, name="poll", overlap="skip", **more):
        if request.param == "stored":
            rows = StoredSchedule.objects
            rows.create(queue=queue, name=name, every=600, overlap=overlap, **more)
        else:
            queue.every(name, 600, overlap=overlap, **more)
        cron.refresh([queue])

    return add


def come_by(timeline, queue, *minutes):
    """Offer what is due at each time, as two workers would, and return the count of skips."""
    for at in minutes:
        timeline.go(at)
        for _ in range(2):
            cron.refresh([queue]), cron.offer_stored([queue])
    return cron.schedules(queue)[0].skipped


@pytest.mark.parametrize("state", ["waiting", "running", "retrying", "held"])
def test_ticks_are_skipped_until_the_earlier_one_has_finished(any_queue, timeline, every, state):
    queue = any_queue
    every(queue)
    assert come_by(timeline, queue, 10) == 0
    if state == "running":
        queue.poll(lease=1500)
    elif state == "retrying":
        queue.poll().fail("no")
    elif state == "held":
        queue.messages.hold()

    assert come_by(timeline, queue, 20, 25, 30) == 2
    assert timeline.installed(queue) == [10]
    [info] = cron.schedules(queue)
    assert (info.last_skipped, info.next_run) == (timeline.at(30), timeline.at(40))
    queue.messages.unhold()
    assert [timeline.work(queue, at) for at in (39, 40, 50)] == [[10], [40], [50]]
    assert come_by(timeline, queue, 55) == 2


def test_a_suspended_workflow_is_unfinished(queue, timeline, every):
    started = []

    @queue.handler
    def nap(message):
        message.step("note", lambda: started.append(timeline.minutes(message.scheduled_at)))
        message.sleep("nap", 25 * 60)

    every(queue)
    drain(until=timedelta(minutes=75))
    assert (started, cron.schedules()[0].skipped) == ([10, 40, 70], 4)


def test_so_is_a_run_whose_message_has_left_the_queue(db, timeline, every):
    queue, seen = Queue("jobs", delivery="at-most-once", lease=3600), []
    queue.handler(lambda _: seen.append((come_by(timeline, queue, 20), queue.messages.count())))
    every(queue)
    come_by(timeline, queue, 10)
    drain()
    assert (seen, timeline.work(queue, 30)) == ([(1, 0)], [30])


def test_a_dead_letter_and_other_schedules_are_no_obstacle(db, timeline, every):
    queue = Queue("jobs", retry=Backoff(max_attempts=1), groups=Groups(concurrency=5))
    every(queue, group="g", priority=1)
    every(queue, "poll/7")
    come_by(timeline, queue, 10)
    queue.poll().fail("no")
    come_by(timeline, queue, 20)
    assert [info.skipped for info in cron.schedules()] == [0, 1]


def test_of_the_ticks_made_up_for_after_downtime_only_one_runs(queue, timeline, every):
    every(queue, missed="all")
    assert (come_by(timeline, queue, 35), timeline.handle(queue)) == (2, [10])


def test_a_run_by_hand_neither_overlaps_nor_is_overlapped(queue, timeline, every):
    every(queue)
    cron.run_now(queue, "poll")
    with pytest.raises(InvalidArgument, match="has an unfinished run"):
        cron.run_now(queue, "poll")
    assert (come_by(timeline, queue, 10), timeline.handle(queue)) == (1, [0])


def test_a_pause_is_neither_made_up_for_nor_counted(queue, timeline, every):
    every(queue, missed="all")
    cron.pause(queue, "poll")
    come_by(timeline, queue, 25)
    cron.resume(queue, "poll")
    assert (timeline.work(queue, 30), come_by(timeline, queue, 31)) == ([30], 0)


def test_a_deploy_can_turn_it_on_and_off(queue, timeline):
    def deploy(**options):
        queue.schedules.clear()
        queue.every("poll", 600, **options)
        cron.refresh([queue])

    deploy()
    come_by(timeline, queue, 10, 12)
    deploy(overlap="skip")
    assert (come_by(timeline, queue, 20), timeline.installed(queue)) == (1, [10])
    assert [timeline.work(queue, at) for at in (25, 30, 31)] == [[10], [30], []]
    deploy()
    assert timeline.installed(queue) == [40, 50, 60, 70, 80]


def test_a_tick_expires_so_long_after_its_own_time(queue, timeline, every):
    every(queue, overlap="allow", expires=120)
    come_by(timeline, queue, 10)
    assert [timeline.work(queue, at) for at in (13, 21)] == [[], [20]]


def test_the_last_run_is_the_last_attempt_that_ended(queue, timeline, every):
    def last():
        [info] = cron.schedules(queue)
        return info.last_run and (timeline.minutes(info.last_run), info.last_outcome)

    every(queue)
    come_by(timeline, queue, 10, 11)
    assert last() is None
    queue.poll().fail("no")
    assert last() == (11, "failed")
    timeline.work(queue, 15)
    come_by(timeline, queue, 20)
    queue.messages.cancel()
    list(prune_leftovers("default"))
    assert last() == (15, "succeeded")
    ScheduleState.objects.all().delete(), StoredSchedule.objects.all().delete()
    list(prune_leftovers("default"))
    assert not ScheduleRun.objects.exists()


def test_other_schedules_and_messages_pay_nothing(queue, timeline, every):
    every(queue, overlap="allow")
    queue.offer(None, key="order/7/1234567890123")
    with CaptureQueriesContext(connection) as queries:
        queue.poll().ack()
    assert "schedule_run" not in str(queries.captured_queries)
    timeline.go(10)
    with CaptureQueriesContext(connection) as queries:
        cron.refresh([queue]), cron.offer_stored([queue])
    assert "key_lease" not in str(queries.captured_queries)


@pytest.mark.parametrize("is_analysed", [True, False], ids=["analysed", "stale"])
def test_looking_for_an_earlier_tick_reads_no_backlog(queue, timeline, every, is_analysed):
    start_afresh()
    Queue("other").offer(None)
    analyse(DelayedMessage)
    every(queue)
    queue.offer(None)
    multiply(queue.messages, 12)
    if is_analysed:
        analyse(DelayedMessage)
    timeline.go(10)
    read = reading(lambda: (cron.refresh([queue]), cron.offer_stored([queue])))
    assert read.rows < 1000, repr(read)


@pytest.mark.once
def test_the_hash_changes_only_with_an_option_that_is_set(queue):
    def hash_of(**options):
        return queue.every("poll", 15, **options).config_hash

    assert hash_of() == hash_of(overlap="allow", expires=None, missed="all") == "89a710075ee3"
    assert len({hash_of(), hash_of(overlap="skip"), hash_of(expires=5)}) == 3


@pytest.mark.once
def test_each_option_has_a_keyword_a_check_and_a_column():
    names = {each.name for each in fields(options.Options)}
    assert names == set(options.ScheduleOptions.__annotations__) == set(options.CHECKS)
    assert names < {field.name for field in StoredSchedule._meta.fields}


@pytest.mark.once
def test_what_is_refused(queue):
    assert "overlap must be one of" in queue.every("a", 60, overlap=True).problem
    assert "expires must be above zero" in queue.every("b", 60, expires=0).problem
    assert "ordered group" in queue.schedule("c", lambda now: [], overlap="skip").problem
    with pytest.raises(ValidationError, match="overlap must be one of"):
        StoredSchedule.objects.create(queue="jobs", name="d", every=60, overlap="never")


def test_several_workers_never_overlap_and_count_each_tick_once(project):
    project.write("""
        import time
        from django_delayqueue import Queue

        jobs = Queue("jobs")
        jobs.every("declared", 1, overlap="skip", missed="all", payload="declared")

        @jobs.handler
        def slow(message):
            began = time.time()
            time.sleep(1.5)
            record(name=message.payload, at=message.scheduled_at.timestamp(), began=began,
                   ended=time.time())
    """)
    StoredSchedule.objects.create(
        queue="jobs", name="stored", every=1, overlap="skip", missed="all", payload="stored"
    )
    workers = [project.worker("--threads", 4) for _ in range(2)]
    wait_until(lambda: len(project.records()) >= 6)
    assert [worker.stop() for worker in workers] == [0, 0]

    for info in cron.schedules("jobs"):
        runs = sorted((r for r in project.records() if r["name"] == info.name), key=_at)
        assert all(one["ended"] < next["began"] for one, next in pairwise(runs))
        waiting = DelayedMessage.objects.filter(pKey__startswith=info.name)
        times = [*map(_at, runs), *[row.scheduledAtInitially.timestamp() for row in waiting]]
        last = max(*times, info.last_skipped.timestamp())
        assert len(times) + info.skipped == last - min(times) + 1
        assert info.last_outcome == "succeeded"
