"""One offer at a time to a group, on PostgreSQL.

One process offers 1,000 messages, each in a transaction of its own, to a plain queue or to 500
ordered groups, with no keys and with keys. No worker is running. The differences are small beside
this machine's noise, so each takes eleven turns, in a table that is truncated before each.
"""

from contextlib import ExitStack

from tests.benchmarks import producers
from tests.benchmarks.contenders import ORDERED, OURS
from tests.benchmarks.results import Figures, Target
from tests.benchmarks.scenarios.offer import KEYED

ORDERED_KEYED = ORDERED.but("with keys", producer="delayqueue_grouped_keyed")


def run(bench):
    count = bench.size(1000)
    with ExitStack() as stack:
        contenders = [OURS, ORDERED, KEYED, ORDERED_KEYED]
        trials = {each.name: stack.enter_context(bench.trial(each)) for each in contenders}

        def measure(name):
            trial = trials[name]
            trial.query("TRUNCATE delayed_queue")
            start, end = trial.call(producers.offer_singly, 0, count)
            trial.expect_unfinished(count)
            return round(count / (end - start))

        samples = bench.interleave(measure, [*trials], rounds=11)
    yield (rates := Figures("One offer", "messages/s", samples))
    yield Target("Share of the rate without a group", rates.ratio(ORDERED, OURS), at_least=0.9)
    yield Target("The same, with new keys", rates.ratio(ORDERED_KEYED, KEYED), at_least=0.9)
