"""Migrations, and the plans that keep a claim cheap however large the table grows."""

import pytest
from django.db import IntegrityError, connection

from django_delayqueue import Groups, Offer, Queue
from django_delayqueue.core import clock
from django_delayqueue.db.store import Store
from django_delayqueue.groups import line
from django_delayqueue.models import DelayedMessage
from django_delayqueue.status.counting import count_live
from tests.support.reading import analyse, reading, start_afresh
from tests.testapp.models import OwnMessage


def test_migrating_back_and_forth(project, database):
    for app in ("testapp", "django_delayqueue"):
        project.manage("migrate", app, "zero")
    left = connection.introspection.table_names()

    assert project.manage("migrate", env={"PYTHONWARNINGS": "error::UserWarning"}).stderr == ""

    assert not [name for name in left if name.startswith(("delayed_queue", "testapp"))]
    for model in (DelayedMessage, OwnMessage):
        with connection.cursor() as cursor:
            found = connection.introspection.get_constraints(cursor, model._meta.db_table).values()
        assert ["pKind", "priority", "scheduledAt", "id"] in [each["columns"] for each in found]
        (primary,) = [each["columns"] for each in found if each["primary_key"]]
        assert primary == (["pKind", "pKey"] if database in ("mariadb", "mysql") else ["id"])


@pytest.mark.django_db(transaction=True)
def test_the_key_constraint_can_be_removed_and_added():
    (constraint,) = OwnMessage._meta.constraints
    queue = Queue("jobs", model=OwnMessage)
    queue.offer(1, key="k")

    with connection.schema_editor() as editor:
        editor.remove_constraint(OwnMessage, constraint)
        editor.add_constraint(OwnMessage, constraint)

    assert queue.offer(2, key="k").outcome == "updated"


@pytest.mark.only_on("sqlite")
@pytest.mark.django_db
def test_a_date_from_another_program_is_refused_and_not_stored_as_text():
    with pytest.raises(IntegrityError, match="scheduledAt"), connection.cursor() as cursor:
        cursor.execute(
            "INSERT INTO delayed_queue (pKey, pKind, payload, scheduledAt, scheduledAtInitially, "
            "createdAt) VALUES ('k', 'jobs|json', '1', datetime('now'), '0', 0.5)"
        )


@pytest.fixture
def _new_table(db):
    start_afresh()


@pytest.mark.usefixtures("_new_table")
@pytest.mark.parametrize("statistics", ["of an empty table", "fresh"])
def test_a_claim_and_its_ack_read_a_handful_of_rows(statistics):
    # A name of its own, or the claim would step over the dead rows of earlier tests.
    queue = Queue(f"jobs, with statistics {statistics}", keep=None)
    queue.offer(0, key="only")
    analyse(DelayedMessage)
    queue.offer_batch(Offer(n, priority=n % 3, delay=3600 * (n % 3 > 0)) for n in range(15_000))
    if statistics == "fresh":
        analyse(DelayedMessage)
    acked = []

    read = reading(lambda: acked.append(queue.ack(queue.poll_many(10))))

    assert acked == [10]
    assert 10 <= read.rows < 1000, repr(read)


@pytest.mark.usefixtures("_new_table")
def test_the_ends_of_a_long_line_are_read_without_the_rest():
    queue = Queue("lines", groups=Groups(ordered=True))
    queue.offer_batch(Offer(n, group=name) for n in range(1500) for name in ("alike", "mixed"))
    queue.offer_batch(Offer(n, group="mixed", key=str(n)) for n in range(1500))
    store, groups, found = Store.of(queue), ["alike", "mixed", "empty"], []

    def read():
        ranges = line.in_line(clock.now_ms())
        found.extend([line.read(store, groups, 1), line.read(store, groups, 10)])
        found.append(line.read_ranges(store, groups, ranges, 1, from_back=True))

    assert reading(read).rows < 1000
    sizes = [[len(lines.get(group, ())) for group in groups] for lines in found]
    assert sizes == [[1, 1, 0], [10, 10, 0], [1, 2, 0]]


