"""The gauge for autoscalers, held against what a claim then really takes."""

import json
from io import StringIO

import pytest
from django.core.management import call_command
from django.db.models import Q

from django_delayqueue import Offer, Queue
from django_delayqueue.models import DelayedMessage
from django_delayqueue.prometheus import QueueCollector
from django_delayqueue.status import startable
from django_delayqueue.status.counting import Count
from django_delayqueue.status.overview import Overview
from tests.groups.helpers import batch, offer
from tests.support.reading import analyse, multiply, reading, start_afresh


def gauge():
    return startable.count_startable(Overview().whereabouts("jobs"))


def take_all(queue):
    expected, taken = gauge(), []
    while more := queue.poll_many(100):
        taken += more
    assert (expected, gauge()) == (Count(len(taken)), Count(0))
    return taken


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"concurrency": 2},
        {"rate": "3/m"},
        {"ordered": True},
        {"debounce": 5},
        {"queue": {"concurrency": 4}},
        {"queue": {"rate": "5/m"}, "concurrency": 3},
    ],
    ids=str,
)
def test_it_is_what_a_claim_would_take(make_queue, clock, options):
    queue = make_queue(**options)
    batch(queue, *[f"a{n}" for n in range(12)], "b1", "b2", "c1", "c2")
    offer(queue, "d1", "d2", "d3", "d4")
    offer(queue, "e1", delay=3000)
    queue.offer("no group")
    queue.pause("c", duration=100)
    queue.set_limits("d", rate="1/m")
    queue.ack(take_all(queue)[:3])
    take_all(queue)
    for _ in range(3):  # rates, the pause and then the leases run out, with no claim to notice
        clock.shift(130)
        take_all(queue)


def test_a_fair_backlog_shows_in_status_and_in_prometheus(make_queue):
    queue = make_queue()
    queue.offer_batch(Offer(n, group="a") for n in range(1000))

    def shown():
        call_command("delayqueue", "status", "jobs", "--json", stdout=(out := StringIO()))
        [family] = [f for f in QueueCollector().collect() if f.name == "delayqueue_startable"]
        [sample] = [each for each in family.samples if each.labels == {"queue": "jobs"}]
        [listed] = json.loads(out.getvalue())["queues"]
        return listed["due"], listed["startable"], sample.value

    assert shown() == (1, 1000, 1000)
    queue.set_limits(concurrency=30)
    assert shown() == (1, 30, 30)
    queue.pause()
    assert shown() == (1, 0, 0)


def test_what_a_handler_leaves_to_people_is_no_work_for_a_worker(db):
    queue = Queue("choosy")
    queue.handler(where=Q(pKey="a1"))(print)
    offer(queue, "a1", "a2")
    assert startable.count_startable(Overview().whereabouts("choosy")) == Count(1)


def test_it_reads_a_bounded_number_and_asks_for_a_worker_if_work_may_be_hidden(
    make_queue, monkeypatch
):
    monkeypatch.setattr(startable, "MOST", 20)
    start_afresh()
    queue = make_queue()
    queue.pause("a")
    offer(queue, "a1")
    multiply(queue.messages.all(), 11)
    analyse(DelayedMessage)
    assert gauge() == Count(1, capped=True)
    assert reading(gauge).rows < 700, repr(reading(gauge))

    assert queue.poll() is None
    assert gauge() == Count(0)
    queue.resume("a")
    assert gauge() == Count(20, capped=True)
