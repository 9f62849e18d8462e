"""A sink may finish a batch without reading it, and Spark does not tell the source."""

from uuid import uuid4

import pyarrow.dataset
import pytest
from pyspark.errors import StreamingQueryException

from django_delayqueue import Offer, Queue
from django_delayqueue.models import DelayedMessage
from django_delayqueue.spark import register
from django_delayqueue.spark.sessions import DelayQueueSource, install

pytestmark = [pytest.mark.spark, pytest.mark.readstream, pytest.mark.once]


def offer(queue, keys):
    queue.offer_batch(Offer(0, key=key) for key in keys)


def writer(spark, **options):
    messages = spark.readStream.format("delayqueue").load(queue="jobs", **options)
    return messages.writeStream.trigger(availableNow=True)


def to_files(spark, folder, checkpoint):
    """Run the stream, and return the rows that the folder then holds."""
    query = writer(spark).start(str(folder), "parquet", checkpointLocation=str(checkpoint))
    query.awaitTermination()
    return pyarrow.dataset.dataset(folder).to_table().to_pylist()


def keys(rows):
    return "".join(sorted(row["key"] for row in rows))


def as_offered():
    """The keys of the messages that are due, with nothing counted against them."""
    fresh = DelayedMessage.objects.due().filter(attemptCount=0, lapseCount=0, failureCount=0)
    return "".join(sorted(fresh.values_list("pKey", flat=True)))


def die_before_the_ack(spark):
    class Dying(DelayQueueSource):
        def streamReader(self, schema):
            reader = super().streamReader(schema)
            latest = reader.latestOffset

            def only_the_first(start, limit):
                assert not start["token"], "injected"
                return latest(start, limit)

            reader.latestOffset = only_the_first
            return reader

    install(spark, Dying)


def test_a_new_checkpoint_on_an_old_folder_loses_nothing(spark, tmp_path):
    jobs, folder = Queue("jobs", concurrency=3), tmp_path / "handled"
    register(spark)
    offer(jobs, "ab")
    assert keys(to_files(spark, folder, tmp_path / "old")) == "ab"

    offer(jobs, "cde")
    with pytest.raises(StreamingQueryException, match=r"without reading 3 of its 3 .* checkpoint"):
        to_files(spark, folder, tmp_path / "new")
    assert as_offered() == "cde"

    # The sink has no batch with the next number, so the same query now gets through.
    rows = to_files(spark, folder, tmp_path / "new")
    assert keys(rows) == "abcde"
    assert all(row["owner"].rpartition(":")[2].isdigit() for row in rows)
    assert not DelayedMessage.objects.exists()
    assert jobs.history.succeeded().count() == 5


def test_a_batch_that_the_sink_has_already_is_acked_on_replay(spark, tmp_path):
    jobs, folder, checkpoint = Queue("jobs", keep=None), tmp_path / "handled", tmp_path / "state"
    offer(jobs, "ab")
    die_before_the_ack(spark)
    with pytest.raises(StreamingQueryException, match="injected"):
        to_files(spark, folder, checkpoint)
    for name in ("0", ".0.crc"):  # as if the driver had died just after the sink's commit
        (checkpoint / "commits" / name).unlink()

    register(spark)
    assert keys(to_files(spark, folder, checkpoint)) == "ab"
    assert [jobs.result(key).outcome for key in "ab"] == ["succeeded"] * 2


def test_a_restart_knows_that_the_last_batch_was_not_read(spark, tmp_path):
    offer(Queue("jobs"), "ab")

    def run():
        ignoring = writer(spark).foreachBatch(lambda rows, number: None)
        ignoring.start(checkpointLocation=str(tmp_path)).awaitTermination()

    die_before_the_ack(spark)
    with pytest.raises(StreamingQueryException, match="injected"):
        run()
    register(spark)
    for _ in range(2):  # the batch from before the restart, and then a new one
        with pytest.raises(StreamingQueryException, match="without reading 2 of its 2"):
            run()
        assert as_offered() == "ab"


def test_a_batch_that_is_read_in_part_goes_back_whole(spark, tmp_path):
    offer(Queue("jobs"), "abcd")
    register(spark)
    peeking = writer(spark, partitions=2).foreachBatch(lambda rows, number: rows.take(1))
    with pytest.raises(StreamingQueryException, match="without reading 2 of its 4"):
        peeking.start(checkpointLocation=str(tmp_path)).awaitTermination()
    assert as_offered() == "abcd"


def test_an_offset_of_the_first_release_is_acked(spark, tmp_path):
    jobs, token = Queue("jobs", keep=None), str(uuid4())
    offer(jobs, "ab")
    DelayedMessage.objects.update(lockUuid=token, lockOwner="spark@host:1", attemptCount=1)
    first, last = DelayedMessage.objects.order_by("id").values_list("id", flat=True)

    class Resumed(DelayQueueSource):
        def streamReader(self, schema):
            reader = super().streamReader(schema)
            latest, stored = reader.latestOffset, {"token": token, "ids": f"{first}-{last}"}
            reader.latestOffset = lambda start, limit: (
                latest(start, limit) if start["token"] else {**stored, "taken": 1}
            )
            return reader

    install(spark, Resumed)
    skipping = writer(spark).foreachBatch(lambda rows, number: None)
    skipping.start(checkpointLocation=str(tmp_path)).awaitTermination()
    assert [jobs.result(key).outcome for key in "ab"] == ["succeeded"] * 2
