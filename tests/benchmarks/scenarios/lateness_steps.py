"""Where the time from offer to handler goes, on PostgreSQL.

Each step is timed alone, 300 times, with a pause before each so that the processes are as cold as
an idle worker's. The bare commit is an INSERT of one integer through the driver, with no queue. Any
durable queue pays for two: one for the offer, and one for the claim.
"""

import time
from statistics import median

from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures

PAUSE = 0.01


def time_steps(count):
    from django.db import connection

    from django_delayqueue.db.store import Store
    from django_delayqueue.lifecycle.claim import claim_due, next_due

    store, times = Store.of("jobs"), {}
    connection.ensure_connection()

    def timed(name, step, *arguments, **options):
        time.sleep(PAUSE)
        start = time.perf_counter()
        result = step(*arguments, **options)
        times.setdefault(name, []).append(1000 * (time.perf_counter() - start))
        return result

    for _ in range(count):
        insert = "INSERT INTO benchmarks_effect (number) VALUES (1)"
        timed("a bare commit", connection.connection.execute, insert)
        timed("the offer, with its NOTIFY", store.queue.offer, {"number": 1})
        heads = timed("the worker's look at the index", next_due, store)
        claimed = timed("the worker's claim", claim_due, store, heads, 4, lease_ms=30_000)
        assert claimed.leases[0].envelope().ack()
    return {name: [median(each)] for name, each in times.items()}


def run(bench):
    with bench.trial(OURS) as trial:
        yield Figures("Median time of", "ms", trial.call(time_steps, bench.size(300)))
