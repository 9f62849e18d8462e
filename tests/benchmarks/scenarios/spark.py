"""The Spark pipeline, on PostgreSQL.

A new `local[*]` session with a heap of 1 GiB, warmed up with 20,000 rows, writes 100,000 or
1,000,000 messages that each have a key, a struct of three fields and a time. The bare writer gets
the same frame, turns the struct into JSON in Spark, and for each Arrow batch runs a COPY into a
temporary table and one upsert into the same table, checking nothing. Straight after our write,
every tenth message is cancelled through the writer. As many messages as were written are then put
in the archive, spread over ten days, and exported and summarised. Memory is the peak of the Python
driver; the JVM's is bounded by its heap, which is the same for both sizes.
"""

import resource
import time
from dataclasses import replace

from tests.benchmarks.contenders import OURS
from tests.benchmarks.results import Figures, Target, pick

EXTRAS = ["spark"]
QUEUES = 'from django_delayqueue import Queue\njobs = Queue("jobs", keep=None)'
PIPELINE = replace(OURS, queues=QUEUES)
CANCEL_EVERY = 10

UPSERT = """
INSERT INTO delayed_queue ("pKind", "pKey", payload, "payloadIsJson", "scheduledAt",
    "scheduledAtInitially", "createdAt")
SELECT 'jobs|json', key, convert_to(payload, 'UTF8'), true, at, at, 0 FROM staged ORDER BY key
ON CONFLICT ("pKind", "pKey") DO UPDATE SET payload = excluded.payload,
    "scheduledAt" = excluded."scheduledAt", "scheduledAtInitially" = excluded."scheduledAt"
"""
FINISH = """
INSERT INTO delayed_queue_archive ("pKind", "pKey", payload, "scheduledAtInitially", "createdAt",
    outcome, "errorSummary", "attemptCount", "startedAt", "finishedAt")
SELECT 'jobs|json', 'order/' || id,
    convert_to(format('{{"order":%s,"email":"%s@example.com","kind":"due"}}', id, id), 'UTF8'),
    at, at, CASE WHEN id % 50 = 0 THEN 'failed' ELSE 'succeeded' END,
    CASE WHEN id % 50 = 0 THEN 'Error ' || id % 7 END, 1, at + id % 997, at + id % 997 + id % 89
FROM generate_series(1::bigint, {count}) AS id,
    LATERAL (SELECT 1700000000000 + id * 864000000 / {count} AS at) AS due;
TRUNCATE delayed_queue RESTART IDENTITY;
ANALYZE delayed_queue_archive
"""


def bare_source(parameters):
    import io

    import psycopg
    from pyarrow import csv
    from pyspark.sql.datasource import DataSource, DataSourceArrowWriter, WriterCommitMessage

    class Writer(DataSourceArrowWriter):
        def write(self, batches):
            with psycopg.connect(**parameters) as line:
                line.execute(
                    "CREATE TEMP TABLE staged (key text, payload text, at bigint) "
                    "ON COMMIT DELETE ROWS"
                )
                for batch in batches:
                    csv.write_csv(batch, text := io.BytesIO())
                    with line.cursor().copy("COPY staged FROM STDIN (FORMAT csv, HEADER)") as copy:
                        copy.write(text.getbuffer())
                    line.execute(UPSERT)
                    line.commit()
            return WriterCommitMessage()

    class Bare(DataSource):
        def writer(self, schema, overwrite):
            return Writer()

    return Bare


def measure(count, warm_up, bare_first):
    from django.db import connection
    from django.db.models import F, Sum

    from django_delayqueue.models import DelayedMessage, HourlyStatistic
    from django_delayqueue.spark import session
    from django_delayqueue.spark.export import export
    from django_delayqueue.spark.statistics import summarise

    spark, sql = session(), connection.cursor().execute
    given = connection.get_connection_params()
    spark.dataSource.register(
        bare_source({n: given[n] for n in ("dbname", "user", "host", "port")})
    )

    def write(rows, bare):
        frame = spark.range(rows).selectExpr(
            "concat('order/', id) AS key",
            "named_struct('order', id, 'email', concat(id, '@example.com'), 'kind', 'due') payload",
            "timestamp_millis(4102444800000 + id * 50) AS scheduled_at",
        )
        if bare:
            frame = frame.selectExpr("key", "to_json(payload) p", "unix_millis(scheduled_at) at")
        sql("TRUNCATE delayed_queue RESTART IDENTITY")
        sql("CHECKPOINT")
        writer = frame.write.format("Bare" if bare else "delayqueue").mode("append")
        seconds = timed(lambda: writer.save(queue="jobs"))
        assert DelayedMessage.objects.count() == rows
        return seconds

    def cancel(rows):
        frame = spark.range(0, rows, CANCEL_EVERY).selectExpr("concat('order/', id) AS key")
        writer = frame.write.format("delayqueue").mode("append")
        seconds = timed(lambda: writer.save(queue="jobs", action="cancel"))
        assert DelayedMessage.objects.count() == rows - rows // CANCEL_EVERY
        return seconds

    def everything(rows):
        times = {}
        for bare in (bare_first, not bare_first):
            times["bare" if bare else "write"] = write(rows, bare)
            if not bare:
                times["cancel"] = cancel(rows)
        sql("TRUNCATE delayed_queue_archive, delayed_queue_statistic")
        sql(FINISH.format(count=rows))
        times["export"] = timed(lambda: export(spark, f"history{rows}", print))
        times["stats"] = timed(lambda: summarise(spark, f"history{rows}", print))
        assert HourlyStatistic.objects.aggregate(n=Sum(F("succeeded") + F("failed")))["n"] == rows
        return times

    everything(warm_up)
    return everything(count) | {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def timed(step):
    start = time.monotonic()
    step()
    return time.monotonic() - start


def run(bench):
    small, large = bench.size(100_000, 200), bench.size(1_000_000, 2000)
    turns = []

    def turn(count):
        turns.append(count)
        with bench.trial(PIPELINE) as trial:
            return trial.call(measure, count, bench.size(20_000), turns.count(count) % 2 == 0)

    samples = bench.interleave(turn, [small, large])
    rates = {
        title: [large / sample[step] for sample in samples[str(large)]]
        for step, title in (("write", PIPELINE.name), ("bare", "bare COPY and upsert"))
    }
    yield (writes := Figures(f"Writing {large:,} rows", "rows/s", rates))
    yield Target("Share of the bare rate", writes.ratio(*rates), at_least=0.7)
    cancelled = large // CANCEL_EVERY
    rates = {
        "cancel": [cancelled / sample["cancel"] for sample in samples[str(large)]],
        "write": rates[PIPELINE.name],
    }
    yield (cancels := Figures(f"Cancelling {cancelled:,} of them", "rows/s", rates))
    yield Target("Cancelling, as a share of the write rate", cancels.ratio(*rates), at_least=0.5)
    sized = {f"{int(count):,} rows": rounds for count, rounds in samples.items()}
    for step in ("write", "export", "stats"):
        yield (times := Figures(f"Time for {step}", "s", pick(sized, step)))
        growth = times.ratio(*reversed(sized))
        yield Target(f"Growth of {step} for ten times the rows", growth, at_most=large / small)
    yield (memory := Figures("The driver's memory", "MiB", pick(sized, "memory")))
    yield Target("Growth of the driver's memory", memory.ratio(*reversed(sized)), at_most=1.1)
