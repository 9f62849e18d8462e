"""A queue that runs at its rate, on PostgreSQL.

20,000 messages under `rate="2000/s"`. The first 2,000 may all start at once, so the speed is taken
from the starts after those. The run fails if any second holds more than 2,000 starts.
"""

from tests.benchmarks import producers
from tests.benchmarks.contenders import OURS, jobs_queue
from tests.benchmarks.results import Figures, Target

RATE = 2000
LIMITED = OURS.but(f"{RATE} a second", queues=jobs_queue(f'rate="{RATE}/s"'))


def starts_a_second(bench, contender):
    count = RATE * bench.size(10, least=2)
    with bench.trial(contender) as trial:
        trial.call(producers.fill, count)
        starts = sorted(trial.wait_until_done(trial.start_worker(), count)[0])
    # Each start is paired with the one whose share of the rate it took over.
    gaps = [late - early for early, late in zip(starts, starts[RATE:], strict=False)]
    if min(gaps) < 1:
        raise AssertionError(f"{RATE + 1} messages started within {min(gaps):.3f} s.")
    return round(RATE * len(gaps) / sum(gaps))


def run(bench):
    samples = bench.interleave(lambda each: starts_a_second(bench, each), [LIMITED])
    yield (starts := Figures("At the limit", "starts/s", samples))
    yield Target("Share of its rate", starts[LIMITED] / RATE, at_least=0.9)
