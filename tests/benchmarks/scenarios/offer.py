"""One offer at a time, on PostgreSQL.

One process enqueues 1,500 messages (400 for dj-queue), each in a transaction of its own. No worker
is running. An offer with a key of the caller's is an upsert, which the peers are not asked for. The
bare INSERT writes six columns of our table, checks nothing and wakes nobody.
"""

from dataclasses import replace

from tests.benchmarks import producers
from tests.benchmarks.contenders import (
    AWA,
    DJ_QUEUE,
    FAST_DJANGO_Q,
    OURS,
    OX,
    PGQUEUER,
    PROCRASTINATE,
    TASKS_DB,
)
from tests.benchmarks.results import Figures, Target

KEYED = OURS.but("with keys", producer="delayqueue_keyed")
BARE = replace(OURS, name="Bare INSERT through Django", producer="bare_insert")
PEERS = [PGQUEUER, AWA, OX, PROCRASTINATE, FAST_DJANGO_Q, TASKS_DB, DJ_QUEUE]


def offer_rate(bench, contender, produce, count):
    with bench.trial(contender) as trial:
        start, end = trial.call(produce, 0, count)
        trial.expect_unfinished(count)
        return round(count / (end - start))


def run(bench):
    def measure(contender):
        count = bench.size(400 if contender is DJ_QUEUE else 1500)
        return offer_rate(bench, contender, producers.offer_singly, count)

    # PgQueuer is close, so it goes right beside ours, and in more rounds than usual.
    samples = bench.interleave(measure, [KEYED, BARE, OURS, *PEERS], rounds=5)
    yield (rates := Figures("One offer", "messages/s", samples))
    yield Target("Times the fastest peer", min(rates.ratio(OURS, p) for p in PEERS), at_least=1.15)
