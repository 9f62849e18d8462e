"""The forecast against a real worker, on PostgreSQL.

Three handlers sleep: for 100 ms, for 10 ms, and for 200 ms on a batch of ten. A worker first makes
their history. Each queue is then given ten seconds of work for two threads, three quarters of it in
one burst and the rest half a second later, and `delayqueue_pipeline forecast` says how late the
last message will start with two threads and with eight. A worker with that many threads then runs
the same load, one queue at a time. The error is the forecast's distance from what was measured.
"""

import io
import json
from dataclasses import replace
from datetime import timedelta

from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures, Target

EXTRAS = ["spark"]
QUEUES = """
import time
from django_delayqueue import Queue

Queue("slow", keep=None).handler(lambda message: time.sleep(0.1))
Queue("quick", keep=None).handler(lambda message: time.sleep(0.01))
Queue("batched", keep=None).handler(batch=10)(lambda messages: time.sleep(0.2))
"""
LOADS = {"slow": ("100 ms", 200), "quick": ("10 ms", 2000), "batched": ("batches", 1000)}
THREADS = (2, 8)
WORST = """
SELECT count(*), max("startedAt" - "scheduledAtInitially")
FROM (SELECT * FROM delayed_queue_archive ORDER BY "finishedAt" DESC LIMIT {count}) AS latest
WHERE "pKind" = '{name}|json'
"""


def offer(name, count, delay):
    from django.utils import timezone

    from django_delayqueue import Offer
    from django_delayqueue.core import registry

    first = timezone.now() + timedelta(seconds=delay)
    times = [first + timedelta(seconds=0.5 * (n >= 0.75 * count)) for n in range(count)]
    registry.declared[name].offer_batch(Offer(n, at=at) for n, at in enumerate(times))


def predict(counts):
    from django.core.management import call_command

    from django_delayqueue.models import DelayedMessage

    for name, count in counts.items():
        offer(name, count, 1800)
    predicted = {}
    for threads in THREADS:
        flags = "--json", "--hours=2", f"--threads={threads}"
        call_command("delayqueue_pipeline", "forecast", *flags, stdout=(output := io.StringIO()))
        for queue in json.loads(output.getvalue())["queues"]:
            worst = max(hour["lateness_seconds"] for hour in queue["hours"])
            predicted[title(queue["queue"], threads, "forecast")] = worst
    DelayedMessage.objects.all().delete()
    return predicted


def title(name, threads, sort):
    return f"{LOADS[name][0]}, {threads} threads, {sort}"


def work(trial, counts, threads):
    """Each queue's worst lateness in seconds, with a worker that is up before the load is due."""
    worker, measured = trial.worker("--threads", threads).wait_until_started(), {}
    for name, count in counts.items():
        trial.call(offer, name, count, 1)
        worker.wait_for(lambda: not trial.unfinished(), 120, f"{name} to drain")
        [(handled, worst)] = trial.query(WORST.format(name=name, count=count))
        assert handled == count
        measured[title(name, threads, "measured")] = worst / 1000
    assert worker.stop() == 0
    return measured


def run(bench):
    counts = {name: bench.size(count, 200) for name, (_, count) in LOADS.items()}

    def turn(contender):
        with bench.trial(contender) as trial:
            work(trial, {name: count // 5 for name, count in counts.items()}, 4)
            figures = trial.call(predict, counts)
            for threads in THREADS:
                figures |= work(trial, counts, threads)
            return figures

    [rounds] = bench.interleave(turn, [replace(OURS, queues=QUEUES)]).values()
    cases = [(name, threads) for name in LOADS for threads in THREADS]
    pairs = [[title(*case, sort) for sort in ("forecast", "measured")] for case in cases]
    samples = {key: [each[key] for each in rounds] for pair in pairs for key in pair}
    yield (lateness := Figures("Worst lateness", "s", samples))
    for case, pair in zip(cases, pairs, strict=True):
        yield Target(title(*case, "error in %"), 100 * abs(lateness.ratio(*pair) - 1), at_most=20)
