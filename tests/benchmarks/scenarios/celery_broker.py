"""Celery's broker, on PostgreSQL against Redis.

Celery's prefork worker runs at its defaults, with the same empty task on each broker. PostgreSQL
makes every commit durable, and Redis writes nothing to disk. One process calls `delay()` 2,000
times, and as often again inside one transaction, whose commit is counted. A worker then drains
those tasks, from the first one's start until the last ack is stored. Once it is idle, it gets 300
more at random moments, 75 a second.

A worker's start lasts from the command until its first task begins. That and the memory of its main
process are measured on an empty table, and beside a million tasks that are due in a year.
"""

import time
from statistics import quantiles

from tests.benchmarks import producers
from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures, Target, pick
from tests.benchmarks.scenarios.isolation import celery, redis
from tests.benchmarks.scenarios.lateness import offer_now

COPY_THE_ROW = """
INSERT INTO delayed_queue
    ("pKind", "pKey", payload, "scheduledAt", "scheduledAtInitially", "createdAt")
SELECT "pKind", lpad(n::text, 49, '0'), payload, "scheduledAt" + n, "scheduledAt" + n, "createdAt"
FROM delayed_queue, generate_series(2, {}) n
"""
UNITS = {
    "Drain of empty tasks": "tasks/s",
    "delay() inside a transaction": "calls/s",
    "delay() outside one": "calls/s",
    "From delay() to the start, p50": "ms",
    "From delay() to the start, p99": "ms",
}


def on_postgresql():
    return OURS.but(
        "as Celery's broker",
        producer="celery",
        worker=celery(None, 0).worker,
        unfinished='delayed_queue WHERE "scheduledAt" < extract(epoch FROM now()) * 1000 + 1e9',
        packages=("celery",),
        queues="",
        settings={"BROKER": "delayqueue://", "LOOPS": 0, "CELERY_BROKER_URL": "delayqueue://"},
    )


def send(count):
    """The seconds that each half of the calls takes."""
    from django.db import transaction

    producer = producers.current()
    producer.offer_each([(0, None)])  # which connects
    began = time.time()
    producers.offer_singly(1, count + 1)
    halfway = time.time()
    with transaction.atomic():
        producers.offer_singly(count + 1, 2 * count + 1)
    return halfway - began, time.time() - halfway


def send_for_next_year():
    producers.current().handle.apply_async([0], countdown=365 * 86_400)


def speeds(bench, contender):
    half, single = bench.size(2000), bench.size(300)
    with bench.trial(contender) as trial:
        outside, inside = trial.call(send, half)
        trial.query("ANALYZE")
        worker = trial.start_worker()
        times, done_at = trial.wait_until_done(worker, 2 * half + 1)
        trial.handled.clear()
        sent = trial.call(offer_now, single)
        started, _ = trial.wait_until_done(worker, single)
        worker.stop()
    # The first call also connects.
    late = [1000 * (at - sent_at) for at, sent_at in zip(started, sent, strict=True)][1:]
    cuts = quantiles(late, n=100, method="inclusive")
    values = len(times) / (done_at - min(times)), half / inside, half / outside, cuts[49], cuts[98]
    return {title: round(value, 2) for title, value in zip(UNITS, values, strict=True)}


def start(trial):
    import psutil

    trial.handled.clear()
    trial.call(producers.fill, 1)
    began, worker = time.time(), trial.start_worker()
    worker.wait_for(lambda: len(trial.handled), longest_pause=0.005)
    time.sleep(1)  # in which it could load what is waiting
    megabytes = psutil.Process(worker.pid).memory_info().rss / 1e6
    worker.stop()
    return {"Start": round(trial.handled.times(1)[0] - began, 2), "Memory": round(megabytes)}


def beside_waiting_tasks(bench, contender):
    count, rounds = bench.size(1_000_000), range(bench.rounds or 2)
    with bench.trial(contender) as trial:
        samples = {"An empty table": [start(trial) for _ in rounds]}
        trial.call(send_for_next_year)
        trial.query(COPY_THE_ROW.format(count))
        trial.query("ANALYZE")
        samples[f"{count:,} tasks waiting"] = [start(trial) for _ in rounds]
    for title, unit in (("Start", "s"), ("Memory", "MB")):
        yield (figures := Figures(f"{title} of a worker", unit, pick(samples, title)))
        growth = figures.ratio(*reversed(samples))
        yield Target(f"{title} beside waiting tasks, as a multiple", growth, at_most=1.1)


def run(bench):
    ours = on_postgresql()
    with redis() as url:
        peer = celery(url, 0)
        samples = bench.interleave(lambda each: speeds(bench, each), [ours, peer], rounds=2)
    bounds = {"at_least": 2}, {"at_least": 1.2}, {"at_least": 0.8}, None, {"at_most": 2}
    for (title, unit), bound in zip(UNITS.items(), bounds, strict=True):
        yield (figures := Figures(title, unit, pick(samples, title)))
        if bound:
            yield Target(f"{title}, as a multiple of Redis", figures.ratio(ours, peer), **bound)
    yield from beside_waiting_tasks(bench, ours)
