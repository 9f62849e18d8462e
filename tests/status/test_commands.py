import json
import socket
from io import StringIO
from uuid import uuid4

import pytest
from django.core.management import CommandError, call_command

from django_delayqueue import Backoff, Offer, Queue
from django_delayqueue.core import clock
from django_delayqueue.models import ArchivedMessage, DelayedMessage, QueueMetric

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("time_stands_still")]


def run(*arguments):
    call_command("delayqueue", *arguments, stdout=(output := StringIO()))
    return output.getvalue()


@pytest.fixture
def jobs():
    queue = Queue("jobs", retry=Backoff(max_attempts=1), keep=60)
    queue.handler(print)
    return queue


def finish(queue, key, error=None):
    queue.offer(key, key=key)
    message = queue.poll()
    assert message.fail(error) if error else message.ack()


def keys(model):
    return sorted(model.objects.values_list("pKey", flat=True))


def test_status_as_a_table(jobs, time_stands_still):
    jobs.offer_batch([Offer(1), Offer(2), Offer(3), Offer(4, delay=3600)])
    DelayedMessage.objects.pause("\x1b[2J")
    time_stands_still.shift(75)
    assert run("status", "--cap=2").splitlines() == [
        "queue      due  scheduled  running  retrying  blocked  held  dead  oldest due  workers  "
        "in/min  out/min  failures/min  notes",
        r"'\x1b[2J'    0          0        0         0        0     0     0           -        0  "
        "     -        -             -  paused; not declared",
        "jobs        2+          1        0         0        0     0     0     0:01:15        0  "
        "     -        -             -  no worker for jobs|json",
    ]


def test_status_as_json(jobs, add_worker, time_stands_still):
    finish(jobs, "bad", "no")
    jobs.offer(1)
    Queue("left out")
    add_worker("a", ["jobs|json"])
    time_stands_still.shift(2)
    counts = {"due": 1, "scheduled": 0, "running": 0, "retrying": 0, "held": 0, "dead": 1}
    counts |= {"blocked": 0, "stopped_groups": 0}
    rest = {"oldest_due_seconds": 2, "paused": False, "workers": 1, "unserved_kinds": []}
    rest |= {"startable": 1, "polled": False, "seconds_to_drain": None, "rates_measured": False}
    rest |= {"in_per_minute": 0, "out_per_minute": 0, "failures_per_minute": 0}
    assert json.loads(run("status", "jobs", "--json")) == {
        "queues": [{"name": "jobs", "declared": True, "capped": [], **counts, **rest}]
    }


def test_health_wants_a_live_worker(jobs, add_worker):
    Queue("polled by people")
    add_worker("silent", ["jobs|json"], silent_for=31)
    with pytest.raises(CommandError, match="jobs: no live worker serves it"):
        run("health")
    add_worker("far", ["jobs|json"])
    assert run("health") == "Healthy: 1 queue.\n"
    with pytest.raises(CommandError, match="no live worker on this host"):
        run("health", "--local")
    add_worker("near", ["jobs|json"], host=socket.gethostname())
    assert "Healthy" in run("health", "--local")


def test_health_wants_due_messages_handled_unless_paused(jobs, add_worker, time_stands_still):
    jobs.offer(1)
    time_stands_still.shift(301)
    add_worker("a", ["jobs|json"])
    with pytest.raises(CommandError, match="due for 301 s, and the limit is 300 s"):
        run("health")
    assert "Healthy" in run("health", "--max-age=302")
    assert "Healthy" in run("health", "--max-age=0")
    jobs.pause()
    assert "Healthy" in run("health")


def test_health_names_a_renamed_queue_once_its_messages_are_overdue(
    jobs, add_worker, time_stands_still
):
    Queue.named("old").offer(1)
    add_worker("a", ["jobs|json"])
    assert "Healthy" in run("health")
    time_stands_still.shift(301)
    add_worker("b", ["jobs|json"], host=socket.gethostname())
    with pytest.raises(CommandError, match="old: it has messages, but it is not declared"):
        run("health")
    assert "Healthy" in run("health", "jobs")
    assert "Healthy" in run("health", "--local")
    add_worker("with other code", ["old|json"])
    assert "Healthy" in run("health")


def test_health_names_a_queue_that_has_lost_its_worker_before_anything_is_due(jobs, add_worker):
    add_worker("a", ["jobs|json"])
    QueueMetric.objects.create(period=0, startsAt=0, queue="shard-7", sampledAt=1)
    Queue.named("shard-7").offer(1, delay=86_400)
    with pytest.raises(CommandError, match="shard-7: it has messages"):
        run("health")
    DelayedMessage.objects.all().hold()
    assert "Healthy" in run("health")


