import json
import random
from datetime import timedelta
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.db import models
from prometheus_client import CollectorRegistry

from django_delayqueue import Backoff, Fail, Offer, Queue, Text
from django_delayqueue.core import clock
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.models.columns import state_of
from django_delayqueue.prometheus import QueueCollector
from django_delayqueue.status import counting, overview
from django_delayqueue.status.counting import LIVE_STATES, Count
from tests.testapp.models import Invoice, OwnMessage

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("time_stands_still")]


def only(name, **options):
    return overview.Overview().of(name, **options)


def fill(seed, count):
    """Rows in every state, over two kinds and three priorities."""
    pick, now = random.Random(seed).choice, clock.now_ms()
    DelayedMessage.objects.bulk_create(
        DelayedMessage(
            pKind=pick(["jobs|json", "jobs|text", "jobs2|json"]),
            pKey=str(n),
            payload=b"1",
            createdAt=0,
            scheduledAtInitially=0,
            priority=pick([-100, 0, 7]),
            scheduledAt=pick([None, now, now - 1000 - n, now + 1, now + 1000 + n]),
            lockUuid=pick([None, None, "token"]),
            failureCount=pick([0, 2]),
        )
        for n in range(count)
    )
    DelayedMessage.objects.filter(pKey__endswith="7").update(
        scheduledAt=clock.BLOCKED, lockUuid=None
    )


@pytest.mark.parametrize("cap", [None, 1000, 200, 5, 1])
def test_counts_are_the_querysets_own_or_say_that_they_are_capped(cap):
    fill(seed=1, count=400)
    rows, found = DelayedMessage.objects.in_queue("jobs"), only("jobs", cap=cap)
    for state in LIVE_STATES:
        count, truth = found.counts[state], getattr(rows, state)().count()
        assert count.capped == (cap in (1, 5))
        assert count.value <= truth if count.capped else count.value == truth
    oldest = rows.due().earliest("scheduledAt").scheduledAt
    assert found.oldest_due_age == clock.now() - oldest


def test_a_loaded_row_is_in_the_state_that_a_query_finds_it_in():
    fill(seed=1, count=200)
    found = {
        row: state for state in LIVE_STATES for row in getattr(DelayedMessage.objects, state)()
    }
    assert set(found.values()) == set(LIVE_STATES)
    assert found == {row: state_of(row) for row in DelayedMessage.objects.all()}


def test_a_large_backlog_hides_no_other_state():
    jobs = Queue("jobs")
    jobs.offer_batch(Offer(n) for n in range(30))
    jobs.offer(0, delay=3600)
    jobs.poll_many(2)
    found = only("jobs", cap=10)
    assert (found.due, str(found.due)) == (Count(10, capped=True), "10+")
    assert (found.running, found.scheduled, found.held) == (Count(2), Count(1), Count(0))


def test_dead_letters_alone_make_a_queue_known():
    ArchivedMessage.objects.bulk_create(
        ArchivedMessage(
            pKind=kind, outcome=outcome, createdAt=0, scheduledAtInitially=0, finishedAt=0
        )
        for kind, outcome in [("old|json", "failed")] * 3 + [("done|json", "succeeded")]
    )
    assert overview.Overview().names == ["old"]
    assert [only("old", cap=cap).dead for cap in (None, 3, 2)] == [
        Count(3),
        Count(3),
        Count(2, capped=True),
    ]


def test_queues_are_found_wherever_they_are(add_worker):
    Queue("idle")
    DelayedMessage.objects.offer("stray", 1, at=clock.now() - timedelta(minutes=2))
    DelayedMessage.objects.pause("stopped")
    OwnMessage.objects.offer("own", 1, delay=5)
    add_worker("newer", ["added|json"])
    added, idle, own, stopped, stray = map(only, overview.Overview().names)
    assert (added.name, added.workers) == ("added", 1)
    assert (idle.declared, idle.oldest_due_age, any(idle.counts.values())) == (True, None, False)
    assert (own.scheduled, own.oldest_due_age) == (Count(1), None)
    assert (stopped.paused, stray.paused) == (True, False)
    assert (stray.declared, stray.oldest_due_age) == (False, timedelta(minutes=2))


