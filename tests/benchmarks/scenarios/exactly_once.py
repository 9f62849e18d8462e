"""Exactly-once on PostgreSQL.

The handler inserts one row a message, which commits with the ack: 2,000 messages one by one, or
30,000 through a batch handler and `bulk_create`. The bare loop runs the same transactions in Django
with no queue: the same INSERT, and a raw DELETE by primary key in place of the ack. A loop of the
INSERTs alone shows what the ack itself costs.

The worker sends one statement more than the bare loop in each transaction. It sets the idle limit
after which the server frees the locks of a worker that has frozen.
"""

import time

from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures, Target

QUEUE = """
from django_delayqueue import Queue
from tests.benchmarks.handled import note
from tests.benchmarks.models import Effect

jobs = Queue("jobs", delivery="exactly-once")
"""
ONE = """
@jobs.handler
def handle(message):
    note(Effect.objects.create(number=message.payload["number"]).number)
"""
MANY = """
@jobs.handler(batch=500)
def handle(messages):
    for effect in Effect.objects.bulk_create(Effect(number=m.payload["number"]) for m in messages):
        note(effect.number)
"""
SINGLE = OURS.but("one by one", queues=QUEUE + ONE, backlog=2000)
BATCHED = OURS.but("batches of 500", queues=QUEUE + MANY)
BARE, INSERTS = "Bare loop, INSERT and DELETE", "Bare loop, INSERT alone"


def bare_loop(count, deleting):
    from django.db import connection, transaction

    from tests.benchmarks.models import Effect

    stand_ins = Effect.objects.bulk_create(Effect(number=-1) for _ in range(count))
    cursor, start = connection.cursor(), time.time()
    for number, stand_in in enumerate(stand_ins):
        with transaction.atomic():
            Effect.objects.create(number=number)
            if deleting:
                cursor.execute("DELETE FROM benchmarks_effect WHERE id = %s", [stand_in.pk])
    return round(count / (time.time() - start))


def run(bench):
    def measure(contender):
        if contender in (BARE, INSERTS):
            with bench.trial(OURS) as trial:
                return trial.call(bare_loop, bench.size(SINGLE.backlog), contender == BARE)
        with bench.trial(contender) as trial:
            rate = trial.drain(count := bench.size(contender.backlog))
            effects = trial.query("SELECT count(*), count(DISTINCT number) FROM benchmarks_effect")
            assert effects == [(count, count)], f"{count} messages left {effects}"
            return rate

    samples = bench.interleave(measure, [SINGLE, BATCHED, BARE, INSERTS])
    yield (rates := Figures("Exactly-once", "messages/s", samples))
    yield Target("Share of the bare loop, one by one", rates.ratio(SINGLE, BARE), at_least=0.8)
    yield Target("Times the bare loop, in batches", rates.ratio(BATCHED, BARE), at_least=10)
