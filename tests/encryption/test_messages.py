"""A marker goes through each feature of an encrypted queue, and must be in no table."""

import hashlib
import hmac
import io
from base64 import urlsafe_b64encode
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import chain

import pytest
from cryptography.fernet import Fernet
from django.core.management import call_command
from django.db import connection
from django.db.models import Q
from django.test.utils import CaptureQueriesContext

from django_delayqueue import (
    Bytes,
    Fail,
    Groups,
    InvalidArgument,
    InvalidPayload,
    Offer,
    Outcome,
    Queue,
    Text,
    Topic,
    checks,
)
from django_delayqueue.core import registry
from django_delayqueue.erasure import erase
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.testing import drain
from tests.encryption.conftest import NEW, OLD, SECRET, columns_with
from tests.task_backend import samples
from tests.task_backend.framework import backend
from tests.testapp.models import OwnMessage

pytestmark = pytest.mark.django_db

CREATED, UPDATED, IGNORED = Outcome.CREATED, Outcome.UPDATED, Outcome.IGNORED


def undeclare(name):
    """Be a process that has not declared the queue."""
    for queue in registry.kinds_named(name):
        del registry.kinds[queue.kind]
    del registry.declared[name]


def redeclare(queue, **options):
    queue._spec = replace(queue._spec, **options)


def run_one_of_each(**options):
    queue = Queue(
        "jobs", keep=None, retry=lambda failures, error: [0, None][failures > 1], **options
    )

    @queue.handler
    def handle(message):
        if message.key == "bad":
            raise KeyError(message.payload)
        return {SECRET: {1}} if message.key == "unstorable" else message.payload

    queue.offer_batch(Offer(SECRET, key=key) for key in ("good", "bad", "unstorable"))
    queue.offer(SECRET * 2000, key="large")
    queue.offer(SECRET, key="waiting", delay=60)
    queue.offer(SECRET, key="cancelled", delay=60)
    queue.cancel("cancelled")
    drain(raise_errors=False)
    return queue


def test_the_search_finds_what_a_plain_queue_stores():
    run_one_of_each()

    archived = ("payload", "result", "lastError", "errorSummary", "trail")
    expected = {"delayed_queue.payload", *[f"delayed_queue_archive.{name}" for name in archived]}
    assert columns_with() == expected


@pytest.mark.parametrize(
    "options", [{}, {"model": OwnMessage}, {"delivery": "at-most-once"}], ids=lambda o: str(*o)
)
def test_nothing_is_stored_in_clear_and_all_of_it_can_be_read(options):
    queue = run_one_of_each(encrypted=True, **options)

    assert columns_with() == set()
    assert queue.result("good").value == SECRET
    assert queue.result("large").value == SECRET * 2000
    assert SECRET in queue.result("bad").error
    assert queue.read("waiting").decoded_payload == SECRET
    letter = ArchivedMessage.objects.failed().get()
    assert letter.errorSummary == "KeyError"
    assert letter.decoded_payload == SECRET
    assert SECRET in letter.lastError
    assert SECRET in letter.trail[-1]["traceback"]

    for row in ArchivedMessage.objects.all():
        row.save()
    call_command("dumpdata", "django_delayqueue", stdout=(dump := io.StringIO()))
    assert ArchivedMessage.objects.failed().requeue() == 1
    assert SECRET not in dump.getvalue()
    assert columns_with() == set()
    assert queue.poll().payload == SECRET


def test_a_dump_loads_again(tmp_path):
    queue = run_one_of_each(encrypted=True)
    call_command("dumpdata", "django_delayqueue", output=tmp_path / "dump.json", verbosity=0)
    ArchivedMessage.objects.all().delete()

    call_command("loaddata", tmp_path / "dump.json", verbosity=0)

    assert columns_with() == set()
    assert queue.result("good").value == SECRET
    assert SECRET in ArchivedMessage.objects.failed().get().trail[-1]["traceback"]


@pytest.mark.parametrize("options", [{}, {"groups": Groups(ordered=True)}], ids=["", "groups"])
def test_an_identical_offer_is_ignored_whatever_the_key_was(use_keys, now, options):
    use_keys(OLD)
    queue, same = Queue("jobs", **options), {"key": "k", "at": now, "group": "g"}
    assert queue.offer(SECRET, **same).outcome is CREATED

    redeclare(queue, encrypted=True)
    assert queue.offer(SECRET, **same).outcome is IGNORED
    assert columns_with() == set()
    use_keys(NEW, OLD)
    assert queue.offer(SECRET, **same).outcome is IGNORED
    assert queue.offer(SECRET, **same, priority=1).outcome is UPDATED
    offers = [Offer(payload, **same) for payload in (1, 1, 2, 2)] + [Offer(1, key="new")]
    outcomes = [result.outcome for result in queue.offer_batch(offers)]
    assert outcomes == [UPDATED, IGNORED, UPDATED, IGNORED, CREATED]
    assert queue.offer(3, **same, can_update=False).outcome is IGNORED
    assert queue.read("k").decoded_payload == 2


