"""A call for one message takes few statements, and reads few rows."""

from contextvars import copy_context

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_delayqueue import Fail, Offer, Queue
from django_delayqueue.db.store import Store
from django_delayqueue.lifecycle.claim import claim_due, look
from django_delayqueue.lifecycle.exits import SUCCEEDED
from django_delayqueue.lifecycle.finish import finish
from django_delayqueue.models import KeyLease
from django_delayqueue.serializers import Bytes
from django_delayqueue.testing import drain
from django_delayqueue.worker.executor import Executor
from django_delayqueue.worker.run import Run
from tests.support.interleaving import with_row_locks
from tests.support.reading import analyse, multiply, reading, start_afresh

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (lambda queue: queue.poll().ack(), {"postgresql": 3, "mysql": 7, "sqlite": 9}),
        (lambda queue: queue.cancel("k"), {"postgresql": 3, "mysql": 5, "sqlite": 6}),
        (lambda queue: queue.drop("k"), {"postgresql": 3, "mysql": 3, "sqlite": 4}),
    ],
    ids=["poll and ack", "cancel", "drop"],
)
def test_statements(call, most):
    queue = Queue("jobs", keep=60)
    queue.offer(0, key="k")

    with CaptureQueriesContext(connection) as queries:
        assert call(queue)

    statements = [query["sql"] for query in queries if query["sql"] not in ("BEGIN", "COMMIT")]
    assert len(statements) <= most[connection.vendor]


def test_large_payloads_are_read_a_few_megabytes_at_a_time(django_assert_num_queries):
    queue = Queue("jobs", serializer=Bytes())
    payloads = [bytes([number]) * 2**20 for number in range(6)]
    queue.offer_batch(Offer(payload, key=str(payload[0])) for payload in payloads)
    store = Store.of(queue)
    leases = claim_due(*look(store), 6, lease_ms=60_000).leases
    queue.drop("5")

    with django_assert_num_queries(2):  # their sizes, and the first four
        assert all(lease.open() for lease in leases[:4])
    assert not leases[4].has_payload
    assert [lease.open() for lease in leases[4:]] == [True, False]
    assert [lease.payload for lease in leases[:5]] == payloads[:5]


def test_each_step_after_the_first_is_one_statement(django_assert_num_queries):
    queue = Queue("jobs")

    @queue.handler
    def handle(message):
        message.step("first", int)
        with django_assert_num_queries(3):
            for number in range(3):
                message.step("next", int, number)

    queue.offer(0)
    assert drain() == 1


def test_an_at_most_once_start_takes_few_statements():
    queue, before_handler = Queue("jobs", delivery="at-most-once"), []
    queue.handler(lambda message: before_handler.extend(query["sql"] for query in queries))
    queue.offer(0)
    store = Store.of(queue)
    claimed = claim_due(*look(store), 1, lease_ms=60_000, by_worker=True)

    with CaptureQueriesContext(connection) as queries:
        copy_context().run(Executor(store).run, Run(claimed.leases))

    statements = [sql for sql in before_handler if sql not in ("BEGIN", "COMMIT")]
    assert len(statements) == {"postgresql": 1, "mysql": 3, "sqlite": 4}[connection.vendor]
    assert not queue.messages.exists()
    assert KeyLease.objects.get().token == claimed.leases[0].token


@with_row_locks
def test_a_workers_one_ack_is_one_statement_that_waits_for_no_lock(sessions):
    queue, other = Queue("jobs"), sessions[0]
    queue.offer_batch([Offer(0, key="a"), Offer(0, key="b")])
    locked, free = (message._lease for message in queue.poll_many(2))
    other.begin()
    # With its whole key, or InnoDB may scan an index, and lock the other row's entry there.
    other(list, locked.store.rows.filter(pKey="a").select_for_update())

    def ack(lease):
        return finish(lease.store, {lease: SUCCEEDED}, wait=False, runs_are_over=True)

    with CaptureQueriesContext(connection) as queries:
        assert not ack(locked)
        assert ack(free)
        assert not ack(free)
    other.end(commits=True)

    assert len(queries) == 3
    assert [message.pKey for message in queue.messages] == ["a"]


def test_a_claim_reads_no_key_leases_of_earlier_messages():
    start_afresh()
    queue = Queue("jobs")
    KeyLease.objects.bulk_create(
        KeyLease(id=n, pKind=queue.kind, pKey=f"a{n}", expiresAt=0) for n in range(1000)
    )
    queue.offer_batch(Offer(n, key=f"b{n}") for n in range(30))
    analyse(KeyLease)

    read = reading(lambda: queue.poll_many(30))

    assert max(rows for rows, sql in read.statements if "key_lease" in sql) < 500, repr(read)


def test_a_poll_gets_past_many_expired_messages_in_few_statements():
    queue = Queue("jobs", keep=60)
    queue.offer_batch(Offer(n, expires=60) for n in range(200))
    queue.messages.update(expiresAt=1)
    queue.offer("wanted")

    with CaptureQueriesContext(connection) as queries:
        assert queue.poll().payload == "wanted"

    assert len(queries) < 60
    assert queue.history.filter(outcome="expired", attemptCount=0).count() == 200


def test_an_at_most_once_batch_is_archived_in_few_statements():
    queue = Queue("jobs", delivery="at-most-once", keep=60)
    queue.handler(batch=100)(lambda messages: [message.payload for message in messages])
    queue.offer_batch(Offer(n, key=str(n)) for n in range(100))

    with CaptureQueriesContext(connection) as queries:
        assert drain() == 100

    assert len(queries) < 50
    assert [queue.result(str(n)).value for n in (0, 99)] == [0, 99]
    assert not KeyLease.objects.exists()


@pytest.mark.only_on("postgresql")
def test_a_requeue_reads_none_of_the_live_messages():
    start_afresh()
    queue = Queue("jobs")
    queue.offer_batch(Offer(n) for n in range(20))
    queue.fail(queue.poll_many(10), Fail("As planned."))
    multiply(queue.messages, 9)

    read = reading(queue.history.failed().requeue)

    assert queue.messages.filter(trail__isnull=False).count() == 10
    assert read.rows < 2000, repr(read)
