"""Crashes, freezes and slow handlers."""

import signal
from datetime import timedelta

import pytest
from django.db import OperationalError, transaction
from django.utils import timezone

from django_delayqueue import Offer
from django_delayqueue.db import transactions
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.support.waiting import wait_until

messages, archive = DelayedMessage.objects, ArchivedMessage.objects

GATED = """
    @Queue("jobs", lease=2, keep=None).handler
    def handle(message):
        note(message)
        gate()
"""


def test_another_worker_runs_what_a_killed_one_held(project, declare, open_gate):
    messages.offer("jobs", 1)
    victim = declare(GATED).worker()
    project.wait_for_records(1)
    victim.signal(signal.SIGKILL)
    victim.wait()
    open_gate()
    project.worker()

    assert wait_until(archive.succeeded().first).lapseCount == 1
    assert [r["attempt"] for r in project.records()] == [1, 2]


def test_a_handler_that_outlasts_its_lease_runs_once(project, declare, open_gate):
    declare(GATED)
    for worker in (project.worker(), project.worker()):
        worker.wait_until_started()
    messages.offer("jobs", 1, key="k")
    (start,) = project.wait_for_records(1)

    # Renewed until twice the lease has gone by.
    wait_until(lambda: messages.read("jobs", "k").scheduledAt.timestamp() > start["at"] + 6)
    open_gate()

    assert wait_until(archive.succeeded().first).attemptCount == 1
    assert len(project.records()) == 1


def test_slow_messages_are_not_hoarded_even_behind_quick_ones(project, declare, open_gate):
    declare("""
        @Queue("jobs", lease=30, keep=None).handler
        def handle(message):
            if message.payload == "slow":
                note(message)
                gate()
    """)
    messages.offer_batch("jobs", [Offer("quick")] * 300 + [Offer("slow")] * 10)
    first = project.worker("--threads", 1)
    project.wait_for_records(1)

    wait_until(lambda: messages.running().count() == 1 and messages.due().count() == 9)
    second = project.worker("--threads", 1)
    assert {r["pid"] for r in project.wait_for_records(2)} == {first.pid, second.pid}
    open_gate()

    wait_until(lambda: archive.count() == 310)
    assert set(archive.values_list("attemptCount", "lapseCount")) == {(1, 0)}


@pytest.mark.parametrize("ending", ["pass", "raise Fail('stale')"])
def test_a_frozen_worker_changes_nothing_when_it_wakes(project, declare, open_gate, ending):
    declare(f"""
        @Queue("jobs", lease=1, keep=None).handler
        def handle(message):
            note(message)
            gate()
            {ending}
    """)
    messages.offer("jobs", 1, key="k")
    frozen = project.worker()
    project.wait_for_records(1)
    taken_over = None
    while taken_over is None:  # frozen in the middle of a renewal, it would hold the row's lock
        frozen.signal(signal.SIGSTOP)
        taken_over = take_over()
        frozen.signal(signal.SIGCONT)
    before = list(messages.values())
    open_gate()

    frozen.wait_for_log("taken over")

    assert (list(messages.values()), archive.count()) == (before, 0)
    assert taken_over.ack()


def take_over():
    try:
        return messages.poll("jobs", wait=3, lease=3600)
    except OperationalError:
        return None


@pytest.mark.parametrize("ending", ["pass", "raise Fail('old')"])
def test_a_key_offered_again_while_it_runs_is_delivered(project, declare, open_gate, ending):
    declare(f"""
        @Queue("jobs").handler
        def handle(message):
            record(payload=message.payload)
            if message.payload == "old":
                gate()
                {ending}
    """)
    messages.offer("jobs", "old", key="k")
    worker = project.worker("--threads", 1, "--burst")
    project.wait_for_records(1)
    messages.offer("jobs", "new", key="k")
    open_gate()

    assert worker.wait() == 0
    assert [r["payload"] for r in project.records()] == ["old", "new"]
    assert not archive.exists()


