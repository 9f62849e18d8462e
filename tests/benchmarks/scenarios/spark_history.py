"""Exporting and summarising history with Spark, on PostgreSQL.

The archive gets 100,000 or 1,000,000 messages, spread over ten days. A new `local[*]` session with
a heap of 1 GiB, warmed up with 20,000 rows, exports and then summarises them. Memory is the peak of
the Python driver; the JVM's is bounded by its heap, which is the same for both sizes.
"""

import resource

from tests.benchmarks.results import Figures, Target, pick
from tests.benchmarks.scenarios.spark import PIPELINE, timed

EXTRAS = ["spark"]
FINISH = """
INSERT INTO delayed_queue_archive ("pKind", "pKey", payload, "scheduledAtInitially", "createdAt",
    outcome, "errorSummary", "attemptCount", "startedAt", "finishedAt")
SELECT 'jobs|json', 'order/' || id,
    convert_to(format('{{"order":%s,"email":"%s@example.com","kind":"due"}}', id, id), 'UTF8'),
    at, at, CASE WHEN id % 50 = 0 THEN 'failed' ELSE 'succeeded' END,
    CASE WHEN id % 50 = 0 THEN 'Error ' || id % 7 END, 1, at + id % 997, at + id % 997 + id % 89
FROM generate_series(1::bigint, {count}) AS id,
    LATERAL (SELECT 1700000000000 + id * 864000000 / {count} AS at) AS due;
ANALYZE delayed_queue_archive
"""


def measure(count, warm_up):
    from django.db import connection
    from django.db.models import F, Sum

    from django_delayqueue.models import HourlyStatistic
    from django_delayqueue.spark import session
    from django_delayqueue.spark.history import export
    from django_delayqueue.spark.statistics import summarise

    spark, sql = session(), connection.cursor().execute

    def both(rows, folder):
        sql("TRUNCATE delayed_queue_archive, delayed_queue_statistic")
        sql(FINISH.format(count=rows))
        times = {"export": timed(lambda: export(spark, folder, print))}
        times["stats"] = timed(lambda: summarise(spark, folder, print))
        assert HourlyStatistic.objects.aggregate(n=Sum(F("succeeded") + F("failed")))["n"] == rows
        return times

    both(warm_up, "warm")
    times = both(count, "history")
    return times | {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def run(bench):
    small, large = bench.size(100_000, 200), bench.size(1_000_000, 2000)

    def turn(count):
        with bench.trial(PIPELINE) as trial:
            return trial.call(measure, count, bench.size(20_000))

    samples = bench.interleave(turn, [small, large])
    sized = {f"{int(count):,} rows": rounds for count, rounds in samples.items()}
    for step in ("export", "stats"):
        yield (times := Figures(f"Time for {step}", "s", pick(sized, step)))
        growth = times.ratio(*reversed(sized))
        yield Target(f"Growth of {step} for ten times the rows", growth, at_most=large / small)
    yield (memory := Figures("The driver's memory", "MiB", pick(sized, "memory")))
    yield Target("Growth of the driver's memory", memory.ratio(*reversed(sized)), at_most=1.1)
