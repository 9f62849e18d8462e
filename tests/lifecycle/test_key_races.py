"""The rules for keys hold beside operators, open transactions and stale statistics."""

from concurrent.futures import wait

import pytest
from django.db import connection, transaction
from django.db.models import BooleanField, Q
from django.db.models.expressions import RawSQL
from django.utils import timezone

from django_delayqueue import Groups, Offer, Queue
from django_delayqueue.db.store import Store
from django_delayqueue.lifecycle.claim import claim_due, look
from django_delayqueue.lifecycle.keys import EARLIER_RUN
from django_delayqueue.models import ArchivedMessage
from tests.lifecycle.test_keys import end, payloads, start
from tests.support.interleaving import with_row_locks

pytestmark = pytest.mark.django_db(transaction=True)

ACTIONS = {
    "prioritize": lambda rows: rows.prioritize(5),
    "hold and unhold": lambda rows: rows.hold() and rows.unhold(),
    "shift": lambda rows: rows.shift(-1),
}


@pytest.mark.parametrize("act", ACTIONS.values(), ids=ACTIONS)
def test_an_action_does_not_take_the_old_lease_for_a_due_time(queue, act):
    queue.offer(10, key="price")
    [old] = start(queue)
    queue.offer(20, key="price")
    assert start(queue) == []

    assert act(queue.messages) == 1
    end(old)

    assert payloads(start(queue)) == [20]


@pytest.mark.only_on("postgresql")
def test_a_claim_sees_the_key_lease_of_a_row_that_changed_after_it_began(queue, sessions):
    (gate, slow, _), store, due = sessions, Store.of(queue), timezone.now()
    queue.offer(10, key="price", at=due)
    at_the_gate = Q(RawSQL("pg_advisory_xact_lock_shared(1)::text = ''", [], BooleanField()))
    gate.begin()
    gate(lambda: connection.cursor().execute("SELECT pg_advisory_xact_lock(1)"))
    claim = slow.start(lambda: claim_due(*look(store), 1, lease_ms=1, where=at_the_gate))

    assert payloads(start(queue)) == [10]
    queue.offer(20, key="price", at=due)
    gate.end(commits=True)

    assert claim.result().leases == []
    assert queue.messages.get().lockOwner == EARLIER_RUN


def test_a_later_version_that_runs_during_a_retry_is_never_undone(make_queue, at_every_step):
    queue = make_queue(retry=lambda *_: None)

    def write_twenty():
        queue.offer(20, key="price")
        if message := queue.poll():
            message.ack()

    for interruption in at_every_step:
        queue.offer(10, key="price")
        queue.poll().fail("down")
        interruption.run(queue.history.requeue, write_twenty)
        assert [row.decoded_payload for row in queue.messages] in ([], [20])
        queue.messages.delete(), queue.history.delete()


@pytest.mark.parametrize("options", [{}, {"ordered": True}, {"debounce": 0.001}])
def test_a_message_that_is_put_off_uses_none_of_its_groups_rate(clock, options):
    queue = Queue("prices", groups=Groups(rate="2/h", **options))

    def offer_and_start(price, group):
        queue.offer(price, key="price", group=group)
        clock.shift(1)
        return start(queue)

    end(*offer_and_start(5, "shop"))
    [old] = offer_and_start(10, "outlet")
    assert offer_and_start(20, "shop") == []
    end(old)

    assert payloads(start(queue) or start(queue)) == [20]


@with_row_locks
@pytest.mark.parametrize("remove", [Queue.drop, Queue.cancel])
def test_a_key_whose_row_is_inserted_anew_is_still_found(queue, at_every_step, remove):
    def insert_anew():
        with transaction.atomic():
            if queue.drop("price"):
                queue.offer(20, key="price")

    for interruption in at_every_step:
        queue.offer(10, key="price")
        assert interruption.run(lambda: remove(queue, "price"), insert_anew)[0]
        assert not queue.messages.exists()


