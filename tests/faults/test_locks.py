"""Who waits for whom. SQLite has one writer, so none of this applies to it."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from django.db import Error, OperationalError, connection, transaction

from django_delayqueue import Offer, Outcome, Queue
from django_delayqueue.models import DelayedMessage
from tests.faults import connections
from tests.support.waiting import TIMEOUT, wait_until
from tests.testapp.models import Effect

pytestmark = [
    pytest.mark.only_on("postgresql", "mariadb", "mysql"),
    pytest.mark.django_db(transaction=True),
]


@pytest.fixture
def jobs():
    return Queue("jobs")


@pytest.fixture
def elsewhere():
    """Starts a function on another connection, and gives its future."""

    def call(function, *arguments):
        try:
            return function(*arguments)
        finally:
            connection.close()

    with ThreadPoolExecutor(8) as threads:
        yield lambda *call_of: threads.submit(call, *call_of)


def offers(keys, payload):
    return [Offer(payload, key=key) for key in keys]


def payloads():
    return dict(DelayedMessage.objects.values_list("pKey", "payload"))


@pytest.mark.parametrize("held", ["c", "d", "cd"], ids=["existing", "new", "batch"])
def test_an_open_offer_blocks_nothing_beside_it(jobs, elsewhere, held):
    jobs.offer_batch(offers("bce", 0))

    def work_beside_it():
        for key in ("a", "b", "bb", "cc", "dd", "e", "f"):
            jobs.offer(1, key=key)
        jobs.offer_batch(offers(["b", "bc", "cd", "de", "e"], 2))
        messages = [message for message in jobs.poll_many(100) if message.key != "c"]
        return jobs.extend(messages, 60), jobs.ack(messages)

    with transaction.atomic():
        jobs.offer_batch(offers(held, 3))
        assert elsewhere(work_beside_it).result(TIMEOUT / 2) == (10, 10)


WAITING_HANDLER = """
import time
from pathlib import Path
from django_delayqueue import Queue

@Queue("jobs", lease=6).handler
def handle(message):
    record(key=message.key, payload=message.payload)
    while not Path("finish").exists():
        time.sleep(0.01)
"""


def test_an_open_offer_holds_up_no_other_renewal_or_ack_of_a_worker(project, jobs, elsewhere):
    def leases():
        others = DelayedMessage.objects.exclude(pKey="c").values_list("pKey", "scheduledAt")
        return elsewhere(dict, others).result(TIMEOUT)

    jobs.offer_batch(offers("abcde", "old"))
    project.write(WAITING_HANDLER).worker("--threads", 5)
    project.wait_for_records(5)
    with transaction.atomic():
        assert jobs.offer("new", key="c").outcome is Outcome.UPDATED
        first = leases()
        wait_until(lambda: all(until > first[key] for key, until in leases().items()))
        project.add_file("finish", "")
        wait_until(lambda: not leases(), what="the other acks")
    assert project.wait_for_records(6)[5:] == [{"key": "c", "payload": "new"}]


def test_overlapping_batches_do_not_deadlock(jobs, elsewhere, settings):
    settings.DELAYQUEUE = {"DB_RETRIES": 0}
    keys = [f"{prefix}{n}" for prefix in "aZé" for n in range(900)]  # more than one statement's
    jobs.offer_batch(offers(keys, "first"))

    def offer_and_settle(seed):
        shuffler = random.Random(seed)
        for round_ in range(3):
            jobs.offer_batch(offers(shuffler.sample(keys, 2600), [seed, round_]))
            messages = jobs.poll_many(1000)
            shuffler.shuffle(messages)
            jobs.extend(messages, 60)
            jobs.reject(messages[:300])
            jobs.ack(messages[300:])

    for future in [elsewhere(offer_and_settle, seed) for seed in range(4)]:
        future.result(2 * TIMEOUT)
    jobs.offer_batch(offers(keys, "last"))
    assert payloads() == dict.fromkeys(keys, b'"last"')


@pytest.fixture
def deadlock(jobs, elsewhere, database):
    """Makes a function that offers the keys a and b the victim of a real deadlock."""

    def a_is_locked():
        with transaction.atomic():
            rows = DelayedMessage.objects.filter(pKind=jobs.kind, pKey="a")
            return not list(rows.select_for_update(skip_locked=True))

    def look_for_deadlocks_after(seconds):
        if database == "postgresql":  # where the victim is whoever finds it
            connection.cursor().execute(f"SET deadlock_timeout = '{seconds}s'")

    def victim(function):
        look_for_deadlocks_after(2)
        return function()

    def provoke(function):
        jobs.offer_batch(offers("ab", "first"))
        look_for_deadlocks_after(TIMEOUT)
        with transaction.atomic():
            # InnoDB picks the transaction that has written less.
            Effect.objects.bulk_create([Effect(key="rival") for _ in range(100)])
            jobs.offer("rival", key="b")
            future = elsewhere(victim, function)
            wait_until(lambda: elsewhere(a_is_locked).result(TIMEOUT))
            jobs.offer("rival", key="a")
        connection.close()
        return future.result(TIMEOUT)

    return provoke


def test_a_deadlock_is_retried_in_our_own_transaction(jobs, deadlock):
    results = deadlock(lambda: jobs.offer_batch(offers("ab", "victim")))
    assert [result.outcome for result in results] == [Outcome.UPDATED] * 2
    assert payloads() == {"a": b'"victim"', "b": b'"victim"'}


def test_a_deadlock_ends_the_callers_transaction_even_if_it_is_caught(jobs, deadlock):
    def view():
        with transaction.atomic():
            Effect.objects.create(key="victim")
            with pytest.raises(OperationalError, match=r"(?i)deadlock"):
                jobs.offer_batch(offers("ab", "victim"))
            return connection.needs_rollback

    assert deadlock(view) is True
    assert payloads() == {"a": b'"rival"', "b": b'"rival"'}
    assert not Effect.objects.filter(key="victim").exists()


def cut_our_connection(url):
    ours = connections.open_connections(url)
    assert ours
    connections.cut(url, ours)
    wait_until(lambda: not ours & connections.open_connections(url))


def test_a_lost_connection_is_retried_outside_a_transaction(project, jobs):
    steps = [
        lambda _: jobs.offer(1),
        lambda _: jobs.offer_batch([Offer(2), Offer(3)]),
        lambda _: jobs.poll_many(3),
        lambda messages: jobs.extend(messages, 60) == 3 and messages,
        lambda messages: jobs.ack(messages),
    ]
    result = payloads()
    for step in steps:
        cut_our_connection(project.url)
        result = step(result)
    assert (result, payloads()) == (3, {})


@pytest.mark.parametrize("atomic", [True, False], ids=["atomic", "autocommit off"])
def test_a_lost_connection_is_never_retried_in_the_callers_transaction(project, jobs, atomic):
    transaction.set_autocommit(atomic)
    try:
        with transaction.atomic() if atomic else nullcontext():
            Effect.objects.create(key="order")
            cut_our_connection(project.url)
            with pytest.raises(Error):
                jobs.offer("its reminder")
    finally:
        connection.close()
    assert (Effect.objects.count(), payloads()) == (0, {})
