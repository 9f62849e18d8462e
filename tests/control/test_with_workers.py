"""What a real worker does with the messages that it already has."""

from itertools import accumulate

import pytest

from django_delayqueue import Offer
from django_delayqueue.models import DelayedMessage, GroupPermit, Permit
from tests.support.waiting import wait_until

messages = DelayedMessage.objects


@pytest.mark.once
def test_what_was_claimed_ahead_or_waits_in_a_lane_does_not_call_after_a_429(project, declare):
    declare("""
        from django_delayqueue.lifecycle.claim import LaneSize
        from django_delayqueue.worker import jobs, poller

        # As if the handlers had shown that they are quick, whatever the load on this machine.
        poller.Pace.lane_size = lambda pace: LaneSize(10, 100)
        poller.Pace.jobs_ahead = lambda pace: 20
        jobs.PATIENCE = 30

        def call(message):
            record(queue=message.queue, group=message.group)
            if message.group == "busy":
                raise Retry(600, pause="queue" if message.queue == "plain" else "group")

        Queue("plain").handler(call)
        Queue("fair", groups=Groups()).handler(call)
        Queue("lanes", groups=Groups(concurrency=1)).handler(call)
        Queue("isolated", groups=Groups(), isolated=True).handler(call)
    """)
    grouped = ("fair", "lanes", "isolated")
    for name in ("plain", *grouped):
        messages.offer_batch(name, [Offer(n, group="busy") for n in range(15)])
    for name in grouped:
        messages.offer_batch(name, [Offer(n, group="other") for n in range(15)])

    assert project.worker("--burst", "--threads", 1, "--isolated", 1).wait() == 0

    called = sorted(each["queue"] for each in project.records(group="busy"))
    assert called == sorted(["plain", *grouped])
    assert len(project.records(group="other")) == 45
    assert sorted(messages.values_list("attemptCount", flat=True)) == [0] * 56 + [1] * 4


def test_a_worker_heeds_a_first_limit_and_is_woken_by_a_higher_one(project, declare, open_gate):
    declare("""
        def work(message):
            record(queue=message.queue, change=1, phase=message.payload)
            gate(message.payload)
            record(queue=message.queue, change=-1, phase=message.payload)

        plain, fair = Queue("plain"), Queue("fair", groups=Groups())
        plain.handler(work)
        fair.handler(work)
    """)

    def offer(phase, count):
        for name in ("plain", "fair"):
            messages.offer_batch(name, [Offer(phase, group="a")] * count)

    def limit(concurrency):
        project.script(f"""
            from app.queues import fair, plain
            plain.set_limits(concurrency={concurrency})
            fair.set_limits("a", concurrency={concurrency})
        """)

    offer("before", 3)
    project.worker("--threads", 12)
    project.wait_for_records(6)
    limit(2)
    offer("after", 4)
    for table in (Permit, GroupPermit):
        wait_until(table.objects.filter(holder__startswith="earlier/", amount=3).exists)
    assert not project.records(phase="after")

    open_gate("before")
    project.wait_for_records(4, phase="after")
    for name in ("plain", "fair"):
        changes = [each["change"] for each in project.records(queue=name)]
        assert max(list(accumulate(changes))[3:]) == 2

    limit(4)
    project.wait_for_records(8, phase="after")
    open_gate("after")
    wait_until(lambda: not (messages.exists() or Permit.objects.filter(amount__gt=0).exists()))
