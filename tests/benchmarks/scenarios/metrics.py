"""What live metrics cost the plain drain, on PostgreSQL.

The drain, with `METRICS` on and off. The difference is small beside this machine's noise, so the
two take fifteen turns each.
"""

from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures, Target

WITHOUT = OURS.but("no metrics", settings={"DELAYQUEUE": {"METRICS": False}})


def run(bench):
    def drain(contender):
        with bench.trial(contender) as trial:
            return trial.drain(bench.size(2 * contender.backlog))

    samples = bench.interleave(drain, [OURS, WITHOUT], rounds=15)
    yield (rates := Figures("Drain of 60,000 messages", "messages/s", samples))
    yield Target("Times the drain without metrics", rates.ratio(OURS, WITHOUT), at_least=0.97)
