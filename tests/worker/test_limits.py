"""Limits and pauses across real workers."""

import signal
from collections import Counter
from itertools import accumulate

import pytest
from django.db import transaction

from django_delayqueue import Offer
from django_delayqueue.models import ArchivedMessage, DelayedMessage, Permit
from tests.support.waiting import wait_until

messages = DelayedMessage.objects


def test_concurrency_and_rate_hold_across_three_workers(project, declare):
    declare("""
        @Queue("narrow", concurrency=3).handler
        def handle(message):
            note(message)
            time.sleep(0.03)
            note(message, "end")

        # The time of the claim, since a loaded machine may start a handler at any time after it.
        slow = Queue("slow", rate="10/s", keep=None)
        slow.handler(lambda message: None)
    """)
    workers = [project.worker() for _ in range(3)]
    for worker in workers:
        worker.wait_until_started()

    messages.offer_batch("narrow", map(Offer, range(60)))
    messages.offer_batch("slow", map(Offer, range(30)))
    wait_until(lambda: not messages.exists())

    running, most = 0, 0
    for entry in project.records():
        running += 1 if entry["event"] == "start" else -1
        most = max(most, running)
    assert most == 3
    claims = sorted(row.lastAttemptAt.timestamp() for row in ArchivedMessage.objects.all())
    assert min(late - early for early, late in zip(claims, claims[10:], strict=False)) >= 1


def test_a_place_outlives_a_replaced_message_but_not_a_crash(project, declare):
    declare("""
        @Queue("jobs", concurrency=1, lease=2).handler
        def handle(message):
            record(payload=message.payload)
            if message.payload == "old":
                gate("never opens")
    """)
    messages.offer("jobs", "old", key="k")
    first = project.worker()
    project.wait_for_records(1)
    project.worker().wait_until_started()
    messages.offer("jobs", "new", key="k")

    at_first = Permit.objects.get().expiresAt
    wait_until(lambda: (Permit.objects.get().expiresAt - at_first).total_seconds() > 2)
    assert len(project.records()) == 1

    first.signal(signal.SIGKILL)
    assert project.wait_for_records(2)[1]["payload"] == "new"


def test_a_paused_queue_waits_while_the_others_go_on(project, declare):
    declare('Queue("jobs").handler(note); Queue("other").handler(note)')
    project.worker().wait_until_started()

    messages.pause("jobs")
    messages.offer("jobs", 0, key="paused")
    for count in (1, 2):
        messages.offer("other", 0)
        project.wait_for_records(count)
    assert not project.records(key="paused")

    messages.resume("jobs")
    assert project.wait_for_records(key="paused")


@pytest.mark.once
def test_a_suspect_keeps_its_share_of_the_rate_while_it_waits_to_be_alone(
    project, declare, open_gate
):
    declare("""
        Queue("rare", rate="1/h").handler(note)

        @Queue("busy").handler
        def handle(message):
            note(message)
            gate()
    """)
    messages.offer("busy", 0, key="company")
    project.worker()
    project.wait_for_records(key="company")
    with transaction.atomic():
        messages.offer("rare", 0, key="suspect")
        messages.in_queue("rare").update(lapseCount=2)

    wait_until(messages.in_queue("rare").filter(lastAttemptAt__isnull=False, lockUuid=None).exists)
    assert not project.records(key="suspect")
    open_gate()
    assert project.wait_for_records(key="suspect")


@pytest.mark.parametrize("limit", ["concurrency=2", "rate='1/h'"])
def test_a_burst_ends_though_a_limited_queue_has_messages_for_somebody_else(
    project, declare, limit
):
    declare(f"""
        from django.db.models import Q

        Queue("jobs", {limit}).handler(where=Q(pKey="mine"))(note)
    """)
    messages.offer_batch("jobs", [Offer(0, key="mine"), Offer(0, key="theirs")])

    assert project.worker("--burst").wait() == 0
    assert messages.get().pKey == "theirs"


def claims_by_size():
    return Counter(ArchivedMessage.objects.values_list("lastAttemptAt", flat=True))


def test_quick_messages_are_claimed_ahead_within_half_the_places(project, declare):
    # Told apart by their tokens, since two claims may fall in the same millisecond.
    declare("""
        @Queue("jobs", concurrency=40, keep=None).handler
        def handle(message):
            return None if message._lease.leader else message._lease.token  # which has no place
    """)
    messages.offer_batch("jobs", map(Offer, range(300)))

    assert project.worker("--threads", 1, "--burst").wait() == 0

    claims = Counter(ArchivedMessage.objects.values_list("result", flat=True))
    assert claims.total() == 300
    del claims[None]
    assert 1 < max(claims.values()) <= 20
    assert not Permit.objects.exists()


def test_concurrency_holds_when_quick_messages_turn_slow(project, declare, open_gate):
    declare("""
        @Queue("jobs", concurrency=12).handler
        def handle(message):
            if message.payload >= 200:
                note(message)
                gate()
                note(message, "end")
    """)
    messages.offer_batch("jobs", map(Offer, range(260)))
    for _ in range(3):
        project.worker("--threads", 5)

    project.wait_for_records(12)  # so no place is left with a message that waits for a thread
    assert Permit.objects.count() == 12
    open_gate()
    wait_until(lambda: not messages.exists())

    changes = [1 if entry["event"] == "start" else -1 for entry in project.records()]
    assert max(accumulate(changes)) == 12


def test_a_message_that_waited_too_long_for_its_rate_is_claimed_again(project, declare):
    declare("""
        @Queue("jobs", rate="100000/s", keep=None).handler
        def handle(message):
            if message.payload == 30:
                time.sleep(0.2)  # beyond the margin of this rate
    """)
    messages.offer_batch("jobs", [Offer(number, key=f"{number:02}") for number in range(60)])

    assert project.worker("--threads", 1, "--burst").wait() == 0

    slow, following = (ArchivedMessage.objects.get(pKey=key) for key in ("30", "31"))
    assert max(claims_by_size().values()) > 1
    assert following.lastAttemptAt > slow.lastAttemptAt
    assert following.attemptCount == 1


def test_nothing_is_claimed_ahead_while_claims_take_longer_than_the_margin_of_the_rate(
    project, declare
):
    declare("""
        from django.db.backends.signals import connection_created

        def slow_claims(execute, sql, *arguments):
            if sql.startswith("INSERT") and "permit" in sql:
                record(event="claim")
                time.sleep(0.06)
            return execute(sql, *arguments)

        def watch(connection, **_):
            connection.execute_wrappers.append(slow_claims)

        connection_created.connect(watch)
        Queue("jobs", rate="1000/s").handler(lambda message: None)
    """)
    messages.offer_batch("jobs", map(Offer, range(20)))

    assert project.worker("--threads", 1, "--burst").wait() == 0

    assert len(project.records(event="claim")) == 20