@pytest.mark.django_db(databases=["default", "other"])
def test_a_queue_in_another_database(add_worker):
    far = Queue("far", using="other", retry=Backoff(max_attempts=1))
    far.handler(print)
    far.offer_batch([Offer(1), Offer(2)])
    far.poll().fail("no")
    far.pause()
    add_worker("in the wrong database", ["far|json"])
    found = only("far")
    assert (found.due, found.dead, found.paused) == (Count(1), Count(1), True)
    assert found.unserved_kinds == ["far|json"]


def test_kinds_that_no_live_worker_serves(add_worker):
    Queue("jobs", serializer=Text()).offer("text")
    Queue("jobs").offer(1)
    add_worker("a", ["jobs|json", "jobs|bytes"])
    add_worker("b", ["jobs|json"])
    add_worker("silent", ["jobs|text"], silent_for=31)
    assert (only("jobs").workers, only("jobs").unserved_kinds) == (2, ["jobs|text"])


def test_messages_left_in_the_table_that_a_queue_used_before_are_unserved(add_worker):
    DelayedMessage.objects.offer("jobs", 1)
    Queue("jobs", model=OwnMessage).offer(2)
    add_worker("a", ["jobs|json"])
    assert (only("jobs").due, only("jobs").unserved_kinds) == (Count(2), ["jobs|json"])


def test_a_queue_that_people_poll_needs_no_worker(add_worker, time_stands_still):
    def health(*options):
        call_command("delayqueue", "health", "desk", *options, stdout=(output := StringIO()))
        return output.getvalue()

    Queue("desk").offer(1)
    assert (only("desk").polled, only("desk").unserved_kinds) == (True, [])
    assert health() == "Healthy: 1 queue.\n"
    with pytest.raises(CommandError, match="no live worker"):
        health("--local")
    time_stands_still.shift(301)
    with pytest.raises(CommandError, match="due for 301 s"):
        health()

    DelayedMessage.objects.offer(Queue.of_kind("desk|text"), "nobody polls for this")
    assert only("desk").unserved_kinds == ["desk|text"]

    add_worker("with other code, which has a handler", ["desk|json"], silent_for=31)
    assert (only("desk").polled, only("desk").unserved_kinds) == (False, ["desk|json", "desk|text"])
    with pytest.raises(CommandError, match="no live worker"):
        health()


def test_queued_rows_that_failed_for_good_are_dead(monkeypatch):
    queue = Queue("invoices", model=Invoice, retry=Backoff(max_attempts=2, first=60))
    for error in [Fail("for good"), Fail("for good"), Fail("for good"), "for now", None]:
        Invoice.objects.create().schedule()
        message = queue.poll()
        assert message.fail(error) if error else message.ack()
    Invoice.objects.create()

    def dead():
        return [str(only("invoices", cap=cap).dead) for cap in (None, 3, 2)]

    assert (dead(), only("invoices").retrying) == (["3", "3", "2+"], Count(1))
    call_command("delayqueue", "status", "--json", stdout=(output := StringIO()))
    assert json.loads(output.getvalue())["queues"][0]["dead"] == 3
    (collectors := CollectorRegistry()).register(QueueCollector())
    assert collectors.get_sample_value("delayqueue_dead_letters", {"queue": "invoices"}) == 3
    monkeypatch.setattr(counting, "QUEUED_ROWS_TO_READ", 4)
    assert [count.endswith("+") for count in dead()] == [False, True, True]
    monkeypatch.setattr(Invoice._meta, "indexes", [models.Index(fields=["lastOutcome"])])
    assert dead() == ["3", "3", "2+"]