@pytest.mark.django_db(transaction=True)
def test_identical_offers_that_race_replace_nothing(now):
    queue = Queue("jobs", encrypted=True)

    def offer_all(_):
        with closing(connection):
            return [queue.offer(SECRET, key=str(n), at=now).outcome for n in range(15)]

    with ThreadPoolExecutor(3) as pool:
        outcomes = Counter(chain.from_iterable(pool.map(offer_all, range(3))))

    assert outcomes == {CREATED: 15, IGNORED: 30}


def test_equal_payloads_do_not_look_equal_and_a_repeat_voids_no_lease(now):
    queue, due = Queue("jobs", encrypted=True), now.replace(year=2020)
    queue.offer_batch(Offer(SECRET, key=key, at=due) for key in "ab")
    taken = queue.poll()

    assert queue.offer(SECRET, key=taken.key, at=due).outcome is IGNORED
    assert len({row.payload for row in queue.messages}) == 2
    assert taken.ack()


def test_every_way_of_naming_the_queue_encrypts():
    queue, plain = Queue("jobs", encrypted=True, keep=60), Queue("plain")
    topic = Topic("news")
    topic.subscribe(queue)
    plain.offer("question", reply_to="jobs")

    DelayedMessage.objects.offer("jobs", SECRET)
    Queue("jobs", keep=5).offer(SECRET)
    Queue("jobs", serializer=Text()).offer(SECRET)
    topic.publish(SECRET)
    plain.poll().reply(SECRET)

    assert DelayedMessage.objects.in_queue("jobs").count() == 5
    assert columns_with() == set()


def test_a_process_that_has_not_declared_the_queue_keeps_its_messages_encrypted():
    Queue("jobs", encrypted=True).offer_batch([Offer(SECRET), Offer(SECRET * 2000)])
    undeclare("jobs")

    small, large = DelayedMessage.objects.poll_many("jobs", 2)
    assert small.payload == SECRET
    assert small.fail(SECRET)
    assert DelayedMessage.objects.fail(large.receipt, Fail(SECRET))
    assert ArchivedMessage.objects.failed().requeue() == 1
    assert columns_with() == set()


def test_what_was_offered_in_clear_is_read_and_is_encrypted_as_it_finishes():
    DelayedMessage.objects.offer_batch("jobs", [Offer(SECRET, key=key) for key in "abc"])
    DelayedMessage.objects.poll("jobs").fail(SECRET)
    queue = Queue("jobs", encrypted=True, keep=None)

    message = queue.poll()
    assert message.payload == SECRET
    assert message.ack(result=SECRET)
    assert queue.messages.cancel() == 2
    assert ArchivedMessage.objects.count() == 3
    assert columns_with() == set()


@pytest.mark.parametrize(
    "options",
    [{"delivery": "at-most-once"}, {"groups": Groups(debounce=0.001)}],
    ids=["", "merged"],
)
def test_so_is_what_is_archived_from_a_copy_or_along_with_another(options):
    DelayedMessage.objects.offer_batch("jobs", [Offer(SECRET, group="g") for _ in range(2)])
    queue = Queue("jobs", encrypted=True, keep=None, **options)
    queue.handler(lambda message: 20_310_301)

    drain(until=1)

    assert [row.result for row in ArchivedMessage.objects.all()] == [20_310_301] * 2
    call_command("dumpdata", "django_delayqueue", stdout=(dump := io.StringIO()))
    assert "20310301" not in dump.getvalue()
    assert columns_with() == columns_with("20310301") == set()


def test_turning_it_off_leaves_messages_readable():
    queue = Queue("jobs", encrypted=True, keep=None)
    queue.offer(SECRET, key="before")
    redeclare(queue, encrypted=False)
    queue.offer("open", key="after")

    assert [message.payload for message in queue.poll_many(2)] == [SECRET, "open"]
    assert queue.read("after").payload == b'"open"'


@pytest.mark.parametrize("serializer", [None, Text()], ids=["the same format", "another"])
@pytest.mark.parametrize("direction", ["in", "out"])
def test_a_message_that_moves_is_encrypted_if_either_queue_is(direction, serializer):
    source = Queue("source", encrypted=direction == "out", retry=lambda failures, error: 0)
    more = {"serializer": serializer} if serializer else {}
    target = Queue("target", encrypted=direction == "in", keep=None, **more)
    source.offer(SECRET, key="k")
    source.poll().fail(SECRET)

    assert source.poll().move(target)
    message = target.poll()
    assert message.ack(result=message.payload)
    assert columns_with() == set()
    assert target.result("k").value == SECRET


def test_tasks(settings):
    settings.TASKS = {"default": backend(encrypted=True)}
    echoed = samples.echo.enqueue(SECRET)
    failed = samples.add.enqueue(SECRET, 1)
    keyed = samples.add.using(key="k")
    replaced, latest = keyed.enqueue(SECRET, "1"), keyed.enqueue(SECRET, "2")
    assert keyed.enqueue(SECRET, "2").id == latest.id

    drain(raise_errors=False)

    assert columns_with() == columns_with("concatenate") == set()
    for result in (echoed, failed, replaced, latest):
        result.refresh()
    assert (echoed.return_value, latest.return_value) == (SECRET, f"{SECRET}2")
    assert "concatenate" in failed.errors[0].traceback
    assert replaced.args == [SECRET, "1"]


