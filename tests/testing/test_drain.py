import asyncio
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group
from django.db import IntegrityError, OperationalError, ProgrammingError, connection, transaction
from django.db.models import Q
from django.test import TestCase
from django.utils import timezone
from django.utils.timezone import now

from django_delayqueue import Backoff, HandlerTimeout, InvalidArgument, Offer, Queue, Retry
from django_delayqueue.core import clock
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.testing import adrain, drain

pytestmark = pytest.mark.django_db

NOON = datetime(2031, 3, 1, 12, tzinfo=UTC)
DELIVERIES = ["at-least-once", "exactly-once", "at-most-once"]


def recording(name="jobs", **options):
    queue, seen = Queue(name, **options), []
    queue.handler(lambda message: seen.append(message.payload))
    return queue, seen


def groups():
    return sorted(Group.objects.values_list("name", flat=True))


class InDjangosTestCase(TestCase):
    def test_the_handler_runs_and_the_transaction_survives(self):
        queue = Queue("jobs")
        queue.handler(lambda message: Group.objects.create(name=message.payload).pk)
        queue.offer("staff")
        assert drain(queue) == 1
        assert groups() == ["staff"]
        assert connection.in_atomic_block


@pytest.mark.parametrize("delivery", DELIVERIES)
def test_what_is_due_runs_in_order(delivery):
    queue, seen = recording(delivery=delivery, keep=60)
    queue.offer("second")
    queue.offer("later", delay=60)
    queue.offer("first", priority=1)
    assert drain() == 2
    assert seen == ["first", "second"]
    assert ArchivedMessage.objects.succeeded().count() == 2
    assert drain() == 0


def test_only_the_named_queues_run_and_what_handlers_offer_runs_too():
    (mail, sent), (other, _), orders = recording("mail"), recording("other"), Queue("orders")
    orders.handler(lambda message: (mail.offer(message.payload), other.offer(0)))
    orders.offer(7)
    assert drain("mail", orders) == 2
    assert sent == [7]
    assert DelayedMessage.objects.get().queue_name == "other"


def test_a_second_object_of_a_queue_is_drained_by_the_declared_handler(db):
    sent = []
    Queue("mail").handler(lambda message: sent.append(message.payload))
    again = Queue("mail")
    again.offer(7)

    assert drain(again, "mail") == 1
    assert sent == [7]


