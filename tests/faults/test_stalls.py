"""Silent networks, failovers and locked tables: work resumes, and until then `health` says why."""

import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from django_delayqueue import Offer, Queue
from django_delayqueue.models import ArchivedMessage, DelayedMessage, WorkerRecord
from tests.faults import connections
from tests.support.proxy import Proxy
from tests.support.servers import PgBouncer
from tests.support.waiting import wait_until
from tests.testapp.models import Effect

messages, archive = DelayedMessage.objects, ArchivedMessage.objects
on_servers = pytest.mark.only_on("postgresql", "mariadb", "mysql")
on_postgresql = pytest.mark.only_on("postgresql")

EVERY_KIND = """
    def handle(message):
        if message.payload == "gated":
            Effect.objects.count()
            note(message)
            gate()
        Effect.objects.create(key=message.key)

    common = {"lease": 3, "keep": None, "retry": Backoff(first=0.1, factor=1, max_attempts=None)}
    Queue("plain", **common).handler(handle)
    Queue("atomic", delivery="exactly-once", **common).handler(handle)
    Queue("limited", concurrency=2, **common).handler(handle)

    @Queue("async", **common).handler
    async def handle_on_the_loop(message):
        await Effect.objects.acreate(key=message.key)
"""
NAMES = ("plain", "atomic", "limited", "async")
QUICK_HEARTBEAT = """
    from django_delayqueue.worker import health
    health.HEARTBEAT_SECONDS = 0.2
    health.SHORTEST_STALL = 1
"""


def handle_one_of_each(worker):
    for name in NAMES:
        messages.offer(name, 0)
    worker.wait_for(lambda: not messages.exists(), what="every queue to empty")


@on_servers
@pytest.mark.parametrize(
    "setup",
    [
        "direct",
        pytest.param("pool", marks=on_postgresql),
        pytest.param("PgBouncer", marks=[on_postgresql, pytest.mark.pgbouncer]),
    ],
)
def test_silent_connections_are_replaced(project, declare, open_gate, setup):
    declare(EVERY_KIND, database={"OPTIONS": {"pool": {"max_size": 10}}} if setup == "pool" else {})
    with (
        PgBouncer(project.url) if setup == "PgBouncer" else nullcontext(project) as target,
        Proxy(target.url) as proxy,
    ):
        worker = project.worker(env={"DATABASE_URL": proxy.url})
        handle_one_of_each(worker)
        for name in NAMES[:3]:
            messages.offer(name, "gated", key=name)
        project.wait_for_records(3)

        proxy.silence()
        open_gate()

        handle_one_of_each(worker)
        assert "No answer from 'default'" in worker.log
        assert worker.stop() == 0
    assert archive.succeeded().count() == 11
    assert Effect.objects.filter(key="atomic").count() == 1


@on_servers
def test_a_signal_stops_a_worker_whose_network_is_silent(project, declare, proxy):
    declare('Queue("jobs").handler(note)')
    worker = project.worker(env={"DATABASE_URL": proxy.url}).wait_until_started()
    proxy.accepts = False
    proxy.silence()
    wait_until(lambda: proxy.has_swallowed)

    assert worker.stop() == 0
    assert "No answer" not in worker.log  # it did not have to wait for the deadline


@on_servers
def test_a_slow_query_is_not_taken_for_silence(project, declare):
    declare("""
        from django.db import connection
        from django_delayqueue.worker import deadlines
        deadlines.HANDLERS_DEADLINE = 1

        @Queue("jobs", keep=None).handler
        def handle(message):
            sleep = "sleep" if connection.vendor == "mysql" else "pg_sleep"
            connection.cursor().execute(f"SELECT {sleep}(4)")
    """)
    messages.offer("jobs", 0)

    assert project.worker("--burst").wait() == 0
    assert archive.succeeded().get().attemptCount == 1


