"""What one run leaves behind does not reach the next."""

import pytest

from django_delayqueue import Offer
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.support.waiting import wait_until

messages = DelayedMessage.objects

MEDDLING = """
    from contextvars import ContextVar
    from django.utils import timezone, translation

    user = ContextVar("user", default=None)
    jobs = Queue("jobs")

    def meddle(given, *rest):
        record(saw=[translation.get_language(), timezone.get_current_timezone_name(), user.get()])
        translation.activate("de")
        timezone.activate("Asia/Tokyo")
        user.set("somebody")
        if isinstance(given, list) and len(given) > 1:
            raise ValueError("so that they run one by one")

    async def meddle_on_the_loop(given):
        meddle(given)

    jobs.handler(batch={batch})({handler})
    jobs.on_success(meddle)
"""


@pytest.mark.once
@pytest.mark.parametrize("handler", ["meddle", "meddle_on_the_loop"])
@pytest.mark.parametrize("batch", [None, 3])
def test_each_run_and_hook_starts_with_the_defaults(project, declare, handler, batch):
    declare(MEDDLING.format(handler=handler, batch=batch))
    messages.offer_batch("jobs", map(Offer, range(3)))

    assert project.worker("--burst", "--threads", 1, "--coroutines", 1).wait() == 0
    assert project.records() == [{"saw": ["en-us", "UTC", None]}] * (7 if batch else 6)


@pytest.mark.once
def test_a_batch_that_is_given_back_does_not_run_again_in_that_worker(project, declare):
    declare("""
        @Queue("jobs").handler(batch=3)
        async def handle(batch):
            record(size=len(batch))
            await asyncio.sleep(600 if len(batch) > 1 else 0)
    """)
    messages.offer_batch("jobs", map(Offer, range(3)))
    worker = project.worker("--grace", 0.1)
    project.wait_for_records(1)

    assert worker.stop() == 0
    assert project.records() == [{"size": 3}]
    assert list(messages.due().values_list("failureCount", flat=True)) == [0, 0, 0]


def test_an_at_most_once_handler_still_holds_its_message(project, declare):
    declare("""
        @Queue("jobs", delivery="at-most-once", keep=None).handler
        def handle(message):
            return [message.progress(1, 2), message.extend(60)]
    """)
    messages.offer("jobs", 0)
    project.worker()

    assert wait_until(ArchivedMessage.objects.first).result == [True, True]


@pytest.mark.once
def test_what_a_serializer_sets_ends_with_its_message(project, declare):
    declare("""
        from contextvars import ContextVar

        tenant = ContextVar("tenant", default=None)

        class Tenanted(JSON):
            def loads(self, data):
                if name := super().loads(data):
                    tenant.set(name)

        Queue("jobs", serializer=Tenanted()).handler(lambda message: record(tenant=tenant.get()))
    """)
    messages.offer_batch("jobs", [Offer("first"), Offer(None)])

    assert project.worker("--burst", "--threads", 1).wait() == 0
    assert project.records() == [{"tenant": "first"}, {"tenant": None}]
