"""Drain when every message fails, on PostgreSQL.

The main drain, with a handler that appends its line and then raises an error whose text names the
message. Each is due again in an hour. The clock stops when every row has its failure stored.
"""

from tests.benchmarks.contenders import OURS, jobs_queue
from tests.benchmarks.results import Target
from tests.benchmarks.scenarios.drain import drain_rates

RAISE = """    raise ConnectionError(f"No answer about order {message.payload['number']}.")\n"""
FAILING = OURS.but(
    "every message fails",
    queues=jobs_queue("retry=lambda failures, error: 3600") + RAISE,
    unfinished='delayed_queue WHERE "failureCount" = 0',
)


def run(bench):
    yield (rates := drain_rates(bench, [OURS, FAILING]))
    yield Target("Share of the plain drain", rates.ratio(FAILING, OURS), at_least=0.2)
