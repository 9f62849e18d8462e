"""Mistakes that are caught while Spark plans, or before it starts."""

import pyarrow as pa
import pytest
from django.db import connection
from pyspark.sql import types
from pyspark.sql.pandas.types import from_arrow_schema

from django_delayqueue import DelayQueueError, Queue
from django_delayqueue.spark.sessions import DelayQueueSource
from django_delayqueue.spark.stream import pack, unpack

pytestmark = [pytest.mark.spark, pytest.mark.once]

KEYS = {"key": types.StringType()}
MESSAGE = KEYS | {"payload": types.StringType()}


@pytest.fixture
def source(as_executor):
    Queue("q")

    def make(**options):
        made = DelayQueueSource(options)
        made.project = as_executor()
        return made

    return make


def schema(columns):
    return types.StructType([types.StructField(*column) for column in columns.items()])


@pytest.mark.parametrize(
    ("options", "columns", "cause"),
    [
        ({}, MESSAGE, "Name the queue"),
        ({"queue": "q", "canupdate": "false"}, MESSAGE, "Did you mean 'can_update'"),
        ({"queue": "q", "can_update": "no"}, MESSAGE, "must be true or false"),
        ({"queue": "q"}, {"payload": types.StringType()}, "no column 'key'"),
        ({"queue": "q"}, MESSAGE | {"at": types.TimestampType()}, "no place for the column 'at'"),
        ({"queue": "q"}, MESSAGE | {"scheduled_at": types.TimestampNTZType()}, "one moment"),
        ({"queue": "q", "campaign": ""}, MESSAGE, "The campaign is empty"),
        ({"queue": "qq"}, MESSAGE, "declares no queue 'qq'. Did you mean 'q'.*undeclared-queue"),
        ({"queue": "q", "accept": "all"}, MESSAGE, "must be other-campaign or undeclared-queue"),
        ({"queue": "q", "campaign": "c", "remember": "false"}, MESSAGE, "always remembers"),
        ({"queue": "q"}, MESSAGE | {"KEY": types.StringType()}, "two columns named 'key'"),
        ({"queue": "q"}, MESSAGE | {"scheduled_at": types.NullType()}, "must be a timestamp"),
        ({"queue": "q", "action": "drop"}, KEYS, "must be offer or cancel or reschedule"),
        ({"queue": "q", "action": "cancel"}, MESSAGE, "no use for the column 'payload'"),
        ({"queue": "q", "action": "cancel"}, {"key": types.DoubleType()}, "or an integer"),
        ({"queue": "q", "action": "cancel", "can_update": "false"}, KEYS, "no use for the option"),
        ({"queue": "q", "action": "reschedule"}, KEYS, "no column 'scheduled_at'"),
    ],
)
def test_a_write_is_refused(source, options, columns, cause):
    with pytest.raises(DelayQueueError, match=cause):
        source(**options).writer(schema(columns), False)


@pytest.mark.parametrize(
    ("column", "values", "cause"),
    [
        ("key", ["a", None, "c"], "key None: The key is null"),
        ("payload", ["1", "{", "3"], "key 'b': The payload cannot be decoded"),
        ("payload", ["1", "2", "NaN"], "key 'c': The payload is not serializable"),
        ("priority", [None, 101, 0], "key 'b': The priority must be"),
        ("headers", ["{}", "[1]", None], "key 'b': headers must be a dict"),
        (
            "scheduled_at",
            pa.array([0, 2**62, 0], pa.timestamp("us", "UTC")),
            "key 'b': scheduled_at is",
        ),
    ],
)
def test_a_bad_row_is_named_by_its_key(source, column, values, cause):
    batch = pa.record_batch({"key": list("abc"), "payload": list("123"), column: values})
    with pytest.raises(DelayQueueError, match=cause):
        source(queue="q").writer(from_arrow_schema(batch.schema), False).write([batch])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"table": "dead"}, "must be live or archive"),
        ({"since": "yesterday"}, "'since' must be like"),
        ({"columns": "key,outcome"}, "no column 'outcome'"),
        ({"partitions": "0"}, "1 or more"),
    ],
)
def test_a_read_is_refused(source, options, cause):
    with pytest.raises(DelayQueueError, match=cause):
        source(**options).reader(None)


@pytest.mark.readstream
def test_a_stream_does_not_weaken_a_queues_guarantee(source):
    Queue("payments", delivery="exactly-once")
    with pytest.raises(DelayQueueError, match="'payments' is exactly-once"):
        source(queue="payments").streamReader(None)


@pytest.mark.readstream
def test_a_queue_of_tasks_is_not_mistaken_for_a_json_queue(source, settings):
    backend = "django_delayqueue.task_backend.DelayQueueBackend"
    settings.TASKS = {"default": {"BACKEND": backend, "QUEUES": ["emails"]}}
    with pytest.raises(DelayQueueError, match="can only read"):
        source(queue="emails").streamReader(None)
    with pytest.raises(DelayQueueError, match="can only read"):
        source(queue="emails").writer(schema(MESSAGE), False)


def test_an_offset_holds_runs_of_ids():
    assert pack([7, 1, 3, 2, 9, 10]) == "1-3,7,9-10"
    assert unpack("1-3,7,9-10") == [1, 2, 3, 7, 9, 10]


@pytest.mark.only_on("sqlite")
def test_a_database_in_memory_is_refused(as_executor, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "NAME", ":memory:")
    with pytest.raises(DelayQueueError, match="is in memory"):
        as_executor()


def test_missing_java_or_pyspark_gets_one_line(project, tmp_path):
    command = "delayqueue_pipeline", "export", tmp_path
    env = {"JAVA_HOME": str(tmp_path)}
    done = project.manage(*command, env=env, check=False)
    assert done.stderr.splitlines()[-1].startswith("CommandError: The pipeline needs Java 17")

    project.add_file("app/__init__.py", "import sys; sys.modules['pyspark'] = None")
    [line] = project.manage(*command, check=False).stderr.splitlines()
    assert "pip install 'django-delayqueue[spark]'" in line
