"""What else may happen while a write is committed and published."""

from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count

import pytest
from django.db import connection, transaction

from django_delayqueue import Queue
from django_delayqueue.campaigns import actions, publishing, staging
from django_delayqueue.campaigns.memory import Memory
from django_delayqueue.db.store import Store
from django_delayqueue.spark.project import closing_connections
from tests.spark.support import after, handle_all, prune_after, queued, rows
from tests.support.waiting import wait_until
from tests.testapp.models import Delivery, Effect

pytestmark = pytest.mark.spark
with_row_locks = pytest.mark.only_on("postgresql", "mariadb", "mysql")


@pytest.fixture
def jobs():
    return Queue("jobs")


@pytest.fixture
def just_before(monkeypatch):
    """Has another connection do something just before the next call of a function."""

    def just_before(owner, name, action):
        function, calls = getattr(owner, name), count()

        def intervening(*arguments):
            if not next(calls):
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(closing_connections()(action)).result()
            return function(*arguments)

        monkeypatch.setattr(owner, name, intervening)

    return just_before


@with_row_locks
def test_a_key_that_another_campaign_has_just_published_stays_there(write, jobs, just_before):
    write(rows("a"), campaign="summer")
    just_before(actions, "write_rows", lambda: write(rows("b"), campaign="spring"))
    write(rows("ab", "2"), campaign="summer")
    assert dict(jobs.messages.values_list("pKey", "campaign")) == {"a": "summer", "b": "spring"}


@with_row_locks
def test_a_key_that_is_pruned_as_it_comes_again_is_remembered(write, jobs, just_before):
    write(rows("a"), remember=True)
    assert handle_all(jobs) == "a"
    with after(days=32):
        just_before(Memory, "note_offers", lambda: sum(staging.prune("default")))
        for expected in ("a", ""):
            write(rows("a"), remember=True)
            assert handle_all(jobs) == expected


@with_row_locks
def test_a_write_that_is_committed_during_a_hold_is_held(write, jobs):
    write(rows("a"), campaign="spring")
    with ThreadPoolExecutor() as pool, transaction.atomic():
        jobs.messages.in_campaign("spring").hold()
        wait([pool.submit(write, rows("b"), campaign="spring")], timeout=0.5)  # it has to wait
    assert (handle_all(jobs), queued(jobs)) == ("", "ab")


@with_row_locks
def test_a_message_that_is_requeued_as_a_cancel_list_comes_is_cancelled(write, jobs):
    write(rows("a"))
    jobs.messages.cancel()
    with ThreadPoolExecutor() as pool, transaction.atomic():
        assert jobs.history.requeue() == 1
        cancelling = pool.submit(write, {"key": ["a"]}, action="cancel", remember=True)
        wait([cancelling], timeout=0.5)  # it has to wait
    assert (cancelling.result(), queued(jobs)) == ({"cancelled": 1}, "")


@with_row_locks
def test_a_write_says_that_it_waits_for_a_locked_key(write, jobs, monkeypatch, caplog):
    monkeypatch.setattr(publishing, "WARN_EVERY", 0)
    write(rows("a"))
    with ThreadPoolExecutor() as pool, transaction.atomic():
        jobs.messages.select_for_update().get()
        writing = pool.submit(write, rows("a", "2"))
        wait_until(lambda: "A write to 'jobs' is waiting" in caplog.text)
    assert writing.result() == {"replaced": 1}


@with_row_locks
def test_a_locked_key_does_not_keep_a_worker_that_takes_over(interrupted, write, jobs):
    write(rows("c"))
    interrupted(rows("abc", "2"))
    take_a_step = closing_connections()(lambda: next(publishing.finish_stalled("default")))
    with after(minutes=1), ThreadPoolExecutor() as pool, transaction.atomic():
        jobs.messages.select_for_update().get(pKey="c")
        assert pool.submit(take_a_step).result(20) == 0
    prune_after(minutes=2)
    assert jobs.read("c").decoded_payload == 2


def test_a_campaign_can_be_held_before_its_first_write(write, jobs):
    jobs.messages.in_campaign("spring").hold()
    assert write(rows("a"), campaign="spring") == {"new": 1, "held": 1}


def test_emptying_a_cancel_list_loses_no_key_that_is_added_afterwards(write, jobs, just_before):
    just_before(Memory, "add", lambda: Memory.cancel_lists(Store.of(jobs))[0].forget())
    write({"key": ["a"]}, action="cancel", remember=True)
    assert write(rows("a")) == {"left_out": 1}


def test_a_refusal_does_not_pass_to_the_next_row(write, monkeypatch):
    jobs, effect = Queue("jobs", model=Delivery), Effect.objects.create()
    publish_part = publishing._publish_part

    def after_another_publisher(store, id, most, refusal):
        if refusal is not None:
            publish_part(store, id, most, refusal)
        return publish_part(store, id, most, refusal)

    monkeypatch.setattr(publishing, "_publish_part", after_another_publisher)
    write(rows("abc", effect_id=[effect.pk + 1, effect.pk, effect.pk]))
    assert (queued(jobs), jobs.history.get().pKey) == ("bc", "a")


def test_a_refused_row_that_is_retried_is_not_imported_again(write):
    jobs = Queue("jobs", model=Delivery)
    assert write(rows("a", effect_id=[7]), campaign="spring") == {"refused": 1}
    Effect.objects.create(pk=7)
    assert jobs.history.requeue() == 1
    assert handle_all(jobs) == "a"
    assert write(rows("a", effect_id=[7]), campaign="spring") == {"finished": 1}


@pytest.mark.parametrize("stalled", ["mistake", "correction"])
def test_a_correction_wins_though_the_first_drivers_clock_is_ahead(
    interrupted, write, jobs, stalled
):
    first, second = (interrupted, write) if stalled == "mistake" else (write, interrupted)
    with after(minutes=5):
        first(rows("abcde", '"teh"'), campaign="spring")
    second(rows("abcde", '"the"'), campaign="spring")
    prune_after(minutes=10)
    assert set(jobs.messages.values_list("payload", flat=True)) == {b'"the"'}
    assert [message.key for message in jobs.poll_many(2)] == ["a", "b"]  # due by our own clock


def test_a_late_cancel_spares_nothing_older_though_its_drivers_clock_is_behind(
    interrupted, write, jobs
):
    write(rows("abcd"))
    with after(minutes=-5):
        interrupted({"key": list("abcd")}, action="cancel")
    prune_after(minutes=1)
    assert queued(jobs) == ""


@pytest.mark.only_on("sqlite")
def test_steering_in_a_transaction_waits_for_the_write_lock(write, jobs):
    write(rows("a"), campaign="spring")
    statements = []

    def note(execute, sql, *rest):
        statements.append(sql.split()[0])
        return execute(sql, *rest)

    with transaction.atomic(), connection.execute_wrapper(note):
        jobs.messages.cancel()
    assert statements[0] != "SELECT"  # once it has read, SQLite fails it rather than let it wait
