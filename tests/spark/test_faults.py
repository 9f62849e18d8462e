"""Tasks and then the driver are killed in every sort of write at once, beside a live worker."""

import json
from collections import Counter

import pytest

from django_delayqueue import Queue
from django_delayqueue.models import DelayedMessage
from django_delayqueue.models.pipeline import BulkWrite, StagedChunk
from django_delayqueue.spark import register
from tests.spark.support import QUICK_START, prune_after

pytestmark = [pytest.mark.spark, pytest.mark.only_on("postgresql")]

NAMES = ["written", "streamed", "imported", "uncommitted"]
KEYS = 60

QUEUES = f"""
import itertools, os, signal, sys, time
from django_delayqueue import Queue

for name in {NAMES}:
    Queue(name).handler(lambda message, name=name: record(queue=name, key=message.key))

if "pyspark" in sys.modules:
    from pyspark import TaskContext
    from django_delayqueue.campaigns import actions, staging

    stage, write_rows, calls = staging.stage, actions.write_rows, itertools.count()
    staging.CHUNK_ROWS = 10
    staging.TAKE_OVER_AFTER_MS = 3_600_000  # the test says when

    def hang(store):
        record(hangs=store.queue.name)
        time.sleep(3600)

    def stage_and_die(store, *arguments):
        count, task = stage(store, *arguments), TaskContext.get()
        if (task.partitionId(), task.attemptNumber()) == (0, 0):
            record(killed=store.queue.name)
            os.kill(os.getpid(), signal.SIGKILL)
        if (store.queue.name, task.partitionId()) == ("uncommitted", 0):
            hang(store)
        return count

    def write_and_hang(store, rows):
        outcomes = write_rows(store, rows)
        if next(calls) >= 2:
            hang(store)  # with its transaction open
        return outcomes

    staging.stage, actions.write_rows = stage_and_die, write_and_hang
"""
JOBS = f"""
def write(spark, queue):
    rows = spark.range({KEYS}, numPartitions=2).selectExpr("id AS key", "'1' AS payload")
    rows.write.format("delayqueue").mode("append").save(queue=queue)

def stream(spark, folder):
    rows = spark.readStream.csv(f"{{folder}}/rows", "key string, payload string", header=True)
    writer = rows.writeStream.format("delayqueue").trigger(availableNow=True)
    return writer.start(queue="streamed", checkpointLocation=f"{{folder}}/checkpoint")

def import_arguments(folder):
    return "import", f"{{folder}}/rows", "--queue", "imported", "--campaign", "spring"
"""
DOOMED = f"""{JOBS}
import json, sys, threading
from django.core.management import call_command
from pyspark.sql import SparkSession
from django_delayqueue.spark import register

options, folder = json.loads(sys.argv[1]), sys.argv[2]
spark = SparkSession.builder.master("local-cluster[1,2,1024]").config(map=options).getOrCreate()
register(spark)
stream(spark, folder)

def write_in_thread(queue):
    spark._jvm.SparkSession.setActiveSession(spark._jsparkSession)  # which knows the format
    write(spark, queue)

for queue in ("written", "uncommitted"):
    threading.Thread(target=write_in_thread, args=[queue]).start()
call_command("delayqueue_pipeline", *import_arguments(folder))
"""


def test_every_key_is_handled_exactly_once(spark, project, pipeline, tmp_path):
    (tmp_path / "rows").mkdir()
    for part in range(2):
        lines = [f"{key},1\n" for key in range(part, KEYS, 2)]
        (tmp_path / "rows" / f"{part}.csv").write_text("".join(["key,payload\n", *lines]))
    worker = project.write(QUEUES).worker()
    driver = project.start_script(DOOMED, json.dumps(QUICK_START), tmp_path)

    def noted(what):
        return {record[what] for record in project.records() if what in record}

    def handled():
        return Counter((each["queue"], each["key"]) for each in project.records() if "key" in each)

    driver.wait_for(lambda: noted("hangs") == set(NAMES), 300, "every write to hang")
    worker.wait_for(lambda: len(handled()) == 3 * 20 and not DelayedMessage.objects.exists())
    driver.kill_all()
    assert noted("killed") == set(NAMES)
    assert BulkWrite.objects.filter(isFinished=False).count() == 3

    # The worker finishes one write. The others are run again, as after any crash.
    BulkWrite.objects.filter(pKind="written|json").update(lookAt=0)
    for name in NAMES:
        Queue(name)
    register(spark)
    exec(JOBS, jobs := {})
    query = jobs["stream"](spark, tmp_path)
    jobs["write"](spark, "uncommitted")
    assert "20 finished" in pipeline(*jobs["import_arguments"](tmp_path))
    query.awaitTermination()

    worker.wait_for(lambda: not BulkWrite.objects.filter(isFinished=False).exists())
    worker.wait_for(lambda: not DelayedMessage.objects.exists())
    assert worker.stop() == 0
    assert handled() == {(name, str(key)): 1 for name in NAMES for key in range(KEYS)}
    assert StagedChunk.objects.exists()
    prune_after(hours=25)
    assert not StagedChunk.objects.exists()
