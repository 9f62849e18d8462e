"""Drain on PostgreSQL.

One worker empties a backlog, with a handler that appends a line to a file. The clock runs from the
first handler's start until the database shows every message finished. For awa it stops at
the last handler. The backlog is 30,000 messages for django-delayqueue and PgQueuer, 15,000 for awa,
and 400 to 1,000 for the others. All the peers but django-q2 keep a row for each finished job, as
`keep` does.
"""

from tests.benchmarks.contenders import (
    FAST_AWA,
    FAST_DJ_QUEUE,
    FAST_DJANGO_Q,
    FAST_OX,
    FAST_PGQUEUER,
    FAST_PROCRASTINATE,
    OURS,
    TASKS_DB,
    jobs_queue,
)
from tests.benchmarks.results import Figures, Target

KEEPING = OURS.but("with keep", queues=jobs_queue("keep=3600"))
PEERS = [FAST_PGQUEUER, FAST_AWA, FAST_DJANGO_Q, FAST_PROCRASTINATE, FAST_DJ_QUEUE, FAST_OX]


def run(bench):
    def measure(contender):
        with bench.trial(contender) as trial:
            return trial.drain(bench.size(contender.backlog))

    samples = bench.interleave(measure, [KEEPING, OURS, *PEERS, TASKS_DB])
    yield (rates := Figures("Drain", "messages/s", samples))
    yield Target("Times PgQueuer", rates.ratio(OURS, FAST_PGQUEUER), at_least=5)
    yield Target("Times PgQueuer, with keep", rates.ratio(KEEPING, FAST_PGQUEUER), at_least=2)
    yield Target("Times django-tasks-db", rates.ratio(OURS, TASKS_DB), at_least=10)
