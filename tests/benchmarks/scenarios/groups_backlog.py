"""One message behind another group's million, on PostgreSQL.

While a worker runs, one ordered group gets 1,000,000 messages in batches of 1,000. Its handler
takes a second for each. Right after the last batch, another group gets one message. Once the whole
backlog is blocked, 21 more follow, a tenth of a second apart and each in a group of its own. The
clock runs from the start of the offer to the handler's start.

Then, in a new database, the backlog and the one message are offered while no worker runs. There the
clock runs from when the worker says that it has started. Each backlog is offered once, so only the
21 messages have a median and a range.
"""

import time

from tests.benchmarks import producers
from tests.benchmarks.contenders import ORDERED
from tests.benchmarks.results import Figures, Target
from tests.benchmarks.scenarios.backlog import DUE
from tests.benchmarks.trial import PATIENCE

QUEUES = """
import time
from django_delayqueue import Groups, Queue
from tests.benchmarks.handled import note

jobs = Queue("jobs", groups=Groups(ordered=True))

@jobs.handler
def handle(message):
    if message.group == "large":
        time.sleep(1)
    else:
        note(message.payload["number"])
"""
# Up to two rows of the large group are not blocked: the one that runs, and the next.
SLOW = ORDERED.but("slow", queues=QUEUES, unfinished=f"(SELECT 1 FROM {DUE} OFFSET 2 LIMIT 1) AS d")
LATER_MESSAGES = 21
JUST_OFFERED, BLOCKED, NO_WORKER = "just offered", "all blocked", "offered before the worker starts"


def offer_others(count, pause):
    offered = []

    def paced():
        for number in range(count):
            time.sleep(pause)
            offered.append(time.time())
            yield number, None

    producers.current().offer_each(paced())
    return offered


def offer_backlog_and_another(count):
    from django_delayqueue import Offer
    from django_delayqueue.models import DelayedMessage

    for numbers in producers.batches(0, count):
        offers = [Offer({"number": number}, group="large") for number in numbers]
        DelayedMessage.objects.offer_batch("jobs", offers)
    return offer_others(1, pause=0)


def waits(trial, worker, since):
    """The milliseconds from each of these times until the handler of its message."""
    count = len(since)
    worker.wait_for(lambda: len(trial.handled) >= count, PATIENCE, "the other groups' messages")
    handled = trial.handled.times(count)
    trial.handled.clear()
    return [1000 * (at - start) for at, start in zip(handled, since, strict=True)]


def run(bench):
    count, samples = bench.size(1_000_000, least=1000), {}
    with bench.trial(SLOW) as trial:
        worker = trial.start_worker().wait_until_started()
        samples[JUST_OFFERED] = waits(trial, worker, trial.call(offer_backlog_and_another, count))
        worker.wait_for(lambda: not trial.unfinished(), PATIENCE, "the backlog to be blocked")
        samples[BLOCKED] = waits(trial, worker, trial.call(offer_others, LATER_MESSAGES, 0.1))
    with bench.trial(SLOW) as trial:
        trial.call(offer_backlog_and_another, count)
        trial.query("ANALYZE")
        worker = trial.start_worker()
        worker.wait_for(lambda: "started" in worker.log, what="its start", longest_pause=0.005)
        samples[NO_WORKER] = waits(trial, worker, [time.time()])
    yield (times := Figures("Time to start, behind a backlog that is", "ms", samples))
    for case, most in [(JUST_OFFERED, 1000), (BLOCKED, 50), (NO_WORKER, 1000)]:
        yield Target(f"Backlog {case}, in ms", times[case], at_most=most)
