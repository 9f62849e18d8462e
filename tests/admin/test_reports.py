"""The overview, the schedules and the workers."""

from datetime import timedelta

from django_delayqueue import Queue
from django_delayqueue.admin.reports import dead_letters, overview, workers
from django_delayqueue.core import clock as queue_clock
from django_delayqueue.models import DelayedMessage, HourlyStatistic, WorkerRecord
from tests.admin.pages import (
    ERRORS,
    OVERVIEW,
    SCHEDULES,
    WORKERS,
    keys,
    kill,
    log,
    notices,
    submit,
    text,
)
from tests.testapp.models import Invoice

HOUR = timedelta(hours=1)


def start_worker(name, *kinds):
    now = queue_clock.now()
    WorkerRecord.objects.create(
        name=name,
        host="box",
        pid=1234,
        kinds=kinds,
        startedAt=now,
        heartbeatAt=now,
        samplingSince=0,
    )


def test_pause_and_resume(boss, queue):
    queue.offer(1)
    page = submit(boss.get(OVERVIEW), action="pause", queue="jobs")
    assert queue.poll() is None
    assert "jobs paused" in text(page)
    submit(page, action="resume", queue="jobs")
    assert queue.poll()
    assert notices(submit(page, action="pause", queue="\0")) == [
        "There is no such queue or action."
    ]
    assert [subject for subject, _ in log()] == ["jobs", "jobs"]


def test_counts_stop_early_unless_asked(boss, queue, monkeypatch, clock):
    monkeypatch.setattr(overview, "COUNT_LIMIT", 3)
    monkeypatch.setattr(dead_letters, "COUNT_LIMIT", 3)
    for number in range(6):
        kill(queue, f"dead{number}")
        queue.offer(1, delay=HOUR * 2.5)
        clock.shift(1)
    assert "3+ in the coming day" in text(boss.get(OVERVIEW))
    assert "6 in the coming day" in text(boss.get(OVERVIEW, {"all": 1}))
    assert "jobs 4+" in text(boss.get(ERRORS))
    assert "jobs 6 " in text(boss.get(ERRORS, {"all": 1}))


def test_the_chart_of_what_falls_due(boss, queue, clock):
    clock.shift(HOUR / 2)
    for key, hours in {"due": 0, "a": 0.25, "b": 1.5, "c": 2, "far": 30}.items():
        queue.offer(1, key=key, delay=hours * HOUR, priority=len(key))
    bars = boss.get(OVERVIEW).context["falling_due"].bars
    assert [bar.value for bar in bars] == [1, 0, 2] + [0] * 21
    assert keys(boss.get(bars[2].blocks[0].url)) == ["b", "c"]


def test_the_pipelines_charts(boss, queue, clock):
    assert "statistics pipeline" not in text(boss.get(OVERVIEW))
    now = queue_clock.now()
    for name, ago, done, late in [("jobs", 0, 5, 30), ("mail", 0, 7, 9000), ("jobs", 2, 1, None)]:
        figures = {"succeeded": done, "failed": 1, "latenessP95": late}
        HourlyStatistic.objects.create(queue=name, hour=now - ago * HOUR, computedAt=now, **figures)

    def last_hours(**parameters):
        charts = boss.get(OVERVIEW, parameters).context["history"].charts
        return [[bar.value for bar in chart.bars[-3:]] for chart in charts]

    assert last_hours() == [[1, 0, 12], [1, 0, 2], [0, 0, 9000]]
    assert last_hours(queue="jobs") == [[1, 0, 5], [1, 0, 1], [0, 0, 30]]
    clock.shift(5 * HOUR)
    assert "(5 hours ago). Is the pipeline still running?" in text(boss.get(OVERVIEW))


