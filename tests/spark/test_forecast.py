import json
from datetime import timedelta

import pytest
from django.core.management import CommandError

from django_delayqueue import Groups, Queue
from django_delayqueue.core import clock
from django_delayqueue.db.store import Store
from django_delayqueue.models import ArchivedMessage, DelayedMessage, QueueForecast
from django_delayqueue.spark import due_times, register
from django_delayqueue.spark.history import History
from tests.spark.support import HOUR
from tests.testapp.models import Invoice, OwnMessage

pytestmark = pytest.mark.spark


def finished(kind, count, *, started, took, using="default", **fields):
    """Messages that one worker started together."""
    values = {"outcome": "succeeded", "attemptCount": 1, "lockOwner": "w", "payload": b"1"} | fields
    times = {"scheduledAtInitially": 0, "createdAt": 0, "startedAt": started}
    ArchivedMessage.objects.using(using).bulk_create(
        ArchivedMessage(pKind=kind, pKey=str(n), finishedAt=started + took, **times, **values)
        for n in range(count)
    )


def offer(queue, count, at):
    for _ in range(count):
        queue.offer(1, at=clock.to_datetime(at))


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
def test_every_table_is_joined_with_the_files_and_the_archives(spark, pipeline, tmp_path):
    now = clock.now_ms()
    nine = now - now % HOUR + 3 * HOUR
    mail, bulk = Queue("mail", keep=None), Queue("bulk", keep=None, using="other")
    bulk.handler(batch=10)(print)
    own = Queue("own", model=OwnMessage)
    Queue("invoices", model=Invoice), Queue("idle")

    # Yesterday's counts half: (2 * 9 s / 2 + 2 * 3 s) / 3 is 5 s, and attempts are (3 + 2) / 3.
    finished("mail|json", 1, started=nine - 29 * HOUR, took=9000, attemptCount=3)
    register(spark)
    history = History(spark, str(tmp_path))
    history.append(history.unexported("default"))
    ArchivedMessage.objects.all().delete()  # so that one is in the files alone
    finished("mail|json", 1, started=nine - 29 * HOUR + 1, took=9000, attemptCount=3)
    history.append(history.unexported("default"))  # and one is in both
    finished("mail|task", 2, started=nine - 5 * HOUR, took=3000)
    finished("mail|json", 5, started=now - 36 * 24 * HOUR, took=HOUR)
    finished("mail|json", 5, started=nine - 8 * HOUR, took=HOUR, outcome="failed", attemptCount=9)
    finished("own|json", 5, started=nine - 5 * HOUR, took=100, outcome="failed")
    finished("bulk|json", 20, started=nine - 5 * HOUR, took=60_000, using="other")

    offer(mail, 20, nine)
    offer(mail, 2, nine + HOUR // 2)
    offer(mail, 1, nine + 5 * HOUR)
    DelayedMessage.objects.filter(pk=DelayedMessage.objects.earliest("pk").pk).update(
        pKind="mail|task"
    )
    offer(bulk, 41, nine + HOUR)
    offer(own, 3, now - HOUR)
    Invoice.objects.create().schedule(at=clock.to_datetime(nine))
    QueueForecast.objects.create(queue="gone", computedAt=0, endsAt=0, threads=1, within=0)

    output = pipeline("forecast", tmp_path, "--threads", 2, "--hours", 6, "--json")

    found = {each["queue"]: each for each in json.loads(output.splitlines()[-1])["queues"]}
    columns = "due", "threads_needed", "lateness_seconds"

    def figures(name):
        return [[hour[column] for column in columns] for hour in found[name]["hours"]]

    assert found["mail"]["run_seconds"] == pytest.approx(5)
    assert found["mail"]["attempts"] == pytest.approx(5 / 3)
    assert figures("mail") == [[22, 3, 75]]
    assert (found["bulk"]["run_seconds"], figures("bulk")) == (pytest.approx(6), [[41, 3, 120]])
    assert (found["own"]["backlog"], figures("own")) == (3, [[3, None, None]])
    assert (figures("invoices"), figures("idle")) == ([[1, None, None]], [])
    # The zone is half an hour off UTC.
    assert ":30 22 3 0:01:15" in " ".join(output.split())
    assert "It has no run times, because it keeps no successes" in output
    stored = QueueForecast.objects.in_bulk()
    assert stored.keys() == found.keys()
    assert stored["mail"].hours == [(nine, 22, 3, 75_000, False)]


def test_which_messages_count(db, monkeypatch):
    monkeypatch.setattr(due_times, "BATCH_ROWS", 2)
    queue = Queue("jobs", groups=Groups(ordered=True))
    for key in ("running", "blocked"):
        queue.offer(1, key=key, group="g")
    assert queue.poll(lease=60)
    assert not queue.poll()
    queue.offer(1, key="taken for days")
    assert queue.poll(lease=timedelta(days=3))
    for key in ("held", "waits", "overdue"):
        queue.offer(1, key=key, priority=5)
    DelayedMessage.objects.filter(pKey="held").hold()
    DelayedMessage.objects.filter(pKey="waits").update(scheduledAt=clock.BLOCKED, waitsFor="x")
    assert DelayedMessage.objects.blocked().count() == 2
    now = clock.now_ms()
    for after, count in {1: 1, 2: 3, 3: 1, HOUR - 1: 2, HOUR: 1}.items():
        offer(queue, count, now + after)

    pages = due_times.pages(Store.of(queue), now, now + HOUR)

    found = sorted((due_at - now, count) for page in pages for due_at, count in page)
    assert found == [(0, 1), (0, 2), (1, 1), (2, 3), (3, 1), (HOUR - 1, 2)]


@pytest.mark.once
@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--queue", "jobs,jbos"], "No queue named 'jbos'"),
        (["--hours", 169], "--hours can be at most 168"),
        (["--threads", 0], "expected a whole number, 1 or more"),
        (["--within", "1e300"], "--within can be at most"),
    ],
)
def test_bad_flags_are_refused_before_spark_starts(db, pipeline, flags, error):
    Queue("jobs")
    with pytest.raises(CommandError, match=error):
        pipeline("forecast", *flags)
