"""Drain beside ten million future messages, on PostgreSQL.

The main drain, in an otherwise empty table and in one where the same queue holds 10,000,000
messages that are not yet due, spread over a priority above, at and below that of the drain.
"""

from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures, Target

FUTURE = 4_102_444_800_000  # The year 2100, in epoch milliseconds.
# The conditions on the leading columns let the index find the rows.
DUE = f"""delayed_queue WHERE "pKind" = 'jobs|json' AND priority = 0 AND "scheduledAt" < {FUTURE}"""
EMPTY = OURS.but("empty table", unfinished=DUE)
FULL = OURS.but("full table", unfinished=DUE)
FILL = """
INSERT INTO delayed_queue
    ("pKey", "pKind", payload, priority, "scheduledAt", "scheduledAtInitially", "createdAt")
SELECT 'future/' || lpad(n::text, 10, '0'), 'jobs|json', '{{}}', n % 3 - 1, at, at, 0
FROM generate_series(1::bigint, {count}) AS n, LATERAL (SELECT {future} + n AS at) AS due
"""


def run(bench):
    count = bench.size(10_000_000)
    with bench.trial(EMPTY) as empty, bench.trial(FULL) as full:
        full.query(FILL.format(count=count, future=FUTURE))
        trials = {EMPTY.name: empty, FULL.name: full}
        for trial in trials.values():  # Or autovacuum would do it during a measurement.
            trial.query("VACUUM")
        full.query("CHECKPOINT")
        samples = bench.interleave(
            lambda name: trials[name].drain(bench.size(OURS.backlog)), [*trials]
        )
    yield (rates := Figures("Drain", "messages/s", samples))
    yield Target("Share of the rate in an empty table", rates.ratio(FULL, EMPTY), at_least=0.8)