def test_payload_search_is_refused_and_the_rest_can_be_searched():
    queue, plain = Queue("jobs", encrypted=True), Queue("plain")
    for each in (queue, plain):
        each.offer({"n": 1}, key="k", group="g", headers={"user": 7})

    for search in (
        lambda: queue.messages.filter(payload__json__n=1).count(),
        lambda: list(ArchivedMessage.objects.filter(payload__json={"n": 1}).in_queue("jobs")),
        lambda: queue.poll(where=Q(priority=1) | Q(payload__json__n=1)),
        lambda: ArchivedMessage.objects.failed().filter(payload__json__n=1).requeue(),
        lambda: DelayedMessage.objects.filter(Q(pKind=plain.kind) | Q(payload__json__n=1)).count(),
        lambda: DelayedMessage.objects.exclude(pKind=plain.kind).get(payload__json__n=1),
        lambda: erase(Q(payload__json__n=1)),
    ):
        with pytest.raises(InvalidArgument, match="'jobs' is encrypted, so its payloads cannot"):
            search()
    assert queue.messages.filter(pKey="k", group="g", headers__user=7).count() == 1
    assert plain.messages.filter(payload__json__n=1).count() == 1
    assert plain.poll(where=Q(payload__json__n=1)).key == "k"
    assert not OwnMessage.objects.filter(payload__json__n=1).exists()


def test_a_payload_cannot_pass_for_an_encrypted_one():
    Queue("jobs", serializer=Bytes(), encrypted=True).offer(b"x")
    stolen = DelayedMessage.objects.get().payload

    with pytest.raises(InvalidPayload, match="marks an encrypted one"):
        Queue("plain", serializer=Bytes()).offer(stolen)


def test_it_costs_no_statement_but_for_a_key_that_is_taken():
    counts = []
    for queue in (Queue("plain", keep=None), Queue("jobs", keep=None, encrypted=True)):
        for _ in range(2):  # the first looks at the server
            with CaptureQueriesContext(connection) as statements:
                queue.offer(1)
                queue.offer(1, key="k")
                queue.ack(queue.poll_many(2))
        counts.append(len(statements))

    assert counts[0] == counts[1]


@pytest.mark.once
def test_the_checks_name_a_missing_package_and_show_no_secret(settings, monkeypatch):
    def errors():
        found = checks.check_settings() + checks.check_encryption()
        return {each.id: f"{each.msg} {each.hint}" for each in found if each.is_serious()}

    monkeypatch.setattr(checks, "find_spec", lambda name: None)
    assert errors() == {}
    Queue("jobs", encrypted=True)
    assert "django-delayqueue[cryptography]" in errors()["delayqueue.E012"]
    for wrong in ([SECRET], SECRET * 3, []):
        settings.DELAYQUEUE = {"ENCRYPTION_KEYS": wrong}
        assert "32 characters" in errors()["delayqueue.E001"]
        assert SECRET not in errors()["delayqueue.E001"]


def test_the_admin_shows_adds_and_edits_without_storing_anything_in_clear(admin_client):
    queue = run_one_of_each(encrypted=True)
    row, letter = queue.read("waiting"), ArchivedMessage.objects.failed().get()
    live = "/admin/django_delayqueue/delayedmessage/"

    for page in (f"{live}{row.pk}/change/", f"{live}{row.pk}/payload/", f"{live}{row.pk}/edit/"):
        response = admin_client.get(page)
        assert SECRET in response.text
    assert (
        SECRET
        in admin_client.get(f"/admin/django_delayqueue/archivedmessage/{letter.pk}/change/").text
    )
    form = {"payload": f'["{SECRET}"]', "version": response.context["form"]["version"].value()}
    assert admin_client.post(page, form).status_code == 302
    form = {"queue": "jobs", "key": "added", "payload": f'"{SECRET}"', "priority": 0}
    assert admin_client.post(f"{live}add/", form).status_code == 302

    assert queue.read("waiting").decoded_payload == [SECRET]
    assert queue.read("added").decoded_payload == SECRET
    assert columns_with() == set()


@pytest.mark.once
def test_the_format_is_as_the_manual_gives_it(use_keys):
    def derive(use):
        key = hashlib.sha256(f"django_delayqueue.encryption.{use}{OLD}".encode()).digest()
        return hmac.digest(key, b"", "sha256")

    use_keys(OLD)
    Queue("jobs", serializer=Text(), encrypted=True).offer(SECRET)

    _, mark, name, token = DelayedMessage.objects.get().payload.decode().split("$")
    assert (mark, name) == ("delayqueue", derive("name").hex()[:8])
    assert Fernet(urlsafe_b64encode(derive("key"))).decrypt(token).decode() == SECRET
