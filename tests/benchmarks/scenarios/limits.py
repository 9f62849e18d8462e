"""Drain under a limit, on PostgreSQL.

The main drain, on a queue whose `concurrency` or `rate` is far above what one worker can do. Then
20,000 messages under `rate="2000/s"`. The first 2,000 may all start at once, so its speed is taken
from the starts after those. The run fails if any second holds more than 2,000 starts.
"""

from tests.benchmarks import producers
from tests.benchmarks.contenders import OURS, jobs_queue
from tests.benchmarks.results import Figures, Target
from tests.benchmarks.scenarios.drain import drain_rates

RATE = 2000
CONCURRENCY, FAR_RATE, TIGHT_RATE = (
    OURS.but(option, queues=jobs_queue(option))
    for option in ("concurrency=10_000", 'rate="1000000/s"', f'rate="{RATE}/s"')
)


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
    yield (rates := drain_rates(bench, [CONCURRENCY, OURS, FAR_RATE]))
    for name, contender in (("concurrency", CONCURRENCY), ("rate", FAR_RATE)):
        share = rates.ratio(contender, OURS)
        yield Target(f"Under `{name}`, share of the plain drain", share, at_least=0.2)
    samples = bench.interleave(lambda each: starts_a_second(bench, each), [TIGHT_RATE])
    yield (starts := Figures("At the limit", "starts/s", samples))
    yield Target("Share of its rate", starts[TIGHT_RATE] / RATE, at_least=0.9)
