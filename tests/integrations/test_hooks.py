"""What middleware sees, and what happens when it raises."""

import logging
import sys
from importlib import import_module

import pytest

from django_delayqueue import (
    Backoff,
    ConfigurationError,
    Fail,
    LogFilter,
    Offer,
    Queue,
    Retry,
    cron,
)
from django_delayqueue.checks import check_middleware
from django_delayqueue.testing import drain
from tests.integrations.samples import as_tenant, failures, tenant
from tests.task_backend.framework import backend
from tests.testapp.models import Effect, GroupedMessage, Invoice, OwnMessage

pytestmark = pytest.mark.once


def queue_that(act, way="plain", **options):
    jobs = Queue("jobs", delivery="exactly-once" if way == "once" else "at-least-once", **options)

    async def act_async(message):
        return act(message)

    jobs.handler(act_async if way == "async" else act)
    with as_tenant("a"):
        jobs.offer(1, key="k")
    return jobs


def fail(message):
    raise ValueError("boom")


@pytest.mark.parametrize("way", ["plain", "async", "once"])
def test_it_sees_the_exception_and_cannot_swallow_it(script, way):
    seen = []

    @script
    def run(messages):
        try:
            yield
        except ValueError as error:
            seen.append((str(error), tenant.get()))

    jobs = queue_that(fail, way)
    drain(raise_errors=False)

    assert seen == [("boom", "a")]
    assert jobs.messages.retrying().get().failureCount == 1
    assert failures == [("k", "ValueError", True, "a")]


@pytest.mark.parametrize("way", ["plain", "async", "once"])
def test_raising_before_the_handler_fails_the_attempt(script, way):
    @script
    def run(messages):
        raise LookupError("no such tenant")
        yield

    ran = []
    jobs = queue_that(ran.append, way)
    drain(raise_errors=False)

    assert "no such tenant" in jobs.messages.retrying().get().lastError
    assert (ran, [each[:3] for each in failures]) == ([], [("k", "LookupError", True)])


def test_raising_afterwards_fails_it_too_unless_it_has_committed(script, caplog):
    @script
    def run(messages):
        yield
        raise Fail("late")

    jobs = queue_that(lambda message: None)
    drain(raise_errors=False)
    assert jobs.history.failed().get().errorSummary == "Fail: late"

    jobs = queue_that(lambda message: Effect.objects.create().pk, "once")
    drain()
    assert (Effect.objects.count(), jobs.messages.count(), jobs.history.count()) == (1, 0, 1)
    assert "Middleware raised too late to change the end of ['k' of 'jobs']" in caplog.text


def test_it_cannot_replace_a_failure_that_has_been_reported(script, caplog):
    @script
    def run(messages):
        try:
            yield
        except ValueError as error:
            raise Fail("instead") from error

    jobs = queue_that(fail)
    drain(raise_errors=False)

    assert (jobs.messages.retrying().count(), len(failures)) == (1, 1)
    assert "Fail: instead" in caplog.text


@pytest.mark.parametrize(("call", "reported"), [("ack", "ValueError"), ("fail", "ReportedFailure")])
def test_a_handler_that_ends_its_message_and_then_raises_is_reported_once(
    use, caplog, call, reported
):
    def act(message):
        message.ack() if call == "ack" else message.fail("by hand")
        fail(message)

    use("Tenants")
    queue_that(act, retry=Backoff(max_attempts=1))
    drain(raise_errors=False)

    assert [each[1:3] for each in failures] == [(reported, False)]
    assert caplog.text.count("is a dead letter") == (call == "fail")


def test_raising_for_one_schedule_holds_up_no_other(script):
    @script
    def offer(context):
        if context.message_keys[0].startswith("bad/"):
            raise LookupError("no tenant")
        yield

    jobs = Queue("jobs")
    jobs.every("bad", 60)
    jobs.every("good", 60)

    with pytest.raises(LookupError, match="no tenant"):
        cron.refresh([jobs])

    assert {row.pKey.partition("/")[0] for row in jobs.messages} == {"good"}
    assert [each.status for each in cron.schedules(jobs)] == ["failing", "active"]


def test_it_can_put_a_message_off(script):
    @script
    def run(messages):
        raise Retry(60)
        yield

    jobs = queue_that(fail)
    drain()

    assert (jobs.messages.scheduled().count(), failures) == (1, [])


