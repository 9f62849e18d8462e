"""What waking a worker costs the producers, on PostgreSQL.

Eight processes each offer 600 messages, one at a time, while a worker handles them: once with
notifications, and once with `NOTIFY` off, so that the worker polls.
"""

from pathlib import Path

from tests.benchmarks import producers
from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures, Target
from tests.support.records import record
from tests.support.waiting import wait_until

PRODUCERS = 8
SILENT = OURS.but("NOTIFY off", settings={"DELAYQUEUE": {"NOTIFY": False}})


def produce(start, stop, go_file):
    producers.current()
    record(ready=True)
    wait_until(Path(go_file).exists, longest_pause=0.005)
    return producers.offer_singly(start, stop)


def run(bench):
    each = bench.size(600)

    def measure(contender):
        with bench.trial(contender) as trial:
            worker = trial.start_idle_worker()
            calls = [
                trial.start_call(produce, number * each, (number + 1) * each, "go")
                for number in range(PRODUCERS)
            ]
            trial.wait_for_records(PRODUCERS, ready=True)
            trial.add_file("go", "")
            starts, ends = zip(*(result() for result in calls), strict=True)
            trial.wait_until_done(worker, PRODUCERS * each)
            return round(PRODUCERS * each / (max(ends) - min(starts)))

    # The noise of one round is larger than the target.
    samples = bench.interleave(measure, [OURS, SILENT], rounds=9)
    yield (rates := Figures("Eight producers", "offers/s", samples))
    yield Target("Cost of waking, in percent", 100 * (1 - rates.ratio(OURS, SILENT)), at_most=10)