@on_postgresql
def test_silence_is_noticed_inside_an_iterator_and_under_a_default_role(
    project, declare, open_gate, proxy
):
    declare(
        """
        @Queue("jobs", lease=3, retry=Backoff(first=0)).handler
        def handle(message):
            for effect in Effect.objects.iterator(chunk_size=1):
                note(message)
                gate()
        """,
        database={"OPTIONS": {"options": "-c role=pg_database_owner"}},
    )
    project.query("GRANT ALL ON ALL TABLES IN SCHEMA public TO pg_database_owner")
    Effect.objects.bulk_create([Effect(), Effect()])
    messages.offer("jobs", 0)
    project.worker(env={"DATABASE_URL": proxy.url})
    project.wait_for_records(1)

    proxy.silence()
    open_gate()

    assert project.wait_for_records(2, attempt=2)


@on_postgresql
@pytest.mark.pgbouncer
def test_a_full_pooler_costs_no_handler_its_query(project, declare):
    declare("""
        from django.db import connection

        @Queue("jobs", lease=6, keep=None, max_lapses=9).handler
        def handle(message):
            if message.attempt == 1:
                connection.cursor().execute("SELECT pg_sleep(14)")
                record(finished=True)
    """)
    messages.offer("jobs", 0)
    with PgBouncer(project.url, default_pool_size=1) as bouncer:
        worker = project.worker(env={"DATABASE_URL": bouncer.url})
        assert project.wait_for_records(finished=True)
        assert "No answer" in worker.log  # to the worker's own statements, which had to queue


@on_postgresql
def test_a_claim_that_waits_for_a_lock_does_not_outlive_its_worker(project, declare):
    worker = declare('Queue("jobs").handler(note)').worker().wait_until_started()
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'delayed_queue'::regclass"
    messages.offer("jobs", 0, delay=1)

    with connections.table_locked(project.url, readable=True):
        wait_until(lambda: project.query(waiting))
        assert worker.stop() == 0
        wait_until(lambda: not project.query(waiting))

    assert messages.get().attemptCount == 0


@pytest.mark.once
def test_a_burst_ends_even_if_its_empty_claims_are_slow(project, declare):
    declare("""
        from django.db.models import Q
        from django_delayqueue.worker import takeover

        takeover.HELD_UP = 0
        Queue("jobs").handler(where=Q(priority=1))(note)
    """)
    messages.offer("jobs", 0)

    assert project.worker("--burst").wait() == 0


READ_ONLY_FOR_A_WHILE = """
    from django.db.backends.signals import connection_created

    def make_read_only(connection, **details):
        if Path("read-only").exists():
            how = "SESSION" if connection.vendor == "mysql" else "SESSION CHARACTERISTICS AS"
            connection.cursor().execute(f"SET {how} TRANSACTION READ ONLY")

    connection_created.connect(make_read_only)
"""


def start_read_only_spell(project):
    project.add_file("read-only", "")
    theirs = connections.open_connections(project.url) - {connections.own_connection()}
    connections.cut(project.url, theirs)


@on_servers
@pytest.mark.parametrize("pooled", [False, pytest.param(True, marks=on_postgresql)])
def test_a_worker_leaves_its_read_only_connections(project, declare, pooled):
    declare(
        READ_ONLY_FOR_A_WHILE + EVERY_KIND, database={"OPTIONS": {"pool": True}} if pooled else {}
    )
    worker = project.worker()
    handle_one_of_each(worker)
    start_read_only_spell(project)
    messages.offer("plain", 0)
    worker.wait_for(lambda: "read only" in worker.log.lower().replace("-", " "))

    (project.folder / "read-only").unlink()

    handle_one_of_each(worker)
    assert archive.succeeded().count() == 9


@on_servers
@pytest.mark.django_db(transaction=True)
def test_a_producer_leaves_its_read_only_connection():
    how = "SESSION" if connection.vendor == "mysql" else "SESSION CHARACTERISTICS AS"
    connection.cursor().execute(f"SET {how} TRANSACTION READ ONLY")

    Queue("jobs", delivery="exactly-once").offer(0)

    assert messages.count() == 1


