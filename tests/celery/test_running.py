"""Celery's features on a real `celery worker`, which all these tests share."""

import time

import pytest
from celery import chord
from celery.exceptions import ChordError, TaskRevokedError, TimeLimitExceeded, WorkerLostError
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.utils import timezone

from django_delayqueue import Queue
from django_delayqueue.celery.exchanges import Exchanges
from django_delayqueue.models import ArchivedMessage, DelayedMessage, WorkerRecord
from tests.celery import app as tasks
from tests.celery.app import add, app, note, total, wait, wait_and_retry
from tests.celery.conftest import archived, celery, rows, start_worker, value
from tests.support import selection
from tests.support.databases import with_name
from tests.support.project import Project
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("transactional_db")]


@pytest.fixture(scope="module")
def transactional_db(django_db_setup, django_db_blocker):
    """It empties the tables only at the end, since the worker has rows in them."""
    with django_db_blocker.unblock():
        yield
        call_command("flush", interactive=False, verbosity=0)


@pytest.fixture(scope="module")
def shared(transactional_db, tmp_path_factory):
    url = with_name(selection.database_url(), connection.settings_dict["NAME"])
    with Project(tmp_path_factory.mktemp("celery"), url) as project:
        start_worker(project, "--task-events").wait_for_log("ready.")
        yield project


@pytest.fixture(autouse=True)
def project(shared):
    shared.records_path.write_text("")
    yield shared
    print(shared.processes[0].log[-10_000:])
    wait_until(lambda: not DelayedMessage.objects.exists(), what="every row to go")


@pytest.fixture
def gate(tmp_path):
    """The file for which `wait` waits."""
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


def test_canvas_serializers_and_compression():
    began = timezone.now()

    assert value(chord([add.s(1, 2) | add.s(3), add.s(4, 5)])(total.s())) == 15
    assert value(total.apply_async([{1, 2}], serializer="literal", compression="zlib")) == 3
    assert len(value(add.delay("x" * 100_000, "y"))) == 100_001
    assert not ArchivedMessage.objects.filter(pKind="celery|celery", createdAt__gte=began).exists()


def test_a_retry_or_a_replacement_survives_the_rollback_that_it_causes(project):
    assert value(tasks.retry_in_atomic.delay()) == 6
    assert not project.records()


def test_a_failed_task_is_a_dead_letter_that_can_be_retried(gate):
    result = tasks.fail_until.delay(str(gate))

    letter = archived(result)
    assert letter.errorSummary == "LookupError: The file is missing."
    assert "in fail_until" in letter.lastError
    gate.touch()
    result.forget()
    ArchivedMessage.objects.filter(pk=letter.pk).requeue()
    assert value(app.AsyncResult(result.id)) == "found"


@pytest.mark.once
def test_so_is_one_that_is_rejected_unknown_undecodable_or_too_slow(gate):
    errors = {
        "Reject": tasks.reject.delay(requeue=False),
        "KeyError: 'unknown'": app.send_task("unknown"),
        "ContentDisallowed": add.apply_async((1, 2), serializer="pickle"),
        TimeLimitExceeded.__name__: wait.apply_async(("slow", str(gate)), time_limit=0.2),
    }
    requeued = tasks.reject.delay(requeue=True)

    for error, result in errors.items():
        assert archived(result).errorSummary.startswith(error)
    wait_until(lambda: not rows(requeued).exists())
    assert not ArchivedMessage.objects.filter(pKey__startswith=requeued.id).exists()


def test_a_killed_child_follows_reject_on_worker_lost():
    lost, again = tasks.die.delay(), tasks.die_late.delay()

    assert archived(lost).errorSummary.startswith(WorkerLostError.__name__)
    assert value(app.AsyncResult(value(again))) == 2


def test_an_eta_waits_in_the_table_where_it_can_be_moved(project):
    sent_at = time.time()
    moved, _ = (
        note.apply_async(["moved"], countdown=3600),
        note.apply_async(["soon"], countdown=0.3),
    )

    assert project.wait_for_records(ran="soon")[0]["at"] >= sent_at + 0.3
    assert rows(moved).scheduled().reschedule() == 1
    assert project.wait_for_records(ran="moved")[0]["eta"]


@pytest.mark.parametrize("how", ["revoke", "cancel"])
def test_revoking_a_stored_task_settles_its_result_and_its_chord(project, how):
    result = chord([add.s(1, 2), note.si(how).set(countdown=3600)])(total.s())
    waiting = result.parent[1]

    waiting.revoke() if how == "revoke" else rows(waiting).cancel()

    assert archived(waiting).outcome == "cancelled"
    assert waiting.state == "REVOKED"
    with pytest.raises(ChordError):
        value(app.AsyncResult(result.id))
    if how == "cancel":
        ArchivedMessage.objects.filter(pKey__startswith=waiting.id).requeue()
    wait_until(lambda: not rows(waiting).exists())
    assert len(project.records(ran=how)) == (how == "cancel")


