"""A key that is offered while a claim is putting it off holds up nothing."""

import pytest
from django.db import connection, transaction

from django_delayqueue import Queue
from django_delayqueue.db.store import Store
from django_delayqueue.lifecycle.claim import claim_due, look
from django_delayqueue.lifecycle.exits import NO_RESULT, RELEASED
from django_delayqueue.models import DelayedMessage, KeyLease
from django_delayqueue.worker.results import complete
from tests.lifecycle.test_keys import end, payloads, start
from tests.support.interleaving import with_row_locks
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)


@with_row_locks
@pytest.mark.parametrize("commits", [True, False])
def test_a_claim_does_not_wait_for_an_offer_of_what_it_puts_off(sessions, commits):
    (view, worker, _), queue = sessions, Queue("prices")
    store = Store.of(queue)
    queue.offer(10, key="price")
    [old] = start(queue)
    queue.offer(20, key="price")

    def offer_before_the_screening(execute, sql, *rest):
        if "UNION ALL" in sql and KeyLease._meta.db_table in sql:
            view(lambda: queue.offer(30, key="price"))
        return execute(sql, *rest)

    def claim():
        with connection.execute_wrapper(offer_before_the_screening):
            return claim_due(*look(store), 1, lease_ms=30_000, by_worker=True, wait=False)

    view.begin()
    claimed = worker(claim)
    view.end(commits)
    complete(store, dict.fromkeys(claimed.unwanted, RELEASED), wait=False)
    end(old)

    assert payloads(start(queue)) == [30 if commits else 20]


@with_row_locks
def test_a_worker_gives_up_the_key_of_what_it_could_not_put_off(project, declare, open_gate):
    declare("""
        from django_delayqueue.lifecycle import keys

        prices, screen = Queue("prices", lease=600), keys.screen

        def screen_at_the_gate(*arguments):
            if waiting := screen(*arguments):
                record(event="screened")
                while not Path("gate").exists():
                    time.sleep(0.01)
            return waiting

        keys.screen = screen_at_the_gate
        prices.handler(lambda message: record(event="run", price=message.payload))
    """)
    prices = Queue("prices")
    prices.offer(10, key="price")
    [old] = start(prices)
    prices.offer(20, key="price")
    project.worker()
    project.wait_for_records(event="screened")

    prices.offer(1, key="other")
    with transaction.atomic():
        prices.offer(30, key="price")
        open_gate()
        project.wait_for_records(event="run", price=1)
    # As a worker does, since its key's lease may be locked by the claim that is putting 30 off.
    wait_until(lambda: not complete(old.store, {old: NO_RESULT}, wait=False).unreleased)

    project.wait_for_records(event="run", price=30)
    wait_until(lambda: not (KeyLease.objects.exists() or DelayedMessage.objects.exists()))
