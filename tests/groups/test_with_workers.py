"""Groups through the real command, with the sweep off unless a test turns it on."""

from collections import defaultdict
from itertools import accumulate

from django.db import connection

from django_delayqueue import Groups, Offer, Queue
from django_delayqueue.core import clock
from django_delayqueue.models import DelayedMessage, GroupPermit
from tests.support.waiting import wait_until

messages = DelayedMessage.objects

PRELUDE = """
    import asyncio, pathlib, time
    from django_delayqueue import Backoff, Groups, Queue
    from tests.support.waiting import wait_until

    def wait_for_the_gate():
        wait_until(pathlib.Path("gate").exists)
"""


def by_group(records):
    found = defaultdict(list)
    for each in records:
        found[each["group"]].append(each["payload"])
    return found


def test_two_workers_keep_each_groups_order_through_retries(project):
    project.write(f"""{PRELUDE}
    options = dict(groups=Groups(ordered=True), retry=Backoff(first=0.01))

    def handle(message):
        if message.payload % 7 == 1 and message.attempt == 1:
            raise OSError("once")
        record(group=f"{{message.queue}} {{message.group}}", payload=message.payload)

    Queue("plain", **options).handler(handle)
    Queue("exact", delivery="exactly-once", **options).handler(handle)

    @Queue("async", **options).handler
    async def handle_later(message):
        await asyncio.sleep(0)
        handle(message)
    """)
    workers = [project.worker(), project.worker()]
    for name in ("plain", "exact", "async"):
        messages.offer_batch(name, [Offer(n, group=str(n % 4)) for n in range(60)])

    found = by_group(project.wait_for_records(180))

    assert len(found) == 12
    for name, payloads in found.items():
        assert payloads == list(range(int(name[-1]), 60, 4)), name
    assert [worker.stop() for worker in workers] == [0, 0]
    assert not messages.exists()


def test_a_groups_concurrency_holds_across_workers_and_delays_no_other_group(project):
    project.write(f"""{PRELUDE}
    @Queue("jobs", groups=Groups(concurrency=2)).handler
    def handle(message):
        record(group=message.group, change=1)
        if message.group == "large":
            wait_for_the_gate()
        record(group=message.group, change=-1)
    """)
    messages.offer_batch("jobs", [Offer(n, group="large") for n in range(30)])
    project.worker(), project.worker()
    project.wait_for_records(2, group="large")

    messages.offer("jobs", 0, group="small")
    project.wait_for_records(2, group="small")
    project.add_file("gate", "")

    changes = [each["change"] for each in project.wait_for_records(60, group="large")]
    assert max(accumulate(changes)) == 2


def test_an_edit_during_a_debounced_run_leads_to_another_run(project):
    project.write(f"""{PRELUDE}
    @Queue("jobs", groups=Groups(debounce=0.05)).handler
    def handle(message):
        record(payload=message.payload, event="start")
        wait_for_the_gate()
        record(payload=message.payload, event="end")
    """)
    messages.offer_batch("jobs", [Offer(version, group="doc") for version in (1, 2, 3)])
    project.worker()
    project.wait_for_records(1)

    messages.offer_batch("jobs", [Offer(version, group="doc") for version in (4, 5)])
    wait_until(lambda: messages.blocked().count() == 4)
    project.add_file("gate", "")

    runs = [(each["payload"], each["event"]) for each in project.wait_for_records(4)]
    assert runs == [(3, "start"), (3, "end"), (5, "start"), (5, "end")]
    wait_until(lambda: not messages.exists() and not GroupPermit.objects.exists())


def test_a_killed_workers_message_keeps_its_turn(project):
    project.write(f"""{PRELUDE}
    @Queue("jobs", groups=Groups(ordered=True), lease=1).handler
    def handle(message):
        record(payload=message.payload)
        if message.payload == 0 and message.attempt == 1:
            wait_for_the_gate()
    """)
    messages.offer_batch("jobs", [Offer(n, group="a") for n in range(3)])
    doomed = project.worker()
    project.wait_for_records(1)
    doomed.kill_all()
    project.worker()

    assert [each["payload"] for each in project.wait_for_records(4)] == [0, 0, 1, 2]


def test_a_burst_waits_for_a_groups_rate_but_not_for_a_stopped_group(project):
    project.write(f"""{PRELUDE}
    @Queue("jobs", groups=Groups(ordered=True, rate="2/s"), retry=Backoff(max_attempts=1)).handler
    def handle(message):
        record(group=message.group, payload=message.payload)
        assert message.group == "good"
    """)
    messages.offer_batch("jobs", [Offer(n, group=g) for n in range(4) for g in ("good", "bad")])

    assert project.worker("--burst").wait() == 0

    assert by_group(project.records()) == {"good": [0, 1, 2, 3], "bad": [0]}
    assert messages.blocked().count() == 3


def test_threads_leaves_the_rest_of_the_pool_to_other_queues(project):
    project.write(f"""{PRELUDE}
    @Queue("slow", threads=2).handler
    def slow(message):
        record(queue="slow", change=1)
        wait_for_the_gate()
        record(queue="slow", change=-1)

    Queue("quick").handler(lambda message: record(queue="quick"))
    """)
    messages.offer_batch("slow", map(Offer, range(200)))
    project.worker("--threads", 4)
    project.wait_for_records(2, queue="slow")

    messages.offer_batch("quick", map(Offer, range(20)))
    project.wait_for_records(20, queue="quick")
    project.add_file("gate", "")

    changes = [each["change"] for each in project.wait_for_records(400, queue="slow")]
    assert max(accumulate(changes)) == 2


def test_a_workers_sweep_repairs_a_delete_in_raw_sql(project):
    jobs = Queue("jobs", groups=Groups(ordered=True))
    jobs.offer_batch(Offer(n, group="a") for n in range(3))
    due = connection.ops.quote_name("scheduledAt")
    project.query(f"DELETE FROM delayed_queue WHERE {due} < {clock.BLOCKED}")
    assert messages.blocked().count() == messages.count() == 2

    handler = 'Queue("jobs", groups=Groups(ordered=True)).handler(lambda m: record(n=m.payload))'
    project.write(f"{PRELUDE}\n    {handler}", DELAYQUEUE={"SWEEP_INTERVAL": 0.1}).worker()

    assert [each["n"] for each in project.wait_for_records(2)] == [1, 2]
