"""Forecasts as they are made from Spark's findings, stored, and shown."""

from datetime import timedelta

import pytest
from django.db import IntegrityError, connection
from django.test.utils import CaptureQueriesContext

from django_delayqueue import Groups, Queue
from django_delayqueue.core import clock as queue_clock
from django_delayqueue.core.activity import Activity, Histogram
from django_delayqueue.core.clock import HOUR_MS
from django_delayqueue.models import QueueForecast, QueueMetric
from django_delayqueue.status import forecasts, inventory
from django_delayqueue.status.forecasts import Burst, Question, RunTime
from tests.admin.pages import OVERVIEW, submit, text

SECOND = RunTime(1000, 1, "history")


def make(name, due_in_hours, run_time=SECOND, hours=24):
    now = queue_clock.now_ms()
    bursts = [Burst(now + after * HOUR_MS, count) for after, count in due_in_hours.items()]
    question = Question(now, hours, threads=4, coroutines=200, within=60_000)
    return forecasts.make(name, inventory.find_queues()[name], bursts, run_time, question)


def store(*made, are_all=True):
    forecasts.save(made, are_all=are_all)


def test_the_forecast_is_shown_with_its_age(boss, staff, queue, clock):
    Queue("<b>mail")
    assert "use manage.py delayqueue_pipeline forecast." in text(boss.get(OVERVIEW))
    store(make("jobs", {0: 4, 2: 3600}), make("<b>mail", {1: 7}, run_time=None))

    page = text(staff("view_queuestate").get(OVERVIEW))
    assert "jobs 3,604 60 on Sat " in page
    assert ":00, to start within 1 min 15 min with 4 threads By its history" in page
    assert "4 messages were waiting or running already" in page
    assert "<b>mail 7 unknown unknown It has no run times, because it keeps no successes" in page
    assert "out of date" not in page
    assert staff("view_delayedmessage").get(OVERVIEW).status_code == 403

    def charts(name):
        found = boss.get(OVERVIEW, {"queue": name}).context["forecast"].charts
        return [[bar.value for bar in chart.bars[:3]] for chart in found]

    assert charts("jobs") == [[1, 0, 60], [0, 0, 899_000]]
    assert charts("<b>mail") == []
    clock.shift(timedelta(hours=2))
    assert charts("jobs") == [[60, 0, 0], [899_000, 0, 0]]
    clock.shift(timedelta(hours=1))
    page = text(boss.get(OVERVIEW))
    assert "(3 hours ago). It may be out of date" in page
    assert "It found nothing that falls due from this hour on." in page


def test_a_forecast_whose_hours_have_passed_is_stale(boss, queue, clock):
    store(make("jobs", {0: 1}, hours=1))
    [needs] = boss.get(OVERVIEW, {"queue": "jobs"}).context["forecast"].charts
    assert [bar.text for bar in needs.bars[:2]] == ["1", "not forecast"]
    clock.shift(timedelta(hours=1))
    assert "out of date" in text(boss.get(OVERVIEW))


def test_forecasts_take_one_query(boss):
    store(*[make(Queue(f"q{number}").name, {1: 5}) for number in range(5)])
    with CaptureQueriesContext(connection) as queries:
        assert text(boss.get(OVERVIEW)).count("By its history") == 5
    assert sum("delayed_queue_forecast" in query["sql"] for query in queries) == 1


def test_it_respects_a_queues_options_and_says_so(boss):
    async def handle(message):
        pass

    Queue("async").handler(handle)
    Queue("limited", rate="100/m", threads=2, groups=Groups(ordered=True))
    submit(boss.get(OVERVIEW), action="pause", queue="limited")
    store(make("async", {1: 1000}), make("limited", {1: 1000}))

    page = text(boss.get(OVERVIEW))
    assert "4 s with 200 coroutines" in page
    assert "9 min with 4 threads" in page
    for remark in ("It was paused", "rate limit makes it late", "than 2.", "of its groups"):
        assert page.count(remark) == 1


def test_live_metrics_stand_in_for_missing_or_short_run_times(queue):
    def basis(in_history):
        made = make("jobs", {1: 1}, in_history)
        return made.source, made.runTime, made.attempts, " ".join(forecasts.remarks(made))

    short = RunTime(12, 1, "history")
    assert basis(None)[0] is None
    assert "no recent success" in basis(None)[3]
    assert "the wait for the ack" in basis(short)[3]

    row = QueueMetric(queue="jobs", period=3600, startsAt=queue_clock.now() - timedelta(days=20))
    row.add(Activity(succeeded=3, failed=1, retried=2, run_time=Histogram.of([0.002] * 6)))
    row.save()
    assert basis(None) == basis(short)
    assert basis(None)[:3] == ("metrics", pytest.approx(2), 1.5)
    assert "By the live metrics" in basis(None)[3]
    assert basis(SECOND)[:2] == ("history", 1000)


def test_a_run_replaces_the_forecasts_of_its_queues_or_none(transactional_db):
    def stored():
        return {row.queue: row.hours[0].due for row in QueueForecast.objects.all()}

    Queue("a"), Queue("A")
    store(make("a", {1: 1}), make("A", {1: 2}))
    store(make("a", {1: 3}), are_all=False)
    assert stored() == {"a": 3, "A": 2}

    broken = make("a", {1: 4})
    broken.threads = None
    with pytest.raises(IntegrityError):
        store(broken)
    assert stored() == {"a": 3, "A": 2}

    store(make("A", {1: 5}))
    assert stored() == {"A": 5}