def test_workers_and_what_they_hold(boss, staff, queue, clock):
    start_worker("gone", "jobs|json")
    clock.shift(120)
    start_worker("w1", "jobs|json", "mail|text")
    queue.offer(1, key="order/7")
    queue.poll(owner="w1")
    page = text(boss.get(WORKERS))
    assert "w1 alive box (process 1234) jobs, mail now now 1 jobs: order/7" in page
    assert "gone silent It was killed, or cannot reach the database. box" in page
    assert "jobs 2 minutes ago 2 minutes ago 0" in page
    assert "order/7" not in text(staff("view_workerrecord").get(WORKERS))


def test_the_workers_of_one_queue(boss, clock):
    start_worker("gone", "jobs|json")
    clock.shift(120)
    start_worker("w1", "jobs|json")
    start_worker("w2", "mail|json")
    assert [w["record"].name for w in boss.get(WORKERS, {"queue": "jobs"}).context["workers"]] == [
        "w1"
    ]
    assert "No live worker serves “news”." in text(boss.get(WORKERS, {"queue": "news"}))


def test_a_worker_may_run_more_than_was_looked_for(boss, queue, monkeypatch):
    start_worker("w1", "jobs|json")
    for lease in (30, 9000):
        queue.offer(1, key=f"for {lease}")
        queue.poll(owner="w1", lease=lease)
    assert "now now 2 jobs: for 30 jobs: for 9000" in text(boss.get(WORKERS))
    monkeypatch.setattr(workers, "LOOKAHEAD", 1)
    assert "now now 1+ jobs: for 30" in text(boss.get(WORKERS))


def test_a_worker_is_seen_running_a_queued_row(boss):
    invoices = Queue("invoices", model=Invoice)
    (invoice := Invoice.objects.create(number=4711)).schedule()
    invoices.poll(owner="w1")
    start_worker("w1", invoices.kind)
    page = boss.get(WORKERS.replace("/admin/", "/ops/"))
    assert "now now 1 invoice: 4711" in text(page)
    assert f"/ops/testapp/invoice/{invoice.pk}/change/" in page.text


def test_a_stalled_worker_says_why(boss):
    start_worker("w1", "jobs|json")
    WorkerRecord.objects.update(stalls={"jobs|json": "cannot claim <b>"})
    assert "w1 stalled Cannot claim <b>" in text(boss.get(WORKERS))


def test_a_worker_shows_its_isolated_processes_and_that_it_is_handing_over(boss):
    start_worker("w1", "jobs|json")
    WorkerRecord.objects.update(isolated=2, phase="handing over")
    page = text(boss.get(WORKERS))
    assert "w1 handing over It claims nothing" in page
    assert "and 2 isolated processes" in page


def test_a_worker_is_stopping_and_then_stopped_for_an_hour(boss, clock):
    Queue("jobs").handler(print)
    start_worker("w1", "jobs|json", "celery|celery")
    WorkerRecord.objects.update(phase="stopping")
    assert "w1 stopping Celery It claims nothing" in text(boss.get(WORKERS))
    assert "jobs no worker" in text(boss.get(OVERVIEW))
    WorkerRecord.objects.update(phase="stopped")
    clock.shift(3500)
    assert "w1 stopped" in (page := text(boss.get(WORKERS)))
    assert "No worker is running." in page
    clock.shift(200)
    assert "w1" not in text(boss.get(WORKERS))


def test_schedules(boss, queue):
    queue.cron("nightly", "0 2 * * *", tz="UTC", payload={"report": "sales"})
    page, which = boss.get(SCHEDULES), {"queue": "jobs", "name": "nightly"}
    assert "in 14 hours" in text(page)
    assert "nightly paused" in text(submit(page, action="pause", **which))
    submit(page, action="run_now", **which)
    assert queue.poll().payload == {"report": "sales"}
    assert "nightly active" in text(submit(page, action="resume", **which))
    assert DelayedMessage.objects.scheduled().exists()
    assert "no schedule" in notices(submit(page, action="pause", queue="jobs", name="x"))[0]
    assert [subject for subject, _ in log()] == ["jobs: nightly"] * 3
