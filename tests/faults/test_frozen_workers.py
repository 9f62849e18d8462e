"""A worker that freezes or vanishes keeps no lock for longer than its lease."""

import pytest
from django.db import connection, transaction

from django_delayqueue import Offer, Queue
from django_delayqueue.models import ArchivedMessage, DelayedMessage, QueueState
from tests.support.waiting import TIMEOUT, wait_until
from tests.testapp.models import Effect

pytestmark = pytest.mark.only_on("postgresql", "mariadb", "mysql")

messages = DelayedMessage.objects

# The process stops itself once a statement that matches has run inside a transaction.
FREEZING = """
    import re
    from django.db.backends.signals import connection_created

    def freeze(execute, sql, params, many, context):
        result = execute(sql, params, many, context)
        if context["connection"].in_atomic_block and re.search(os.environ["FREEZE_AT"], sql):
            record(frozen=True)
            os.kill(os.getpid(), signal.SIGSTOP)
        return result

    def wrap(connection, **details):
        connection.execute_wrappers.append(freeze)

    if "FREEZE_AT" in os.environ:
        connection_created.connect(wrap)

    jobs = Queue("jobs", lease=1, keep=None, {options})

    @jobs.handler
    def handle(message):
        if message.key == "k":
            Effect.objects.update(key="changed")
    {more}
"""
EXACTLY_ONCE = "delivery='exactly-once'"
on_innodb = pytest.mark.only_on("mariadb", "mysql")


@pytest.mark.parametrize(
    ("options", "statement"),
    [
        pytest.param("concurrency=2", "INSERT INTO .delayed_queue_permit", id="concurrency"),
        pytest.param("rate='100/s'", "INSERT INTO .delayed_queue_permit", id="rate"),
        pytest.param(EXACTLY_ONCE, "UPDATE .testapp_effect", id="exactly-once handler"),
        pytest.param(EXACTLY_ONCE, "INSERT INTO .delayed_queue_archive", id="exactly-once ack"),
        pytest.param("", "^UPDATE .*attemptCount", id="claim", marks=on_innodb),
        pytest.param("", "INSERT INTO .delayed_queue_archive", id="ack", marks=on_innodb),
    ],
)
def test_another_worker_finishes_the_work(project, declare, options, statement):
    declare(FREEZING.format(options=options, more=""))
    Effect.objects.create(key="shared")
    messages.offer("jobs", 0, key="k")
    project.worker(env={"FREEZE_AT": statement})
    project.wait_for_records(frozen=True)

    project.worker()

    assert wait_until(ArchivedMessage.objects.succeeded().first).pKey == "k"
    assert Effect.objects.get().key == "changed"


def test_another_worker_installs_the_schedules(project, declare):
    declare(FREEZING.format(options="", more="jobs.every('tick', 1)"))
    project.worker(env={"FREEZE_AT": "delayed_queue_schedule.*FOR UPDATE"})
    project.wait_for_records(frozen=True)

    project.worker()

    assert wait_until(ArchivedMessage.objects.succeeded().first).pKey.startswith("tick/")


def test_a_view_can_offer_the_key_that_a_vanished_worker_was_acking(project, declare, proxy):
    declare(FREEZING.format(options=EXACTLY_ONCE, more=""))
    messages.offer("jobs", "old", key="k")
    worker = project.worker(env={"DATABASE_URL": proxy.url, "FREEZE_AT": "DELETE"})
    project.wait_for_records(frozen=True)
    proxy.silence()
    worker.kill_all()

    project.script("from app.queues import jobs; jobs.offer('new', key='k')", timeout=TIMEOUT)

    assert messages.get().decoded_payload == "new"


def test_a_claim_whose_rows_are_never_read_frees_them(project):
    # More than the sockets' buffers take, so that the server is left in the middle of sending.
    messages.offer_batch("jobs", [Offer("x" * 8000)] * 2000)
    project.start_script("""
        import time
        from django.db import connection
        from django_delayqueue import Queue

        def send_and_never_read(execute, sql, params, many, context):
            if "SKIP LOCKED" not in sql:
                return execute(sql, params, many, context)
            driver = connection.connection
            if connection.vendor == "mysql":
                driver.send_query(driver.cursor().mogrify(sql, params))
            else:
                driver.pgconn.send_query(connection.ops.compose_sql(sql, params).encode())
            record(sent=True)
            time.sleep(600)

        with connection.execute_wrapper(send_and_never_read):
            Queue("jobs", lease=3).poll_many(2000)
    """)
    project.wait_for_records(sent=True)

    def unlocked():
        with transaction.atomic():
            return len(messages.select_for_update(skip_locked=True).values_list("pk"))

    wait_until(lambda: unlocked() < 2000, what="the claim to lock rows")
    wait_until(lambda: unlocked() == 2000, what="the server to give up on its client")


