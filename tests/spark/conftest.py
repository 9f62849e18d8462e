"""One session serves a whole pass. PostgreSQL's has executors in processes of their own."""

import io
import os
import sys
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyspark
import pytest
from django.core.management import call_command
from django.db import connections
from pyspark.sql import SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from django_delayqueue.campaigns import publishing, staging
from django_delayqueue.core import clock
from django_delayqueue.spark import write_counts
from django_delayqueue.spark.files.layout import Layout
from django_delayqueue.spark.importing.checker import Checker
from django_delayqueue.spark.importing.inputs import FileReader, Files
from django_delayqueue.spark.options import PipelineError
from django_delayqueue.spark.project import Project, closing_connections
from django_delayqueue.spark.writer import BatchWriter
from tests.spark.support import QUICK_START, ZONE
from tests.support.tools import ROOT


@pytest.fixture(scope="package")
def spark_session(database, tmp_path_factory):
    # A cluster writes into SPARK_HOME/work, so it gets a home made of links.
    home = tmp_path_factory.mktemp("spark")
    for entry in Path(pyspark.__file__).parent.iterdir():
        if entry.name != "python":  # a zip of PySpark, which each process would compile anew
            (home / entry.name).symlink_to(entry)
    master = "local-cluster[2,1,1024]" if database == "postgresql" else "local[2,2]"
    options = QUICK_START | {"spark.sql.session.timeZone": ZONE, "spark.task.maxFailures": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_HOME", str(home))
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        session = SparkSession.builder.master(master).config(map=options).getOrCreate()
        yield session
        gateway = session.sparkContext._gateway
        session.stop()
        gateway.shutdown()
        gateway.proc.stdin.close()
        gateway.proc.wait()


@pytest.fixture
def spark(spark_session, transactional_db, settings):
    settings.TIME_ZONE = ZONE
    yield spark_session
    for query in spark_session.streams.active:
        query.stop()


@pytest.fixture
def pipeline():
    """Runs `delayqueue_pipeline` in this process, and returns what it printed."""

    def run(*arguments):
        output = io.StringIO()
        call_command("delayqueue_pipeline", *map(str, arguments), stdout=output, stderr=output)
        return output.getvalue()

    return run


@pytest.fixture
def as_executor(db, monkeypatch):
    """Captures a Project for use in this process, whose aliases end with the test."""
    monkeypatch.setitem(vars(connections), "settings", dict(connections.settings))
    return Project.capture


@pytest.fixture
def read(tmp_path, as_executor):
    """Does what the import's tasks do with a file, without Spark, which takes long."""

    def read(content, name="rows.csv", tz="Europe/Berlin", **flags):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        found = Files([str(path)], Layout(tz, **flags))
        checker = Checker(as_executor(), "mail", found.layout, clock.now_ms())
        reader = FileReader(found.files, checker)
        return [row for p in reader.partitions() for b in reader.read(p) for row in b.to_pylist()]

    return read


@pytest.fixture
def make_writer(transactional_db, monkeypatch):
    """Makes the writer for these columns, to be called here as Spark would call it."""
    monkeypatch.setattr(Project, "alias", lambda self, database=None: "default")
    monkeypatch.setattr(publishing, "SINGLE_WRITER_PAUSE", 0)

    def make(columns, queue="jobs", kind=BatchWriter, **options):
        given = {"queue": queue} | {name: str(value) for name, value in options.items()}
        schema = from_arrow_schema(pa.record_batch(columns).schema)
        return kind(Project.capture(), given, schema, False)

    return make


@pytest.fixture
def write(make_writer):
    """Writes columns in one task, and returns the counts that are not zero."""

    def write(columns, queue="jobs", **options):
        writer = make_writer(columns, queue, **options)
        writer.commit([writer.write([pa.record_batch(columns)])])
        with closing_connections():  # it may be called in a thread
            return {name: count for name, count in write_counts(queue)._asdict().items() if count}

    return write


@pytest.fixture
def interrupted(make_writer, monkeypatch):
    """Commits a write, whose publishing fails after its first two rows."""

    def interrupted(columns, **options):
        writer, calls, publish = make_writer(columns, **options), count(), publishing._publish_part
        with monkeypatch.context() as patch:
            patch.setattr(staging, "CHUNK_ROWS", 2)
            patch.setattr(
                publishing, "_publish_part", lambda *a: 1 / 0 if next(calls) else publish(*a)
            )
            done = [writer.write([pa.record_batch(columns)])]
            with pytest.raises(PipelineError, match=r"committed.*A worker .* will finish it"):
                writer.commit(done)
        writer.abort(done)  # as Spark does after a commit that has failed

    return interrupted
