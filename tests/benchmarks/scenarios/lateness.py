"""Lateness.

An idle worker, at its default settings, gets 150 messages that are due at once, at random moments
over two seconds. Then it gets 150 delayed ones, offered ahead and due at random moments over five
seconds, which is the longest polling interval among the peers. Lateness runs from the start of the
offer, or from the due time, to the handler's start.
"""

import random
import time
from datetime import UTC, datetime
from statistics import quantiles

from tests.benchmarks import producers
from tests.benchmarks.bench import TITLES
from tests.benchmarks.contenders import AWA, DJ_QUEUE, OURS, OX, PGQUEUER, PROCRASTINATE, TASKS_DB
from tests.benchmarks.results import Figures, Target, pick

PEERS = [PGQUEUER, AWA, PROCRASTINATE, TASKS_DB, DJ_QUEUE, OX]
ELSEWHERE = {OURS.but(TITLES[name]).name: name for name in ("mariadb", "mysql", "sqlite")}


def moments(count, per_second, lead):
    generator, start = random.Random(count), time.time() + lead
    # Whole milliseconds, so that no contender's rounding counts for or against it.
    return sorted(round(start + generator.uniform(0, count / per_second), 3) for _ in range(count))


def offer_now(count):
    offered = []

    def paced():
        for number, moment in enumerate(moments(count, per_second=75, lead=0.1)):
            time.sleep(max(moment - time.time(), 0))
            offered.append(time.time())
            yield number, None

    producers.current().offer_each(paced())
    return offered


def offer_delayed(count):
    producer = producers.current()
    due = moments(count, per_second=30, lead=0.5 + count / 200)
    producer.offer_each(enumerate(datetime.fromtimestamp(moment, UTC) for moment in due))
    return due


KINDS = {"Offer to handler": offer_now, "Delayed message": offer_delayed}


def percentiles(bench, *where):
    count, sample = bench.size(150), {}
    with bench.trial(*where) as trial:
        worker = trial.start_idle_worker()
        for kind, produce in KINDS.items():
            trial.handled.clear()
            due = trial.call(produce, count)
            handled, _ = trial.wait_until_done(worker, count)
            late = [1000 * (at - due_at) for at, due_at in zip(handled, due, strict=True)]
            cuts = quantiles(late, n=100, method="inclusive")
            sample |= {f"{kind}, p{p}": round(cuts[p - 1], 2) for p in (50, 99)}
    return sample


def run(bench):
    def measure(contender):
        where = (OURS, ELSEWHERE[contender]) if isinstance(contender, str) else (contender,)
        return percentiles(bench, *where)

    samples = bench.interleave(measure, [OURS, *PEERS, *ELSEWHERE])
    for kind, most in zip(KINDS, (0.8, 0.2), strict=True):
        p50, p99 = (
            Figures(key, "ms", pick(samples, key)) for key in (f"{kind}, p50", f"{kind}, p99")
        )
        yield from (p50, p99)
        yield Target(f"{p50.title} on PostgreSQL, in ms", p50[OURS], at_most=5)
        for times in (p50, p99):
            share = max(times.ratio(OURS, peer) for peer in PEERS)
            yield Target(f"{times.title}, as a share of the best peer's", share, at_most=most)
        for name, database in ELSEWHERE.items():
            yield Target(f"{p99.title} on {TITLES[database]}, in ms", p99[name], at_most=250)
