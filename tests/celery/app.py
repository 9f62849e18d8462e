"""The Celery app of these tests, for the workers that they start and for the tests themselves."""

import ast
import os
import signal
import time
from pathlib import Path

from celery import Celery
from celery.exceptions import Ignore, Reject
from django.db import transaction
from kombu import Exchange, Queue, serialization
from kombu.common import Broadcast

import django_delayqueue.celery  # noqa: F401
from tests.support.records import record

serialization.register(
    "literal",
    lambda value: repr(value).encode("utf-16"),
    lambda data: ast.literal_eval(data.decode("utf-16")),
    "application/x-literal",
    "binary",
)

app = Celery("tests", broker="delayqueue://")
app.conf.update(
    accept_content=["json", "literal"],
    broker_transport_options={"priorities": "redis"},
    result_chord_retry_interval=0.1,
    task_queues=[
        Queue("celery"),
        Queue("images", Exchange("media", "topic"), "image.#"),
        Broadcast("everyone"),
    ],
    worker_lost_wait=0.1,
)


@app.task
def add(a, b):
    return a + b


@app.task
def total(numbers):
    return sum(numbers)


@app.task(bind=True)
def note(self, name):
    record(ran=name, at=time.time(), pid=os.getpid(), eta=self.request.eta)


def wait_for_file(name, path):
    record(started=name, pid=os.getpid())
    while not Path(path).exists():
        time.sleep(0.02)
    record(ran=name)


wait = app.task(name="wait")(wait_for_file)
wait_late = app.task(name="wait_late", acks_late=True)(wait_for_file)


@app.task(bind=True)
def wait_and_retry(self, name, path):
    wait_for_file(name, path)
    raise self.retry(countdown=3600)


@app.task
def fail_until(path):
    if not Path(path).exists():
        raise LookupError("The file is missing.")
    return "found"


@app.task(bind=True)
def retry_in_atomic(self):
    with transaction.atomic():
        note.delay("rolled back")
        if not self.request.retries:
            raise self.retry(countdown=0.05)
        raise self.replace(add.s(1, 2) | add.s(3))


@app.task
def send_while_reading():
    from django.contrib.auth.models import Permission

    for _ in Permission.objects.iterator(chunk_size=1):
        note.delay("read")


@app.task(bind=True, acks_late=True)
def reject(self, requeue):
    if self.request.delivery_info["redelivered"]:
        raise Ignore
    raise Reject("Not now.", requeue=requeue)


def die_once(self):
    if not self.request.delivery_info["redelivered"]:
        os.kill(os.getpid(), signal.SIGKILL)
    return add.delay(1, 1).id  # the child that replaces it has to reach the database too


die = app.task(name="die", bind=True)(die_once)
die_late = app.task(name="die_late", bind=True, acks_late=True, reject_on_worker_lost=True)(
    die_once
)