def test_health_leaves_reply_queues_and_polled_ones_alone(jobs, add_worker, time_stands_still):
    Queue("refunds").offer(1)
    for name in (f"answers/{uuid4()}", "answers"):
        jobs.offer(1, reply_to=name)
        (request := jobs.poll()).reply(2)
        request.ack()
    time_stands_still.shift(301)
    add_worker("a", ["jobs|json"])
    assert "Healthy" in run("health")


@pytest.mark.django_db(databases=["default", "other"])
def test_pause_resume_and_retry_reach_each_queue_in_its_database(jobs):
    far = Queue("far", using="other", retry=Backoff(max_attempts=1))
    finish(far, "a", "no")
    assert run("pause", "jobs", "far") == "Paused jobs.\nPaused far.\n"
    assert run("retry", "far") == "far: retried 1 dead letter.\n"
    assert far.poll() is None
    assert run("resume", "far") == "Resumed far.\n"
    assert (far.poll().key, jobs.is_paused()) == ("a", True)


def test_retry(jobs):
    for key, error in [("a", "timed out"), ("b", "100% full"), ("c", "no"), ("d", "no")]:
        finish(jobs, key, error)
    finish(jobs, "succeeded")
    assert run("retry", "jobs", "--dry-run") == "jobs: found 4 dead letters.\n"
    with pytest.raises(CommandError, match="No dead letter matches the key 'z'"):
        run("retry", "jobs", "--key=a", "--key=z")
    assert keys(DelayedMessage) == []
    run("retry", "jobs", "--error=%")
    run("retry", "jobs", "--error=NO")
    run("retry", "jobs", "--key=a")
    assert keys(DelayedMessage) == ["a", "b"]
    jobs.offer("newer", key="c")
    assert "retried 1 dead letter. Left 1 " in run("retry", "jobs")
    assert (keys(ArchivedMessage), jobs.read("c").payload) == (["c", "succeeded"], b'"newer"')


def test_retry_leaves_a_superseded_dead_letter_unless_forced(jobs):
    finish(jobs, "k", "no")
    finish(jobs, "k")
    assert "retried 0 dead letters. Left 1 " in run("retry", "jobs")
    assert "retried 1 dead letter." in run("retry", "jobs", "--force")


def test_prune_follows_keep_and_spares_dead_letters(jobs, time_stands_still):
    finish(jobs, "old")
    finish(jobs, "dead", "no")
    DelayedMessage.objects.offer("replies", 1, expires=5)
    time_stands_still.shift(61)
    finish(jobs, "new")
    assert run("prune") == "Deleted 1 finished message.\nCleared 1 expired message.\n"
    assert (keys(ArchivedMessage), keys(DelayedMessage)) == (["dead", "new"], [])


def test_prune_by_outcome_and_age(jobs):
    now = clock.now_ms()
    for key, kind, outcome, age, exported in [
        ("exported", "gone|json", "succeeded", 20, 1),
        ("unexported", "gone|json", "succeeded", 20, None),
        ("recent", "gone|json", "succeeded", 5, 1),
        ("dead", "jobs|json", "failed", 20, None),
        ("another's", "jobs|json", "succeeded", 20, 1),
    ]:
        times = {"createdAt": 0, "scheduledAtInitially": 0, "finishedAt": now - age * 1000}
        ArchivedMessage.objects.create(
            pKey=key, pKind=kind, outcome=outcome, exportedAt=exported, **times
        )
    run("prune")
    run("prune", "gone", "--succeeded-older-than=10", "--only-exported")
    assert keys(ArchivedMessage) == ["another's", "dead", "recent", "unexported"]
    run("prune", "--failed-older-than=10")
    assert keys(ArchivedMessage) == ["another's", "recent", "unexported"]


@pytest.mark.parametrize("name", ["status", "health", "pause", "resume", "retry", "prune"])
def test_an_unknown_queue_is_refused_before_anything_is_done(jobs, name):
    with pytest.raises(CommandError, match=r"No queue named 'job' .* Did you mean 'jobs'\?"):
        run(name, "jobs", "job")
    assert not jobs.is_paused()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ([], "required: subcommand"),
        (["stats"], "invalid choice"),
        (["pause"], "required: QUEUE"),
        (["status", "--cap=0"], "expected a whole number"),
        (["health", "--max-age=soon"], "expected a number of seconds"),
        (["retry", "jobs", "--key", "k" * 201], "key is too long"),
        (["retry", "jobs", "--error="], "error text is empty"),
        (["prune", "--failed-older-than=1e300"], "out of range"),
    ],
)
def test_bad_arguments(jobs, arguments, error):
    with pytest.raises(CommandError, match=error):
        run(*arguments)
