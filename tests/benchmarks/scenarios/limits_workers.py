"""Many workers on one limited queue, on PostgreSQL.

Two workers, or sixteen, share 1,000 messages on a queue with `concurrency=4` and a handler that
sleeps for 10 ms. The processor time is that of all the workers together, from the offer until the
last ack. They have started and settled before that.
"""

import time

from tests.benchmarks import producers
from tests.benchmarks.contenders import OURS, jobs_queue
from tests.benchmarks.results import Figures, Target, pick
from tests.benchmarks.scenarios.idle import processor_seconds

SLEEPING = jobs_queue("concurrency=4") + "    time.sleep(0.01)\nimport time\n"
FEW, MANY = (OURS.but(f"{count} workers", queues=SLEEPING) for count in (2, 16))
WORKERS = {FEW.name: 2, MANY.name: 16}


def share_the_work(bench, contender):
    count = bench.size(1000)
    with bench.trial(contender) as trial:
        workers = [trial.start_worker() for _ in range(WORKERS[contender.name])]
        for worker in workers:
            worker.wait_for_log("started on")
        time.sleep(2)
        before = sum(map(processor_seconds, workers))
        trial.call(producers.fill, count)
        times, done_at = trial.wait_until_done(workers[0], count)
        used = sum(map(processor_seconds, workers)) - before
    return {"processor": round(used, 2), "rate": round(count / (done_at - min(times)))}


def run(bench):
    samples = bench.interleave(lambda each: share_the_work(bench, each), [FEW, MANY])
    yield (used := Figures("Processor time", "s", pick(samples, "processor")))
    yield Figures("Drain", "messages/s", pick(samples, "rate"))
    yield Target("Times the processor time of two workers", used.ratio(MANY, FEW), at_most=2)
