"""Holds and cancel lists, beside the other things that go on in a queue."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import StringIO

import pyarrow as pa
import pytest
from django.core.management import call_command
from django.db import transaction

from django_delayqueue import Backoff, InvalidArgument, Queue
from django_delayqueue.campaigns import publishing, staging
from tests.spark.support import act_on_campaign, handle_all, prune_after, queued, rows
from tests.support.waiting import wait_until

pytestmark = pytest.mark.spark


@pytest.fixture
def jobs():
    return Queue("jobs", retry=Backoff(max_attempts=1))


def run(*arguments):
    call_command("delayqueue", *arguments, stdout=(output := StringIO()))
    return output.getvalue()


def test_a_hold_lasts_although_nothing_was_waiting(write, jobs):
    write(rows("a"), campaign="spring")
    assert handle_all(jobs) == "a"
    run("campaign", "spring", "hold")
    assert write(rows("bc"), campaign="spring") == {"new": 2, "held": 2}
    jobs.messages.filter(pKey="b").unhold()  # as a trial
    assert write(rows("d"), campaign="spring") == {"new": 1, "held": 1}
    assert write(rows("x"), campaign="summer") == {"new": 1}
    run("campaign", "spring", "unhold")
    assert write(rows("e"), campaign="spring") == {"new": 1}
    assert sorted(handle_all(jobs)) == list("bcdex")


def test_the_admin_holds_and_unholds_later_writes_too(write, jobs, admin_client):
    press = partial(act_on_campaign, admin_client, jobs)
    write(rows("ab"), campaign="spring")
    press("hold")
    press("unhold", "&q=a")
    assert write(rows("c"), campaign="spring") == {"new": 1, "held": 1}
    press("unhold")
    assert write(rows("d"), campaign="spring") == {"new": 1}


def test_a_queryset_of_a_whole_campaign_starts_and_ends_its_hold(write, jobs):
    write(rows("a"), campaign="spring")
    jobs.messages.in_campaign("spring").hold()
    run("campaign", "spring", "forget")
    assert write(rows("b"), campaign="spring") == {"new": 1, "held": 1}
    jobs.messages.in_campaign("spring").held().unhold()
    assert write(rows("c"), campaign="spring") == {"new": 1}

    run("campaign", "spring", "hold")
    jobs.messages.unhold()
    assert write(rows("d"), campaign="spring") == {"new": 1}


def test_holding_the_last_person_does_not_hold_the_campaign(write, jobs):
    write(rows("ab"), campaign="spring")
    jobs.messages.filter(pKey="b").hold()
    assert handle_all(jobs) == "a"
    assert write(rows("abc"), campaign="spring") == {
        "finished": 1,
        "replaced": 1,
        "new": 1,
        "held": 1,
    }
    assert handle_all(jobs) == "c"


@pytest.mark.parametrize("memory", [{"campaign": "spring"}, {"remember": True}])
def test_an_allowed_key_is_sent_by_the_next_import_only_if_it_never_was(write, jobs, memory):
    write(rows("abcd"), **memory)
    assert jobs.poll().ack()
    assert jobs.poll().key == "b"
    write({"key": list("abcd")}, action="cancel", remember=True)
    assert write(rows("abcd"), **memory) == {"left_out": 4}
    run("cancelled", "jobs", "--allow-all")
    assert jobs.history.filter(pKey="c").requeue() == 1
    assert handle_all(jobs) == "c"
    assert write(rows("abcd"), **memory) == {"finished": 3, "new": 1}
    assert handle_all(jobs) == "d"


def test_a_listed_key_is_not_requeued(write, jobs):
    write(rows("abc"), campaign="spring")
    while message := jobs.poll():
        message.fail("The server is down.")
    write({"key": ["a"]}, action="cancel", remember=True)
    write({"key": ["b"]}, action="cancel", remember=True, campaign="spring")
    write({"key": ["c"]}, action="cancel", remember=True, campaign="summer")

    assert "Left 2 whose key has been offered again since, or is on a" in run("retry", "jobs")
    assert jobs.history.requeue(force=True) == 0
    assert queued(jobs) == "c"
    run("cancelled", "jobs", "--allow", "a")
    assert jobs.history.requeue() == 1


def test_a_listed_key_is_cancelled_even_while_it_runs(write, jobs):
    write(rows("a"), campaign="spring")
    assert jobs.poll()
    assert write({"key": ["a"]}, action="cancel") == {}
    assert write({"key": ["a"]}, action="cancel", remember=True) == {"cancelled": 1}
    assert queued(jobs) == ""


def test_a_cancel_for_the_whole_queue_covers_a_campaigns_unpublished_rows(
    make_writer, write, jobs, monkeypatch
):
    writer = make_writer(rows("ab"), campaign="spring")
    with monkeypatch.context() as patch:  # its driver dies after the commit
        patch.setattr(publishing, "publish", lambda *_: publishing.WriteCounts())
        writer.commit([writer.write([pa.record_batch(rows("ab"))])])
    assert write({"key": ["a"]}, action="cancel") == {"cancelled": 1}
    prune_after(minutes=1)
    assert queued(jobs) == "b"


def test_a_write_id_that_is_used_again_never_drops_rows_in_silence(write, jobs, caplog):
    write(rows("a"), write_id="7")
    with pytest.raises(InvalidArgument, match="'7' has been used for another action"):
        write({"key": ["a"]}, action="cancel", write_id="7")
    write(rows("b"), write_id="7")
    assert "Not repeating the write '7'" in caplog.text
    assert queued(jobs) == "a"


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_a_write_that_waits_for_one_key_lets_go_of_the_others(write, jobs, monkeypatch):
    write(rows("az"))
    monkeypatch.setattr(staging, "CHUNK_ROWS", 2)
    with ThreadPoolExecutor(1) as pool:
        with transaction.atomic():
            jobs.offer(0, key="z")
            writing = pool.submit(write, rows("az", "2"))
            wait_until(lambda: bytes(jobs.messages.get(pKey="a").payload) == b"2")
            assert not writing.done()
        assert writing.result() == {"replaced": 2}
