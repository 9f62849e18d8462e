"""A worker's connections: when the server restarts, and under each way to set them up."""

import json
from contextlib import ExitStack, nullcontext

import pytest
from django.db import OperationalError, connection

from django_delayqueue import Offer, Queue
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.faults import connections
from tests.support.servers import PgBouncer
from tests.support.waiting import wait_until
from tests.testapp.models import Effect

TICKING = """
from django_delayqueue import Queue
from tests.testapp.models import Effect

jobs = Queue("jobs")
jobs.every("tick", 1, payload="tick")

@jobs.handler
def handle(message):
    Effect.objects.count()
    record(payload=message.payload, attempt=message.attempt)
"""
POLLER = """
from django_delayqueue import Queue

while True:
    message = Queue("polled").poll(wait=None)
    record(payload=message.payload, acked=message.ack())
"""
OFFER = """
import sys
from django_delayqueue.models import DelayedMessage

for queue in ("jobs", "polled"):
    DelayedMessage.objects.offer(queue, sys.argv[1])
"""


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_work_resumes_when_the_database_is_back(server, make_project):
    project = make_project(server.url).write(TICKING).migrate()
    worker, poller = project.worker(), project.start_script(POLLER)
    project.script(OFFER, "before")
    project.wait_for_records(2, payload="before")
    server.stop()
    worker.wait_for_log("Could not claim messages")
    server.start()
    # More than could have been installed before the server stopped. By then a second has
    # passed, after which each thread checks its connection.
    project.wait_for_records(len(project.records(payload="tick")) + 4, payload="tick")
    project.script(OFFER, "after")
    poller.wait_for(lambda: project.records(payload="after", acked=True))
    project.wait_for_records(1, payload="after", attempt=1)
    assert worker.stop() == 0


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])
def test_an_offer_whose_answer_is_lost_is_stored_once(project, delivery):
    queue, cuts = Queue("jobs", delivery=delivery), [connections.own_connection()]

    def lose_the_answer(execute, *statement):
        result = execute(*statement)
        if cuts:
            connections.cut(project.url, [id := cuts.pop()])
            wait_until(lambda: id not in connections.open_connections(project.url))
            execute(*statement)
        return result

    # Only at-least-once may offer again, since a worker may have finished the first by now.
    outcome = nullcontext() if delivery == "at-least-once" else pytest.raises(OperationalError)
    with connection.execute_wrapper(lose_the_answer), outcome:
        queue.offer("once")

    assert not cuts
    assert [envelope.payload for envelope in queue.poll_many(9)] == ["once"]


USING_THE_ORM = """
from django.db import connection
from django.db.backends.signals import connection_created
from django_delayqueue import Queue
from tests.testapp.models import Effect

connection_created.connect(lambda **details: record(connected=True), weak=False)

@Queue("jobs").handler
def handle(message):
    if message.key == "last":
        record(logged=len(connection.queries_log))
    Effect.objects.create(key=message.key)

@Queue("async").handler
async def handle_on_the_loop(message):
    await Effect.objects.acreate(key=message.key)
"""


def test_a_thousand_handlers_share_a_few_connections(project, advised):
    project.write(USING_THE_ORM, database={**advised, "CONN_MAX_AGE": 0}, DEBUG=True)
    for queue in ("jobs", "async"):
        DelayedMessage.objects.offer_batch(queue, map(Offer, range(1000)))
    worker = project.worker("--threads", 4)
    worker.wait_for(lambda: not DelayedMessage.objects.exists())
    assert Effect.objects.count() == 2000
    assert 0 < len(project.records(connected=True)) <= 16
    # DEBUG's log of queries is emptied once a second.
    DelayedMessage.objects.offer("jobs", 0, key="last", delay=1.1)
    project.wait_for_records(1, logged=0)


EVERY_STATEMENT = """
import time
from django.db.models import Q
from django_delayqueue import Backoff, Queue
from tests.testapp.models import Effect

def handle(message):
    if message.payload["n"] == 0:
        raise ValueError("100% wrong")
    Effect.objects.create(key=message.key)
    time.sleep(1.5 if message.payload["n"] == 1 else 0)  # long enough to be renewed
    return message.payload

async def handle_on_the_loop(message):
    if message.payload["n"] == 0:
        raise ValueError("100% wrong")
    await Effect.objects.acreate(key=message.key)

common = {"retry": Backoff(max_attempts=2, first=0.01), "lease": 4}
Queue("plain", **common).handler(where=Q(payload__json__n__gte=0))(handle)
Queue("async", **common).handler(handle_on_the_loop)
Queue("atomic", delivery="exactly-once", keep=None, **common).handler(handle)
Queue("once", delivery="at-most-once", **common).handler(handle)
Queue("limited", concurrency=3, rate="1000/s", **common).handler(handle)
"""
NAMES = ["async", "atomic", "limited", "once", "plain"]
OFFER_TO_ALL = """
import sys
from django.db import transaction
from django_delayqueue import Offer, Queue

for name in sys.argv[2:]:
    queue, key = Queue.named(name), f"{sys.argv[1]} {name}"
    queue.offer({"n": 0}, key=f"{key} 0", headers={"a": 1}, expires=600)
    with transaction.atomic():
        queue.offer_batch(Offer({"n": n}, key=f"{key} {n}", priority=n % 2) for n in range(1, 20))
"""
postgresql = pytest.mark.only_on("postgresql")
SETUPS = {
    "CONN_MAX_AGE=None": ({"CONN_MAX_AGE": None}, pytest.mark.only_on("postgresql", "mariadb")),
    "psycopg pool": ({"OPTIONS": {"pool": {"min_size": 2, "max_size": 4}}}, postgresql),
    "server_side_binding": ({"OPTIONS": {"server_side_binding": True}}, postgresql),
    "PgBouncer": ({"DISABLE_SERVER_SIDE_CURSORS": True}, [postgresql, pytest.mark.pgbouncer]),
}


def handle_a_round(project, worker, number):
    project.script(OFFER_TO_ALL, number, *NAMES)
    worker.wait_for(lambda: not DelayedMessage.objects.exists())
    # At-most-once messages leave the table before they run.
    worker.wait_for(lambda: ArchivedMessage.objects.failed().count() >= 5 * number)


@pytest.mark.parametrize("setup", [pytest.param(name, marks=SETUPS[name][1]) for name in SETUPS])
def test_everything_works_before_and_after_a_cut_with(project, setup):
    direct = project.url
    project.write(EVERY_STATEMENT, database=SETUPS[setup][0])
    with ExitStack() as stack:
        if setup == "PgBouncer":
            project.url = stack.enter_context(PgBouncer(direct, default_pool_size=3)).url
        worker = project.worker("--threads", 6).wait_until_started()
        handle_a_round(project, worker, 1)
        assert "Could not" not in worker.log
        theirs = connections.open_connections(direct) - {connections.own_connection()}
        connections.cut(direct, theirs)
        handle_a_round(project, worker, 2)
        report = json.loads(project.manage("delayqueue", "status", "--json", "--cap=1").stdout)
        assert worker.stop() == 0
    assert [(queue["name"], queue["workers"]) for queue in report["queues"]] == [
        (name, 1) for name in NAMES
    ]
    dead = ArchivedMessage.objects.failed().values_list("errorSummary", flat=True)
    assert list(dead) == ["ValueError: 100% wrong"] * 10
    effects = list(Effect.objects.values_list("key", flat=True))
    assert len(effects) == len(set(effects)) == 190
