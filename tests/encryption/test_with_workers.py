import subprocess
import sys
from functools import partial

import pytest
from kombu import Consumer

from django_delayqueue import Queue
from django_delayqueue.core import clock
from django_delayqueue.core.encryption import is_encrypted
from django_delayqueue.models import ArchivedMessage
from django_delayqueue.models.celery import CeleryBinding, CeleryMail
from tests.celery.app import add, app
from tests.celery.conftest import _results, archived, rows, start_worker, value  # noqa: F401
from tests.encryption.conftest import OLD, SECRET, columns_with
from tests.support.tools import ROOT
from tests.support.waiting import wait_until
from tests.test_structure import ONLY_OFFERS

pytestmark = pytest.mark.once

WAYS = ["threads", "async", "isolated", "exactly-once", "batch"]


def test_each_way_that_a_worker_runs_a_handler(project, settings):
    project.write("""
        from django_delayqueue import Fail, Queue

        def echo(message):
            if message.key == "bad":
                raise Fail(message.payload[:20])
            return message.payload

        async def aecho(message):
            return echo(message)

        options = {"encrypted": True, "keep": None}
        Queue("threads", **options).handler(echo)
        Queue("async", **options).handler(aecho)
        Queue("isolated", isolated=True, **options).handler(echo)
        Queue("exactly-once", delivery="exactly-once", **options).handler(echo)
        Queue("batch", **options).handler(batch=5)(lambda messages: list(map(echo, messages)))
    """)
    queues, own_key = [Queue(n, encrypted=True, keep=None) for n in WAYS], settings.SECRET_KEY
    for queue in queues:
        settings.SECRET_KEY = OLD
        queue.offer(SECRET, key="lost")
        settings.SECRET_KEY = own_key
        queue.offer(SECRET, key="bad")
        queue.offer(SECRET * 2000, key="large")

    worker = project.worker("--isolated", 1)
    wait_until(lambda: ArchivedMessage.objects.count() == 2 * len(WAYS))
    for queue in queues:
        wait_until(queue.messages.filter(lockOwner="a missing encryption key").exists)
        assert queue.read("lost").attemptCount == 0
        assert queue.result("large").value == SECRET * 2000
        assert SECRET in queue.result("bad").error
    assert worker.stop() == 0
    assert columns_with() == set()


@pytest.mark.only_on("postgresql")  # SQLite keeps Celery's mail in a file of its own
def test_celery(project, settings):
    project.write('from django_delayqueue import Queue\nQueue("celery", encrypted=True, keep=None)')
    Queue("celery", encrypted=True)
    app.set_current()

    # A connection of its own, since the app's has looked up its queues in earlier tests.
    with app.connection() as connection:
        send = partial(add.apply_async, connection=connection)
        own_key, settings.SECRET_KEY = settings.SECRET_KEY, OLD
        lost = send([SECRET, ""])
        settings.SECRET_KEY = own_key
        # Beside a real listener, one that never fetches its mail.
        CeleryBinding("id", "idle", "celeryev", ".*", "idle", clock.after(600_000)).save()
        events, listened_to = [], [app.events.Receiver(connection).queue]
        with Consumer(connection, listened_to, no_ack=True, on_message=events.append):
            start_worker(project, "--task-events")
            good, bad = send([SECRET, "!"]), send([SECRET, 1])
            assert value(good) == f"{SECRET}!"
            assert "concatenate" in archived(bad).lastError
            wait_until(lambda: CeleryMail.objects.count() > 3)

            assert columns_with() == columns_with("concatenate") == set()
            assert all(is_encrypted(mail.message) for mail in CeleryMail.objects.all())
            while not any(SECRET in str(event.body) for event in events):
                connection.drain_events(timeout=10)
    assert rows(lost).get().lockOwner == "a missing encryption key"


def test_a_plain_queue_does_not_load_the_package():
    loaded = subprocess.check_output([sys.executable, "-c", ONLY_OFFERS], cwd=ROOT, text=True)

    assert "django_delayqueue.core.encryption" in loaded.split()
    assert "cryptography" not in loaded.split()
