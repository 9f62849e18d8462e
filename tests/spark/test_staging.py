"""Staging and publishing. The writer is called as Spark would call it, since Spark is slow."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from itertools import count
from types import SimpleNamespace

import pyarrow as pa
import pytest
from django.core.management import call_command
from django.db import connection, transaction
from pyspark import TaskContext

from django_delayqueue import Bytes, DelayQueueError, Groups, InvalidArgument, Queue
from django_delayqueue.campaigns import actions, publishing, staging
from django_delayqueue.core import clock
from django_delayqueue.models import DelayedMessage
from django_delayqueue.models.pipeline import BulkWrite, StagedChunk
from django_delayqueue.spark import write_counts
from django_delayqueue.spark.writer import StreamWriter
from tests.admin.pages import MESSAGES, choose, submit, text
from tests.groups.helpers import run_all
from tests.spark.support import act_on_campaign, handle_all, prune_after, queued, rows
from tests.support.waiting import wait_until
from tests.testapp.models import Delivery, Effect, OwnMessage

pytestmark = pytest.mark.spark


def task(writer, *parts):
    return writer.write(map(pa.record_batch, parts))


@pytest.fixture
def jobs():
    return Queue("jobs")


def test_only_the_attempts_that_spark_commits_are_published(make_writer, jobs):
    writer = make_writer(rows("a"))
    task(writer, rows("ab", "0"))  # an attempt that lost, or was killed
    done = [task(writer, rows("ab"), rows("c")), task(writer, rows("de")), task(writer)]
    assert queued(jobs) == ""

    writer.commit(done)

    assert set(jobs.messages.values_list("payload", flat=True)) == {b"1"}
    assert handle_all(jobs) == "abcde"
    assert not StagedChunk.objects.exists()
    task(writer, rows("ab"))  # a speculative one that ends late
    prune_after(hours=23)
    assert StagedChunk.objects.exists()
    prune_after(hours=25)
    assert (queued(jobs), StagedChunk.objects.count()) == ("", 0)
    prune_after(days=31)
    assert not BulkWrite.objects.exists()


def test_a_bad_last_row_sends_nothing_and_leaves_nothing(make_writer, jobs):
    writer = make_writer(rows("a"))
    done = task(writer, rows("ab"))
    with pytest.raises(InvalidArgument, match="key 'z'"):
        task(writer, rows("cd"), rows("z", "{"))
    writer.abort([done, None])
    assert (queued(jobs), StagedChunk.objects.count()) == ("", 0)


def test_a_write_that_has_lost_staged_rows_publishes_none(make_writer, jobs):
    writer = make_writer(rows("a"))
    early = task(writer, rows("ab"))
    prune_after(hours=25)
    with pytest.raises(DelayQueueError, match="staged rows are gone, so none was published"):
        writer.commit([early, task(writer, rows("cd"))])
    assert queued(jobs) == ""


def test_a_repeated_row_counts_once_and_a_repeated_key_fails_the_write(make_writer, jobs):
    writer = make_writer(rows("a"))
    with pytest.raises(InvalidArgument, match="key 'é' is in several rows that differ"):
        writer.commit([task(writer, rows("aé")), task(writer, rows("bé", "2"))])
    assert queued(jobs) == ""

    writer = make_writer(rows("a"))
    writer.commit([task(writer, rows("aAa"), rows("a")), task(writer, rows("Ab"))])
    assert (queued(jobs), sum(write_counts(jobs))) == ("Aab", 3)


def test_a_half_published_write_is_finished_later_and_in_order(interrupted):
    jobs = Queue("jobs", groups=Groups(ordered=True))
    interrupted({"key": list("edcba"), "payload": list("01234"), "group": ["g"] * 5})
    assert jobs.poll().ack()
    prune_after(seconds=1)
    assert queued(jobs) == "d"  # its driver may still be at work

    BulkWrite.objects.update(lookAt=0)
    prune_after(seconds=0)
    assert run_all(jobs) == [1, 2, 3, 4]
    assert write_counts(jobs).new == 5


def test_a_rerun_of_a_half_published_campaign_repeats_nothing(interrupted, write, jobs):
    interrupted(rows("abcde", '"teh"'), campaign="spring")
    assert handle_all(jobs) == "ab"
    assert write(rows("abcde", '"the"'), campaign="spring") == {"finished": 2, "replaced": 3}
    prune_after(minutes=1)
    assert dict(jobs.messages.values_list("pKey", "payload")) == dict.fromkeys("cde", b'"the"')


@pytest.mark.parametrize("action", ["hold", "cancel"])
@pytest.mark.parametrize("way", ["command", "campaign", "queue", "admin"])
def test_steering_a_campaign_covers_its_unpublished_rows(
    interrupted, jobs, admin_client, action, way
):
    interrupted(rows("abcde"), campaign="spring")
    assert jobs.poll().ack()
    if way == "command":
        call_command("delayqueue", "campaign", "spring", action)
    elif way == "admin":
        act_on_campaign(admin_client, jobs, action)
    else:
        with transaction.atomic():
            getattr(
                jobs.messages if way == "queue" else jobs.messages.in_campaign("spring"), action
            )()
    prune_after(minutes=1)
    assert jobs.messages.count() == jobs.messages.held().count() == (4 if action == "hold" else 0)
    assert jobs.history.count() == (0 if action == "hold" else 4)


def test_the_admins_cancel_covers_what_is_published_while_it_asks(interrupted, jobs, admin_client):
    interrupted(rows("abcde"), campaign="spring")
    listed = admin_client.get(MESSAGES, {"campaign": "spring"})
    question = choose(listed, "cancel", everything=True)
    assert "2+ messages, with all that an import is still adding" in text(question)
    prune_after(minutes=1)
    assert queued(jobs) == "abcde"
    submit(question)
    assert (queued(jobs), jobs.history.count()) == ("", 5)


def test_cancelling_other_messages_leaves_unpublished_rows_alone(interrupted, jobs):
    interrupted(rows("abcde"), campaign="spring")
    jobs.messages.in_campaign("spring").filter(pKey="a").cancel()
    jobs.messages.in_campaign("summer").cancel()
    jobs.messages.exclude(campaign="spring").cancel()
    Queue("other").messages.in_campaign("spring").cancel()
    OwnMessage.objects.in_campaign("spring").cancel()
    for kinds in [{"pKind__lt": "a"}, {"pKind__gt": "jobs|z"}, {"pKind": "jobs|bytes"}]:
        DelayedMessage.objects.filter(**kinds).cancel()
    prune_after(minutes=1)
    assert queued(jobs) == "bcde"


def test_a_write_that_is_finished_late_replaces_nothing_newer(interrupted, write, jobs):
    interrupted(rows("abcde", '"old"'), campaign="spring", accept="other-campaign")
    write(rows("c", '"new"'), campaign="summer")
    jobs.offer("new", key="d")
    prune_after(minutes=1)
    assert [jobs.read(key).decoded_payload for key in "cde"] == ["new", "new", "old"]
    assert BulkWrite.objects.get(campaign="spring").counts["superseded"] == 2
    assert handle_all(jobs) == "abcde"
    assert write(rows("c"), campaign="spring") == {"new": 1}


def test_a_campaign_does_not_replace_what_another_published_after_its_check(
    make_writer, write, jobs, caplog
):
    writer = make_writer(rows("a"), campaign="summer")
    done = task(writer, rows("ab", "2"))
    write(rows("a"), campaign="spring")
    writer.commit([done])
    assert dict(jobs.messages.values_list("pKey", "campaign")) == {"a": "spring", "b": "summer"}
    assert "1 whose keys have been offered by others meanwhile" in caplog.text


def test_a_cancel_that_is_finished_late_spares_what_is_newer(interrupted, write, jobs):
    write(rows("abcd"))
    interrupted({"key": list("abcd")}, action="cancel")
    jobs.offer(2, key="d")
    prune_after(minutes=1)
    assert queued(jobs) == "d"


def test_a_cancel_list_covers_unpublished_rows(interrupted, write, jobs):
    interrupted(rows("abcde"))
    assert write({"key": list("ad")}, action="cancel", remember=True) == {"cancelled": 1}
    prune_after(minutes=1)
    assert queued(jobs) == "bce"


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
@pytest.mark.parametrize("action", ["list", "hold", "cancel"])
def test_rows_that_are_being_published_escape_no_list_or_hold(write, jobs, monkeypatch, action):
    write_rows, calls = actions.write_rows, count()

    def intervene():
        jobs.offer(1, key="x")  # other offers go on meanwhile
        if action == "list":
            write({"key": ["a", "b"]}, action="cancel", remember=True)
        else:
            getattr(jobs.messages.in_campaign("spring"), action)()
        connection.close()

    def intervene_before_the_commit(*arguments):
        if not next(calls):
            pool.submit(intervene).result(60)
        return write_rows(*arguments)

    monkeypatch.setattr(actions, "write_rows", intervene_before_the_commit)
    with ThreadPoolExecutor() as pool:
        write(rows("ab"), campaign="spring")
    assert handle_all(jobs) == "x"


def test_a_key_that_enters_an_empty_queue_during_a_write_is_noticed(write, jobs, monkeypatch):
    publish = publishing.publish
    monkeypatch.setattr(publishing, "publish", lambda *a: (offer_later(), publish(*a))[1])

    def offer_later():
        wait_until(lambda: clock.now() > BulkWrite.objects.get().createdAt)
        jobs.offer(2, key="b")

    assert write(rows("abc"), campaign="spring") == {"new": 2, "superseded": 1}
    assert jobs.read("b").decoded_payload == 2


def test_writes_that_race_offer_each_key_of_a_campaign_once(make_writer, jobs, monkeypatch):
    monkeypatch.setattr(staging, "CHUNK_ROWS", 20)
    names, handled = [str(n) for n in range(200)], []
    writers = [make_writer(rows("a"), campaign="spring") for _ in range(3)]
    staged = [[task(each, rows(names[::2])), task(each, rows(names[1::2]))] for each in writers]
    with ThreadPoolExecutor() as pool:
        commits = [pool.submit(w.commit, done) for w, done in zip(writers, staged, strict=True)]
        while not all(each.done() for each in commits) or jobs.messages.exists():
            jobs.ack(messages := jobs.poll_many(30))
            handled += [message.key for message in messages]
        assert [each.exception() for each in commits] == [None] * 3
    assert sorted(handled) == sorted(names)
    assert not jobs.history.exists()


def test_a_batch_is_known_by_its_checkpoint_and_its_number(make_writer, jobs, monkeypatch):
    def run(query, batch, names):
        known = {"sql.streaming.queryId": query, "streaming.sql.batchId": str(batch)}
        monkeypatch.setattr(TaskContext, "get", lambda: SimpleNamespace(getLocalProperty=known.get))
        done = task(make_writer(rows(names), kind=StreamWriter), rows(names))
        make_writer(rows(names), kind=StreamWriter).commit([done], batch)
        return handle_all(jobs)

    assert [run("old", 9, "ab"), run("old", 9, "ab"), run("old", 10, "a")] == ["ab", "", "a"]
    assert [run("new", 9, "ab"), run("old", 9, "ab")] == ["ab", ""]
    assert (BulkWrite.objects.count(), StagedChunk.objects.count()) == (2, 0)


def test_a_write_with_an_id_happens_once(write, jobs):
    for expected in ("ab", ""):
        write(rows("ab"), write_id="daily/2031-03-14")
        assert handle_all(jobs) == expected
    assert write_counts(jobs, "daily/2031-03-14").new == 2
    assert write_counts(jobs, "other") is None


def test_names_ignore_case_and_values_arrive_whole(write, jobs):
    price = pa.array([19.99], pa.float32())
    nested = pa.array([[19.99]], pa.list_(pa.float32()))
    payload = pa.StructArray.from_arrays([price, nested], ["price", "all"])
    write({"Key": ["a"], "PAYLOAD": payload, "Headers": [json.dumps({"h": "é"})]})
    message = jobs.poll()
    assert (message.payload, message.headers) == ({"price": 19.99, "all": [19.99]}, {"h": "é"})

    raw = Queue("raw", serializer=Bytes())
    write(rows("a", data := bytes(range(256)) * 5000), "raw")
    assert raw.poll().payload == data


def test_own_columns_are_kept_and_a_row_that_the_table_refuses_is_a_dead_letter(write, caplog):
    jobs, effect = Queue("jobs", model=Delivery), Effect.objects.create()
    own = {
        "effect_id": [effect.pk, effect.pk + 1, effect.pk],
        "amount": [Decimal("1.50")] * 3,
        "scan": [b"\0\xff"] * 3,
        "notes": [{"a": [1]}] * 3,
    }
    with caplog.at_level(logging.WARNING):
        assert write(rows("abc", **own), campaign="spring") == {"new": 2, "refused": 1}
    assert "1 refused by the table" in caplog.text
    found = [(m.amount, bytes(m.scan), m.notes, m.label) for m in jobs.messages]
    assert found == [(Decimal("1.50"), b"\0\xff", {"a": [1]}, "plain")] * 2

    assert jobs.history.failed().get().errorSummary.startswith("IntegrityError")
    Effect.objects.create(pk=effect.pk + 1)
    assert jobs.history.requeue() == 1
    assert queued(jobs) == "abc"


def test_the_middleware_of_the_process_that_publishes_adds_no_context(write, jobs, settings):
    settings.DELAYQUEUE = {"MIDDLEWARE": ["django_delayqueue.integrations.locale.LocaleMiddleware"]}
    write(rows("a"))
    jobs.offer(1, key="b")
    assert [bool(jobs.read(key).context) for key in "ab"] == [False, True]