@pytest.mark.parametrize("batch", [None, 10])
def test_only_the_message_that_kills_its_process_is_a_dead_letter(project, declare, batch):
    declare(f"""
        jobs = Queue("jobs", lease=1, max_lapses=3, retry=Backoff(max_attempts=1), keep=None)

        @jobs.handler(batch={batch})
        def handle(given):
            if any(m.key == "poison" for m in (given if {batch} else [given])):
                record()
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    messages.offer_batch("jobs", map(Offer, range(20)))
    messages.offer("jobs", 0, key="poison")
    messages.offer_batch("jobs", map(Offer, range(20)))

    project.worker("--processes", 1)

    wait_until(lambda: archive.count() == 41, timeout=120)
    assert [row.pKey for row in archive.failed()] == ["poison"]
    assert len(project.records()) <= 3


@pytest.mark.parametrize("flags", [[], ["--burst"]])
def test_a_fast_clock_neither_delivers_early_nor_steals(project, declare, flags):
    declare("""
        import time_machine
        time_machine.travel(time.time() + 600).start()
        Queue("jobs").handler(note)
    """)
    messages.offer("jobs", 1, key="leased")
    held = messages.poll("jobs")
    messages.offer("jobs", 1, key="in five minutes", delay=300, priority=1)
    messages.offer("jobs", 1, key="now")

    worker = project.worker(*flags)
    project.wait_for_records(key="now")
    worker.wait() if flags else worker.stop()

    assert [r["key"] for r in project.records()] == ["now"]
    assert "Following the database" in worker.log
    assert held.ack()


@pytest.mark.only_on("postgresql")
@pytest.mark.parametrize(
    ("worker_polls", "producer_notifies"),
    [(10**6, True), (0.2, False)],
    ids=["notified", "polling"],
)
def test_waking(project, declare, settings, worker_polls, producer_notifies):
    declare(
        """
        from django_delayqueue.worker import poller
        poller.FIRST_PAUSE = 10**6  # or its short pauses after starting would find the message
        Queue("jobs").handler(note)
        """,
        DELAYQUEUE={"NOTIFIED_POLL_INTERVAL": worker_polls},
    )
    settings.DELAYQUEUE = {"NOTIFY": producer_notifies}
    project.worker().wait_until_started()

    for count in (1, 2, 3):
        transactions._paid_off_at.clear()
        messages.offer("jobs", 1)
        assert project.wait_for_records(count)
        wait_until(lambda: not messages.exists())


@pytest.mark.only_on("sqlite")
def test_a_worker_whose_renewals_were_held_up_does_not_take_over_its_own_work(
    project, declare, open_gate
):
    declare("""
        @Queue("jobs", lease=1, keep=None).handler
        def handle(message):
            note(message)
            if message.key == "long":
                gate()
    """)
    messages.offer("jobs", 0, key="long")
    project.worker()
    project.wait_for_records(key="long")

    for number in range(3):
        with transaction.atomic():
            messages.offer("jobs", 0, key=f"after {number}")  # takes the only write lock
            lease_end = messages.read("jobs", "long").scheduledAt
            wait_until(lambda end=lease_end: timezone.now() > end + timedelta(seconds=0.3))
        project.wait_for_records(key=f"after {number}")

    open_gate()
    wait_until(lambda: not messages.exists())
    assert len(project.records(key="long")) == 1


def test_a_coroutine_that_could_not_start_in_time_is_given_back_and_run_later(project, declare):
    declare("""
        @Queue("jobs").handler
        async def handle(message):
            note(message)
            if message.key == "1":
                time.sleep(0.7)  # blocks the loop for longer than claimed work may wait
    """)
    messages.offer_batch("jobs", [Offer(None, key=key) for key in "123"])

    assert project.worker("--burst").wait() == 0

    assert sorted((r["key"], r["attempt"]) for r in project.records()) == [(k, 1) for k in "123"]


def test_claims_that_outlast_the_lease_are_reported(project, declare, open_gate):
    declare("""
        from django.db.backends.signals import connection_created

        def slow_claims(execute, sql, params, many, context):
            result = execute(sql, params, many, context)
            if "UPDATE" in sql and "lastAttemptAt" in sql and not Path("gate").exists():
                time.sleep(0.7)
            return result

        def wrap(connection, **details):
            connection.execute_wrappers.append(slow_claims)

        connection_created.connect(wrap)
        Queue("jobs", lease=0.5).handler(note)
    """)
    messages.offer("jobs", None)
    worker = project.worker()

    wait_until(lambda: "which is longer than the lease" in worker.log)
    assert project.records() == []

    open_gate()
    assert project.wait_for_records(1)[0]["attempt"] == 1
