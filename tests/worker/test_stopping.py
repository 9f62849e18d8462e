"""Signals and supervision."""

import os
import signal

import pytest

from django_delayqueue import Offer
from django_delayqueue.models import ArchivedMessage, DelayedMessage, WorkerRecord
from tests.support.processes import is_alive
from tests.support.project import MANAGE
from tests.support.waiting import wait_until

messages, archive = DelayedMessage.objects, ArchivedMessage.objects

GATED = """
    @Queue("jobs", keep=None).handler
    def handle(message):
        if message.payload == "slow":
            note(message)
            gate()
"""
both_ways = pytest.mark.parametrize("flags", [[], ["--processes", 1]], ids=["alone", "supervised"])


@both_ways
def test_a_signal_finishes_what_has_started_and_gives_back_the_rest(
    project, declare, open_gate, flags
):
    messages.offer_batch("jobs", [Offer("quick")] * 100 + [Offer("slow")] * 50)
    worker = declare(GATED).worker("--threads", 2, *flags)
    project.wait_for_records(2)

    os.killpg(worker.pid, signal.SIGTERM)  # as systemd and Ctrl-C do
    wait_until(WorkerRecord.objects.filter(phase="stopping").exists)
    assert not WorkerRecord.objects.serving().exists()
    open_gate()

    assert worker.wait() == 0
    assert WorkerRecord.objects.get().phase == "stopped"
    assert (archive.succeeded().count(), messages.due().count()) == (102, 48)
    assert set(messages.values_list("attemptCount", "lockUuid")) == {(0, None)}


@both_ways
@pytest.mark.parametrize("how", ["grace", "second signal"])
def test_what_will_not_finish_is_given_back(project, declare, flags, how):
    messages.offer("jobs", "slow")
    worker = declare(GATED).worker("--grace", 0.1 if how == "grace" else 3600, *flags)
    project.wait_for_records(1)

    worker.signal(signal.SIGTERM)
    if how == "second signal":
        worker.wait_for_log("stopping").signal(signal.SIGINT)

    assert worker.wait() == (0 if how == "grace" else 1)
    assert messages.due().get().failureCount == 0
    assert wait_until(lambda: messages.poll("jobs")).is_redelivery


def test_an_at_most_once_run_that_is_cut_off_is_a_dead_letter(project, declare):
    messages.offer("jobs", "slow")
    worker = declare(GATED.replace("keep=None", "delivery='at-most-once'")).worker("--grace", 0.1)
    project.wait_for_records(1)

    assert worker.stop() == 0
    assert "The worker stopped" in archive.failed().get().errorSummary
    assert not messages.exists()


@pytest.mark.once
def test_a_child_has_what_manage_py_sets_up(project, declare):
    declare('import sys; Queue("jobs").handler(lambda message: record(ready=sys.set_up))')
    project.add_file("manage.py", "import sys; sys.set_up = True\n" + MANAGE)
    messages.offer("jobs", 0)

    assert project.worker("--burst", "--processes", 1).wait() == 0
    assert project.records() == [{"ready": True}]


@pytest.mark.once
def test_children_are_restarted_and_die_with_their_supervisor(project, declare):
    supervisor = declare(GATED).worker("--processes", 2).wait_for_log("started on", 2)
    victim, survivor = supervisor.descendants()

    os.kill(victim, signal.SIGKILL)
    children = supervisor.wait_for_log("started on", 3).descendants()
    assert len(children) == 2
    assert survivor in children

    supervisor.signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, children)))


@pytest.mark.once
def test_a_child_that_cannot_start_is_restarted_ever_more_slowly(project, declare):
    supervisor = declare(GATED).worker("--processes", 1).wait_until_started()
    project.write("raise RuntimeError('half deployed')")
    os.kill(*supervisor.descendants(), signal.SIGKILL)

    supervisor.wait_for_log("Restarting in 0.2 s").wait_for_log("Restarting in 0.4 s")
    assert supervisor.stop() == 0


@pytest.mark.once
def test_max_messages_recycles_the_process(project, declare):
    messages.offer_batch("jobs", map(Offer, range(25)))

    assert (
        declare('Queue("jobs").handler(note)').worker("--burst", "--max-messages", 10).wait() == 0
    )

    pids = [r["pid"] for r in project.records()]
    assert len(pids) == 25
    assert max(map(pids.count, pids)) <= 10


@pytest.mark.once
def test_reload(project):
    source = 'from django_delayqueue import *; Queue("jobs").handler(lambda m: record(version=%d))'
    worker = project.write(source % 1).worker("--reload").wait_until_started()
    project.add_file("app/queues.py", "from tests.support.records import record\n" + source % 2)
    worker.wait_for_log("started on", 2)

    messages.offer("jobs", 1)

    assert project.wait_for_records(1)[0]["version"] == 2


@pytest.mark.once
def test_threads_grow_with_the_backlog_and_retire_when_idle(project, declare):
    declare("""
        import threading
        from django_delayqueue.worker import threads
        threads.IDLE_SECONDS = 0.2
        together = threading.Barrier(6)

        @Queue("jobs").handler
        def handle(message):
            if message.payload == "together":
                together.wait()
            record(threads=sum(t.name == "delayqueue-handler" for t in threading.enumerate()))
    """)
    messages.offer_batch("jobs", [Offer("together")] * 6)
    project.worker("--threads", 6)
    assert max(r["threads"] for r in project.wait_for_records(6)) == 6

    def threads_now():
        seen = len(project.records())
        messages.offer("jobs", "alone")
        return project.wait_for_records(seen + 1)[-1]["threads"]

    wait_until(lambda: threads_now() == 1)


@pytest.mark.once
@pytest.mark.parametrize(
    ("source", "flags", "says"),
    [
        (GATED, ["--threads", 0], "1 or more"),
        (GATED, ["--grace", "soon"], "number of seconds"),
        (GATED, ["--queues", "jobs,jbos"], "'jbos' is not declared. Choose from: jobs"),
        (GATED + "    Queue('bare')", ["--queues", "bare"], "has no handler"),
        (GATED + GATED, [], "more than one handler"),
        ("", [], "No queue has a handler"),
    ],
    ids=["threads", "grace", "unknown", "bare", "two handlers", "nothing"],
)
def test_a_mistake_stops_the_command_with_advice(project, declare, source, flags, says):
    worker = declare(source).worker(*flags)

    assert worker.wait() != 0
    assert says in worker.log
    assert "Traceback" not in worker.log


@pytest.mark.once
def test_unapplied_migrations_stop_the_command(make_project, tmp_path):
    project = make_project(f"sqlite:///{tmp_path}/empty.sqlite3")
    worker = project.write("from django_delayqueue import *; Queue('a').handler(print)").worker()

    assert worker.wait() == 1
    assert "Run `manage.py migrate`" in worker.log
