import pickle
from datetime import timedelta

import pytest
from django.core import serializers
from django.db import transaction
from django.db.models import F
from django.db.models.functions import Now
from django.template import Context, Template

from django_delayqueue import Bytes, Fail, InvalidArgument, Offer, Queue
from django_delayqueue.lifecycle import bulk
from django_delayqueue.models import ArchivedMessage, DelayedMessage

archive = ArchivedMessage.objects
STATES = ["due", "running", "scheduled", "retrying", "held"]


def keys(rows):
    return sorted(rows.values_list("pKey", flat=True))


@pytest.fixture
def running(queue, model, clock):
    """Leaves one message in each state, keyed by it, and a lapsed one."""
    queue.offer(0, key="retrying")
    queue.poll().fail("x")
    queue.offer(0, key="running")
    envelope = queue.poll()
    queue.offer(0, key="lapsed")
    queue.poll(lease=1)
    queue.offer_batch(
        [Offer(0, key="scheduled", delay=60), Offer(0, key="held"), Offer(0, key="due")]
    )
    model.objects.filter(pKey="held").hold()
    clock.shift(1)
    return envelope


def test_each_message_is_in_one_state(model, running):
    found = {state: keys(getattr(model.objects, state)()) for state in STATES}

    assert found == {state: [state] for state in STATES} | {"due": ["due", "lapsed"]}


@pytest.mark.parametrize(
    ("action", "count"),
    [
        (lambda rows, **force: rows.reschedule(delay=5, **force), 5),
        (lambda rows, **force: rows.shift(5, **force), 4),
        (lambda rows, **force: rows.prioritize(5, **force), 5),
        (lambda rows, **force: rows.hold(**force), 4),
        (lambda rows, **force: rows.cancel(**force), 5),
    ],
)
def test_actions_pass_over_running_messages_unless_forced(model, running, action, count):
    assert action(model.objects.all()) == count
    assert running.extend(60)

    assert action(model.objects.running(), force=True) == 1
    assert not running.ack()


def test_reschedule_shift_and_prioritize(queue, model, clock, now):
    queue.offer(1, key="k", delay=60)
    rows = model.objects.in_queue(queue)
    rows.reschedule(at=now + timedelta(days=1))
    rows.shift(timedelta(hours=-1))
    rows.prioritize(-7)

    row = queue.read("k")
    assert (row.scheduledAt, row.priority) == (now + timedelta(hours=23), -7)
    assert row.scheduledAtInitially == now + timedelta(seconds=60)


def test_unhold_restores_times_that_are_past_or_to_come(queue, model, clock, now):
    queue.offer_batch([Offer(0, key="past", delay=1), Offer(0, key="future", delay=60)])
    model.objects.all().hold()
    clock.shift(30)
    assert queue.poll() is None

    assert [model.objects.all().unhold(), model.objects.all().unhold()] == [2, 0]
    assert [(queue.read(key).scheduledAt - now).seconds for key in ("past", "future")] == [1, 60]


def test_actions_span_chunks_and_queues(queue, make_queue, model):
    queue.offer_batch(Offer({"n": n % 2}) for n in range(1300))
    make_queue("other").offer({"n": 1})

    assert model.objects.filter(payload__json__n=1).cancel() == 651
    assert archive.filter(outcome="cancelled").requeue() == 651
    assert (model.objects.count(), archive.count()) == (1301, 0)


def test_actions_are_out_of_reach_of_the_manager_and_of_templates(queue, model):
    queue.offer(1, key="k")
    context = {"rows": model.objects.all(), "queue": queue}
    Template("{{ rows.cancel }}{{ rows.hold }}{{ queue.poll }}{{ queue.pause }}").render(
        Context(context)
    )

    assert not hasattr(model.objects, "hold")
    with pytest.raises(TypeError, match="'queue' and 'key'"):
        model.objects.cancel()
    assert not hasattr(archive, "requeue")
    assert queue.poll().key == "k"


def test_requeue_takes_the_newest_and_overwrites_nothing(make_queue):
    queue = make_queue(keep=None)
    for key, payload in [("twice", "old"), ("twice", "new"), ("live", "dead")]:
        queue.offer(payload, key=key, priority=4, headers={"h": 1})
        queue.poll().fail(Fail("x"))
    queue.offer("done", key="succeeded")
    queue.poll().ack()
    queue.offer("live", key="live")

    assert archive.all().requeue() == 2

    delivered = queue.poll_many(9)
    assert sorted(e.payload for e in delivered) == ["done", "live", "new"]
    assert (delivered[0].attempt, delivered[0].priority, delivered[0].headers) == (1, 4, {"h": 1})
    assert keys(archive) == ["live", "succeeded", "twice"]


