"""The worker's main job, through the real command."""

import signal
import time

import pytest

from django_delayqueue import Offer, Queue, Text
from django_delayqueue.models import ArchivedMessage, DelayedMessage, WorkerRecord
from tests.support.waiting import wait_until

messages, archive = DelayedMessage.objects, ArchivedMessage.objects

RECORDING = """
    import time
    from django_delayqueue import Queue

    for name in ("jobs", "other"):
        Queue(name).handler(lambda m: record(queue=m.queue, payload=m.payload, at=time.time()))
"""


def test_a_delayed_message_is_handled_when_due(project):
    worker = project.write(RECORDING).worker().wait_until_started()
    due = time.time() + 0.7
    messages.offer("jobs", "later", delay=0.7)
    messages.offer("jobs", "now")

    records = project.wait_for_records(2)

    assert [r["payload"] for r in records] == ["now", "later"]
    assert records[1]["at"] >= due - 0.001
    assert WorkerRecord.objects.alive().get().queues == ["jobs", "other"]
    assert worker.stop(signal.SIGINT) == 0
    assert not messages.exists()
    assert WorkerRecord.objects.get().phase == "stopped"


def test_a_burst_takes_what_is_due_on_its_own_queues_in_order(project):
    messages.offer_batch("jobs", [Offer(n, priority=n % 2) for n in range(3000)])
    messages.offer("jobs", "future", delay=3600)
    for strange in ("other", "unknown", Queue("jobs", serializer=Text())):
        messages.offer(strange, "not mine")

    worker = project.write(RECORDING).worker("--burst", "--queues", "jobs", "--threads", 1)

    assert worker.wait() == 0
    assert [r["payload"] for r in project.records()] == [*range(1, 3000, 2), *range(0, 3000, 2)]
    assert list(messages.values_list("attemptCount", flat=True)) == [0] * 4
    assert "'jobs|text'" in worker.log


def test_a_busy_queue_does_not_starve_another(project):
    messages.offer_batch("jobs", map(Offer, range(10_000)))
    messages.offer_batch("other", map(Offer, range(10)))

    assert project.write(RECORDING).worker("--burst").wait() == 0

    queues = [r["queue"] for r in project.records()]
    assert len(queues) == 10_010
    assert "other" not in queues[5000:]


def test_a_drain_in_full_flow_notices_an_urgent_message_and_a_pause(project):
    project.write("""
        import time
        from django_delayqueue import Queue

        jobs = Queue("jobs")

        @jobs.handler
        def handle(message):
            time.sleep(0.0002)  # so that no machine finishes between two looks at the queue
            if message.payload == 2000:
                jobs.offer("urgent", priority=1)
            if message.payload == "urgent":
                jobs.pause()
    """)
    messages.offer_batch("jobs", map(Offer, range(30_000)))

    assert project.worker("--burst").wait() == 0

    assert messages.is_paused("jobs")
    assert 0 < messages.due().count() == messages.count() < 28_000


def test_every_way_that_a_handler_can_end(project):
    project.write(
        """
        import sys
        from django_delayqueue import Backoff, Fail, Queue, Retry, signals

        jobs = Queue("jobs", retry=Backoff(max_attempts=2, first=0), keep=None)

        async def never_awaited(): ...

        @jobs.handler
        def handle(message):
            how = message.key
            if how == "flaky" and message.attempt == 1 or how == "hopeless":
                raise KeyError("boom")
            if how == "patient" and message.attempt < 4:
                raise Retry(0)
            if how == "refused":
                raise Fail("no such order")
            if how == "exits":
                sys.exit(3)
            if how == "acks itself":
                message.ack(result="mine")
            if how == "awaitable":
                return never_awaited()
            return object() if how == "odd result" else how

        def listen(name):
            def receiver(message, **kwargs):
                record(signal=name, key=message.key)
                raise RuntimeError("changes nothing")
            getattr(signals, f"message_{name}").connect(receiver, sender=jobs, weak=False)

        for name in ("started", "succeeded", "retried", "failed"):
            listen(name)
        """
    )
    expected = {
        "fine": ("succeeded", 1, 0, "fine"),
        "flaky": ("succeeded", 2, 1, "flaky"),
        "patient": ("succeeded", 4, 0, "patient"),
        "acks itself": ("succeeded", 1, 0, "mine"),
        "odd result": ("succeeded", 1, 0, None),
        "hopeless": ("failed", 2, 2, None),
        "refused": ("failed", 1, 1, None),
        "exits": ("failed", 2, 2, None),
        "awaitable": ("failed", 1, 1, None),
        "undecodable": ("failed", 1, 1, None),
    }
    messages.offer_batch("jobs", [Offer("a secret", key=key) for key in expected])
    messages.filter(pKey="undecodable").update(payload=b"{a secret", payloadIsJson=False)

    worker = project.worker("--burst")

    assert worker.wait() == 0
    ended = {r.pKey: (r.outcome, r.attemptCount, r.failureCount, r.result) for r in archive.all()}
    assert ended == expected
    assert 'raise KeyError("boom")' in archive.get(pKey="hopeless").lastError
    for key, (outcome, attempts, *_) in expected.items():
        starts = ["started"] * attempts if key != "undecodable" else []
        heard = sorted(r["signal"] for r in project.records(key=key))
        assert heard == sorted([*starts, *["retried"] * (attempts - 1), outcome]), key
    assert "a secret" not in worker.log


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once", "at-most-once"])
def test_a_handler_may_offer_its_own_key_again(project, delivery):
    project.write(f"""
        from django_delayqueue import Queue
        from tests.testapp.models import Effect

        jobs = Queue("jobs", delivery={delivery!r}, keep=None)

        @jobs.handler
        def handle(message):
            Effect.objects.create(key=message.payload)
            jobs.offer(message.payload + 1, key=message.key, delay=3600 * (message.payload == 3))
            return message.payload
    """)
    messages.offer("jobs", 1, key="chain")

    assert project.worker("--burst").wait() == 0

    assert sorted(key for (key,) in project.query("SELECT e.key FROM testapp_effect e")) == [
        "1",
        "2",
        "3",
    ]
    assert sorted(row.result for row in archive.succeeded()) == [1, 2, 3]
    assert messages.get().payload == b"4"


def test_history_is_pruned_and_abandoned_messages_expire(project):
    project.write("""
        from django_delayqueue import Queue

        Queue("jobs", keep=0.2).handler(lambda message: record())
    """)
    messages.offer_batch("jobs", map(Offer, range(700)))
    messages.offer("nobody polls this", 1, expires=0.01)

    project.worker()

    project.wait_for_records(700)
    wait_until(lambda: not messages.exists() and not archive.exists())
