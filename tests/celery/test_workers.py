"""Workers that are limited, stopped, killed or frozen, each started for one test."""

import shutil
import signal
from contextlib import nullcontext
from datetime import timedelta

import pytest
from celery import Celery
from django.db import transaction
from django.utils import timezone

from django_delayqueue.models import ArchivedMessage, DelayedMessage, WorkerRecord
from django_delayqueue.models.celery import CeleryBinding, CeleryMail, CeleryRevocation
from django_delayqueue.models.metrics import ALL_TIME, QueueMetric
from tests.celery.app import add, app, die, note, retry_in_atomic, wait, wait_late
from tests.celery.conftest import archived, rows, start_worker, value
from tests.celery.results import backend_in
from tests.support.servers import PgBouncer
from tests.support.waiting import wait_until

SHORT_LEASES = """
from django_delayqueue import Queue

Queue("celery", lease=1.5)
"""


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


def occupy(project, gate):
    """Start a worker with two tasks running, of which one acks late, and a third prefetched."""
    tasks = wait.delay("early", str(gate)), wait_late.delay("late", str(gate)), note.delay("next")
    worker = start_worker(project, "--concurrency", 2)
    wait_until(
        lambda: len(project.records()) == 2 and DelayedMessage.objects.running().count() == 3
    )
    assert rows(tasks[0]).get().progress
    wait_until(lambda: marked() == 1)
    return worker, *tasks


def marked():
    return DelayedMessage.objects.filter(progress__isnull=False).count()


def runs(project):
    return sorted(each["ran"] for each in project.records() if "ran" in each)


def test_after_a_kill_only_the_task_that_was_acked_does_not_run_again(project, gate):
    worker, early, *_ = occupy(project.write(SHORT_LEASES), gate)

    worker.kill_all()
    gate.touch()
    start_worker(project, "--pool", "solo")

    assert "Without acks_late" in archived(early).errorSummary
    wait_until(lambda: not DelayedMessage.objects.exists())
    assert runs(project) == ["late", "next"]


def test_revocations_outlast_the_workers(project):
    chained = (note.si("first") | note.si("second")).delay()
    stamped, other, sent_later = note.si("stamped"), note.s("other"), note.s("later")
    stamped = note.si("before") | stamped
    stamped.stamp(batch=1), other.stamp(customer=8), sent_later.stamp(customer=7)
    stamped.tasks[1].stamp(customer=7)
    stamped, _ = stamped.delay(), other.delay()
    app.control.revoke("chosen")
    CeleryRevocation.objects.update(revokedAt=timezone.now() - timedelta(days=1))
    note.apply_async(["long after"], task_id="chosen")
    app.control.revoke(chained.id)
    app.control.revoke_by_stamped_headers({"customer": [7, 9]})
    revoked_at = timezone.now()
    wait_until(lambda: timezone.now() > revoked_at + timedelta(milliseconds=1))
    sent_later.delay()

    start_worker(project, "--pool", "solo")

    assert [archived(each).outcome for each in (chained, stamped)] == ["cancelled"] * 2
    assert chained.state == stamped.state == "REVOKED"
    ArchivedMessage.objects.filter(pKey__startswith=chained.id).requeue()
    wait_until(lambda: not DelayedMessage.objects.exists())
    assert runs(project) == ["before", "first", "later", "long after", "other", "second"]


@pytest.mark.once
def test_quick_tasks_that_were_marked_ahead_but_did_not_start_lose_their_marks(project, gate):
    with transaction.atomic():
        for number in range(300):
            (wait.s("slow", str(gate)) if number == 100 else note.s(str(number))).delay()
    worker = start_worker(project)
    project.wait_for_records(started="slow")
    # The next ones may still be marked just after it has started, but only once each.
    wait_until(lambda: all(marked() == 1 for _ in range(300)))

    gate.touch()
    wait_until(lambda: len(runs(project)) > 110, longest_pause=0.002)
    assert worker.stop() == 0

    assert len(set(runs(project))) == len(runs(project)) == 300 - DelayedMessage.objects.count()
    assert marked() == ArchivedMessage.objects.count() == 0


@pytest.mark.once
def test_a_frozen_worker_does_not_start_what_another_has_taken_over(project, gate):
    frozen, *_ = occupy(project.write(SHORT_LEASES), gate)

    frozen.signal(signal.SIGSTOP)
    gate.touch()
    other = start_worker(project, "--pool", "gevent")
    wait_until(lambda: not DelayedMessage.objects.exists())
    assert other.stop() == 0
    frozen.signal(signal.SIGCONT)

    assert value(add.delay(1, 2)) == 3
    assert runs(project) == ["early", "late", "late", "next"]


@pytest.mark.once
def test_a_warm_shutdown_gives_prefetched_tasks_back_and_renews_the_rest(project, gate):
    worker, early, _, prefetched = occupy(project.write(SHORT_LEASES), gate)

    worker.signal(signal.SIGTERM)
    wait_until(rows(prefetched).filter(lockUuid=None).exists)
    lease_ends = rows(early).get().scheduledAt
    wait_until(lambda: rows(early).get().scheduledAt > lease_ends)
    gate.touch()

    assert worker.wait() == 0
    assert runs(project) == ["early", "late"]
    assert list(DelayedMessage.objects.all()) == list(rows(prefetched))
    assert (ArchivedMessage.objects.count(), WorkerRecord.objects.on_record().count()) == (0, 0)


