"""Changing keys, and losing one."""

import threading

import pytest
import time_machine
from django.core.management import CommandError
from django.db import connection
from django.utils import timezone

from django_delayqueue import CannotDecrypt, Groups, Offer, Queue
from django_delayqueue.core import encryption
from django_delayqueue.lifecycle import bulk
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.status import encryption as health
from django_delayqueue.status import inventory
from django_delayqueue.testing import drain
from tests.encryption.conftest import NEW, OLD, SECRET, columns_with
from tests.encryption.test_messages import redeclare, run_one_of_each
from tests.task_backend import samples
from tests.task_backend.framework import backend
from tests.testapp.models import OwnMessage

pytestmark = pytest.mark.django_db

OLD_HEAD = encryption.Key.of(OLD).head.decode()


def problems(name="jobs"):
    return " ".join(health.problems(inventory.homes(name)))


def test_the_keys_default_to_the_secret_key_and_its_fallbacks(settings):
    queue = Queue("jobs", encrypted=True)
    settings.SECRET_KEY = "first"
    queue.offer(SECRET, key="k")

    settings.SECRET_KEY = "second"
    with pytest.raises(CannotDecrypt, match="SECRET_KEY_FALLBACKS"):
        queue.read("k").decoded_payload  # noqa: B018
    settings.SECRET_KEY_FALLBACKS = ["first"]
    assert queue.poll().payload == SECRET


@pytest.mark.parametrize("model", [None, OwnMessage])
def test_the_command_encrypts_what_was_in_clear_and_then_moves_it_to_a_new_key(
    use_keys, command, monkeypatch, model
):
    monkeypatch.setattr(bulk, "CHUNK", 2)
    use_keys(OLD)
    queue, plain = run_one_of_each(model=model), Queue("plain")
    queue.offer("again", key="good")  # so that the archive has a key twice
    drain()
    queue.offer(SECRET, key="running")
    running = queue.poll()
    plain.offer("open", key="k")
    redeclare(queue, encrypted=True)
    assert "holds the messages 'running', 'waiting' in clear" in problems()

    assert "Encrypted 8 rows" in command("encrypt")
    assert columns_with() == set()
    assert problems() == ""
    use_keys(NEW, OLD)
    assert "Encrypted 8 rows" in command("encrypt")
    assert "Encrypted 0 rows" in command("encrypt")

    use_keys(NEW)
    assert columns_with(OLD_HEAD) == set()
    assert running.ack()
    assert plain.read("k").payload == b'"open"'
    history = ArchivedMessage.objects.filter(pKey="good").order_by("pk")
    assert [(row.decoded_payload, row.result) for row in history] == [(SECRET,) * 2, ("again",) * 2]
    letter = ArchivedMessage.objects.failed().get()
    assert all(SECRET in entry["traceback"] for entry in letter.trail)
    assert letter.errorSummary == "KeyError"


def test_the_command_keeps_what_it_cannot_read(use_keys, command):
    queue = Queue("jobs", encrypted=True)
    use_keys(OLD)
    queue.offer(SECRET, key="k")
    use_keys(NEW)

    with pytest.raises(CommandError, match="Left 1 row that no key opens"):
        command("encrypt")
    use_keys(OLD)
    assert queue.poll().payload == SECRET


@pytest.mark.django_db(transaction=True)
def test_the_command_loses_nothing_beside_a_consumer(use_keys, command, monkeypatch):
    monkeypatch.setattr(bulk, "CHUNK", 10)
    use_keys(OLD)
    queue = Queue("jobs", encrypted=True, keep=None, retry=lambda failures, error: 0)
    queue.offer_batch(Offer(f"{SECRET}{n}", key=str(n)) for n in range(60))
    use_keys(NEW, OLD)

    def consume():
        while queue.messages.exists():
            for message in queue.poll_many(7):
                if message.attempt == 1:
                    message.fail(message.payload)
                else:
                    message.ack(result=message.payload)
        connection.close()

    (consumer := threading.Thread(target=consume)).start()
    command("encrypt")
    consumer.join()

    assert columns_with(OLD_HEAD) == columns_with() == set()
    found = {(row.pKey, row.result, row.attemptCount) for row in ArchivedMessage.objects.all()}
    assert found == {(str(n), f"{SECRET}{n}", 2) for n in range(60)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"delivery": "at-most-once"},
        {"delivery": "exactly-once"},
        {"groups": Groups(concurrency=1)},
    ],
    ids=str,
)
def test_a_message_that_no_key_opens_waits_whole_for_its_key(use_keys, options, caplog):
    queue, seen = Queue("jobs", encrypted=True, **options), []
    queue.handler(lambda message: seen.append((message.payload, message.attempt)))
    use_keys(OLD)
    queue.offer(SECRET, key="lost", group="g")
    stored = queue.read("lost").payload
    use_keys(NEW)
    queue.offer("next", group="g")
    assert "no key opens the message 'lost'" in problems()

    with time_machine.travel(timezone.now()) as clock:
        for _ in range(7):
            drain()
            clock.shift(61)
        row = queue.read("lost")
        assert (row.payload, row.attemptCount, row.failureCount, row.lapseCount) == (
            stored,
            0,
            0,
            0,
        )
        assert seen == [("next", 1)]
        assert "Message 'lost' of 'jobs' cannot be read, and waits." in caplog.text

        use_keys(NEW, OLD)
        drain()
    assert seen == [("next", 1), (SECRET, 1)]


def test_poll_passes_over_one_that_was_tampered_with_and_health_names_it_in_a_plain_queue():
    queue = Queue("jobs", encrypted=True)
    queue.offer_batch([Offer(SECRET, key="broken"), Offer("next", key="next")])
    DelayedMessage.objects.filter(pKey="broken").update(payload=queue.read("broken").payload[:-8])
    redeclare(queue, encrypted=False)

    assert queue.poll().payload == "next"
    assert queue.poll() is None
    assert "no key opens the message 'broken'" in problems()


def test_health_reports_it(use_keys, command):
    use_keys(OLD)
    Queue("jobs", encrypted=True).offer(SECRET, key="lost", delay=3600)
    command("health", "jobs")
    use_keys(NEW)

    with pytest.raises(CommandError, match="no key opens the message 'lost'"):
        command("health", "jobs")


def test_a_result_that_no_key_opens_is_an_error_and_survives_a_save(use_keys, settings):
    settings.TASKS = {"default": backend(encrypted=True)}
    use_keys(OLD)
    task = samples.echo.enqueue(SECRET)
    queue = run_one_of_each(encrypted=True)
    use_keys(NEW)

    for read in (task.refresh, lambda: queue.result("good")):
        with pytest.raises(CannotDecrypt):
            read()
    for row in ArchivedMessage.objects.all():
        row.save()
    use_keys(OLD)
    assert queue.result("good").value == SECRET
    assert SECRET in ArchivedMessage.objects.failed().get().lastError
