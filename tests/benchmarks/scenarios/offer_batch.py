"""Offers in batches, on PostgreSQL.

One process enqueues 30,000 messages (5,000 for Procrastinate and dj-queue) in batches of 1,000,
encoding each payload as JSON on the way. No worker is running.
"""

from tests.benchmarks import producers
from tests.benchmarks.contenders import AWA, DJ_QUEUE, OURS, PGQUEUER, PROCRASTINATE
from tests.benchmarks.results import Figures, Target
from tests.benchmarks.scenarios.offer import KEYED, offer_rate


def run(bench):
    def measure(contender):
        count = bench.size(30_000 if contender in (OURS, KEYED, PGQUEUER, AWA) else 5000)
        return offer_rate(bench, contender, producers.offer_in_batches, count)

    # As for single offers: right beside PgQueuer, and in more rounds than usual.
    contenders = [KEYED, OURS, PGQUEUER, AWA, PROCRASTINATE, DJ_QUEUE]
    samples = bench.interleave(measure, contenders, rounds=5)
    yield (rates := Figures("Offers in batches", "messages/s", samples))
    yield Target("Times PgQueuer", rates.ratio(OURS, PGQUEUER), at_least=1.3)
