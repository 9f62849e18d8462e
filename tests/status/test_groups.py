"""Groups in the counts, the commands and the metrics."""

import json
from datetime import timedelta

import pytest
from django.core.management import CommandError
from prometheus_client import CollectorRegistry

from django_delayqueue import Fail, Groups, Offer, Queue
from django_delayqueue.core import clock
from django_delayqueue.db.store import Store
from django_delayqueue.groups import blocked, status
from django_delayqueue.models import DelayedMessage
from django_delayqueue.prometheus import QueueCollector
from django_delayqueue.status.counting import Count
from django_delayqueue.testing import drain
from tests.groups.helpers import batch, offer, run_all
from tests.status.test_commands import run
from tests.status.test_status import only

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("time_stands_still")]


@pytest.fixture
def wait(time_stands_still, add_worker):
    """Time passes, and at its end a worker is alive."""

    def wait(seconds):
        time_stands_still.shift(seconds)
        add_worker(f"worker {clock.now_ms()}", ["jobs|json"])

    return wait


def stop(queue, *names):
    for name in names:
        offer(queue, name)
        assert queue.poll().fail(Fail("no"))


def test_blocked_messages_and_stopped_groups_are_counted():
    jobs = Queue("jobs", groups=Groups(ordered=True))
    stop(jobs, "a1", "b1")
    batch(jobs, "a2", "a3", "a4")
    assert jobs.poll() is None
    [found] = json.loads(run("status", "--json"))["queues"]
    assert (found["blocked"], found["scheduled"], found["stopped_groups"]) == (3, 0, 2)
    assert run("status").endswith(" 2 stopped groups\n")
    assert only("jobs", cap=1).capped == ["blocked", "dead", "stopped_groups"]
    registry = CollectorRegistry()
    registry.register(QueueCollector())
    gauge = registry.get_sample_value
    assert gauge("delayqueue_messages", {"queue": "jobs", "state": "blocked"}) == 3
    assert gauge("delayqueue_stopped_groups", {"queue": "jobs"}) == 2


def test_a_group_with_several_dead_letters_counts_once():
    jobs = Queue("jobs", groups=Groups(ordered=True), delivery="at-most-once")
    batch(jobs, "a1", "a2")
    jobs.handler(batch=2)(refuse)
    drain(jobs, raise_errors=False)
    assert (only("jobs").dead, only("jobs").stopped_groups) == (Count(2), Count(1))


def refuse(messages):
    raise Fail("no")


def test_a_blocked_backlog_hides_no_other_state():
    jobs = Queue("jobs", groups=Groups(ordered=True))
    batch(jobs, *[f"a{n}" for n in range(30)])
    jobs.poll()
    found = only("jobs", cap=10)
    assert (found.running, found.scheduled, found.blocked) == (Count(1), Count(0), Count(10, True))


def test_health_fails_while_a_group_is_stopped_and_retry_ends_that(wait):
    jobs = Queue("jobs", groups=Groups(ordered=True))
    stop(jobs, "a1")
    offer(jobs, "a2")
    assert jobs.poll() is None
    wait(300)
    assert "Healthy" in run("health", "jobs")
    wait(1)
    problem = "jobs: the dead letter 'a1' has stopped the group 'a' for 301 s"
    with pytest.raises(CommandError, match=problem):
        run("health", "jobs")
    assert "Healthy" in run("health", "jobs", "--max-age=0")
    assert run("retry", "jobs") == "jobs: retried 1 dead letter.\n"
    assert only("jobs").stopped_groups == Count(0)
    assert run_all(jobs) == ["a1", "a2"]
    assert "Healthy" in run("health", "jobs")


def test_retry_says_when_a_group_stays_stopped():
    jobs = Queue("jobs", groups=Groups(ordered=True))
    stop(jobs, "a1")
    offer(jobs, "a1")
    assert run("retry", "jobs").endswith("That leaves 1 group stopped.\n")


@pytest.mark.parametrize("options", [{"debounce": 60}, {"rate": "1/m"}])
def test_a_message_is_overdue_once_its_group_would_let_it_start(options, wait):
    jobs = Queue("jobs", groups=Groups(**options))
    jobs.handler(print)
    batch(jobs, "a1", "a2")
    if first := jobs.poll():
        first.ack()
    assert (jobs.poll(), only("jobs").due, only("jobs").oldest_due_age) == (None, Count(0), None)
    assert only("jobs").unserved_kinds == ["jobs|json"]
    wait(400)
    assert only("jobs", cap=1).oldest_due_age.total_seconds() == pytest.approx(340, abs=1)
    with pytest.raises(CommandError, match=r"has been due for 3\d\d s"):
        run("health", "jobs")
    assert jobs.poll().ack()
    assert "Healthy" in run("health", "jobs")


def test_an_expired_permit_that_held_nothing_back_is_not_overdue(wait):
    jobs = Queue("jobs", groups=Groups(ordered=True, rate="1/m"))
    stop(jobs, "a1")
    offer(jobs, "a2", "b1")
    assert jobs.poll().ack()
    wait(400)
    assert (only("jobs").blocked, only("jobs").oldest_due_age) == (Count(1), None)


