"""Jobs of five recorded steps, on PostgreSQL.

One worker process empties a backlog of jobs. Each step adds one to the result of the step before,
and is committed before the next one. The clock runs from the end of the first job's handler until
the database shows every job finished. The backlog is 3,000 jobs, or 1,000 for Absurd and 600 for
DBOS. Both peers keep finished jobs and their steps, as `keep` does, and each of those that keep
them is checked to have five records for every job.

DBOS runs 16 workflows at once, and polls every 10 ms in place of every second. Absurd has 16
threads that each claim ten tasks at a time and poll every 10 ms. Each has a connection of its own,
since the threads of Absurd's `concurrency` would share one.

The handlers' threads spend nearly all their time waiting for their steps' commits. They share
those, so the rate grows with their number.
"""

from tests.benchmarks.contenders import OURS, Contender
from tests.benchmarks.five_steps import STEPS
from tests.benchmarks.results import Figures, Target

THREADS = "16"
QUEUES = """
from django_delayqueue import Queue
from tests.benchmarks.five_steps import add_one, run_job

jobs = Queue("jobs", {})

@jobs.handler
def handle(message):
    run_job(message.payload["number"], lambda name, value: message.step(name, add_one, value))
"""
DEFAULTS = OURS.but("defaults", queues=QUEUES.format(""), backlog=3000)
THREADED = OURS.but(
    f"{THREADS} threads",
    queues=DEFAULTS.queues,
    backlog=DEFAULTS.backlog,
    worker=(*OURS.worker, "--threads", THREADS),
)
KEEPING = THREADED.but("with keep", queues=QUEUES.format("keep=3600"))
RUN_DBOS = ("-m", "tests.benchmarks.producers.dbos_steps")
DBOS = Contender(
    f"DBOS, {THREADS} threads, 10 ms poll",
    producer="dbos_steps",
    worker=(*RUN_DBOS, THREADS),
    unfinished="dbos.workflow_status WHERE status <> 'SUCCESS'",
    backlog=600,
    packages=("dbos",),
    install=(*RUN_DBOS, "install"),
)
RUN_ABSURD = ("-m", "tests.benchmarks.producers.absurd")
ABSURD = Contender(
    f"Absurd, {THREADS} threads, 10 ms poll",
    producer="absurd",
    worker=(*RUN_ABSURD, THREADS),
    unfinished="absurd.t_jobs WHERE state <> 'completed'",
    backlog=1000,
    packages=("absurd-sdk",),
    install=(*RUN_ABSURD, "install"),
)
KEPT_IN = {
    KEEPING.name: "delayed_queue_step",
    DBOS.name: "dbos.operation_outputs",
    ABSURD.name: "absurd.c_jobs",
}


def run(bench):
    def measure(contender):
        count = bench.size(contender.backlog)
        with bench.trial(contender) as trial:
            rate = trial.drain(count)
            table = KEPT_IN.get(contender.name, "delayed_queue_step")
            [(records,)] = trial.query(f"SELECT count(*) FROM {table}")
        if records != (STEPS * count if contender.name in KEPT_IN else 0):
            raise AssertionError(f"{contender} has {records} records after {count} jobs.")
        return rate

    samples = bench.interleave(measure, [DEFAULTS, THREADED, KEEPING, DBOS, ABSURD])
    yield (rates := Figures("Jobs of five steps", "jobs/s", samples))
    for ours in (DEFAULTS, THREADED, KEEPING):
        times = rates[ours] / max(rates[DBOS], rates[ABSURD])
        yield Target(f"Times the faster peer, {ours.name.partition(', ')[2]}", times, at_least=4)
