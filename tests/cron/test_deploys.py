"""Workers of several releases, taking turns at a time that stands still."""

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st

from django_delayqueue import Queue, cron
from django_delayqueue.cron import refreshing
from django_delayqueue.db.store import Store
from django_delayqueue.models import DelayedMessage, ScheduleState, WorkerRecord
from django_delayqueue.worker.health import Heartbeat
from django_delayqueue.worker.schedules import Installer

pytestmark = pytest.mark.django_db

STEPS = ["first", "second", "third", "handle", "gate", "kill all"]


class Release:
    def __init__(self, queue_name="jobs", **payloads):
        self.queue = Queue(queue_name)
        for name, payload in payloads.items():
            self.queue.every(name, 600, payload=payload, missed="all")
        self.heartbeat = Heartbeat([Store.of(self.queue)])
        self.installer = Installer([Store.of(self.queue)])
        self.work()

    def work(self):
        self.heartbeat.beat()
        self.installer()


def payloads():
    return [row.payload.decode().strip('"') for row in DelayedMessage.objects.all()]


def test_old_and_new_workers_settle_on_the_new_configuration(timeline):
    old, new = Release(report="old"), Release(report="new")
    ran = []
    for minute in (5, 10, 15, 20):
        timeline.go(minute)
        new.heartbeat.beat()
        for release in (old, new, Release(report="old")):
            release.work()
            assert set(payloads()) == {"new"}
        ran += timeline.handle(new.queue)
    assert ran == [10, 20]


@pytest.mark.parametrize("killed", [False, True])
def test_a_rollback_takes_over_when_the_newer_workers_have_gone(timeline, killed):
    old, new = Release(report="old"), Release(report="new")
    if not killed:
        new.heartbeat.close()
    timeline.go(0.25)
    old.work()
    assert payloads() == ["new" if killed else "old"] * 5
    timeline.go(0.75)
    old.work()
    assert payloads() == ["old"] * 5
    Release(report="new")
    assert payloads() == ["new"] * 5


def test_old_code_leaves_a_new_schedule_alone_while_its_worker_lives(timeline):
    new = Release(report="report", added="added")
    old = Release(report="report")
    assert payloads().count("added") == 5
    new.heartbeat.close()
    timeline.go(0.25)
    old.work()
    assert payloads() == ["report"] * 5
    assert [each.name for each in cron.schedules(old.queue)] == ["report"]


def test_a_schedule_whose_only_worker_restarts_loses_no_tick(timeline):
    Release(added="added").heartbeat.close()
    timeline.go(10.1)
    Release()
    assert payloads() == []
    assert timeline.handle(Release(added="added").queue) == [10]


def test_a_removed_schedule_is_forgotten_and_then_starts_afresh(timeline):
    Release(report="report").heartbeat.close()
    without = Release()
    timeline.go(65)
    without.work()
    assert not ScheduleState.objects.exists()
    assert timeline.installed(Release(report="report").queue) == [70, 80, 90, 100, 110]


def test_a_worker_of_other_queues_removes_nothing(timeline):
    Release(report="report")
    WorkerRecord.objects.all().delete()
    Release("mail")
    assert payloads() == ["report"] * 5


def test_a_worker_notices_a_resume_by_code_that_lacks_the_schedule(timeline):
    release = Release(report="report")
    cron.pause(Queue("jobs"), "report")
    timeline.go(3)
    release.work()
    cron.resume(Queue("jobs"), "report")
    timeline.go(3.15)
    release.work()
    assert payloads() == ["report"] * 5


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.sampled_from([0, 0.1, 3, 10, 70]))))
def test_no_order_of_deploys_and_downtime_repeats_or_loses_a_tick(timeline, steps):
    with transaction.atomic():
        timeline.go(now := 0)
        queue, ran = Release(report="first").queue, []
        for step, minutes in steps:
            timeline.go(now := round(now + minutes, 1))
            if step == "handle":
                ran += timeline.handle(queue)
            elif step == "gate":
                refreshing.drop_missed(Store.of(queue))
            elif step == "kill all":
                WorkerRecord.objects.all().delete()
            else:
                Release(report=step)
        ran += timeline.handle(Release(report="last").queue)
        transaction.set_rollback(True)
    assert ran == list(range(10, int(now) + 1, 10))


def test_an_idle_worker_looks_every_quarter_period_and_needs_few_queries(timeline):
    release = Release(**{f"report {number}": "x" for number in range(20)})
    minute = 0
    with CaptureQueriesContext(connection) as queries:
        while minute < 9.9:
            timeline.go(minute)
            minute += release.installer() / 60
    sweeps = 60
    assert sweeps + 4 <= len(queries) <= sweeps + 10


def test_ticks_that_wait_in_a_backlog_outlast_the_only_worker_that_declares_them(timeline):
    release = Release(added="added")
    for minute in (10, 20):
        timeline.go(minute)
        release.work()
    release.heartbeat.close()
    timeline.go(30.1)
    assert timeline.installed(Release().queue) == [10, 20]
    assert timeline.handle(Release(added="added").queue) == [10, 20, 30]
