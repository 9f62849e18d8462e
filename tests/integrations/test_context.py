"""The context that middleware stores, through every way of offering and all of a message's life."""

from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync

from django_delayqueue import Backoff, Fail, InvalidPayload, Offer, Outcome, Queue, Topic
from django_delayqueue.models import DelayedMessage
from django_delayqueue.testing import drain
from tests.integrations.samples import as_tenant, calls, tenant
from tests.task_backend import samples
from tests.task_backend.framework import backend
from tests.testapp.models import GroupedMessage


@pytest.fixture(autouse=True)
def _tenants(use):
    use("Tenants")


def contexts(queue):
    return [row.context for row in queue.messages.order_by("pk")]


@pytest.mark.parametrize("model", [None, GroupedMessage])
def test_every_way_of_offering_stores_it_and_calls_middleware_once(model):
    jobs, other, news = Queue("jobs", model=model), Queue("other"), Topic("news")
    news.subscribe(jobs)
    news.subscribe(other)
    other.offer("request", reply_to=jobs)
    request = other.poll()
    calls.clear()

    with as_tenant("ümlaut"):
        jobs.offer(1)
        async_to_sync(jobs.aoffer)(2, key="two")
        DelayedMessage.objects.offer("jobs", 3)
        jobs.offer_batch([Offer(4), Offer(5)])
        jobs.offer_batch([Offer(6, key="six"), Offer(7, key="seven", can_update=False)])
        jobs.offer_batch([])
        request.reply(8)
        news.publish(9)

    assert contexts(jobs) == [{"tenant": "ümlaut"}] * 9
    assert contexts(other) == [None, {"tenant": "ümlaut"}]
    assert calls == [("jobs", n) for n in (1, 1, 1, 2, 2, 1, 1)] + [("other", 1)]


def test_tasks_get_it(settings):
    settings.TASKS = {"default": backend()}

    with as_tenant("a"):
        samples.add.enqueue(1, 2)

    assert DelayedMessage.objects.get().context == {"tenant": "a"}


def test_ticks_get_it(script):
    @script
    def offer(context):
        context["tenant"] = "cron"
        yield

    jobs, seen = Queue("jobs"), []
    jobs.every("tick", 60)
    jobs.handler(lambda message: seen.append(tenant.get()))

    drain(jobs, until=120)

    assert seen == ["cron", "cron"]


@pytest.mark.parametrize("others", [0, 1])
def test_it_is_not_compared_but_is_replaced_with_its_message(others):
    jobs = Queue("jobs")
    jobs.offer(0, key="probe", delay=60)
    at = jobs.read("probe").scheduledAt

    def offer(name, payload):
        with as_tenant(name):
            batch = [Offer(payload, key="k", at=at), *[Offer(0)] * others]
            return jobs.offer_batch(batch)[0].outcome, jobs.read("k").context

    assert offer("a", 1) == (Outcome.CREATED, {"tenant": "a"})
    assert offer("b", 1) == (Outcome.IGNORED, {"tenant": "a"})
    assert offer("c", 2) == (Outcome.UPDATED, {"tenant": "c"})
    assert offer(None, 3) == (Outcome.UPDATED, None)


def test_it_survives_a_retry_a_wait_a_move_and_a_requeue_and_children_inherit_it():
    first, second = Queue("first", retry=Backoff(first=1)), Queue("second")
    parts, seen = Queue("parts"), []
    parts.handler(lambda message: tenant.get())

    @first.handler
    def start(message):
        seen.append(tenant.get())
        if len(seen) == 1:
            raise ValueError
        message.sleep("nap", 5)
        seen.append(message.gather("parts", [parts.child(1)]))
        message.move(second)

    @second.handler
    def end(message):
        seen.append(tenant.get())
        raise Fail("no")

    with as_tenant("a"):
        first.offer(1)
    drain(until=timedelta(minutes=1), raise_errors=False)
    assert second.history.get().context == {"tenant": "a"}
    second.history.requeue()
    drain(raise_errors=False)

    assert seen == ["a", "a", "a", "a", ["a"], "a", "a"]


def test_children_inherit_it_with_no_middleware_to_store_it_again(use):
    jobs, parts = Queue("jobs"), Queue("parts")
    jobs.handler(lambda message: message.gather("parts", [parts.child(1)]))
    with as_tenant("a"):
        jobs.offer(1)
    use()

    drain(jobs)

    assert parts.poll().context == {"tenant": "a"}


def test_it_is_empty_for_a_foreign_row():
    jobs = Queue("jobs")
    row = {"pKind": jobs.kind, "payload": b"1", "scheduledAtInitially": 0, "createdAt": 0}
    DelayedMessage.objects.create(pKey="none", scheduledAt=0, **row)
    DelayedMessage.objects.create(pKey="odd", scheduledAt=0, context=[1], **row)

    assert [each.context for each in jobs.poll_many(2)] == [{}, {}]


@pytest.mark.parametrize(
    ("value", "cause"), [(object(), "not serializable"), ("x" * 20_000, "too large"), ("\0", "NUL")]
)
def test_one_that_cannot_be_stored_is_refused(value, cause):
    jobs = Queue("jobs")

    with as_tenant(value), pytest.raises(InvalidPayload, match=f"context from middleware.*{cause}"):
        jobs.offer(1)

    assert not jobs.messages.exists()
