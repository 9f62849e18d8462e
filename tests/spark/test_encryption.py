# ruff: noqa: F811
import json
import runpy
from datetime import UTC, datetime

import pyarrow as pa
import pytest
from django.db.models import Q

from django_delayqueue import Fail, InvalidArgument, Queue
from django_delayqueue.erasure import erase
from django_delayqueue.models import ArchivedMessage, HourlyBreakdown
from django_delayqueue.spark import register
from django_delayqueue.testing import drain
from tests.encryption.conftest import NEW, OLD, SECRET, columns_with, command, use_keys  # noqa: F401
from tests.encryption.test_messages import redeclare
from tests.recipes.pages import blocks, section
from tests.spark.support import in_files, rows

pytestmark = pytest.mark.spark

PAYLOAD = json.dumps(SECRET)


def test_a_write_is_encrypted_as_it_is_staged_and_its_repeats_are_known(
    write, interrupted, use_keys, command
):
    use_keys(OLD)
    queue = Queue("jobs", encrypted=True)
    at = {"scheduled_at": pa.array([datetime(2020, 1, 1, tzinfo=UTC)] * 3)}
    assert write(rows("aab", PAYLOAD, **at)) == {"new": 2}
    assert write(rows("abc", PAYLOAD, **at)) == {"new": 1, "unchanged": 2}
    with pytest.raises(InvalidArgument, match="several rows that differ"):
        write({"key": ["x", "x"], "payload": ["1", "2"]})
    interrupted(rows("defg", PAYLOAD))
    assert columns_with() == set()

    use_keys(NEW, OLD)
    command("encrypt")
    use_keys(NEW)
    write(rows("h", PAYLOAD))  # which first finishes the one before it
    assert [message.payload for message in queue.poll_many(10)] == [SECRET] * 8


@pytest.mark.once
def test_from_an_import_to_an_export_that_is_opened_and_erased_as_the_manual_says(
    spark, pipeline, use_keys, tmp_path
):
    use_keys(OLD)  # which the executors' own settings lack
    queue, parts = Queue("resets", keep=None), Queue("parts", keep=None, encrypted=True)
    parts.handler(lambda message: message.payload)

    @queue.handler
    def handle(message):
        if message.key == "early":
            raise Fail(message.payload)
        return message.gather("parts", [parts.child(message.payload)])

    queue.offer(SECRET, key="early", headers={"user": 7})
    drain(raise_errors=False)
    redeclare(queue, encrypted=True)
    lines = [f"{key},user/{n},{SECRET},2020-01-01 10:00" for key, n in ("a7", "a7", "b8")]
    (tmp_path / "rows.csv").write_text("\n".join(["key,who,link,at", *lines]))
    flags = ("--queue", "resets", "--at", "at", "--group", "who", "--accept", "due-at-once")
    pipeline("import", tmp_path / "rows.csv", *flags)
    assert queue.read("a").decoded_payload == {"link": SECRET}
    again = json.loads(
        pipeline("import", tmp_path / "rows.csv", *flags, "--dry-run", "--json").splitlines()[-1]
    )
    assert again["unchanged"] == 2
    drain()
    folder = tmp_path / "history"
    pipeline("run", folder)

    assert len(in_files(folder)) == ArchivedMessage.objects.count() == 5
    assert SECRET not in repr(in_files(folder))
    assert columns_with() == set()

    def follow(heading, name):
        (tmp_path / name).write_text(
            blocks(section("secrets.md", heading))[name].replace('"history"', repr(str(folder)))
        )
        return runpy.run_path(tmp_path / name)

    use_keys(NEW, OLD)
    opened = {row.key: row for row in follow("Open an export", "open_export.py")["rows"].collect()}
    assert json.loads(opened["a"].payload) == json.loads(opened["a"].result)[0] == {"link": SECRET}
    assert SECRET in opened["early"].last_error
    assert SECRET in json.loads(opened["early"].trail)[0]["traceback"]

    assert erase(Q(group="user/7") | Q(headers__user=7)) == 3
    follow("Erase one person's data", "erase_exports.py")
    assert {row["parent_key"] or row["key"] for row in in_files(folder)} == {"b"}
    assert columns_with("user/7") == set()
    assert HourlyBreakdown.objects.filter(name="user/8").exists()
    assert len(spark.read.parquet(str(folder)).collect()) == 2


@pytest.mark.once
@pytest.mark.readstream
def test_a_stream_decrypts_and_leaves_what_no_key_opens(spark, use_keys, tmp_path):
    queue, seen = Queue("jobs", encrypted=True), []
    use_keys(OLD)
    queue.offer(SECRET, key="lost")
    use_keys(NEW)
    queue.offer(SECRET, key="fine")
    register(spark)

    stream = spark.readStream.format("delayqueue").load(queue="jobs").writeStream
    stream = stream.foreachBatch(lambda batch, _: seen.extend(batch.collect()))
    stream = stream.option("checkpointLocation", str(tmp_path)).trigger(availableNow=True)
    assert stream.start().awaitTermination(120)

    assert [(row.key, row.payload.decode()) for row in seen] == [("fine", PAYLOAD)]
    assert list(queue.messages.values_list("pKey", "attemptCount", "lapseCount")) == [
        ("lost", 0, 0)
    ]
    assert columns_with() == set()