def test_revoking_a_running_task_revokes_its_retry(project, gate):
    result = wait_and_retry.delay("running", str(gate))
    project.wait_for_records(started="running")

    app.control.revoke(result.id, reply=True, timeout=60, limit=1)
    gate.touch()

    assert archived(result).outcome == "cancelled"
    assert len(project.records(started="running")) == 1


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_a_revoke_that_has_yet_to_commit_holds_up_no_other_task_and_no_command(project, gate):
    result = wait_and_retry.delay("running", str(gate))
    project.wait_for_records(started="running")
    note.delay("next")

    with transaction.atomic():
        app.control.revoke(result.id, reply=True, timeout=60, limit=1)
        gate.touch()
        project.wait_for_records(ran="next")
        assert len(app.control.ping(timeout=60, limit=1)) == 1

    assert archived(result).outcome == "cancelled"
    wait_until(lambda: not rows(result).exists())


def test_slow_tasks_are_claimed_only_up_to_the_prefetch_and_can_be_stopped(project, gate):
    running = wait.delay("running", str(gate))
    project.wait_for_records(started="running")
    behind = [note.delay(number) for number in range(8)]
    expired = note.apply_async(["expired"], expires=0.01)

    reserved = app.control.inspect(timeout=60, limit=1).reserved
    wait_until(lambda: list(map(len, reserved().values())) == [4])
    wait_until(lambda: DelayedMessage.objects.running().count() == 5)
    behind[0].revoke()
    running.revoke(terminate=True)

    with pytest.raises(TaskRevokedError):
        value(running)
    assert [archived(each).outcome for each in (running, behind[0])] == ["cancelled"] * 2
    wait_until(lambda: not DelayedMessage.objects.exists())
    assert expired.state == "REVOKED"
    assert [each["ran"] for each in project.records() if "ran" in each] == list(range(1, 8))


def test_a_task_does_not_overtake_the_command_that_revokes_it(project):
    signature = note.s("overtaking")
    signature.freeze().revoke()

    assert archived(signature.delay()).outcome == "cancelled"
    assert not project.records()


def test_commands_do_not_wait_for_a_transaction(monkeypatch):
    for exchanges in Exchanges._known.values():
        monkeypatch.setattr(exchanges, "_prune_at", 0)  # since pruning writes to the site's tables
    with transaction.atomic():
        add.delay(1, 2)
        assert len(app.control.ping(timeout=60, limit=1)) == 1


def test_events_reach_a_monitor():
    seen = []
    with app.connection() as broker:
        receiver = app.events.Receiver(broker, handlers={"task-succeeded": seen.append})
        receiver.on_consume_ready = lambda *_, **__: add.delay(20, 22)
        for _ in receiver.itercapture(timeout=60):
            if "42" in [event["result"] for event in seen]:
                break


@pytest.mark.once
def test_topics_and_broadcasts(project):
    note.apply_async(["topic"], exchange="media", routing_key="image.small")
    note.apply_async(["broadcast"], queue="everyone")

    assert {each["ran"] for each in project.wait_for_records(2)} == {"topic", "broadcast"}


@pytest.mark.once
def test_queues_can_be_paused_added_and_cancelled(project):
    def control(command):
        assert getattr(app.control, command)("extra", reply=True, timeout=60, limit=1)

    extra = note.apply_async(["extra"], queue="extra")
    Queue.named("extra").pause()
    control("add_consumer")
    wait_until(lambda: any("extra" in each.queues for each in WorkerRecord.objects.all()))
    assert value(add.delay(1, 2)) == 3
    assert rows(extra).due().exists()

    Queue.named("extra").resume()
    project.wait_for_records(ran="extra")
    control("cancel_consumer")
    wait_until(lambda: all("extra" not in each.queues for each in WorkerRecord.objects.alive()))
    assert value(add.delay(1, 2)) == 3


@pytest.mark.once
def test_health_finds_a_queue_that_no_worker_consumes(settings):
    settings.CELERY_BROKER_URL = "delayqueue://"
    call_command("delayqueue", "health")
    forgotten = note.apply_async(["forgotten"], queue="forgotten")

    with pytest.raises(CommandError, match="forgotten: no live worker"):
        call_command("delayqueue", "health")
    rows(forgotten).delete()


@pytest.mark.once
def test_the_command_line_sets_django_up(project):
    assert "pong" in project.run(*celery("inspect", "ping", "--timeout", 2)).stdout