def test_a_dead_letter_does_not_follow_a_newer_success_unless_forced(make_queue):
    queue = make_queue(keep=None)
    queue.offer("old", key="k")
    queue.poll().fail(Fail("x"))
    queue.offer("new", key="k")
    queue.poll().ack()

    assert archive.failed().requeue() == 0
    assert archive.failed().requeue(force=True) == 1
    assert queue.poll().payload == "old"


def test_payload_search_survives_every_payload(queue, make_queue, model):
    deep = 1
    for _ in range(60):
        deep = {"a": deep}
    awkward = [deep, {"n": 10**400}, {"s": "\0"}, {"s": "\\u0000"}, {"n": 1e20}, None, "text", []]
    queue.offer_batch(map(Offer, awkward))
    make_queue("raw", serializer=Bytes()).offer(b"\xff\0{")
    queue.offer({"company_id": 3345, "customer": {"country": "DE", "name": "Zoë"}}, key="k")
    rows = model.objects

    assert keys(rows.filter(payload__json__company_id=3345)) == ["k"]
    assert keys(rows.filter(payload__json__company_id__gt=3000)) == ["k"]
    assert keys(rows.filter(payload__json__customer__name="Zoë")) == ["k"]
    assert keys(rows.filter(payload__json__customer__country="de")) == []
    assert rows.filter(payload__json__s="\\u0000").count() == 1
    assert rows.filter(payload__json__customer__country="DE").update(priority=1) == 1
    assert rows.filter(payload__json__has_key="company_id").delete()[0] == 1


@pytest.mark.parametrize(("format", "result"), [("json", "7"), ("json", 7), ("xml", {"a": ["1"]})])
def test_dumpdata_and_loaddata(make_queue, model, format, result):
    queue = make_queue(keep=None)
    queue.offer_batch([Offer("done"), Offer("live", headers={"a": 1}, delay=5)])
    queue.poll().ack(result=result)
    tables = [model.objects, archive]
    before = [list(rows.values()) for rows in tables]

    dump = serializers.serialize(format, [row for rows in tables for row in rows.all()])
    for rows in tables:
        rows.all().delete()
    for row in serializers.deserialize(format, dump):
        row.save()

    assert [list(rows.values()) for rows in tables] == before


def test_times_are_compared_with_datetimes_and_each_other(queue, clock, now):
    queue.offer_batch([Offer(1, key="now"), Offer(1, key="later", delay=5)])
    rows = queue.messages.filter(scheduledAt__gte=now, scheduledAt__lt=F("createdAt") + 1000)

    assert keys(rows) == keys(pickle.loads(pickle.dumps(rows))) == ["now"]
    assert keys(queue.messages.filter(scheduledAt__gt=F("createdAt"))) == ["later"]


@pytest.mark.parametrize("time", [Now(), F("createdAt") + timedelta(hours=1)], ids=["now", "sum"])
def test_sql_times_are_refused_and_not_mixed_with_milliseconds(queue, now, time):
    queue.offer(1, key="k", at=now)
    for use in [
        lambda: queue.messages.filter(scheduledAt__lte=time).count(),
        lambda: queue.messages.filter(scheduledAt__range=(now, time)).count(),
        lambda: queue.messages.update(scheduledAt=time),
    ]:
        with pytest.raises(InvalidArgument, match="stored as numbers"), transaction.atomic():
            use()

    assert queue.read("k").scheduledAt == now


class ReadsFromReplica:
    def db_for_read(self, model, **hints):
        return "other"


class QueuesElsewhere:
    def db_for_write(self, model, **hints):
        return "other" if model is DelayedMessage else None


@pytest.mark.django_db(databases=["default", "other"])
@pytest.mark.parametrize(
    ("router", "using", "home"),
    [
        (ReadsFromReplica, None, "default"),
        (QueuesElsewhere, None, "other"),
        (object, "other", "other"),
    ],
)
def test_every_operation_uses_the_queues_own_database(settings, router, using, home):
    settings.DATABASE_ROUTERS = [router()]
    queue = Queue("jobs", using=using, concurrency=2)
    queue.offer(1, key="k")
    assert queue.has("k")
    assert queue.fail(queue.poll().receipt, Fail("x")) == 1
    assert archive.in_queue(queue).requeue() == 1
    assert DelayedMessage.objects.in_queue(queue).hold() == 1

    counts = {alias: DelayedMessage.objects.using(alias).count() for alias in ("default", "other")}
    assert counts == {"default": 0, "other": 0} | {home: 1}


@pytest.mark.django_db(transaction=True)
def test_a_walk_can_go_on_in_another_thread(queue, sessions, monkeypatch):
    monkeypatch.setattr(bulk, "CHUNK", 1)
    queue.offer_batch([Offer(1, key="a"), Offer(2, key="b")])
    walk = bulk.walk(queue.messages, "pKey")

    first = sessions[0](next, walk)

    assert [key for _, key in first + next(walk)] == ["a", "b"]