@with_row_locks
def test_a_drop_does_not_wait_for_a_retry_that_may_be_waiting_for_it(queue, sessions):
    retry, view, _ = sessions
    queue.offer(10, key="price")
    queue.cancel("price")
    queue.offer(20, key="price")

    retry.begin()
    retry(lambda: list(queue.history.select_for_update()))  # as it does before it offers
    assert view(queue.drop, "price")
    retry.end(commits=True)


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_an_action_in_a_transaction_survives_a_write_beside_it(queue, sessions, action):
    queue.offer(10, key="price")
    offers = []

    def offer_after_the_first(execute, *arguments):
        result = execute(*arguments)
        if not offers:
            offers.append(sessions[0].thread.submit(queue.offer, 1, key="stock"))
            wait(offers, 0.1)  # on SQLite it has to wait for this transaction
        return result

    with transaction.atomic(), connection.execute_wrapper(offer_after_the_first):
        getattr(queue.messages.filter(pKey="price"), action)()

    offers[0].result()
    assert [row.pKey for row in queue.messages] == ["stock"]


def rows_read(work):
    """The most rows that one of `work`'s queries reads."""
    most = 0

    def count(plan):
        filters = ("Rows Removed by Filter", "Rows Removed by Join Filter")
        removed = sum(plan.get(name, 0) for name in filters) * plan["Actual Loops"]
        return removed + plan["Actual Rows"] + sum(map(count, plan.get("Plans", ())))

    def explain(execute, sql, params, *rest):
        nonlocal most
        if sql.startswith("SELECT") and "delayed_queue" in sql:
            with connection.connection.cursor() as cursor:
                cursor.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", params)
                most = max(most, count(cursor.fetchone()[0][0]["Plan"]))
        return execute(sql, params, *rest)

    with connection.execute_wrapper(explain):
        work()
    return most


@pytest.mark.only_on("postgresql")
def test_a_key_is_found_in_a_queue_that_the_statistics_do_not_know(make_queue):
    queue, other = make_queue(), make_queue("other")
    for each in (other, queue):
        for _ in range(2):
            each.messages.cancel()
            each.offer_batch([Offer(n, delay=3600) for n in range(2000)])
        if each is other:
            tables = other.messages.model._meta.db_table, ArchivedMessage._meta.db_table
            connection.cursor().execute(f"ANALYZE {', '.join(tables)}")

    def replace_and_drop():
        queue.offer(10, key="price")
        [old] = start(queue)
        queue.offer(20, key="price")
        end(old)
        assert queue.has("price")
        assert queue.read("price").decoded_payload == 20
        assert queue.drop("price")

    assert rows_read(replace_and_drop) < 100


@pytest.mark.only_on("postgresql")
def test_a_retry_does_not_read_all_dead_letters_for_each():
    queue, table = Queue("jobs"), ArchivedMessage._meta.db_table
    connection.cursor().execute(f"TRUNCATE {table}")  # which also discards its size
    queue.offer_batch([Offer(n) for n in range(400)])
    queue.messages.cancel()

    assert rows_read(queue.history.filter(outcome="cancelled").requeue) < 20 * 400
    assert queue.messages.count() == 400


@pytest.mark.only_on("postgresql")
def test_looking_up_many_keys_is_not_so_dear_a_plan_that_it_is_compiled(make_queue):
    queue, keys = make_queue(), [str(n) for n in range(1000)]
    for start_at in (0, 5000):
        queue.messages.cancel()
        queue.offer_batch([Offer(1, key=str(start_at + n)) for n in range(5000)])
    store = Store.of(queue)
    for table in (store.table, store.related_sql(ArchivedMessage)):
        table.analyse()
        sql, params = table.finding("1", "pKey", keys, {"pKind": store.kind})
        [([plan],)] = table.fetch(f"EXPLAIN (FORMAT JSON) {sql}", params)
        assert plan["Plan"]["Total Cost"] < 20_000  # `jit_above_cost` is 100,000
        assert "Seq Scan" not in str(plan)


@pytest.mark.only_on("postgresql")
def test_keys_are_found_in_tables_that_were_never_analysed(make_project, empty_database):
    make_project(empty_database).migrate().script("""
        from django_delayqueue import Offer, Queue
        from tests.lifecycle.test_key_races import rows_read, start

        queue = Queue("jobs")
        for _ in range(2):
            queue.messages.cancel()
            queue.offer_batch([Offer(n, delay=3600) for n in range(3000)])
        queue.offer(10, key="price")
        read = rows_read(lambda: (start(queue), queue.drop("price")))
        assert read < 100, read
    """)
