import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from pyspark import TaskContext
from pyspark.errors import StreamingQueryException

from django_delayqueue import JSON, Bytes, Offer, Queue, Text
from django_delayqueue.models import DelayedMessage
from django_delayqueue.models.pipeline import StagedChunk
from django_delayqueue.spark import register
from django_delayqueue.spark.sessions import DelayQueueSource, install
from tests.support.waiting import wait_until
from tests.testapp.models import OwnMessage

pytestmark = pytest.mark.spark

AT = datetime(2031, 3, 9, 2, 30, 0, 123000, tzinfo=UTC)


def write(rows, queue, **options):
    rows.write.format("delayqueue").mode("append").save(queue=queue, **options)


def read(spark, **options):
    return spark.read.format("delayqueue").load(**options)


def test_rows_go_in_despite_a_failed_task_and_come_out_again(spark, tmp_path, database):
    class Flaky(DelayQueueSource):
        def writer(self, schema, overwrite):
            writer = super().writer(schema, overwrite)
            write = writer.write

            def fail_half_way(batches):
                task = TaskContext.get()
                if (task.partitionId(), task.attemptNumber()) == (1, 0):
                    write(batch[:100] for batch in islice(batches, 1))
                    (tmp_path / "failed").touch()
                    raise RuntimeError("injected")
                return write(batches)

            writer.write = fail_half_way
            return writer

    jobs = Queue("jobs")
    jobs.offer("old", key="007")
    Queue("other").offer("x" * 20_000, key="007", headers={"a": "é"})
    install(spark, Flaky)
    rows = spark.range(0, 600, numPartitions=2).selectExpr(
        "lpad(id, 3, '0') AS key",
        "named_struct('n', id, 'text', 'é😀') AS payload",
        f"timestamp_millis({int(AT.timestamp() * 1000)} + id * 1000) AS scheduled_at",
        "id % 3 AS priority",
    )
    write(rows, "jobs")

    assert (tmp_path / "failed").exists()
    stored = DelayedMessage.objects.in_queue(jobs).order_by("pKey")
    assert [(m.pKey, json.loads(m.payload), m.scheduledAt, m.priority) for m in stored] == [
        (f"{n:03}", {"n": n, "text": "é😀"}, AT + timedelta(seconds=n), n % 3) for n in range(600)
    ]

    found = read(spark, partitions=3).selectExpr("*", "unix_millis(due_at) AS ms").collect()
    assert sorted((r.id, r.queue, r.key, r.payload, r.ms) for r in found) == [
        (m.id, m.queue_name, m.pKey, m.payload, round(m.scheduledAt.timestamp() * 1000))
        for m in DelayedMessage.objects.order_by("id")
    ]
    assert [json.loads(r.headers) for r in found if r.headers] == [{"a": "é"}]
    assert not DelayedMessage.objects.filter(attemptCount__gt=0).exists()
    executors = spark.sparkContext._jsc.sc().getExecutorMemoryStatus().size() - 1
    assert (executors > 0) == (database == "postgresql")


@pytest.mark.once
def test_a_read_is_narrowed_by_options_and_not_by_an_earlier_filter(spark):
    Queue("jobs").offer_batch(
        Offer(n, key=str(n), at=AT + timedelta(seconds=n)) for n in range(10_050)
    )
    Queue("jobs2").offer(1, at=AT + timedelta(seconds=9))
    register(spark)
    until = AT + timedelta(seconds=10_040)
    rows = read(spark, queue="jobs", since="2031-03-09T02:30:05", until=until, columns="key")
    assert rows.where("key = '7'").count() == 1
    assert sorted(int(key) for (key,) in rows.collect()) == list(range(5, 10_040))


@pytest.mark.once
def test_a_write_follows_the_queues_declaration(spark):
    @dataclass
    class Contact:
        age: int

    Queue("contacts", serializer=JSON(Contact))
    own = Queue("own", serializer=Text(), model=OwnMessage)
    own.offer("first", key="1")
    register(spark)

    rows = spark.range(1, 3, numPartitions=2).selectExpr("id AS key", "'é' AS payload")
    write(rows.selectExpr("*", "'eu' AS region"), "own", can_update=False)
    assert list(OwnMessage.objects.order_by("pKey").values_list("payload", "region")) == [
        (b"first", ""),
        ("é".encode(), "eu"),
    ]
    ages = rows.selectExpr("key", """if(key = 1, '{"age": 1}', '{"age": "x"}') AS payload""")
    with pytest.raises(Exception, match=r"The row with the key 2: .*age"):
        write(ages, "contacts")
    assert not DelayedMessage.objects.exists()
    assert not StagedChunk.objects.exists()


