"""Exactly once, at most once, batches and coroutines."""

import signal

import pytest

from django_delayqueue import Offer
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.support.waiting import wait_until
from tests.testapp.models import Effect

messages, archive = DelayedMessage.objects, ArchivedMessage.objects


def effects():
    return sorted(Effect.objects.values_list("key", flat=True))


def test_exactly_once_commits_writes_and_offers_with_the_ack_or_not_at_all(project, declare):
    declare("""
        jobs = Queue("jobs", delivery="exactly-once", retry=Backoff(2, first=0), keep=None)
        follow_ups = Queue("follow-ups")

        @jobs.handler
        def handle(message):
            Effect.objects.create(key=message.key)
            follow_ups.offer(message.key)
            if message.key == "hopeless" or (message.key == "flaky" and message.attempt == 1):
                raise KeyError
            if message.key == "bad callback":
                transaction.on_commit(lambda: 1 / 0)
            if message.key == "rolls back":
                transaction.set_rollback(True)
            if message.key == "drops itself":
                jobs.drop(message.key)
    """)
    good, bad = ["bad callback", "drops itself", "fine", "flaky"], ["hopeless", "rolls back"]
    messages.offer_batch("jobs", [Offer(0, key=key) for key in good + bad])

    assert project.worker("--burst").wait() == 0

    assert effects() == sorted(e.payload for e in messages.poll_many("follow-ups", 9)) == good
    assert sorted(row.pKey for row in archive.succeeded()) == good
    assert sorted(row.pKey for row in archive.failed()) == bad


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
@pytest.mark.parametrize("batch", [None, 5])
def test_exactly_once_rolls_back_a_lost_lease_and_blocks_no_producer(
    project, declare, open_gate, batch
):
    declare(f"""
        @Queue("jobs", delivery="exactly-once").handler(batch={batch})
        def handle(given):
            for message in given if {batch} else [given]:
                Effect.objects.create(key=message.payload)
                message.progress(1, 2)
                record(payload=message.payload)
            gate()
    """)
    messages.offer_batch("jobs", [Offer("old", key="k"), Offer("neighbour", key="n")])
    worker = project.worker("--burst")
    project.wait_for_records(2)
    assert wait_until(lambda: messages.progress("jobs", "k")) == (1, 2)

    messages.offer("jobs", "new", key="k")
    open_gate()

    assert worker.wait() == 0
    assert effects() == ["neighbour", "new"]


def test_at_most_once_loses_only_what_was_running(project, declare, open_gate):
    declare("""
        @Queue("jobs", delivery="at-most-once", lease=1).handler
        def handle(message):
            note(message)
            if message.key == "050":
                os.kill(os.getpid(), signal.SIGKILL)
            if message.key == "070":
                raise KeyError("never retried")
    """)
    keys = [f"{n:03}" for n in range(100)]
    messages.offer_batch("jobs", [Offer(0, key=key) for key in keys])
    assert project.worker("--threads", 1).wait() == -signal.SIGKILL

    worker = project.worker("--threads", 1)
    wait_until(lambda: not messages.exists())
    assert worker.stop() == 0

    assert sorted(r["key"] for r in project.records()) == keys
    assert (archive.get().pKey, archive.get().errorSummary) == ("070", "KeyError: 'never retried'")


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])
def test_one_bad_message_does_not_sink_its_batch(project, declare, delivery):
    declare(f"""
        jobs = Queue("jobs", delivery={delivery!r}, retry=Backoff(max_attempts=1), keep=None)

        @jobs.handler(batch=10)
        def handle(batch):
            record(size=len(batch))
            Effect.objects.bulk_create(Effect(key=message.key) for message in batch)
            return [100 // message.payload for message in batch]
    """)
    messages.offer_batch("jobs", [Offer(n, key=f"{n:02}") for n in range(25)])

    assert project.worker("--burst", "--threads", 1).wait() == 0

    assert [r["size"] for r in project.records()] == [10, *[1] * 10, 10, 5]
    assert archive.failed().get().pKey == "00"
    assert all(row.result == 100 // int(row.pKey) for row in archive.succeeded())
    good = [f"{n:02}" for n in range(1, 25)]
    assert sorted(row.pKey for row in archive.succeeded().filter(attemptCount=2)) == good[:9]
    assert sorted(row.pKey for row in archive.succeeded()) == good
    assert (effects() == good) == (delivery == "exactly-once")


def test_hundreds_of_coroutines_run_at_once_on_one_connection(project, declare):
    declare("""
        from asgiref.sync import sync_to_async
        from django.db import connection

        jobs = Queue("jobs", retry=Backoff(max_attempts=1))
        everybody = asyncio.Barrier(200)

        @jobs.handler
        async def handle(message):
            await everybody.wait()
            await Effect.objects.acreate(key=message.key)
            record(connection=await sync_to_async(lambda: id(connection.connection))())
            if message.payload == 7:
                raise asyncio.CancelledError
    """)
    messages.offer_batch("jobs", [Offer([n] * 9000 if n == 9 else n) for n in range(400)])

    assert project.worker("--burst").wait() == 0

    assert len(effects()) == 400
    assert len({r["connection"] for r in project.records()}) == 1
    assert archive.get().payload == b"7"


def test_a_transaction_left_open_does_not_swallow_later_writes(project, declare):
    declare("""
        @Queue("jobs").handler
        def handle(message):
            if message.payload == "careless":
                transaction.set_autocommit(False)
            else:
                Effect.objects.create(key=message.payload)
    """)
    messages.offer_batch("jobs", [Offer("careless"), Offer("next")])

    assert project.worker("--burst", "--threads", 1).wait() == 0
    assert effects() == ["next"]