@pytest.mark.once
def test_prefetched_tasks_go_back_under_a_new_limit_or_a_pause(project, gate):
    manager = DelayedMessage.objects
    _, _, _, prefetched = occupy(project, gate)
    is_back = rows(prefetched).filter(lockUuid=None).exists

    manager.set_limits("celery", concurrency=1)
    wait_until(is_back)
    manager.pause("celery")
    gate.touch()
    wait_until(lambda: manager.count() == 1)
    assert (runs(project), is_back()) == (["early", "late"], True)

    gate.unlink()
    for name in ("one", "two"):
        wait.delay(name, str(gate))
    manager.resume("celery")
    project.wait_for_records(started="one")
    assert app.control.ping(timeout=60, limit=1)
    assert manager.running().count() == 1

    manager.set_limits("celery", concurrency=None)
    project.wait_for_records(started="two")
    later = note.delay("later")
    wait_until(rows(later).exclude(lockUuid=None).exists)
    manager.pause("celery")
    wait_until(rows(later).filter(lockUuid=None).exists)


@pytest.mark.once
def test_a_cold_shutdown_leaves_no_lease_behind(project, gate):
    worker, early, *_ = occupy(project, gate)

    worker.signal(signal.SIGQUIT)
    worker.wait()

    assert archived(early).outcome == "failed"
    assert DelayedMessage.objects.filter(lockUuid=None).count() == 2


@pytest.mark.once
def test_a_task_that_has_lapsed_twice_does_not_wait_for_the_others_to_end(project, gate):
    wait.delay("long", str(gate))
    start_worker(project, "--concurrency", 2)
    project.wait_for_records(started="long")

    with transaction.atomic():
        rows(result := add.delay(1, 2)).update(lapseCount=2)

    assert value(result) == 3


@pytest.mark.once
def test_a_lost_task_is_a_dead_letter_even_if_its_result_cannot_be_stored(project, tmp_path):
    (results := tmp_path / "results").mkdir()
    start_worker(project, env={"CELERY_RESULT_BACKEND": backend_in(results)})
    shutil.rmtree(results)

    assert "WorkerLostError" in archived(die.delay()).errorSummary


@pytest.mark.once
def test_a_queues_limits_and_groups_apply(project, gate):
    project.write("""
        from django_delayqueue import Groups, Queue

        Queue("celery", concurrency=2, groups=Groups(ordered=True))
    """)
    for name in ("a1", "a2", "b1", "c1"):
        wait.apply_async((name, str(gate)), headers={"delayqueue_group": name[0]})
    start_worker(project, "--pool", "threads", "--concurrency", 4)

    assert {each["started"] for each in project.wait_for_records(2)} == {"a1", "b1"}
    assert app.control.ping(timeout=60, limit=1)
    assert DelayedMessage.objects.running().count() == 2
    gate.touch()
    wait_until(lambda: runs(project) == ["a1", "a2", "b1", "c1"])


@pytest.mark.once
@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_what_a_dead_worker_leaves_behind_expires(project):
    dead = start_worker(project).wait_for_log("ready.")
    (own_queue,) = CeleryBinding.objects.filter(exchange="everyone").values_list("queue", flat=True)
    dead.kill_all()
    note.apply_async(["broadcast"], queue="everyone")
    app.control.enable_events()
    assert DelayedMessage.objects.in_queue(own_queue).count() == CeleryMail.objects.count() == 1

    for model in (CeleryBinding, CeleryMail):
        model.objects.exclude(expiresAt=None).update(expiresAt=0)
    start_worker(project)

    wait_until(lambda: not CeleryMail.objects.exists())
    assert not CeleryBinding.objects.filter(expiresAt=0).exists()
    assert not DelayedMessage.objects.exists()
    assert not project.records()


@pytest.mark.once
def test_results_can_come_back_through_the_broker(project, monkeypatch):
    monkeypatch.setenv("CELERY_RESULT_BACKEND", "rpc://")
    start_worker(project)
    client = Celery(broker="delayqueue://")

    asked = client.send_task(add.name, (1, 1))
    wait_until(asked.ready)
    awaited = client.send_task(add.name, (2, 1))

    assert (asked.result, value(awaited)) == (2, 3)
    client.backend.result_consumer.stop()


@pytest.mark.only_on("sqlite")
def test_without_wal_a_task_can_send_while_it_reads(make_project, tmp_path):
    project = make_project(f"sqlite:///{tmp_path / 'plain.sqlite3'}")
    project.write("", database={"OPTIONS": {}}).migrate()
    project.script("from tests.celery.app import send_while_reading; send_while_reading.delay()")
    [(count,)] = project.query("SELECT count(*) FROM auth_permission")

    assert '"PRAGMA journal_mode = WAL"' in start_worker(project).log
    project.wait_for_records(count, ran="read")


@pytest.mark.only_on("postgresql")
@pytest.mark.parametrize("setup", ["pool", pytest.param("PgBouncer", marks=pytest.mark.pgbouncer)])
def test_children_come_and_go_without_harm_to_the_workers_connections(project, setup):
    with PgBouncer(project.url) if setup == "PgBouncer" else nullcontext(project) as database:
        project.write("", database={"OPTIONS": {"pool": True}} if setup == "pool" else {})
        worker = start_worker(
            project, "--max-tasks-per-child", 1, env={"DATABASE_URL": database.url}
        )

        assert value(retry_in_atomic.delay()) == 6
        assert app.control.ping(timeout=60, limit=1)
        assert worker.stop() == 0
    assert "Could not" not in worker.log
    assert QueueMetric.objects.get(period=ALL_TIME, queue="celery").retried == 1