def test_raising_before_an_offer_stores_nothing_and_afterwards_says_that_it_stands(script):
    jobs = Queue("jobs")

    @script
    def offer(context):
        if context.message_keys == ["after"]:
            yield
        raise LookupError("no tenant")

    with pytest.raises(LookupError) as before:
        jobs.offer(1, key="before")
    with pytest.raises(LookupError) as after:
        jobs.offer(1, key="after")

    assert [row.pKey for row in jobs.messages] == ["after"]
    assert not hasattr(before.value, "__notes__")
    assert "The offer stands" in after.value.__notes__[0]


def test_a_failed_batch_is_reported_only_for_the_message_that_fails_alone(use):
    use("Tenants")
    jobs = Queue("jobs")
    jobs.handler(batch=3)(lambda messages: [1 / each.payload for each in messages])
    jobs.offer_batch([Offer(n, key=f"k{n}") for n in range(3)])

    drain(raise_errors=False)

    assert failures == [("k0", "ZeroDivisionError", True, None)]


def test_failures_that_no_handler_raised_are_reported_too(use):
    use("Tenants")
    jobs = queue_that(lambda message: message.fail("by hand"))
    jobs.offer(2, key="garbled")
    jobs.messages.filter(pKey="garbled").update(payload=b"{")

    drain(raise_errors=False)

    assert [each[:3] for each in failures] == [
        ("k", "ReportedFailure", True),
        ("garbled", "InvalidPayload", False),
    ]


def test_a_step_is_wrapped_when_it_runs_and_a_wait_is_no_exception(script):
    events = []

    @script
    def run(messages):
        yield
        events.append("returned")

    @script
    def step(name):
        events.append(name)
        yield

    def act(message):
        message.step("first", int)
        message.sleep("nap", 1)
        message.step("second", int)

    queue_that(act)
    drain(until=5)

    assert events == ["first", "returned", "second", "returned"]


def test_the_row_of_a_queued_model_comes_in_an_envelope(script):
    seen = []

    @script
    def run(messages):
        seen.extend(message.payload for message in messages)
        yield

    Queue("invoices", model=Invoice).handler(lambda invoice: None)
    (invoice := Invoice.objects.create()).schedule()
    drain()

    assert seen == [invoice]


def test_a_failure_is_logged_once_inside_it_and_records_have_fields(use, caplog):
    def add_tenant(record):
        record.tenant = tenant.get()
        return True

    def act(message):
        logging.getLogger("shop").warning("Working.")
        fail(message)

    use("Tenants")
    caplog.handler.filters = [add_tenant, LogFilter()]
    try:
        queue_that(act, retry=Backoff(max_attempts=2))
        drain(until=60, raise_errors=False)
        logging.getLogger("shop").warning("Done.")
    finally:
        caplog.handler.filters = []

    assert [(r.levelname, r.tenant, r.queue, r.key, r.attempt) for r in caplog.records] == [
        ("WARNING", "a", "jobs", "k", 1),
        ("WARNING", "a", "jobs", "k", 1),
        ("WARNING", "a", "jobs", "k", 2),
        ("ERROR", "a", "jobs", "k", 2),
        ("WARNING", None, None, None, None),
    ]


def test_the_record_of_a_failed_task_names_it_with_no_middleware_or_filter(db, settings, caplog):
    settings.TASKS = {"default": backend()}
    path = "tests.task_backend.samples.create_and_fail"
    Queue.of_kind("default|task").offer({"task": path, "args": ["x"]}, key="k")

    drain(raise_errors=False)

    [record] = [each for each in caplog.records if each.name == "django_delayqueue"]
    assert (record.queue, record.key, record.attempt, record.task) == (
        "default",
        "k",
        1,
        path,
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Missing", "Cannot import"),
        ("as_tenant", "not a subclass"),
        ("Undecorated", "Decorate it with @contextmanager"),
        ("Async", "around_run is async"),
    ],
)
def test_a_check_names_what_is_wrong_with_it(use, name, cause):
    use(name)

    [problem] = check_middleware()

    assert problem.id == "delayqueue.E008"
    assert cause in problem.msg


def test_a_check_warns_of_tables_that_cannot_keep_the_context(use):
    for model in (OwnMessage, GroupedMessage, Invoice):
        Queue(model.__name__, model=model)

    def warned():
        return {each.obj for each in check_middleware() if each.id == "delayqueue.W005"}

    assert warned() == set()
    use("Tenants")
    assert warned() == {Invoice}


@pytest.mark.parametrize(
    ("extra", "package"), [("sentry", "sentry_sdk"), ("opentelemetry", "opentelemetry")]
)
def test_an_integration_without_its_package_names_the_extra(extra, package, monkeypatch):
    module = f"django_delayqueue.integrations.{extra}"
    monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setitem(sys.modules, package, None)

    with pytest.raises(ConfigurationError, match=f"`{extra}` extra"):
        import_module(module)
