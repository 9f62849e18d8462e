"""The README's figures: beside the best peers on PostgreSQL, and Celery on Redis.

One worker drains a backlog, as in `drain`, with each of three handlers. The empty one appends a
line to a file. The second also inserts a row with the ORM and reads it back, on four threads, or
in Celery's process for each core. The third connects to a loopback server that answers after
100 ms. Each worker runs 200 of those at once, so none can pass 2,000 a second: Celery on threads,
and the others as coroutines. django-tasks-db runs only one at a time. Ours is at its defaults, and
PgQueuer and awa are tuned for throughput. Redis writes nothing to disk.

The offers are those of `offer` and `offer_batch`, in two turns like the drains. The times are those
of `lateness`, in one turn.
"""

from contextlib import contextmanager
from dataclasses import replace

from tests.benchmarks import producers, work
from tests.benchmarks.contenders import (
    AWA,
    FAST_AWA,
    FAST_PGQUEUER,
    OURS,
    PGQUEUER,
    RUN_AWA,
    RUN_PGQUEUER,
    TASKS_DB,
)
from tests.benchmarks.results import Figures, Table, pick, rounded
from tests.benchmarks.scenarios import lateness
from tests.benchmarks.scenarios.isolation import celery, redis
from tests.support.servers import free_port

QUEUES = """
from django_delayqueue import Queue
from tests.benchmarks import work

async def ahandle(message):
    await work.ahandle(message.payload["number"])

def handle(message):
    work.handle(message.payload["number"])

Queue("jobs").handler(ahandle if work.WORK == "network" else handle)
"""
AT_ONCE, CELERY = str(work.AT_ONCE), "Celery on Redis"
AT_DEFAULTS = {each.name: each for each in (replace(OURS, queues=QUEUES), PGQUEUER, AWA)}
AT_DEFAULTS |= {CELERY: None, TASKS_DB.name: TASKS_DB}
TUNED = {PGQUEUER.name: FAST_PGQUEUER, AWA.name: FAST_AWA}
WAITING = {
    PGQUEUER.name: (*RUN_PGQUEUER, str(work.AT_ONCE // 10), AT_ONCE),
    AWA.name: (*RUN_AWA, AT_ONCE, "10"),
    CELERY: (*celery(None, 0).worker, "--pool=threads", f"--concurrency={AT_ONCE}"),
}
DRAINS = {
    "empty": "Messages a second, with an empty handler",
    "orm": "With a handler that uses the ORM",
    "network": "With a handler that waits 100 ms on the network",
}
# For each of those, enough to keep a contender busy for a second or two.
BACKLOGS = {
    OURS.name: (30_000, 2000, 3000),
    PGQUEUER.name: (15_000, 2000, 3000),
    AWA.name: (8000, 2000, 3000),
    CELERY: (2000, 1200, 1500),
    TASKS_DB.name: (300, 250, 12),
}
SINGLY, IN_BATCHES = "Offers a second, one at a time", "Offers a second, in batches"
TIMES = {
    "Delayed message, p99": "Lateness of a delayed message, p99 in ms",
    "Offer to handler, p99": "From offer to handler, p99 in ms",
}


@contextmanager
def contender_named(name):
    """At its defaults. Celery gets a Redis of its own, as the others get a database."""
    if name != CELERY:
        yield AT_DEFAULTS[name]
        return
    with redis() as url:
        peer = celery(url, 0)
        # Or it would connect to the database anew for each task.
        reusing = {"MORE_FOR_CELERY": {"CELERY_DB_REUSE_MAX": 10**9}}
        yield replace(peer, settings=peer.settings | reusing)


def rates(bench, name):
    sample, port = {}, str(free_port())
    with contender_named(name) as contender, bench.trial(TUNED.get(name, contender)) as trial:
        if name in TUNED:  # which keep their tables outside Django's migrations
            trial.run(*OURS.install)
        trial.start("-m", work.__name__, port).wait_for_log("Listening")
        for (kind, title), backlog in zip(DRAINS.items(), BACKLOGS[name], strict=True):
            trial.env |= {"WORK": kind, "WORK_PORT": port}
            if kind == "network" and name in WAITING:
                trial.contender = replace(trial.contender, worker=WAITING[name])
            sample[title] = trial.drain(bench.size(backlog, least=10))
        offers = {SINGLY: (producers.offer_singly, bench.size(1000))}
        if name not in (CELERY, TASKS_DB.name):
            offers[IN_BATCHES] = producers.offer_in_batches, bench.size(20_000)
        for title, (produce, count) in offers.items():
            start, end = trial.call(produce, 0, count)
            sample[title] = round(count / (end - start))
    return sample


def times(bench, name):
    with contender_named(name) as contender:
        found = lateness.percentiles(bench, contender)
    return {title: found[key] for key, title in TIMES.items()}


def row(title, samples):
    measured = {name: rounds for name, rounds in samples.items() if title in rounds[0]}
    figures = Figures(title, "", pick(measured, title))
    return [title, *(rounded(figures[name]) if name in measured else "" for name in samples)]


def run(bench):
    names = list(AT_DEFAULTS)
    fast = bench.interleave(lambda name: rates(bench, name), names, rounds=2)
    prompt = bench.interleave(lambda name: times(bench, name), names, rounds=1)
    rows = [row(title, fast) for title in (*DRAINS.values(), SINGLY, IN_BATCHES)]
    yield Table(["", *names], rows + [row(title, prompt) for title in TIMES.values()])
