import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from io import StringIO
from types import SimpleNamespace

import pytest
import time_machine
from django.core.management import call_command
from django.db import connection, transaction
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from django_delayqueue import Groups, Offer, Queue
from django_delayqueue.core.activity import Activity, Histogram
from django_delayqueue.db.store import Store
from django_delayqueue.lifecycle.leftovers import prune_leftovers
from django_delayqueue.models import DelayedMessage, QueueMetric, WorkerRecord
from django_delayqueue.status import trends
from django_delayqueue.worker import health, metrics
from django_delayqueue.worker.metrics import Meter, MetricsWriter
from tests.support.waiting import wait_until

MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)

QUEUES = """
import time
from django_delayqueue import *

def handle(message):
    if message.payload == "slow":
        time.sleep(0.3)
    if message.payload == "later":
        raise Retry(3600)
    if message.payload == "flaky":
        raise ValueError
    if message.payload == "bad":
        raise Fail("no")
    if message.payload == "acked":
        message.ack()

async def ahandle(message):
    pass

Queue("plain", retry=Backoff(first=3600)).handler(handle)
Queue("once", retry=Backoff(first=3600), delivery="exactly-once").handler(handle)
Queue("most", delivery="at-most-once").handler(handle)
Queue("async").handler(ahandle)
Queue("batch").handler(batch=10)(lambda messages: None)
Queue("idle").handler(handle)
"""


def offer(queue, *payloads, **options):
    DelayedMessage.objects.offer_batch(queue, [Offer(each, **options) for each in payloads])


def outcomes(activity):
    return {name: n for name, n in vars(activity).items() if type(n) is int and n}


def test_workers_count_every_way_that_an_attempt_ends(project):
    project.write(QUEUES)
    for name in ("plain", "once"):
        offer(name, "ok", "slow", "acked", "later", "flaky", "bad")
    offer("most", "ok", "bad")
    offer("async", 1, 2, at=timezone.now() - 2 * MINUTE)
    offer("batch", 1, 2, 3)

    project.manage("run_delayqueue_worker", "--burst")
    offer("batch", 4)
    project.manage("run_delayqueue_worker", "--burst")

    totals = trends.totals(["plain", "once", "most", "async", "batch"])
    for name in ("plain", "once"):
        assert outcomes(totals[name]) == {"succeeded": 3, "postponed": 1, "retried": 1, "failed": 1}
        assert sum(totals[name].lateness.counts) == sum(totals[name].run_time.counts) == 6
        assert totals[name].run_time.percentile(100).high > 0.3
    assert outcomes(totals["most"]) == {"succeeded": 1, "failed": 1}
    assert totals["async"].lateness.seconds > 240
    assert (totals["batch"].succeeded, sum(totals["batch"].run_time.counts)) == (4, 2)
    rates = trends.rates(["plain"])["plain"]
    assert (rates.activity.came_in, rates.activity.went_out, rates.backlog) == (6, 6, 0)
    assert not QueueMetric.objects.filter(queue="idle").exists()


def test_workers_side_by_side_lose_no_count(project):
    project.write(QUEUES)
    offer("plain", *range(600))
    workers = [project.worker().wait_until_started() for _ in range(2)]
    offer("plain", *range(600))

    workers[0].wait_for(lambda: not DelayedMessage.objects.exists())
    for worker in workers:
        worker.signal(15)

    assert [worker.wait() for worker in workers] == [0, 0]
    assert trends.totals(["plain"])["plain"].succeeded == 1200


@pytest.mark.once
def test_metrics_can_be_turned_off(project):
    project.write(QUEUES, DELAYQUEUE={"METRICS": False})
    offer("plain", "ok")

    project.manage("run_delayqueue_worker", "--burst")

    assert not DelayedMessage.objects.exists()
    assert not QueueMetric.objects.exists()