def consume(spark, folder, queue, **options):
    """Run a stream until nothing is due, and return the keys of each micro-batch."""
    batches = []

    def take(rows, number):
        keys = sorted(row.key for row in rows.collect())
        # Still in the table, and ours: nothing is acked before its batch has finished.
        held = DelayedMessage.objects.filter(lockOwner__startswith="spark").running()
        batches.append((keys, sorted(held.values_list("pKey", flat=True))))
        queue.offer("too late for this run", key=f"late{number}")

    stream = spark.readStream.format("delayqueue").load(queue=queue.name, **options)
    writer = stream.writeStream.foreachBatch(take).trigger(availableNow=True)
    writer.start(checkpointLocation=str(folder)).awaitTermination()
    assert all(keys == held for keys, held in batches)
    return [keys for keys, _ in batches]


@pytest.mark.readstream
def test_a_stream_takes_what_is_due_in_order_beside_another_consumer(spark, tmp_path):
    jobs = Queue("jobs", keep=None)
    jobs.offer("taken", key="taken")
    theirs = jobs.poll()
    jobs.offer_batch(Offer("x" * 9000, key=key, priority=int(key == "e")) for key in "abcde")
    jobs.offer("later", key="later", delay=3600)
    register(spark)

    assert consume(spark, tmp_path, jobs, limit=3) == [["a", "b", "e"], ["c", "d"]]
    assert [jobs.result(key).outcome for key in "abcde"] == ["succeeded"] * 5
    left = DelayedMessage.objects.values_list("pKey", flat=True)
    assert sorted(left) == ["late0", "late1", "later", "taken"]
    assert theirs.ack()


@pytest.mark.once
@pytest.mark.readstream
def test_a_message_that_keeps_killing_a_checkpointed_stream_fails_alone(spark, tmp_path):
    jobs = Queue("jobs", keep=None, max_lapses=2)
    jobs.offer_batch(Offer(0, key=key) for key in ("good", "poison"))
    register(spark)

    def take(rows, number):
        assert "poison" not in [row.key for row in rows.collect()]

    def run():
        writer = spark.readStream.format("delayqueue").load(queue="jobs").writeStream
        writer = writer.foreachBatch(take).trigger(availableNow=True)
        writer.start(checkpointLocation=str(tmp_path)).awaitTermination()

    for _ in range(2):
        with pytest.raises(StreamingQueryException):
            run()
    run()

    assert [jobs.result(key).outcome for key in ("good", "poison")] == ["succeeded", "failed"]


@pytest.mark.once
@pytest.mark.readstream
def test_a_stream_waits_out_a_pause_and_can_feed_another_queue(spark, tmp_path):
    source, target = Queue("source", serializer=Bytes()), Queue("target", serializer=Bytes())
    source.offer(b"\0\xff", key="k")
    source.pause()
    register(spark)
    stream = spark.readStream.format("delayqueue").load(queue="source", columns="key,payload")
    writer = stream.writeStream.format("delayqueue").option("queue", "target")
    query = writer.start(checkpointLocation=str(tmp_path))

    query.processAllAvailable()
    assert source.read("k").attemptCount == 0
    source.resume()
    wait_until(lambda: query.exception() or not source.has("k"), 180)
    assert target.read("k").payload == b"\0\xff"


@pytest.mark.once
@pytest.mark.readstream
def test_a_stream_refuses_once_and_keeps_its_leases_until_it_stops(spark, tmp_path):
    jobs = Queue("jobs")
    jobs.offer_batch(Offer(0, key=key) for key in "abc")
    register(spark)
    stream = spark.readStream.format("delayqueue").load(queue="jobs", limit=1, lease=1.5)
    writer = stream.writeStream.format("noop").option("checkpointLocation", str(tmp_path))
    with pytest.raises(StreamingQueryException, match=r"Use trigger\(availableNow=True\)"):
        writer.trigger(once=True).start().awaitTermination()
    assert jobs.read("a").attemptCount == 0

    query = writer.trigger(processingTime="10000 days").start()
    wait_until(lambda: query.exception() or query.lastProgress, 180)
    assert re.search(r"backlog\W+2\b", query.lastProgress.json)
    first_end = jobs.read("a").scheduledAt
    wait_until(lambda: jobs.read("a").scheduledAt > first_end + timedelta(seconds=1.5))
    query.stop()
    wait_until(lambda: not jobs.read("a").is_running)
