"""Many processes on one queue."""

import pytest

from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.benchmarks.handled import Handled
from tests.support.waiting import wait_until
from tests.testapp.models import Effect

PATIENCE = 240

# Every process waits here, so that they really do run together.
READY = """
import sys, time
from pathlib import Path
from django_delayqueue import Offer, Queue
from tests.benchmarks.handled import note

jobs, number = Queue.named("jobs"), int(sys.argv[1])
record(ready=True)
while not Path("go").exists():
    time.sleep(0.01)
"""
PRODUCER = """
for start in range(number * 5000, (number + 1) * 5000, 100):
    jobs.offer(start)
    jobs.offer_batch(Offer(n, priority=n % 3) for n in range(start + 1, start + 100))
"""
CONSUMER = """
while not Path("stop").exists():
    messages = jobs.poll_many([1, 7, 50, 200][number], wait=0.2)
    for message in messages:
        note(message.payload)
    assert jobs.ack(messages) == len(messages)
"""


def start_together(project, *scripts):
    processes = [project.start_script(READY + source, number) for source, number in scripts]
    project.wait_for_records(len(processes), ready=True)
    project.add_file("go", "")
    return processes


def wait_until_empty(processes):
    def is_empty():
        assert all(process.running for process in processes)
        return not DelayedMessage.objects.exists()

    wait_until(is_empty, PATIENCE, "the queue to empty", longest_pause=0.25)


def test_four_producers_and_four_consumers_deliver_each_message_once(project):
    (handled := Handled(project.folder)).clear()
    scripts = [(source, number) for source in (PRODUCER, CONSUMER) for number in range(4)]
    processes = start_together(project, *scripts)
    assert [producer.wait(PATIENCE) for producer in processes[:4]] == [0] * 4
    wait_until_empty(processes[4:])
    project.add_file("stop", "")
    assert [consumer.wait() for consumer in processes[4:]] == [0] * 4
    assert len(handled.times(20_000)) == 20_000


WRITING_HANDLERS = """
from django_delayqueue import Backoff, Queue
from tests.testapp.models import Effect

def handle(message):
    Effect.objects.create(key=f"{message.queue} {message.payload}")

# A single error would make a dead letter.
Queue("jobs", retry=Backoff(max_attempts=1)).handler(handle)
Queue("atomic", retry=Backoff(max_attempts=1), delivery="exactly-once").handler(handle)
"""
ALL_DUE_TOGETHER = """
from django.db import transaction
from django_delayqueue.core import clock

at = clock.now()
for start in range(0, 600, 20):
    with transaction.atomic():
        for queue in (jobs, Queue.named("atomic")):
            queue.offer_batch(Offer(n, key=str(n), at=at) for n in range(start + 1, start + 20))
            queue.offer(start, key=str(start), at=at)
"""


def expect_every_effect_once(workers):
    wait_until_empty(workers)
    assert [worker.stop() for worker in workers] == [0] * len(workers)
    assert list(ArchivedMessage.objects.values_list("lastError")) == []
    expected = [f"{queue} {n}" for queue in ("jobs", "atomic") for n in range(600)]
    effects = Effect.objects.exclude(key="site").values_list("key", flat=True)
    assert sorted(effects) == sorted(expected)


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_three_workers_and_a_producer_meet_no_lock_error(project):
    project.write(WRITING_HANDLERS)
    workers = [project.worker() for _ in range(3)]
    for worker in workers:
        worker.wait_until_started()
    [producer] = start_together(project, (ALL_DUE_TOGETHER, 0))
    assert producer.wait(PATIENCE) == 0
    expect_every_effect_once(workers)
    assert not [worker.log for worker in workers if "Could not" in worker.log]


SITE = """
from django.db import transaction
from tests.testapp.models import Effect

for _ in range(200):
    with transaction.atomic():
        if number:
            Effect.objects.count()
        Effect.objects.create(key="site")
        time.sleep(0.002)
    time.sleep(0.002)
"""


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("as_advised", [False, True], ids=["defaults", "as advised, reading first"])
def test_the_site_and_a_worker_take_turns_on_sqlite(project, advised, as_advised):
    project.write(WRITING_HANDLERS, database=advised if as_advised else {})
    worker = project.worker().wait_until_started()
    site = start_together(project, (ALL_DUE_TOGETHER, 0), (SITE, int(as_advised)))
    assert [process.wait(PATIENCE) for process in site] == [0, 0]
    expect_every_effect_once([worker])
    assert Effect.objects.filter(key="site").count() == 200