class Worker:
    """The part of a worker that counts and stores, with the test to say when."""

    def __init__(self, queue):
        self.queue, self.store, self.meter = queue, Store.of(queue), Meter([])
        self.writer = MetricsWriter(self.meter, [self.store])
        if not queue.handlers:
            queue.handler(print)
        self.heartbeat = health.Heartbeat([self.store])
        self.heartbeat.beat()

    def wait(self, clock, seconds):
        """Let time pass with heartbeats, and no samples."""
        for _ in range(seconds // 15):
            clock.shift(15)
            self.heartbeat.beat()

    def handle(self, count):
        self.queue.ack(self.queue.poll_many(count))
        self.meter.add("default", {self.queue.name: Activity(succeeded=count)})
        self.writer.store()


@pytest.fixture
def clock(db):
    with time_machine.travel("2030-01-01 12:00:30+00:00", tick=False) as traveller:
        yield traveller


def test_a_shrinking_backlog_gives_rates_and_a_time_to_drain(clock):
    worker = Worker(jobs := Queue("jobs"))
    offer(jobs, *range(200))
    offer(jobs, "not yet", delay=HOUR)
    worker.writer.store()
    assert trends.rates(["jobs"])["jobs"].time_to_drain is None

    for _ in range(4):
        worker.wait(clock, 60)
        offer(jobs, *range(10))
        worker.handle(30)
    clock.shift(timedelta(seconds=29.999))

    now = trends.rates(["jobs"])["jobs"]
    assert (round(now.in_per_minute), round(now.out_per_minute), now.backlog) == (10, 30, 120)
    assert round(now.time_to_drain / MINUTE) == 6
    call_command("delayqueue", "status", "jobs", stdout=(output := StringIO()))
    assert re.search(r" 10 +30 +0  .*caught up in about 0:0(6:00|5:59)", output.getvalue())
    minutes = trends.series(["jobs"], 6 * MINUTE, MINUTE)["jobs"]
    assert [point.backlog for point in minutes] == [None, 200, 180, 160, 140, 120]
    [hour] = trends.series(["jobs"], HOUR, HOUR)["jobs"]
    assert (hour.activity.came_in, hour.activity.went_out, hour.backlog) == (240, 120, 120)


@pytest.mark.parametrize("worked_before", [0, 180], ids=["a new worker", "an old one"])
def test_a_burst_that_is_being_drained_has_rates_that_fit_its_trend(clock, worked_before):
    (worker := Worker(jobs := Queue("jobs"))).wait(clock, worked_before)
    offer(jobs, *range(100))
    worker.writer.store()
    early = trends.rates(["jobs"])["jobs"]
    assert early.measured_rates[0] == (200 if worked_before else None)
    worker.wait(clock, 60)
    worker.handle(20)

    now = trends.rates(["jobs"])["jobs"]
    assert (now.measured_rates, now.growth_per_minute) == ([0, 20, 0], -20)
    assert now.time_to_drain == 4 * MINUTE


def test_an_hour_keeps_the_peak_of_a_backlog_that_has_cleared(clock):
    offer(jobs := Queue("jobs"), *range(9))
    (worker := Worker(jobs)).writer.store()
    worker.handle(9)

    [hour] = trends.series(["jobs"], HOUR, HOUR)["jobs"]
    assert (hour.peak.value, hour.backlog) == (9, 0)


def test_a_resting_sampler_still_sees_a_new_backlog(clock, monkeypatch):
    monkeypatch.setattr(metrics, "FREE_SECONDS", -10)
    offer(long := Queue("long"), 1)
    sampler = metrics.BacklogSampler([Store.of(long), Store.of(new := Queue("new"))])
    assert sampler.sample() == {"long": 1, "new": 0}
    offer(new, 1)
    assert [sampler.sample(), sampler.sample()] == [{"new": 1}, {}]


def test_only_the_latest_stopped_workers_stay_on_record(clock, monkeypatch):
    monkeypatch.setattr(health, "STOPPED_KEPT", 2)
    jobs = Queue("jobs")
    for _ in range(5):
        Worker(jobs).heartbeat.close()
        clock.shift(1)
    assert WorkerRecord.objects.count() == 3
    clock.shift(26 * HOUR)
    Worker(jobs)
    assert WorkerRecord.objects.get().phase is None


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
@pytest.mark.django_db(transaction=True)
def test_counts_that_meet_a_lock_are_kept_and_the_last_store_waits(monkeypatch):
    monkeypatch.setattr(metrics, "LAST_WAIT", 60)
    (worker := Worker(Queue("jobs"))).handle(1)

    def store_beside(store):
        worker.meter.add("default", {"jobs": Activity(succeeded=1)})
        try:
            store()
        finally:
            connection.close()

    with ThreadPoolExecutor(1) as thread:
        with transaction.atomic():
            list(QueueMetric.objects.select_for_update())
            thread.submit(store_beside, worker.writer.store).result()
            monkeypatch.setattr(
                metrics,
                "time",
                SimpleNamespace(monotonic=time.monotonic, sleep=(naps := []).append),
            )
            last = thread.submit(store_beside, worker.writer.store_last)
            wait_until(lambda: naps)
        last.result()

    assert trends.totals(["jobs"])["jobs"].succeeded == 3


@pytest.mark.parametrize("outage", ["stopped", "killed", "cut off"])
def test_a_backlog_is_unknown_while_no_worker_looks(clock, outage):
    (worker := Worker(jobs := Queue("jobs"))).wait(clock, 90)
    if outage == "stopped":
        worker.heartbeat.close()
    offer(jobs, 1, 2)
    clock.shift(2 * MINUTE)
    jobs.messages.delete()
    (worker if outage == "cut off" else Worker(jobs)).heartbeat.beat()

    points = trends.series(["jobs"], 4 * MINUTE, MINUTE)["jobs"]

    before = "0+" if outage == "cut off" else "0"
    assert [str(point.peak) for point in points] == [before, "0+", "0+", "0"]


def test_the_backlog_has_paused_messages_and_those_that_wait_for_their_group(clock):
    jobs = Queue("jobs", groups=Groups(ordered=True))
    offer(jobs, 1, 2, 3, group="a")
    offer(jobs, 4, priority=5)
    assert len(jobs.poll_many(10)) == 2
    offer(jobs, 5)
    jobs.pause()

    Worker(jobs).writer.store()

    assert jobs.messages.blocked().count() == 2
    assert trends.rates(["jobs"])["jobs"].backlog == 3


def test_messages_that_wait_out_a_debounce_are_no_backlog(clock):
    offer(jobs := Queue("jobs", groups=Groups(debounce=60)), 1, 2, group="a")
    assert jobs.poll() is None

    Worker(jobs).handle(1)

    assert jobs.messages.blocked().count() == 2
    assert trends.rates(["jobs"])["jobs"].backlog == 0


def test_pruning_lowers_no_total(clock):
    offer(jobs := Queue("jobs"), 1, 2, 3)
    Worker(jobs).handle(3)

    def periods_after(duration):
        clock.shift(duration)
        list(prune_leftovers("default"))
        return sorted(QueueMetric.objects.values_list("period", flat=True))

    assert periods_after(24 * HOUR) == [0, 60, 3600]
    assert periods_after(2 * HOUR) == [0, 3600]
    assert periods_after(timedelta(days=31)) == [0]
    assert trends.totals(["jobs"])["jobs"].succeeded == 3


@pytest.mark.once
def test_a_histogram_counts_a_bound_in_its_own_bucket_and_adds_up():
    first = Histogram.of([0, 1, 5, 6, 10**9], per_second=1000)
    both = first + Histogram.of([0.006] * 5)

    assert (first.counts[:3], first.counts[-1]) == ((2, 1, 1), 1)
    assert both.counts[:3] == (2, 1, 6)
    assert both.percentile(60).estimate == pytest.approx(0.006, rel=0.1)
    assert Histogram().percentile(50) is None


@pytest.mark.once
@given(st.lists(st.floats(0.001, 10**8), min_size=1), st.integers(1, 100))
def test_a_stored_percentile_is_within_a_tenth_of_the_truth(durations, percent):
    row = QueueMetric()
    for half in (durations[::2], durations[1::2]):
        row.add(Activity(lateness=Histogram.of(half)))
        row.lateness = json.loads(json.dumps(row.lateness))

    truth = sorted(durations)[math.ceil(len(durations) * percent / 100) - 1]
    estimate = row.activity.lateness.percentile(percent).estimate
    assert estimate == pytest.approx(truth, rel=0.101, abs=0.001)
