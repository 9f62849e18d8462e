"""Celery's part of the fault run: its tasks, and their producer. A task's argument is a number."""

import time
from pathlib import Path

from celery import Celery
from django.db import Error, close_old_connections, transaction

import django_delayqueue.celery  # noqa: F401
from tests.benchmarks.handled import note
from tests.faults.plan import ALLOWANCE_FILE, BATCH, SECOND_VERSION, is_picked

app = Celery("faults", broker="delayqueue://")


@app.task(name="early")
def early(number):
    note(number)
    time.sleep(0.3 if is_picked(number, 50) else 0)


@app.task(name="late", bind=True, acks_late=True, reject_on_worker_lost=True)
def late(self, number):
    if is_picked(number, 7) and not self.request.retries:
        raise self.retry(countdown=0.2)
    early(number)


def is_early(number):
    return number % 2 == 0


def produce():
    """Send as many as the run allows. Each batch has a twin, which is rolled back."""
    from tests.support.records import record
    from tests.testapp.models import Effect

    def send(first):
        for number in range(first, first + BATCH):
            (early if is_early(number) else late).delay(number)

    first = 0
    while True:
        if first >= int(Path(ALLOWANCE_FILE).read_text()):
            record(offered=first)
            time.sleep(0.2)
            continue
        try:
            with transaction.atomic():
                send(SECOND_VERSION + first)
                transaction.set_rollback(True)
            with transaction.atomic():
                if Effect.objects.get_or_create(key=f"batch {first}")[1]:
                    send(first)
            first += BATCH
        except Error:
            close_old_connections()
            time.sleep(0.1)