@pytest.mark.parametrize(
    ("arguments", "options", "text"),
    [
        (["typo"], {}, "'typo' has no handler"),
        ([], {"until": "soon"}, "until must be"),
        ([], {"until": datetime(2031, 1, 1)}, "naive"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, text):
    with pytest.raises(InvalidArgument, match=text):
        drain(*arguments, **options)


@pytest.mark.parametrize(
    ("delivery", "kept", "retrying"),
    [("at-least-once", ["a"], 1), ("exactly-once", [], 1), ("at-most-once", ["a"], 0)],
)
def test_an_error_is_stored_and_raised(delivery, kept, retrying):
    queue = Queue("jobs", delivery=delivery)

    @queue.handler
    def handle(message):
        Group.objects.create(name="a")
        raise KeyError("no such order")

    queue.offer(1)
    with pytest.raises(KeyError, match="no such order"):
        drain()
    assert groups() == kept
    assert DelayedMessage.objects.retrying().count() == retrying
    assert ArchivedMessage.objects.failed().count() == 1 - retrying


@pytest.mark.parametrize("delivery", DELIVERIES)
def test_a_failed_query_leaves_the_tests_transaction_usable(delivery):
    queue = Queue("jobs", delivery=delivery, retry=Backoff(max_attempts=1))

    @queue.handler
    def handle(message):
        if message.payload == "raw":
            connection.cursor().execute("SELECT * FROM nowhere")
        Group.objects.create(name=message.payload)

    Group.objects.create(name="taken")
    for payload in ("taken", "raw", "free"):
        queue.offer(payload)
    with pytest.raises(IntegrityError):
        drain()
    with pytest.raises((ProgrammingError, OperationalError)):
        drain()
    assert drain() == 1
    assert groups() == ["free", "taken"]
    assert ArchivedMessage.objects.failed().count() == 2


def test_in_a_batch_the_bad_message_fails_alone():
    queue, sizes = Queue("jobs"), []

    @queue.handler(batch=3)
    def handle(messages):
        sizes.append(len(messages))
        Group.objects.bulk_create(Group(name=message.payload) for message in messages)

    Group.objects.create(name="b")
    for name in "abcd":
        queue.offer(name, key=name)
    assert drain(raise_errors=False) == 4
    assert sizes == [3, 1, 1, 1, 1]
    assert groups() == list("abcd")
    assert DelayedMessage.objects.get().pKey == "b"


@pytest.mark.parametrize("run", [drain, async_to_sync(adrain)], ids=["drain", "adrain"])
def test_an_async_handler_shares_the_tests_transaction(run):
    queue = Queue("jobs")

    @queue.handler
    async def handle(message):
        await Group.objects.acreate(name=message.payload)

    for name in "aab":
        queue.offer(name)
    assert run(raise_errors=False) == 3
    assert groups() == ["a", "b"]
    assert "IntegrityError" in DelayedMessage.objects.get().lastError


def test_an_async_handler_times_out():
    queue = Queue("jobs", timeout=0.05)

    @queue.handler
    async def handle(message):
        await asyncio.Event().wait()

    queue.offer(1)
    with pytest.raises(HandlerTimeout):
        drain()


@pytest.mark.parametrize("delivery", DELIVERIES)
def test_a_handlers_on_commit_callbacks_run_once(delivery, django_capture_on_commit_callbacks):
    queue, calls = Queue("jobs", delivery=delivery), []
    queue.handler(lambda message: transaction.on_commit(lambda: calls.append("handler")))
    with django_capture_on_commit_callbacks(execute=True):
        transaction.on_commit(lambda: calls.append("test"))
        queue.offer(1)
        drain()
        assert calls == ["handler"]
    assert calls == ["handler", "test"]


def test_a_handler_may_open_a_durable_block():
    queue = Queue("jobs")
    queue.handler(transaction.atomic(durable=True)(lambda message: None))
    queue.offer(1)
    assert drain() == 1


@pytest.mark.django_db(transaction=True)
def test_it_works_without_a_test_transaction():
    queue, calls = Queue("jobs", delivery="exactly-once"), []
    queue.handler(lambda message: transaction.on_commit(lambda: calls.append(message.payload)))
    queue.offer(1, delay=60)
    assert drain(until=60) == 1
    assert calls == [1]


def test_an_interrupt_is_always_raised():
    queue = Queue("jobs")

    @queue.handler
    def handle(message):
        raise KeyboardInterrupt

    queue.offer(1)
    with pytest.raises(KeyboardInterrupt):
        drain(raise_errors=False)


def test_a_loop_is_cut_short():
    queue = Queue("jobs")

    @queue.handler
    def handle(message):
        raise Retry(0)

    queue.offer(1, key="again")
    with pytest.raises(AssertionError, match=r"More than 5 messages ran.*'again'"):
        drain(max_messages=5)


@time_machine.travel(NOON, tick=False)
def test_until_steps_through_retries_and_the_handler_sees_each_time():
    queue, times = Queue("jobs", retry=Backoff(first=60, jitter=0)), []

    @queue.handler
    def handle(message):
        assert isinstance(timezone.template_localtime(now()), datetime)
        times.append((now() - NOON).total_seconds())
        raise ConnectionError

    queue.offer(1)
    assert drain(until=NOON + timedelta(seconds=420), raise_errors=False) == 4
    assert times == [0, 60, 180, 420]
    assert now() == clock.now() == NOON
    assert drain(until=899, raise_errors=False) == 0
    with pytest.raises(ConnectionError):
        drain(until=900)
    assert now() == clock.now() == NOON


def test_until_works_on_the_real_clock_and_across_queues():
    (one, seen), two = recording(), Queue("two")
    two.handler(lambda message: one.offer("follow-up", at=now() + timedelta(hours=1)))
    two.offer(1, delay=timedelta(hours=1))
    one.offer("between", delay=timedelta(minutes=90))
    one.offer("too late", delay=timedelta(hours=4))
    assert drain(until=timedelta(hours=3)) == 3
    assert seen == ["between", "follow-up"]


@time_machine.travel(NOON, tick=False)
def test_limits_pauses_filters_and_expiry_apply():
    limited, _ = recording("limited", rate="2/m", concurrency=1)
    paused, _ = recording("paused")
    picky = Queue("picky")
    picky.handler(where=Q(payload__json__wanted=True))(lambda message: None)
    for number in range(5):
        limited.offer(number)
    paused.pause()
    paused.offer(1)
    picky.offer({"wanted": False})
    picky.offer({"wanted": True}, delay=30)
    picky.offer({"wanted": True}, key="expires first", delay=30)
    picky.messages.filter(pKey="expires first").update(expiresAt=1)
    assert drain(limited) == 2
    assert drain(limited, until=90) == 2
    assert drain(paused, picky, until=90) == 1


@time_machine.travel(NOON, tick=False)
def test_until_steps_through_every_tick_once():
    queue, seen = recording()
    queue.every("hourly", 3600, payload=lambda at: at.hour)
    assert drain() == 0
    assert not DelayedMessage.objects.exists()
    assert drain(until=timedelta(hours=8)) == 8
    assert drain(until=timedelta(hours=20)) == 12
    assert seen == [hour % 24 for hour in range(13, 33)]


def test_a_handler_may_use_the_datetime_class_of_djangos_timezone():
    queue, made = Queue("jobs"), []
    queue.handler(lambda _: made.append(timezone.datetime(2030, 1, 1) - timezone.datetime.min))
    queue.offer(0, delay=60)
    assert drain(until=61) == len(made) == 1


def test_a_hook_whose_query_fails_leaves_the_transaction_usable():
    queue, _ = recording()
    queue.on_success(lambda message, result: Group.objects.create(name=None))
    queue.offer(0)
    assert drain() == 1
    assert groups() == []


def test_a_message_that_expires_in_a_failed_batch_is_not_run_alone():
    queue, calls = Queue("jobs", keep=None), []

    with time_machine.travel(timezone.now(), tick=False) as traveller:

        @queue.handler(batch=10)
        def handle(batch):
            calls.append([message.key for message in batch])
            traveller.shift(10)
            assert len(batch) == 1

        queue.offer_batch([Offer(0, key="brief", expires=5), Offer(0, key="lasting")])
        drain(queue)

    assert calls == [["brief", "lasting"], ["lasting"]]
    assert queue.history.values_list("outcome", "attemptCount").get(pKey="brief") == ("expired", 1)
