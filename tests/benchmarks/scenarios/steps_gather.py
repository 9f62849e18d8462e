"""One gather of 100,000 children, on PostgreSQL.

A parent gathers 10,000 or 100,000 children, which have the handler of the main drain and return
their numbers. It checks every result. The clock runs from the parent's first start until the
database shows it finished, so it includes offering the children, which the plain drain of 100,000
messages beside it does not. The one worker is at its defaults, and its resident memory is sampled
every 20 ms. Growth is linear if a child costs no more in the large gather than in the small one,
give or take a fifth. For memory, that counts what is above the idle worker's.

No child can start until the parent has built and inserted them all. Their acks then also store
their results and count them.
"""

import time

from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures, Target, pick
from tests.benchmarks.trial import PATIENCE

QUEUES = """
import time
from django_delayqueue import Queue
from tests.benchmarks.handled import note

jobs, parents = Queue("jobs"), Queue("parents")

@jobs.handler
def handle(message):
    note(message.payload["number"])
    return message.payload["number"]

@parents.handler
def fan_out(message):
    record(started=time.time())
    numbers = range(message.payload)
    results = message.gather("all", (jobs.child({"number": number}) for number in numbers))
    record(results_are_right=results == list(numbers))
"""
SMALL, LARGE = (OURS.but(f"{size} gather", queues=QUEUES) for size in ("small", "large"))
# Not the children, since counting those would take the database's time from the worker.
PARENT = """SELECT 1 FROM delayed_queue WHERE "pKind" = 'parents|json'"""


def offer_parent(count):
    from django_delayqueue.models import DelayedMessage

    DelayedMessage.objects.offer("parents", count)


def gather(trial, count):
    import psutil

    worker = trial.start_idle_worker()
    process = psutil.Process(worker.pid)
    idle = peak = process.memory_info().rss / 1e6

    def has_finished():
        nonlocal peak
        peak = max(peak, process.memory_info().rss / 1e6)
        return len(trial.handled) >= count and not trial.query(PARENT)

    offered = trial.start_call(offer_parent, count)
    worker.wait_for(has_finished, PATIENCE, "the parent to finish", longest_pause=0.02)
    finished = time.time()
    offered()
    trial.handled.times(count)
    trial.expect_unfinished(0)
    assert len(trial.records(results_are_right=True)) == 1, trial.records()
    assert not worker.descendants(), "Only the worker's own process was measured."
    seconds = finished - min(each["started"] for each in trial.records() if "started" in each)
    return {"rate": count / seconds, "seconds": seconds, "peak": peak, "added": peak - idle}


def run(bench):
    small = bench.size(10_000)
    counts = {OURS.name: 10 * small, SMALL.name: small, LARGE.name: 10 * small}

    def measure(contender):
        count = counts[contender.name]
        with bench.trial(contender) as trial:
            return {"rate": trial.drain(count)} if contender is OURS else gather(trial, count)

    samples = bench.interleave(measure, [OURS, SMALL, LARGE])
    yield (rates := Figures("Drain", "messages/s", pick(samples, "rate")))
    del samples[OURS.name]
    yield (times := Figures("From the parent's start to its end", "s", pick(samples, "seconds")))
    yield Figures("Peak memory", "MB", pick(samples, "peak"))
    yield (added := Figures("Peak memory above the idle worker's", "MB", pick(samples, "added")))
    yield Target("Large gather, share of the plain drain", rates.ratio(LARGE, OURS), at_least=0.4)
    yield Target("Time, for ten times the children", times.ratio(LARGE, SMALL), at_most=12)
    yield Target("Added memory, for ten times the children", added.ratio(LARGE, SMALL), at_most=12)