def test_many_expired_permits_do_not_hide_an_overdue_group(wait, monkeypatch):
    monkeypatch.setattr(blocked, "EXPIRED_TO_READ", 2)
    jobs = Queue("jobs", groups=Groups(rate="1/m"))
    batch(jobs, "a1", "b1")
    assert len(run_all(jobs)) == 2
    wait(10)
    batch(jobs, "c1", "c2")
    assert run_all(jobs) == ["c1"]
    wait(400)
    assert only("jobs").oldest_due_age > timedelta(seconds=300)


def test_a_request_for_an_immediate_claim_is_not_decades_overdue(wait):
    jobs = Queue("jobs", groups=Groups(ordered=True))
    batch(jobs, "a1", "a2")
    offer(jobs, "a1", group="b", delay=3600)
    wait(7)
    assert only("jobs").oldest_due_age == timedelta(seconds=7)


def test_a_sample_finds_large_groups_among_many_small_ones(monkeypatch):
    monkeypatch.setattr(status, "SAMPLE_PARTS", 10)
    jobs = Queue("jobs")
    jobs.offer(0)
    names = ["woven" if n % 5 == 0 else f"small{n // 10}" for n in range(400)] + ["whole"] * 200
    jobs.offer_batch(Offer(0, group=name) for name in names)
    # A gap in the ids, as one old message leaves.
    DelayedMessage.objects.filter(group=None).update(id=-(10**12))

    def largest(cap):
        found, is_sampled = status.largest([Store.of(jobs)], 2, cap)
        return [(large.group, str(large.size)) for large in found], is_sampled

    assert largest(100) == ([("whole", "100+"), ("woven", "80")], True)
    assert largest(600) == largest(None) == ([("whole", "200"), ("woven", "80")], False)


def test_a_workflow_that_waits_at_the_front_of_its_group_is_not_overdue(wait):
    jobs = Queue("jobs", groups=Groups(ordered=True, rate="1/s"))
    jobs.handler(lambda message: message.receive_event("paid"))
    offer(jobs, "a1")
    drain(jobs)
    wait(1000)
    assert (only("jobs").blocked, only("jobs").oldest_due_age) == (Count(1), None)
    assert run("health") == "Healthy: 1 queue.\n"


@pytest.mark.parametrize(
    "options",
    [{"ordered": True}, {"concurrency": 1}, {"ordered": True, "rate": "9/s"}, {"debounce": 1}],
)
def test_the_wait_behind_a_hung_handler_counts(options, wait):
    jobs = Queue("jobs", groups=Groups(**options), lease=3600)
    jobs.handler(print)
    offer(jobs, "a1")
    wait(2)
    hung = jobs.poll()
    offer(jobs, "a2")
    assert jobs.poll() is None
    wait(400)
    assert (only("jobs").due, only("jobs", cap=1).oldest_due_age.seconds) == (Count(0), 400)
    with pytest.raises(CommandError, match="jobs: a message has been due for 400 s"):
        run("health")
    assert hung.ack()
    assert run_all(jobs) == ["a2"]
    assert "Healthy" in run("health")


def test_the_wait_behind_a_retry_or_a_dead_letter_counts(wait):
    jobs = Queue("jobs", groups=Groups(ordered=True), retry=lambda *_: 3600)
    batch(jobs, "a1", "a2")
    assert jobs.poll().fail("later")
    wait(100)
    assert only("jobs").oldest_due_age.seconds == 100
    wait(3500)
    assert jobs.poll().fail(Fail("no"))
    assert jobs.poll() is None
    assert only("jobs").oldest_due_age.seconds == 3600


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("pause", ["sleep", "event"])
def test_the_wait_behind_a_waiting_workflow_does_not_count(pause, ordered, wait):
    jobs = Queue("jobs", groups=Groups(ordered=ordered, concurrency=1), lease=3600)
    jobs.handler(lambda m: m.sleep("nap", 5000) if pause == "sleep" else m.receive_event("paid"))
    batch(jobs, "a1", "a2")
    drain(jobs)
    wait(4000)
    assert only("jobs").oldest_due_age is None
    assert "Healthy" in run("health")
    wait(1000)
    for key in ("a1", "a2") if pause == "event" else ():
        jobs.send_event(key, "paid")
    assert (jobs.poll().key, jobs.poll()) == ("a1", None)
    wait(7)
    assert only("jobs").oldest_due_age.seconds == 7


def test_waiting_workflows_do_not_hide_a_hung_group(wait, monkeypatch):
    monkeypatch.setattr(blocked, "GROUPS_TO_READ", 1, raising=False)
    jobs = Queue("jobs", groups=Groups(ordered=True), lease=3600)
    jobs.handler(lambda message: message.receive_event("paid"))
    batch(jobs, "a1", "a2", "b1")
    drain(jobs)
    wait(100)
    batch(jobs, "c1", "c2")
    assert jobs.poll().key == "c1"
    wait(50)
    assert only("jobs").oldest_due_age.seconds == 50
