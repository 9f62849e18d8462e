"""Stored schedules under real workers, in real time."""

import signal
from collections import defaultdict
from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from django_delayqueue.models import DelayedMessage, StoredSchedule
from tests.support.waiting import wait_until
from tests.task_backend.framework import PACKAGE, backend

schedules = StoredSchedule.objects

QUEUES = """
    from django_delayqueue import Queue

    def handle(message):
        record(name=message.payload, at=int(message.scheduled_at.timestamp()))

    Queue("jobs").handler(handle)
    Queue("mail").handler(handle)
    Queue("desk")
"""


def test_three_workers_offer_each_tick_once_while_the_schedules_are_edited(project):
    workers = [project.write(QUEUES).worker() for _ in range(3)]
    for worker in workers:
        worker.wait_until_started()
    # With missed="all", a stall of a loaded machine leaves out no tick.
    stale = [
        schedules.create(queue="jobs", name=name, payload=name, every=1, missed="all")
        for name in "abcdef"
    ]

    def edit_until_each_has_run_four_times():
        for schedule in stale:
            schedule.priority = 1 - schedule.priority
            schedule.save()
        return all(len(project.records(name=each.name)) >= 4 for each in stale)

    wait_until(edit_until_each_has_run_four_times)
    schedules.update(enabled=False)
    wait_until(lambda: not DelayedMessage.objects.exists())
    for worker in workers:
        worker.signal(signal.SIGTERM)
    assert [worker.wait() for worker in workers] == [0] * 3
    ran = defaultdict(list)
    for each in project.records():
        ran[each["name"]].append(each["at"])
    for schedule in schedules.all():
        first, last = min(ran[schedule.name]), int(schedule.last_run_at.timestamp())
        assert sorted(ran[schedule.name]) == list(range(first, last + 1))
    assert not [worker.log for worker in workers if "Traceback" in worker.log]


@pytest.mark.once
def test_a_burst_offers_all_that_is_due_in_its_queues_unless_told_not_to(project):
    project.write(QUEUES)
    with time_machine.travel(timezone.now() - timedelta(days=400)):
        schedules.bulk_create(
            StoredSchedule(queue=queue, name=f"s{number}", payload=queue, cron="@yearly")
            for queue, count in {"jobs": 1100, "mail": 1, "desk": 1, "gone": 1}.items()
            for number in range(count)
        )
    project.manage("run_delayqueue_worker", "--burst", "--no-cron")
    assert not schedules.filter(last_run_at__isnull=False).exists()
    log = project.manage("run_delayqueue_worker", "--burst", "--queues", "jobs").stderr
    assert len(project.records(name="jobs")) == len(project.records()) == 1100
    assert DelayedMessage.objects.get().pKind == "desk|json"  # which no worker has a handler for
    assert "Stored schedules of 'gone' are due" in log
    assert "'mail'" not in log


@pytest.mark.once
def test_a_schedule_with_no_worker_says_so(project):
    project.write(QUEUES.replace('Queue("desk")', 'Queue("desk").cron("declared", "@yearly")'))
    for queue in ("jobs", "mail"):
        schedules.create(queue=queue, name="stored", cron="@yearly")

    def without_a_worker():
        lines = project.manage("delayqueue", "schedules").stderr.splitlines()
        return [line.split("'")[1] for line in lines if line.startswith("No worker")]

    assert without_a_worker() == ["desk", "jobs", "mail"]
    project.worker("--queues", "jobs,desk").wait_until_started()
    assert without_a_worker() == ["mail"]


MODELS = """
    from django.db import models
    from django_delayqueue.models import StoredSchedule

    class Customer(models.Model):
        pass

    class Digest(StoredSchedule):
        customer = models.ForeignKey(Customer, models.CASCADE)
"""
TASKS = f"""
    from {PACKAGE} import task
    from tests.support.records import record

    @task
    def digest(customer):
        record(customer=customer)
"""
SIGNING_UP = """
    import datetime, time_machine
    from app.models import Customer, Digest
    from app.tasks import digest

    with time_machine.travel(datetime.datetime.now() - datetime.timedelta(days=400)):
        for id in (1, 2, 3):
            customer = Customer.objects.create(id=id)
            arguments = {"args": [id]}
            Digest.objects.create(
                customer=customer, name=f"d{id}", task=digest, payload=arguments, cron="@yearly"
            )
    Customer.objects.get(id=1).delete()
    Digest.objects.filter(customer=2).update(enabled=False)
"""


@pytest.mark.once
def test_a_worker_runs_a_task_for_each_customer_who_is_left(make_project, tmp_path):
    project = make_project(f"sqlite:///{tmp_path}/shop.sqlite3")
    project.write("", TASKS={"default": backend()})
    project.add_file("app/models.py", MODELS)
    project.add_file("app/tasks.py", TASKS)
    project.manage("makemigrations", "app")
    project.migrate().script(SIGNING_UP)
    project.manage("run_delayqueue_worker", "--burst")
    assert project.records() == [{"customer": 3}]