@pytest.mark.usefixtures("_new_table")
def test_a_capped_count_reads_no_more_than_its_cap_needs():
    queue = Queue("counted")
    queue.offer_batch(Offer(n, priority=n % 2, delay=3600 * (n % 3)) for n in range(15_000))
    queue.messages.filter(scheduledAt__gt=clock.after(3_600_000)).update(scheduledAt=None)
    analyse(DelayedMessage)
    tallies = []

    read = reading(lambda: tallies.append(count_live(Store.of(queue), clock.now_ms(), 10)))

    assert [str(tallies[0].counts[state]) for state in ("due", "scheduled", "held")] == ["10+"] * 3
    assert read.rows < 1000, repr(read)


@pytest.mark.only_on("postgresql")
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("model", [DelayedMessage, OwnMessage])
def test_an_ack_uses_the_primary_key_after_a_vacuum_has_found_the_table_empty(model):
    queue, table, plans = Queue("jobs", model=model), model._meta.db_table, []
    queue.offer_batch(map(Offer, range(300)))
    with connection.cursor() as cursor:
        for sql in ("ANALYZE", "DELETE FROM", "VACUUM (TRUNCATE false)"):
            cursor.execute(f"{sql} {table}")
    queue.offer_batch(map(Offer, range(15_000)))
    envelopes = queue.poll_many(10)

    def explain(execute, sql, params, many, context):
        execute(f"EXPLAIN {sql}", params, many, context)
        plans.append(str(context["cursor"].fetchall()))
        return execute(sql, params, many, context)

    with connection.execute_wrapper(explain):
        assert queue.ack(envelopes) == 10

    assert f"{table}_pkey" in plans[-1]
    assert model._meta.indexes[0].name not in plans[-1]


@pytest.mark.only_on("postgresql")
@pytest.mark.parametrize("arrives", ["before the worker", "while it runs"])
def test_a_worker_analyses_a_table_that_was_nearly_empty_and_fills_up(
    server, make_project, arrives
):
    project = make_project(server.url)
    project.write("""
        import time
        from django_delayqueue import Queue

        Queue("jobs").handler(lambda message: time.sleep(0.1))
    """)
    project.migrate()
    project.query("ALTER TABLE delayed_queue SET (autovacuum_enabled = false)")

    def insert(first, last, due_at):
        project.query(
            'INSERT INTO delayed_queue ("pKind", "pKey", payload, "scheduledAt", '
            '"scheduledAtInitially", "createdAt") '
            f"SELECT 'jobs|json', n, '1', {due_at}, 0, 0 FROM generate_series({first}, {last}) n"
        )

    def estimate():
        return project.query("SELECT reltuples FROM pg_class WHERE relname = 'delayed_queue'")[0][0]

    insert(0, 0, clock.LATEST)
    project.query("ANALYZE delayed_queue")
    if arrives == "before the worker":
        insert(1, 20_000, 0)
    assert estimate() == 1
    worker = project.worker().wait_until_started()
    if arrives == "while it runs":
        insert(1, 20_000, 0)

    worker.wait_for_log("Analysed delayed_queue")
    assert estimate() > 10_000


@pytest.mark.only_on("postgresql")
@pytest.mark.django_db(transaction=True)
def test_no_poll_of_a_table_that_is_or_was_large_is_worth_compiling():
    queue, costs = Queue("jobs"), []
    queue.offer_batch(Offer(n, key=str(n)) for n in range(30_000))

    def explain(execute, sql, params, many, context):
        execute(f"EXPLAIN (FORMAT JSON) {sql}", params, many, context)
        costs.append(context["cursor"].fetchone()[0][0]["Plan"]["Total Cost"])
        return execute(sql, params, many, context)

    analyse(DelayedMessage)
    with connection.execute_wrapper(explain):
        assert queue.poll()
    with connection.cursor() as cursor:
        cursor.execute("""DELETE FROM delayed_queue WHERE "pKey" NOT LIKE '%9999'""")
        cursor.execute("VACUUM ANALYZE delayed_queue")
    with connection.execute_wrapper(explain):
        assert queue.poll()

    assert max(costs) < 10_000  # `jit_above_cost` is 100,000, and the backlog may be far larger