@pytest.mark.only_on("mariadb", "mysql")
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("code", [1047, 3101], ids=["Galera", "Group Replication"])
def test_a_clusters_refusal_is_retried(code):
    refusals = [f"SIGNAL SQLSTATE '40000' SET MYSQL_ERRNO = {code}"]

    def refuse_once(execute, sql, params, many, context):
        if refusals:
            sql, params = refusals.pop(), None
        return execute(sql, params, many, context)

    with connection.execute_wrapper(refuse_once):
        messages.offer("jobs", 0)

    assert (refusals, messages.count()) == ([], 1)


@pytest.mark.parametrize("readable", [True, False], ids=["readable", "unreadable"])
def test_running_messages_stay_with_their_workers_after_a_table_lock(
    project, declare, open_gate, readable
):
    declare("""
        def handle(message):
            note(message)
            gate()

        Queue("plain", lease=2, keep=None).handler(handle)
        Queue("limited", lease=2, keep=None, concurrency=2).handler(handle)
    """)
    messages.offer_batch("plain", map(Offer, range(3)))
    messages.offer_batch("limited", map(Offer, range(4)))
    project.worker("--threads", 5)
    project.wait_for_records(5)
    project.worker("--threads", 9).wait_until_started()

    with connections.table_locked(project.url, readable=readable):
        time.sleep(3.5)  # the fault: longer than any lease has left
    well_after = timezone.now() + timedelta(seconds=5)
    wait_until(lambda: messages.filter(scheduledAt__gt=well_after).count() >= 5)

    assert len(project.records()) == 5
    open_gate()
    wait_until(lambda: not messages.exists())
    assert set(archive.values_list("attemptCount", "lapseCount")) == {(1, 0)}


@on_servers
def test_a_worker_that_is_back_first_waits_for_the_others_to_renew(
    project, declare, open_gate, proxy
):
    declare("""
        @Queue("jobs", lease=2, keep=None).handler
        def handle(message):
            note(message)
            gate()
    """)
    messages.offer("jobs", 0)
    project.worker("--threads", 1, env={"DATABASE_URL": proxy.url})
    project.wait_for_records(1)
    project.worker().wait_until_started()

    with connections.table_locked(project.url, readable=False):
        time.sleep(3)  # the fault: longer than the lease
        proxy.silence()  # and the holder has to notice this before it can renew
    wait_until(messages.running().exists)

    open_gate()
    assert wait_until(archive.succeeded().first).lapseCount == 0


def refusing(pattern):
    return f"""
    import re
    from django.db.backends.signals import connection_created

    def refuse(execute, sql, params, many, context):
        if re.search({pattern!r}, sql) and not Path("mended").exists():
            sql, params = "SELECT * FROM no_such_table", None
        return execute(sql, params, many, context)

    def wrap(connection, **details):
        connection.execute_wrappers.append(refuse)

    connection_created.connect(wrap)
    """.rstrip(" ")


def test_a_renewal_that_keeps_failing_holds_up_no_ack(project, declare, open_gate):
    declare(
        refusing("^UPDATE .delayed_queue_permit")
        + """
    @Queue("limited", lease=1, concurrency=1).handler
    def handle(message):
        gate("never opens")

    Queue("plain").handler(note)
    """
    )
    messages.offer("limited", 0)
    project.worker().wait_for_log("Could not renew the leases of 'limited'")

    messages.offer("plain", 0)

    wait_until(lambda: not messages.has("plain", project.wait_for_records(1)[0]["key"]))


def test_a_renewal_that_failed_is_forgotten_with_its_job(project, declare, open_gate):
    declare(
        refusing("^UPDATE .delayed_queue_permit")
        + """
    @Queue("jobs", lease=3, concurrency=5).handler
    def handle(message):
        gate(message.key)
    """
    )
    messages.offer("jobs", 0, key="first")
    worker = project.worker().wait_for_log("Could not renew")

    open_gate("first")

    worker.wait_for_log("Can renew the leases of 'jobs' again")


