"""What takes another path on Spark 4.0, which CI runs beside the newest."""

import subprocess
import sys

import pytest

from django_delayqueue import ConfigurationError, Queue
from django_delayqueue.spark import register, versions
from django_delayqueue.spark.sessions import DelayQueueSource
from tests.support.tools import ROOT

pytestmark = [pytest.mark.spark, pytest.mark.once]


def test_a_stream_of_files_is_written_to_a_queue(spark, tmp_path):
    jobs = Queue("jobs")
    register(spark)
    (folder := tmp_path / "in").mkdir()
    (folder / "a.json").write_text('{"key": "a", "payload": {"name": "Zoë"}}', "utf-8")
    rows = spark.readStream.json(str(folder), schema="key string, payload struct<name: string>")
    writer = rows.writeStream.format("delayqueue").trigger(availableNow=True)
    writer.start(queue="jobs", checkpointLocation=str(tmp_path / "state")).awaitTermination()
    assert jobs.read("a").decoded_payload == {"name": "Zoë"}


def test_the_streaming_source_says_which_spark_it_needs(monkeypatch):
    monkeypatch.setattr(versions, "VERSION", (4, 1))
    with pytest.raises(ConfigurationError, match=r"^readStream needs Spark 4.2 or later, and this"):
        DelayQueueSource({"queue": "jobs"}).streamReader(None)


def test_what_spark_unpickles_can_be_imported_before_django_is_set_up():
    modules = "sessions", "history", "due_times", "shaping", "importing.inputs", "importing.preview"
    script = "\n".join(f"import django_delayqueue.spark.{name}" for name in modules)
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