@pytest.mark.parametrize("waiting", ["in Python", "in the database", "after its own ack"])
def test_a_slow_exactly_once_handler_is_not_cut_off(project, declare, waiting):
    declare("""
        from django.db import connection

        @Queue("jobs", lease=1, keep=None, delivery="exactly-once").handler
        def handle(message):
            note(message)
            Effect.objects.create(key="before")
            if message.payload == "after its own ack":
                message.ack()
            if message.payload == "in the database":
                sleep = "sleep" if connection.vendor == "mysql" else "pg_sleep"
                connection.cursor().execute(f"SELECT {sleep}(3.5)")
            else:
                time.sleep(3.5)
            Effect.objects.create(key="after")
    """)
    messages.offer("jobs", waiting)

    assert project.worker("--burst").wait() == 0
    assert ArchivedMessage.objects.succeeded().get().attemptCount == 1
    assert (len(project.records()), Effect.objects.count()) == (1, 2)


@pytest.mark.only_on("postgresql", "mariadb")
def test_a_handler_that_reads_as_it_goes_gets_all_its_results(project, declare):
    declare("""
        from django.db import connection

        @Queue("jobs", lease=1, keep=None, delivery="exactly-once", retry=Backoff(first=0)).handler
        def handle(message):
            cursor, seen = connection.cursor(), []
            if connection.vendor == "postgresql":
                with cursor.copy("COPY (SELECT generate_series(1, 3)) TO STDOUT") as copy:
                    time.sleep(2)
                    return [int(number) for (number,) in copy.rows()]
            cursor.execute("BEGIN NOT ATOMIC SELECT 1; SELECT 2; SELECT 3; END")
            time.sleep(2)
            while cursor.description:
                seen += cursor.fetchone()
                cursor.nextset()
            return seen
    """)
    messages.offer("jobs", 0)
    worker = project.worker()

    assert wait_until(ArchivedMessage.objects.first).result == [1, 2, 3]
    assert "cannot be pinged" in worker.log


@pytest.mark.only_on("postgresql")
def test_a_long_lease_and_prepared_statements_suit_the_idle_limit(project, declare):
    options = {"server_side_binding": True, "prepare_threshold": 0}
    declare(
        'Queue("jobs", lease=90 * 86400, keep=None, delivery="exactly-once").handler(note)',
        database={"OPTIONS": options},
    )
    messages.offer("jobs", 0)

    assert project.worker("--burst").wait() == 0
    assert ArchivedMessage.objects.succeeded().exists()


@pytest.mark.django_db(transaction=True)
def test_the_sites_session_is_left_as_it_was(database):
    def timeouts():
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT current_setting('idle_in_transaction_session_timeout'), "
                "current_setting('tcp_user_timeout')"
                if database == "postgresql"
                else "SELECT @@wait_timeout, @@net_write_timeout"
            )
            return cursor.fetchone()

    before = timeouts()
    for queue in (Queue("plain", lease=1), Queue("limited", lease=1, concurrency=5)):
        queue.offer_batch([Offer(1, key="a"), Offer(2, key="b")])
        assert queue.poll().ack()
        assert timeouts() == before
        with transaction.atomic():
            assert queue.poll().ack()
            assert timeouts() == before


@pytest.mark.parametrize("locked", ["the message 'k'", "the limits"])
def test_a_lock_that_is_passed_over_is_logged(project, declare, locked):
    declare('Queue("jobs", lease=1, concurrency=2).handler(note)')
    messages.offer("jobs", 0, key="k")
    QueueState.objects.create(name="jobs")
    with transaction.atomic():
        (QueueState.objects if locked == "the limits" else messages).select_for_update().get()
        project.worker().wait_for_log(f"Passing over {locked} of 'jobs'")
        assert not project.records()
    assert project.wait_for_records(key="k")
