"""Quick messages that run one after another in one place, and what ends such a lane."""

import signal
from itertools import accumulate

import pytest
from django.db import transaction

from django_delayqueue import Groups, Offer, Queue
from django_delayqueue.db.store import Store
from django_delayqueue.groups import blocked
from django_delayqueue.models import DelayedMessage, GroupPermit, Permit
from tests.support.waiting import wait_until

messages = DelayedMessage.objects

# As if the handler had already shown that it is quick, whatever the load on this machine.
LONG_LANES = """
        from django_delayqueue.lifecycle.claim import LaneSize
        from django_delayqueue.worker.poller import Pace
        Pace.lane_size = lambda pace: LaneSize(10, 100)
"""


def offer(queue, count, group=None):
    offers = [Offer(n, key=f"{group}/{n:03}", group=group) for n in range(count)]
    messages.offer_batch(queue, offers)


def payloads(project, **facts):
    return [each["payload"] for each in project.records(**facts)]


def test_quick_messages_share_claims_and_keep_to_their_limits(project, declare):
    declare("""
        from django_delayqueue.models import DelayedMessage

        def handle(message):
            record(queue=message.queue, change=1, claim=message._lease.token)
            if message.group == "ordered":
                earlier = DelayedMessage.objects.in_queue("ordered").filter(pKey__lt=message.key)
                record(unacked=earlier.count())
            record(queue=message.queue, change=-1)

        Queue("ordered", groups=Groups(ordered=True)).handler(handle)
        Queue("pairs", groups=Groups(concurrency=2)).handler(handle)
        Queue("fair", concurrency=1, groups=Groups()).handler(handle)
        Queue("single", concurrency=1).handler(handle)
        Queue("threads", threads=2).handler(handle)
    """)
    limits = {"ordered": 1, "pairs": 2, "fair": 1, "single": 1, "threads": 2}
    for name in limits:
        offer(name, 60, group=name)

    assert project.worker("--burst").wait() == 0

    assert [each["unacked"] for each in project.records() if "unacked" in each] == [0] * 60
    for name, limit in limits.items():
        claims = [each["claim"] for each in project.records(queue=name, change=1)]
        assert len(claims) == 60
        assert len(set(claims)) < 60 / limit, name
        assert max(accumulate(each["change"] for each in project.records(queue=name))) <= limit
    assert [each.count() for each in (messages, Permit.objects, GroupPermit.objects)] == [0, 0, 0]


@pytest.mark.parametrize("sort", ["plain", "async", "exactly-once", "isolated"])
def test_whatever_interrupts_a_lane_keeps_the_order_of_its_group(project, declare, sort):
    declare(f"""{LONG_LANES}
        from asgiref.sync import sync_to_async

        jobs = Queue(
            "jobs",
            groups=Groups(ordered=True),
            retry=Backoff(first=0.01),
            delivery="exactly-once" if {sort!r} == "exactly-once" else "at-least-once",
            isolated={sort!r} == "isolated",
        )

        def handle(message):
            group, is_now = message.group, message.payload == 1
            if is_now and group == "retries" and message.attempt == 1:
                raise OSError("once")
            if is_now and group == "fails":
                raise Fail("for good")
            if is_now and group == "sleeps" and {sort!r} != "async":
                message.sleep("nap", 0.05)
            if is_now and group == "cancels":
                jobs.cancel("cancels/003")
            if is_now and group == "replaces":
                jobs.offer("again", key="replaces/002", group=group)
            if is_now and group == "acks":
                message.ack()
            record(group=group, payload=message.payload, attempt=message.attempt)

        async def handle_later(message):
            await sync_to_async(handle)(message)

        jobs.handler(handle_later if {sort!r} == "async" else handle)
    """)
    expected = {
        "retries": [0, 1, 2, 3, 4],
        "fails": [0],
        "sleeps": [0, 1, 2, 3, 4],
        "cancels": [0, 1, 2, 4],
        "replaces": [0, 1, 3, 4, "again"],
        "acks": [0, 1, 2, 3, 4],
    }
    for group in expected:
        offer("jobs", 5, group)

    worker = project.worker("--isolated", 1)
    project.wait_for_records(sum(map(len, expected.values())))
    assert worker.stop() == 0

    assert {group: payloads(project, group=group) for group in expected} == expected
    assert payloads(project, attempt=2) == [1]
    left = messages.values_list("group", "attemptCount", "lapseCount", "lockUuid")
    assert list(left) == [("fails", 0, 0, None)] * 3
    assert GroupPermit.objects.filter(holder__startswith="place/").count() == 0


@pytest.mark.parametrize(
    "limit", ["concurrency=1", "groups=Groups(ordered=True)", "groups=Groups(concurrency=1)"]
)
def test_a_slow_follower_keeps_the_place_and_the_rest_are_given_back(
    project, declare, open_gate, limit
):
    declare(f"""{LONG_LANES}
        @Queue("jobs", lease=2, {limit}).handler
        def handle(message):
            record(payload=message.payload)
            if message.payload == 2:
                gate()
    """)
    offer("jobs", 6, "a")
    project.worker()
    project.wait_for_records(3)
    project.worker().wait_until_started()

    unclaimed = messages.filter(lockUuid=None, attemptCount=0, lapseCount=0)
    wait_until(lambda: unclaimed.count() == 3)
    places = GroupPermit.objects.filter(holder__startswith="place/")
    place = (Permit.objects if limit == "concurrency=1" else places).get
    at_first = place().expiresAt
    wait_until(lambda: (place().expiresAt - at_first).total_seconds() > 2)
    assert payloads(project) == [0, 1, 2]
    if limit != "concurrency=1":
        store = Store.of(Queue("jobs", groups=Groups(ordered="ordered" in limit, concurrency=1)))
        causes = blocked.causes(store, unclaimed.first())
        assert (causes.running, causes.orphan_until) == ([messages.get(pKey="a/002").pk], None)

    open_gate()
    project.wait_for_records(6)
    assert sorted(payloads(project)) == list(range(6))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_another_worker_goes_on_in_order_from_a_lane_whose_worker_went(project, declare, how):
    declare(f"""{LONG_LANES}
        @Queue("jobs", lease=1, groups=Groups(ordered=True)).handler
        def handle(message):
            if message.payload == 2 and message.attempt == 1:
                os.kill(os.getpid(), {how})
                while not message._lease.is_wanted_back:
                    time.sleep(0.01)
            record(payload=message.payload)
    """)
    offer("jobs", 6, "a")

    project.worker().wait()
    if how == signal.SIGTERM:
        assert list(messages.values_list("attemptCount", "lockUuid")) == [(0, None)] * 3
        assert not GroupPermit.objects.filter(holder__startswith="place/").exists()
    project.worker()

    project.wait_for_records(6)
    assert payloads(project) == list(range(6))


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_a_follower_waits_for_an_ack_whose_row_is_locked(project, declare, open_gate):
    declare(f"""{LONG_LANES}
        @Queue("jobs", groups=Groups(ordered=True)).handler
        def handle(message):
            record(payload=message.payload)
            gate()
    """)
    offer("jobs", 4, "a")
    project.worker()
    project.wait_for_records(1)

    with transaction.atomic():
        messages.select_for_update().get(pKey="a/000")
        open_gate()
        wait_until(messages.filter(pKey="a/003", lockUuid=None).exists)
        assert payloads(project) == [0]

    project.wait_for_records(4)
    assert payloads(project) == [0, 1, 2, 3]
