"""Drain of many queues, on PostgreSQL.

The main drain, with its 30,000 messages dealt out in turn to 200 or 2,000 queues of one worker.
"""

from tests.benchmarks.contenders import OURS, jobs_queue
from tests.benchmarks.results import Target
from tests.benchmarks.scenarios.drain import drain_rates


def spread_over(count):
    more = f"for number in range(1, {count}):\n    Queue(f'jobs-{{number}}').handler(handle)\n"
    return OURS.but(
        f"{count:,} queues",
        producer="delayqueue_spread",
        queues=jobs_queue() + more,
        settings={"QUEUES": count},
    )


HUNDREDS, THOUSANDS = spread_over(200), spread_over(2000)


def run(bench):
    yield (rates := drain_rates(bench, [OURS, HUNDREDS, THOUSANDS]))
    yield Target("200 queues, share of one's drain", rates.ratio(HUNDREDS, OURS), at_least=0.4)
    yield Target("2,000 queues, times as long as 200", rates.ratio(HUNDREDS, THOUSANDS), at_most=10)
