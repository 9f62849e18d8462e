"""The same work with no queue, or with a peer. Each figure is a number of messages a second."""

import json
import time

from tests.benchmarks import contenders
from tests.benchmarks.cliffs.drains import DRAINS, fill
from tests.benchmarks.handled import note
from tests.benchmarks.scenarios import steps_jobs

BARE_EXACTLY_ONCE, BARE_LARGE = "A bare loop, exactly once", "A bare loop, 20 KB"
ABSURD, DBOS, TASKS_DB = "Absurd, five steps", "DBOS, 500 ordered groups", "django-tasks-db"


def exactly_once(count):
    """The handler's INSERT and a DELETE by primary key, in a transaction."""
    from django.db import connection, transaction

    from tests.benchmarks.models import Effect

    Effect.objects.bulk_create(Effect(number=-1) for _ in range(count))
    stand_ins = list(Effect.objects.filter(number=-1).values_list("pk", flat=True))
    cursor, start = connection.cursor(), time.time()
    for number, stand_in in enumerate(stand_ins):
        with transaction.atomic():
            Effect.objects.create(number=number)
            cursor.execute("DELETE FROM benchmarks_effect WHERE id = %s", [stand_in])
    return count / (time.time() - start)


def large_payloads(count):
    """Claim 100, decode them and delete them, on one connection of PostgreSQL, with no checks."""
    from django.db import connection

    fill("Payloads of 20 KB", count)
    claim = """WITH due AS MATERIALIZED (SELECT id FROM delayed_queue WHERE "pKind" = 'jobs|json'
        AND priority = 0 AND "scheduledAt" <= %s
        ORDER BY "scheduledAt" LIMIT 100 FOR UPDATE SKIP LOCKED)
    UPDATE delayed_queue m SET "scheduledAt" = "scheduledAt" + 60000 FROM due WHERE m.id = due.id
    RETURNING m.id, m.payload"""
    cursor, start = connection.cursor(), time.time()
    while rows := cursor.execute(claim, [int(1000 * time.time())]).fetchall():
        for _, content in rows:
            note(json.loads(bytes(content))["number"])
        cursor.execute("DELETE FROM delayed_queue WHERE id = ANY(%s)", [[id for id, _ in rows]])
    return count / (time.time() - start)


def bare(loop, count):
    def measure(bench, trial, database):
        DRAINS["Plain"].declare(trial)
        return trial.call(loop, bench.size(count))

    return measure


def peer(contender, count):
    def measure(bench, trial, database):
        with bench.trial(contender, database) as its_own:
            return its_own.drain(bench.size(count))

    return measure


ALL = {
    BARE_EXACTLY_ONCE: bare(exactly_once, 2000),
    BARE_LARGE: bare(large_payloads, 4000),
    ABSURD: peer(steps_jobs.ABSURD, 500),
    DBOS: peer(contenders.FAST_DBOS, 1000),
    TASKS_DB: peer(contenders.TASKS_DB, 300),
}
ONLY_ON_POSTGRESQL = {BARE_LARGE, ABSURD, DBOS}
