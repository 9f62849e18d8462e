"""Drain of ordered groups, on PostgreSQL.

The main drain, beside the same 30,000 messages on a queue with `Groups(ordered=True)`: dealt out in
turn to 500 groups, or each in a group of its own. DBOS gets 3,000 workflows with no steps, dealt
out to 500 partitions of a queue with `partition_concurrency=1`. It polls every 10 ms in place of
its default of a second, and keeps a row for each finished workflow. Every group is checked to have
run in order.

A plain message costs the database one update and one delete. One of an ordered group also costs two
lookups of its group's front, a permit that is inserted and deleted, and an update that unblocks the
next. In a profile of the 500 groups, the worker's time in SQL went 31% to those lookups, 24% to
blocking and unblocking, 18% to the permits, and 27% to the peek, the claim and the ack themselves.
"""

from dataclasses import replace

from tests.benchmarks.contenders import FAST_DBOS, ORDERED, OURS
from tests.benchmarks.results import Target
from tests.benchmarks.scenarios.drain import drain_rates

SINGLES = replace(ORDERED, name=f"{OURS}, a group for each message", groups=10**9)


def run(bench):
    yield (rates := drain_rates(bench, [SINGLES, OURS, ORDERED, FAST_DBOS]))
    yield Target("500 groups, share of the plain drain", rates.ratio(ORDERED, OURS), at_least=0.2)
    yield Target("500 groups, times DBOS", rates.ratio(ORDERED, FAST_DBOS), at_least=10)
    share = rates.ratio(SINGLES, OURS)
    yield Target("A group for each message, share of the plain drain", share, at_least=0.5)
