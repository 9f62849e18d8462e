"""From an event to its handler, on PostgreSQL.

An idle worker, at its default settings, has 300 workflows that have each recorded a step and wait
for an event. Each is sent one, at random moments over four seconds. The clock runs from the start
of `send_event` until `receive_event` has returned its payload. Beside it, the same worker gets 300
plain messages at such moments, timed from the start of the offer to the handler's start.

An offer waits for two commits: its own and the claim's. An event waits for three. `send_event` is a
transaction that locks the message, reads its events, stores the new one and makes the message due.
After the claim, the handler reads its records, and commits the end of its wait before it goes on.
"""

import time
from statistics import quantiles

from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures, Target, pick
from tests.benchmarks.scenarios.lateness import moments, offer_now

QUEUES = f"""{OURS.queues}
flows = Queue("flows")

@flows.handler
def wait(message):
    number = message.step("first", int, message.key)
    if message.receive_event("go") != number:
        record(wrong_event=number)
    note(number)
"""
BOTH = OURS.but("with workflows", queues=QUEUES)
OFFER, EVENT = f"{OURS}, offer", f"{OURS}, send_event"
WAITING = """SELECT count(*) FROM delayed_queue WHERE "waitsFor" = 'receive/go'"""


def offer_workflows(count):
    from app.queues import flows

    for number in range(count):
        flows.offer({}, key=str(number))


def send_events(count):
    from app.queues import flows
    from django.db import connection

    connection.ensure_connection()  # as the plain producer has
    sent = []
    for number, moment in enumerate(moments(count, per_second=75, lead=0.1)):
        time.sleep(max(moment - time.time(), 0))
        sent.append(time.time())
        assert flows.send_event(str(number), "go", number)
    return sent


def run(bench):
    count = bench.size(300)
    with bench.trial(BOTH) as trial:
        worker = trial.start_idle_worker()

        def measure(way):
            trial.handled.clear()
            if way == EVENT:
                trial.call(offer_workflows, count)
                worker.wait_for(lambda: trial.query(WAITING)[0][0] == count, what="all to wait")
            since = trial.call(send_events if way == EVENT else offer_now, count)
            handled, _ = trial.wait_until_done(worker, count)
            late = [1000 * (at - start) for at, start in zip(handled, since, strict=True)]
            cuts = quantiles(late, n=100, method="inclusive")
            return {p: round(cuts[p - 1], 2) for p in (50, 99)}

        samples = bench.interleave(measure, [OFFER, EVENT], rounds=5)
        assert not [each for each in trial.records() if "wrong_event" in each]
    yield (p50 := Figures("To the handler, p50", "ms", pick(samples, 50)))
    yield Figures("To the handler, p99", "ms", pick(samples, 99))
    yield Target("p50, times that of an offer", p50.ratio(EVENT, OFFER), at_most=2)
