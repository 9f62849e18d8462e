"""Results, progress and hooks, as a project uses them."""

import time

import pytest
import time_machine
from asgiref.sync import async_to_sync
from django.db import transaction

from django_delayqueue import (
    Backoff,
    ConfigurationError,
    Fail,
    InvalidArgument,
    Queue,
    Retry,
    WaitInTransaction,
)
from django_delayqueue.models import DelayedMessage
from django_delayqueue.testing import drain

pytestmark = pytest.mark.django_db

DELIVERIES = ["at-least-once", "exactly-once", "at-most-once"]


def dividing(**options):
    queue = Queue("jobs", **{"keep": 60, "retry": Backoff(max_attempts=2), **options})
    queue.handler(lambda message: {"share": 12 / message.payload})
    return queue


@pytest.mark.parametrize("delivery", DELIVERIES)
def test_the_newest_outcome_is_given_once_the_key_is_no_longer_live(delivery):
    queue = dividing(delivery=delivery)
    assert queue.result("k") is None
    queue.offer(4, key="k")
    drain()
    result = queue.result("k", wait=60)
    assert (result.succeeded, result.value, result.error) == (True, {"share": 3}, None)
    queue.offer(0, key="k")
    assert queue.result("k", wait=0.01) is None
    drain(until=60, raise_errors=False)
    result = async_to_sync(queue.aresult)("k")
    assert (result.outcome, result.value) == ("failed", None)
    assert result.attempts == (1 if delivery == "at-most-once" else 2)
    assert "ZeroDivisionError" in result.error


def test_cancelled_and_expired_are_outcomes_too():
    queue = dividing()
    queue.offer(1, key="cancelled")
    DelayedMessage.objects.all().cancel()
    queue.offer(1, key="expired", expires=10)
    with time_machine.travel(time.time() + 20):
        drain()
    for key in ("cancelled", "expired"):
        assert (queue.result(key).outcome, queue.result(key).succeeded) == (key, False)


def test_asking_wrongly_is_refused():
    with pytest.raises(ConfigurationError, match="keeps no results"):
        Queue("forgetful").result("k")
    with pytest.raises(WaitInTransaction), transaction.atomic():
        dividing().result("k", wait=1)


def test_progress_lasts_while_the_message_is_live():
    queue = Queue("jobs")
    queue.offer(1, key="k")
    message = queue.poll()
    assert queue.progress("k") is None
    assert message.progress(3, 10)
    assert queue.progress("k") == (3, 10)
    for bad in (-1, float("nan"), "3"):
        with pytest.raises(InvalidArgument):
            message.progress(bad)
    queue.offer(2, key="k")
    assert not message.progress(4, 10)
    assert queue.progress("k") is None


def test_each_hook_hears_its_own_queue_and_changes_nothing(caplog):
    queue, heard = Queue("jobs", keep=60, retry=Backoff(max_attempts=2)), []

    @queue.handler
    def handle(message):
        if message.attempt == 1 and message.key != "fine":
            raise {"later": Retry(1), "flaky": KeyError(), "fatal": Fail("no")}[message.key]
        return message.attempt

    def hook(name):
        def note(message, detail):
            heard.append((message.key, name, type(detail)))
            raise RuntimeError("a broken hook")

        return note

    queue.on_success(hook("success"))
    queue.on_retry(hook("retry"))
    queue.on_failure(hook("failure"))
    Queue("other").on_success(hook("other"))
    keys = ["fatal", "fine", "flaky", "later"]
    for key in keys:
        queue.offer(None, key=key)
    drain(until=60, raise_errors=False)
    assert sorted(heard) == [
        ("fatal", "failure", Fail),
        ("fine", "success", int),
        ("flaky", "retry", KeyError),
        ("flaky", "success", int),
        ("later", "retry", Retry),
        ("later", "success", int),
    ]
    assert [queue.result(key).value for key in keys] == [None, 1, 2, 2]
    assert "a broken hook" in caplog.text


@pytest.mark.parametrize("handler", ["def", "async def"])
def test_callers_of_one_key_follow_a_real_worker_and_share_its_answer(project, handler):
    report = "message.progress" if handler == "def" else "await message.aprogress"
    project.write(f"""
        import os
        from django_delayqueue import Queue
        from tests.support.waiting import wait_until

        jobs = Queue("jobs", keep=60)

        @jobs.handler
        {handler} handle(message):
            {report}(1, 2)
            wait_until(lambda: os.path.exists("go"))
            return message.payload

        @jobs.on_success
        {handler} hook(message, result):
            record(hook=result)
    """)
    source = """
        import sys
        from app.queues import jobs
        from tests.support.waiting import wait_until

        jobs.offer(sys.argv[1], key="k", can_update=False)
        wait_until(lambda: jobs.progress("k") == (1, 2))
        record(waiting=True)
        record(answer=jobs.result("k", wait=None).value)
    """
    worker = project.worker()
    callers = [project.start_script(source, name) for name in ("one", "two")]
    project.wait_for_records(2, waiting=True)
    project.add_file("go", "")
    assert [caller.wait() for caller in callers] == [0, 0]
    assert worker.stop() == 0
    [answer] = [each["hook"] for each in project.records() if "hook" in each]
    assert len(project.records(answer=answer)) == 2


def test_an_old_failure_does_not_pass_for_the_result_once_a_success_is_pruned():
    queue = Queue("jobs", keep=60)
    queue.offer(0, key="k")
    queue.poll().fail(Fail("at first"))
    queue.offer(0, key="k")
    queue.poll().ack()

    with time_machine.travel(time.time() + 61):
        queue.history.succeeded().delete()
        assert queue.result("k") is None
