"""A million workflows that sleep or wait, on PostgreSQL.

The main drain, in an otherwise empty table and in one where the same queue holds 1,000,000
workflows. Each has recorded a step. Then half sleep for a month, and half wait for an event with no
timeout. Two are real, and SQL copies them and their records. The tables are filled once, and
vacuumed before each of their five turns.

Then an idle worker is watched for 15 seconds beside each table, as in the idle scenario. As idle
means within a tenth of a percent of a core, and a fifth of a statement a second. Last, one of the
copies is sent its event, and has to finish without running its step again.
"""

import time

from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures, Target, pick
from tests.benchmarks.scenarios.idle import watch_idle_worker

QUEUES = """
from datetime import timedelta
from django_delayqueue import Queue
from tests.benchmarks.handled import note

jobs = Queue("jobs")

@jobs.handler
def handle(message):
    if "number" in message.payload:
        return note(message.payload["number"])
    message.step("first", record, step=message.key)
    if message.payload["sleeps"]:
        message.sleep("month", timedelta(days=30))
    record(received=message.receive_event("go"))
"""
# The conditions on the leading columns let the index find the rows. A lease is less than a day.
DUE = f"""delayed_queue WHERE "pKind" = 'jobs|json' AND priority = 0
    AND "scheduledAt" < {round(1000 * (time.time() + 86_400))}"""
EMPTY = OURS.but("empty table", queues=QUEUES, unfinished=DUE)
FULL = OURS.but("beside waiting workflows", queues=QUEUES, unfinished=DUE)
OWN = {"pKey": """ "pKey" || '/' || n""", "workflow": "md5(workflow || n)"}


def offer_workflows():
    from django_delayqueue.models import DelayedMessage

    for key in ("sleeper", "receiver"):
        DelayedMessage.objects.offer("jobs", {"sleeps": key == "sleeper"}, key=key)


def wake_a_copy():
    """SQL cannot compute the ids that a replay looks for, so this copy's are put right first."""
    from app.queues import jobs

    from django_delayqueue.models import DelayedMessage
    from django_delayqueue.models.steps import Step
    from django_delayqueue.steps.records import digest

    workflow = DelayedMessage.objects.get(pKind="jobs|json", pKey="receiver/1").workflow
    for step in Step.objects.filter(workflow=workflow):
        Step.objects.filter(pk=step.pk).update(id=digest(workflow, step.name, step.occurrence))
    return jobs.send_event("receiver/1", "go", "it")


def copy_rows(trial, table, times, **changes):
    """`changes` has SQL for the columns that differ in the copy `n`, or None for the default."""
    columns = f"SELECT column_name FROM information_schema.columns WHERE table_name = '{table}'"
    values = {name: f'"{name}"' for (name,) in trial.query(columns)} | OWN | changes
    values = {f'"{name}"': sql for name, sql in values.items() if sql}
    trial.query(
        f"INSERT INTO {table} ({', '.join(values)}) "
        f"SELECT {', '.join(values.values())} FROM {table}, generate_series(1, {times}) AS n"
    )


def fill(trial, pairs):
    trial.call(offer_workflows)
    worker = trial.start_worker()
    worker.wait_for(lambda: not trial.unfinished(), what="both workflows to wait")
    worker.kill_all()
    copy_rows(trial, "delayed_queue", pairs - 1, id=None)
    copy_rows(trial, "delayed_queue_step", pairs - 1, id="md5(id || n)")


def expect_waiting(trial, count):
    tables = ("delayed_queue", "delayed_queue_step")
    found = [trial.query(f"SELECT count(*) FROM {table}")[0][0] for table in tables]
    if found != [count, 2 * count]:
        raise AssertionError(f"For {count} workflows, the messages and records are {found}.")


def run(bench):
    pairs = bench.size(500_000)
    with bench.trial(EMPTY) as empty, bench.trial(FULL) as full:
        fill(full, pairs)
        full.query("VACUUM ANALYZE")  # Or autovacuum would do it during a measurement.
        full.query("CHECKPOINT")
        trials = {EMPTY.name: empty, FULL.name: full}

        def drain(name):
            trials[name].query("VACUUM")
            return trials[name].drain(bench.size(OURS.backlog))

        rates = Figures("Drain", "messages/s", bench.interleave(drain, [*trials], rounds=5))
        idle = {name: [watch_idle_worker(bench, trial)] for name, trial in trials.items()}
        expect_waiting(full, 2 * pairs)
        worker = full.start_worker()
        assert full.call(wake_a_copy)
        worker.wait_for(lambda: not full.unfinished(), what="the copy to finish")
        assert full.records(received="it")
        assert not full.records(step="receiver/1")
        expect_waiting(full, 2 * pairs - 1)
    yield rates
    yield (percent := Figures("Idle worker's processor", "% of a core", pick(idle, "percent")))
    yield (queries := Figures("Idle worker's statements", "a second", pick(idle, "statements")))
    yield Target("Share of the rate in an empty table", rates.ratio(FULL, EMPTY), at_least=0.8)
    yield Target("Idle, percent of a core", percent[FULL], at_most=percent[EMPTY] + 0.1)
    yield Target("Idle, statements a second", queries[FULL], at_most=queries[EMPTY] + 0.2)
