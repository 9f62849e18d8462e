"""No table grows for ever, and pruning takes nothing that is still needed."""

from datetime import timedelta
from uuid import uuid4

import pytest

from django_delayqueue import Fail, Groups, Queue
from django_delayqueue.core import clock, registry
from django_delayqueue.models import (
    ArchivedMessage,
    DelayedMessage,
    GroupPermit,
    HourlyBreakdown,
    HourlyStatistic,
    KeyLease,
    LoggedKeys,
    Permit,
    QueueForecast,
    QueueMetric,
    QueueState,
    ScheduleState,
)
from django_delayqueue.models.celery import CeleryRevocation
from django_delayqueue.models.metrics import ALL_TIME, HOUR
from tests.status.test_commands import run

pytestmark = pytest.mark.django_db


@pytest.fixture
def prune_after(time_stands_still):
    def prune_after(days):
        time_stands_still.shift(timedelta(days=days))
        run("prune")

    return prune_after


def column(model, name="queue"):
    return sorted(model.objects.values_list(name, flat=True))


def undeclare(*queues):
    for queue in queues:
        del registry.kinds[queue.kind], registry.declared[queue.name]


def test_totals_go_once_their_queue_is_out_of_use(prune_after, add_worker):
    Queue("declared")
    Queue.named("occupied").offer(1)
    add_worker("a", ["served|json"])
    for name in ("declared", "occupied", "served", "gone"):
        for period, start in [(ALL_TIME, 0), (HOUR, clock.now_ms())]:
            QueueMetric.objects.create(period=period, startsAt=start, queue=name)
    prune_after(30)
    assert QueueMetric.objects.count() == 8
    prune_after(2)
    assert column(QueueMetric) == ["declared", "occupied", "served"]


def test_a_state_stays_only_for_a_pause_or_a_queue_in_use(prune_after):
    for queue in [Queue("declared"), Queue.named("resumed"), Queue.named("paused")]:
        queue.pause()
        if queue.name != "paused":
            queue.resume()
    prune_after(0)
    assert column(QueueState, "name") == ["declared", "paused"]


def test_permits_go_unless_a_message_or_a_dead_letter_needs_them(prune_after):
    options = {"rate": "9/m", "groups": Groups(ordered=True, rate="1/m")}
    gone, waiting, stopped = (Queue(name, **options) for name in ("gone", "waiting", "stopped"))
    for queue in (gone, waiting, stopped):
        queue.offer(1, group="a")
        assert queue.poll().fail(Fail("no")) if queue is stopped else queue.poll().ack()
    waiting.offer(2, group="a")
    undeclare(gone, waiting, stopped)
    prune_after(0)
    assert (Permit.objects.count(), GroupPermit.objects.count()) == (3, 4)
    prune_after(2)
    assert (column(Permit), column(GroupPermit)) == ([], ["stopped", "waiting"])
    ArchivedMessage.objects.all().delete()
    prune_after(2)
    assert column(GroupPermit) == ["waiting"]


def test_a_lapsed_key_lease_stays_while_it_hides_an_earlier_result(prune_after):
    jobs = Queue("jobs", delivery="at-most-once", keep=timedelta(days=5))
    jobs.offer(1, key="ran before")
    assert jobs.poll().ack()
    for key in ("ran before", "new"):
        lapses = clock.after(30_000)
        KeyLease.objects.create(id=key, pKind=jobs.kind, pKey=key, token="t", expiresAt=lapses)
    prune_after(1)
    assert column(KeyLease, "pKey") == ["new", "ran before"]
    prune_after(1)
    assert column(KeyLease, "pKey") == ["ran before"]
    prune_after(4)
    assert column(KeyLease, "pKey") == []


def test_schedules_of_a_queue_that_is_gone_are_forgotten(prune_after):
    Queue("declared")
    common = {"visitedAt": clock.now_ms(), "configHash": "1"}
    ScheduleState.objects.create(queue="declared", name="in use", **common)
    ScheduleState.objects.create(queue="gone", name="old", **common)
    ScheduleState.objects.create(queue="gone", name="paused", paused=True, **common)
    ScheduleState.objects.create(queue="gone", name="by hand", declared=False, **common)
    prune_after(30)
    assert ScheduleState.objects.count() == 4
    prune_after(2)
    assert column(ScheduleState, "name") == ["by hand", "in use", "paused"]


def test_logged_keys_and_forecasts_go_with_age(prune_after):
    now = clock.now_ms()
    LoggedKeys.objects.create(entry=1, digests="dated", createdAt=now)
    LoggedKeys.objects.create(entry=2, digests="undated")
    QueueForecast.objects.create(queue="jobs", computedAt=now, endsAt=now, threads=1, within=0)
    prune_after(30)
    assert (column(LoggedKeys, "entry"), column(QueueForecast)) == ([1, 2], ["jobs"])
    prune_after(61)
    assert (column(LoggedKeys, "entry"), column(QueueForecast)) == ([2], [])
    prune_after(30)
    assert column(LoggedKeys, "entry") == []


def test_a_revocation_of_celerys_lasts_a_year(prune_after):
    CeleryRevocation.objects.create(subject="task", revokedAt=clock.now_ms())
    prune_after(365)
    assert column(CeleryRevocation, "subject") == ["task"]
    prune_after(2)
    assert column(CeleryRevocation, "subject") == []


def test_statistics_reach_back_from_their_newest_hour(prune_after, settings):
    for days in (0, 399, 401):
        where = {"queue": str(days), "hour": clock.now() - timedelta(days=days)}
        HourlyStatistic.objects.create(**where, computedAt=0)
        HourlyBreakdown.objects.create(**where, dimension="group", name="a")
    usual = settings.DELAYQUEUE
    settings.DELAYQUEUE = {**usual, "KEEP_STATISTICS": None}
    prune_after(1000)
    assert HourlyStatistic.objects.count() == 3
    settings.DELAYQUEUE = usual
    prune_after(0)
    assert column(HourlyStatistic) == column(HourlyBreakdown) == ["0", "399"]


QUEUES = """
from django_delayqueue import Queue

jobs, refunds = Queue("jobs"), Queue("refunds", keep=0.001)
jobs.handler(print)
"""


def test_a_worker_prunes_for_polled_and_temporary_queues_and_leaves_no_rows_of_them(project):
    refunds = Queue("refunds", keep=0.001)
    refunds.offer(1)
    assert refunds.poll().ack()
    for _ in range(200):
        Queue.named(f"answers/{uuid4()}").offer(1, expires=0.001)
    QueueMetric.objects.create(period=ALL_TIME, startsAt=0, queue="answers/of an earlier day")

    project.write(QUEUES).manage("run_delayqueue_worker", "--burst")

    assert [m.objects.count() for m in (DelayedMessage, ArchivedMessage, QueueMetric)] == [0, 0, 0]
