"""Which messages share a call of a batch handler, or a debounce's run."""

from contextlib import contextmanager
from contextvars import ContextVar
from uuid import uuid4

import pytest

from django_delayqueue import Backoff, Groups, Middleware, Queue
from django_delayqueue.models import DelayedMessage
from django_delayqueue.testing import drain
from django_delayqueue.worker import executor

tenant = ContextVar("tenant", default=None)


class Tenants(Middleware):
    """It has no `batch_key`."""

    @contextmanager
    def around_offer(self, queue, context):
        context["tenant"] = tenant.get()
        yield

    @contextmanager
    def around_run(self, messages):
        tenant.set(messages[0].context["tenant"])
        yield


class RequestIds(Middleware):
    @contextmanager
    def around_offer(self, queue, context):
        context["request"] = uuid4().hex
        yield


class Traces(Middleware):
    @contextmanager
    def around_offer(self, queue, context):
        context.update(sentry=uuid4().hex, opentelemetry=uuid4().hex)
        yield


class KeyedTenants(Tenants):
    def batch_key(self, queue, context):
        return {"tenant": context["tenant"]}


class BrokenKey(Tenants):
    def batch_key(self, queue, context):
        return context["typo"]


@pytest.fixture
def install(db, settings):
    def install(*classes):
        paths = [f"{__name__}.{each.__name__}" for each in classes]
        settings.DELAYQUEUE = {**settings.DELAYQUEUE, "MIDDLEWARE": paths}

    return install


def offer(queue, payloads, **options):
    """The first letter of a payload is its tenant."""
    for payload in payloads.split():
        token = tenant.set(payload[0])
        queue.offer(payload, **options)
        tenant.reset(token)


def batches_of(queue, *, is_async=False, failing=""):
    seen = []

    def handle(messages):
        payloads = [message.payload for message in messages]
        assert {payload[0] for payload in payloads} == {tenant.get()}
        seen.append(" ".join(payloads))
        if failing in payloads:
            raise ValueError

    async def ahandle(messages):
        handle(messages)

    queue.handler(batch=10)(ahandle if is_async else handle)
    return seen


@pytest.mark.once
@pytest.mark.parametrize(
    ("delivery", "is_async"),
    [
        *[(each, False) for each in ("at-least-once", "at-most-once", "exactly-once")],
        ("at-least-once", True),
    ],
)
def test_by_default_a_batch_holds_one_tenants_messages(install, delivery, is_async):
    install(Traces, Tenants)
    jobs = Queue("jobs", delivery=delivery)
    seen = batches_of(jobs, is_async=is_async)
    offer(jobs, "a1 b1 a2 b2 c1")

    assert drain() == 5
    assert seen == ["a1 a2", "b1 b2", "c1"]
    assert not DelayedMessage.objects.exists()


@pytest.mark.once
def test_a_key_lets_the_rest_of_the_context_differ(install):
    install(RequestIds, KeyedTenants)
    seen = batches_of(jobs := Queue("jobs"))
    offer(jobs, "a1 b1 a2")

    drain()

    assert seen == ["a1 a2", "b1"]


@pytest.mark.once
def test_messages_whose_key_cannot_be_had_run_alone(install, caplog):
    install(BrokenKey)
    seen = batches_of(jobs := Queue("jobs"))
    offer(jobs, "a1 b1 a2")

    drain()

    assert seen == ["a1", "b1", "a2"]
    assert "BrokenKey.batch_key raised" in caplog.text


@pytest.mark.once
def test_one_tenants_failure_holds_up_no_other(install):
    install(Tenants)
    seen = batches_of(jobs := Queue("jobs", retry=Backoff(max_attempts=1)), failing="a2")
    offer(jobs, "a1 b1 a2 b2")

    drain(raise_errors=False)

    assert seen == ["a1 a2", "a1", "a2", "b1 b2"]


@pytest.mark.parametrize("groups", [Groups(ordered=True), Groups(debounce=5)])
def test_a_groups_batches_keep_its_order(install, groups):
    install(Tenants)
    seen = batches_of(jobs := Queue("jobs", groups=groups))
    offer(jobs, "a1 a2 b1 a3", group="shared")

    drain(until=60)

    assert seen == ["a1 a2", "b1", "a3"]


@pytest.mark.parametrize("groups", [Groups(ordered=True), Groups(debounce=5)])
def test_in_a_group_nothing_overtakes_another_tenants_failure(install, groups):
    install(Tenants)
    jobs = Queue("jobs", groups=groups, retry=Backoff(max_attempts=2))
    seen = batches_of(jobs, failing="b1")
    offer(jobs, "a1 b1 a2", group="shared")

    drain(until=3600, raise_errors=False)

    assert seen[:3] == ["a1", "b1", "b1"]


@pytest.mark.once
def test_batches_that_would_wait_long_are_given_back_and_lose_nothing(install, monkeypatch):
    monkeypatch.setattr(executor, "BATCH_PATIENCE", -1)
    install(Tenants)
    jobs, seen = Queue("jobs", delivery="at-most-once"), []

    @jobs.handler(batch=10)
    def handle(messages):
        seen.append([(message.payload, message.attempt) for message in messages])

    offer(jobs, "a1 b1 a2 c1")

    assert drain() == 4
    assert seen == [[("a1", 1), ("a2", 1)], [("b1", 1)], [("c1", 1)]]


def test_a_debounce_merges_no_message_into_another_tenants(install):
    install(Traces, Tenants)
    jobs, seen = Queue("jobs", groups=Groups(debounce=5)), []
    jobs.handler(lambda message: seen.append((tenant.get(), message.payload)))
    offer(jobs, "a1 a2 b1 b2 a3", group="shared")

    drain(until=60)

    assert seen == [("a", "a2"), ("b", "b2"), ("a", "a3")]
    assert not DelayedMessage.objects.exists()
