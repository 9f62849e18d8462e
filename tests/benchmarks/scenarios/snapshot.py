"""Steady traffic under a long-open snapshot, on PostgreSQL.

A transaction at REPEATABLE READ stays open, so that vacuum can remove nothing. For five minutes a
producer keeps up to 5,000 messages ahead of one worker. Each fifth of that time has its own rate.
"""

import time
from collections import Counter
from contextlib import closing

from tests.benchmarks import producers
from tests.benchmarks.contenders import OURS
from tests.benchmarks.handled import Handled
from tests.benchmarks.results import Figures, Target
from tests.support.databases import connect

AHEAD = 5000


def keep_ahead(seconds):
    producer, handled = producers.current(), Handled()
    start, offered = time.time(), 0
    while time.time() < start + seconds:
        if offered + producers.BATCH - len(handled) > AHEAD:
            time.sleep(0.005)
        else:
            producer.offer_batches([range(offered, offered + producers.BATCH)])
            offered += producers.BATCH
    return start, offered


def run(bench):
    seconds = bench.size(300, least=5)
    part = seconds / 5
    with bench.trial(OURS) as trial, closing(connect(trial.url)) as reader:
        worker = trial.start_idle_worker()
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        reader.execute("SELECT 1")  # The first query takes the snapshot.
        start, offered = trial.call(keep_ahead, seconds)
        times, _ = trial.wait_until_done(worker, offered)
    counts = Counter((at - start) // part for at in times)
    rates = {f"{OURS}, to {(n + 1) * part:g} s": [counts[n] / part] for n in range(5)}
    yield Figures("Under an open snapshot", "messages/s", rates)
    yield Target("The last fifth as a share of the first", counts[4] / counts[0], at_least=0.5)