@pytest.mark.parametrize(
    ("statement", "says"),
    [
        ("attemptCount. \\+ 1", "cannot claim messages"),
        ("^DELETE.*delayed_queue\\b", "cannot store"),
    ],
    ids=["claims", "acks"],
)
def test_health_fails_while_work_does_not_move(project, declare, statement, says):
    declare(
        QUICK_HEARTBEAT
        + refusing(statement)
        + "    Queue('jobs', lease=1, max_lapses=99).handler(note)"
    )
    messages.offer("jobs", 0)
    project.worker()
    wait_until(WorkerRecord.objects.filter(stalls__isnull=False).exists)

    probe = project.manage("delayqueue", "health", "--local", "--max-age=0", check=False)
    assert probe.returncode == 1
    assert says in probe.stderr
    assert "no_such_table" in probe.stderr

    project.add_file("mended", "")
    wait_until(lambda: not messages.exists() and WorkerRecord.objects.get().stalls is None)
    assert "Healthy" in project.manage("delayqueue", "health").stdout


@on_servers
def test_a_locked_table_fails_health_but_not_the_liveness_file(project, declare):
    declare(
        QUICK_HEARTBEAT
        + """
    health.ALIVE_WITHIN = 1
    Queue("jobs", lease=1).handler(note)
    """
    )
    alive = project.folder / "alive"
    worker = project.worker("--liveness-file", alive).wait_until_started()
    before = len(connections.open_connections(project.url))

    with connections.table_locked(project.url, readable=False):
        worker.wait_for_log("Is a table or row locked?")
        probe = project.manage("delayqueue", "health", check=False)
        alive.unlink()
        wait_until(alive.exists)
        # Beside the lock's, and perhaps a probe's: a statement that waits is not sent again.
        assert len(connections.open_connections(project.url)) <= before + 4

    assert "has not claimed anything" in probe.stderr
    assert "No answer" not in worker.log


@pytest.mark.only_on("sqlite")
def test_waiting_for_sqlites_writer_does_not_age_the_liveness_file(project, declare):
    source = QUICK_HEARTBEAT + '    health.ALIVE_WITHIN = 1\n    Queue("jobs").handler(note)'
    alive = project.folder / "alive"
    declare(source, database={"OPTIONS": {"timeout": 20}}).worker("--liveness-file", alive)
    wait_until(alive.exists)
    messages.offer("jobs", 0, delay=0.5)

    with connections.table_locked(project.url, readable=True):
        locked_at = time.time()
        wait_until(lambda: alive.stat().st_mtime > locked_at + 4, timeout=15)


@pytest.mark.once
def test_the_liveness_file_ages_when_the_worker_is_stuck(project, declare):
    declare(
        QUICK_HEARTBEAT
        + """
    health.ALIVE_WITHIN = 1
    jobs = Queue("jobs", lease=1)
    jobs.handler(note)
    jobs.on_success(lambda message, result: gate())
    """,
        DELAYQUEUE={"MAX_BATCH_SIZE": 1},
    )
    alive = project.folder / "alive"
    project.worker("--liveness-file", alive)
    messages.offer_batch("jobs", map(Offer, range(50)))
    wait_until(WorkerRecord.objects.filter(stalls__isnull=False).exists)
    wait_until(lambda: time.time() - alive.stat().st_mtime > 2.5)

    project.add_file("gate", "")

    wait_until(lambda: time.time() - alive.stat().st_mtime < 1)


def test_a_key_that_is_offered_over_and_over_runs(project, declare):
    declare("""
        from django.db.backends.signals import connection_created

        def slowly(execute, sql, *rest):
            time.sleep(0.05 if "delayed_queue_permit" in sql else 0)  # as on a busy machine
            return execute(sql, *rest)

        def wrap(connection, **details):
            if connection.vendor != "sqlite":  # where the claim holds up the offers too
                connection.execute_wrappers.append(slowly)

        connection_created.connect(wrap)
        Queue("jobs", concurrency=1).handler(note)
    """)
    project.worker().wait_until_started()

    def offer_again():
        messages.offer("jobs", time.time(), key="hot")
        return project.records(key="hot")

    assert wait_until(offer_again, longest_pause=0.005)
