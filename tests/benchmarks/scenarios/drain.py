"""Drain on PostgreSQL.

One worker empties a backlog, with a handler that appends a line to a file. The clock runs from the
first handler's start until the database shows every message finished. The backlog is 30,000
messages, or 400 for django-tasks-db. PgQueuer and django-tasks-db keep a row for each finished
job, as `keep` does.
"""

from tests.benchmarks.contenders import FAST_PGQUEUER, OURS, TASKS_DB, jobs_queue
from tests.benchmarks.results import Figures, Target

KEEPING = OURS.but("with keep", queues=jobs_queue("keep=3600"))


def drain_rates(bench, contenders, database="postgresql", title="Drain"):
    def measure(contender):
        with bench.trial(contender, database) as trial:
            return trial.drain(bench.size(contender.backlog))

    return Figures(title, "messages/s", bench.interleave(measure, contenders))


def run(bench):
    yield (rates := drain_rates(bench, [OURS, KEEPING, FAST_PGQUEUER, TASKS_DB]))
    yield Target("Times PgQueuer", rates.ratio(OURS, FAST_PGQUEUER), at_least=3)
    yield Target("Times PgQueuer, with keep", rates.ratio(KEEPING, FAST_PGQUEUER), at_least=2)
    yield Target("Times django-tasks-db", rates.ratio(OURS, TASKS_DB), at_least=10)
