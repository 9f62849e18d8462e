"""A driver takes long to start, so one is killed in a stream and in an export at once."""

import json

import pytest

from django_delayqueue import Offer, Queue
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.spark import register
from tests.spark.support import QUICK_START, archive, in_files

pytestmark = [pytest.mark.spark, pytest.mark.readstream, pytest.mark.once]

QUEUES = """
from django_delayqueue import Queue

jobs = Queue("jobs", keep=None)
"""
DOOMED = """
import json, sys, threading
from django.core.management import call_command
from pyspark.sql import SparkSession, functions as F
from django_delayqueue.spark import register
from django_delayqueue.spark.history import History

options, checkpoint, folder = sys.argv[1:]
spark = SparkSession.builder.master("local[2]").config(map=json.loads(options)).getOrCreate()
register(spark)
stuck = threading.Event()

def take(rows, number):
    record(keys=sorted(row.key for row in rows.collect()))
    if number == 1:
        stuck.set()
        threading.Event().wait()

stream = spark.readStream.format("delayqueue").load(queue="jobs", limit=2)
query = stream.writeStream.foreachBatch(take).start(checkpointLocation=checkpoint)
while not stuck.wait(0.1):
    assert query.isActive, query.exception()

def append_half(self, rows, append=History.append):
    # One task commits its files, and the other never ends.
    sleep = F.expr("reflect('java.lang.Thread', 'sleep', spark_partition_id() * 3600000L)")
    append(self, rows.repartition(2).where(sleep.isNotNull()))

History.append = append_half
call_command("delayqueue_pipeline", "export", folder)
"""


def test_kill_9_loses_and_doubles_nothing(spark, project, pipeline, tmp_path):
    jobs = Queue("jobs", keep=None)
    jobs.offer_batch(Offer(key, key=key) for key in "abcde")
    archive(200, hours=(0, 1))
    checkpoint, folder = tmp_path / "checkpoint", tmp_path / "history"
    driver = project.write(QUEUES).start_script(DOOMED, json.dumps(QUICK_START), checkpoint, folder)
    driver.wait_for(lambda: any(folder.glob("day=*/*.parquet")), 300, "one task's files")
    driver.kill_all()

    assert project.records() == [{"keys": ["a", "b"]}, {"keys": ["c", "d"]}]
    assert sorted(DelayedMessage.objects.values_list("pKey", flat=True)) == ["c", "d", "e"]
    assert 0 < len(in_files(folder)) < 202
    assert not ArchivedMessage.objects.filter(exportedAt__isnull=False).exists()

    # The lease of one lapses, and another consumer takes it, before the stream is back.
    DelayedMessage.objects.filter(pKey="d").update(scheduledAt=0)
    theirs, batches = jobs.poll(), []
    register(spark)
    stream = spark.readStream.format("delayqueue").load(queue="jobs", limit=2)
    writer = stream.writeStream.foreachBatch(
        lambda rows, number: batches.append([row.key for row in rows.collect()])
    )
    writer.trigger(availableNow=True).start(checkpointLocation=str(checkpoint)).awaitTermination()
    assert batches == [["c"], ["e"]]
    assert theirs.ack()
    assert not DelayedMessage.objects.exists()

    pipeline("export", folder)
    ids = ArchivedMessage.objects.filter(exportedAt__isnull=False).values_list("id", flat=True)
    assert sorted(row["id"] for row in in_files(folder)) == sorted(ids)
    assert len(ids) == 205
