"""Groups in the data source. All but the first two call it as Spark does, since Spark is slow."""

from datetime import UTC, datetime, timedelta
from itertools import chain

import pyarrow as pa
import pytest
from pyspark.sql.pandas.types import from_arrow_schema

from django_delayqueue import Groups, InvalidArgument, Offer, Queue
from django_delayqueue.spark import register
from django_delayqueue.spark.project import Project
from django_delayqueue.spark.sessions import DelayQueueSource
from django_delayqueue.spark.stream import StreamReader
from tests.groups.helpers import batch, blocked, offer, run_all
from tests.spark.support import prune_after
from tests.testapp.models import GroupedMessage

pytestmark = pytest.mark.spark


@pytest.mark.readstream
@pytest.mark.once
def test_rows_are_written_read_and_streamed_in_the_order_of_their_groups(spark, tmp_path):
    jobs = Queue("jobs", groups=Groups(ordered=True), keep=None)
    register(spark)
    rows = spark.range(4, numPartitions=1).selectExpr(
        "9 - id AS key", "string(id) AS payload", "id % 2 AS group"
    )
    rows.write.format("delayqueue").mode("append").save(queue="jobs")
    assert blocked(jobs) == [2, 3]

    batches = []
    stream = spark.readStream.format("delayqueue").load(queue="jobs", columns="*,group")
    writer = stream.writeStream.foreachBatch(
        lambda rows, _: batches.append(sorted((row.group, row.key) for row in rows.collect()))
    )
    writer.trigger(availableNow=True).start(checkpointLocation=str(tmp_path)).awaitTermination()
    assert batches == [[("0", "9"), ("1", "8")], [("0", "7"), ("1", "6")]]
    assert jobs.history.succeeded().count() == 4


@pytest.mark.once
def test_an_import_keeps_each_group_in_the_order_of_the_file(spark, pipeline, tmp_path):
    jobs = Queue("jobs", groups=Groups(ordered=True))
    lines = [f"{99 - n},{'abc'[n % 3]},{n}" for n in range(30)]
    (path := tmp_path / "a.csv").write_text("\n".join(["key,Shop,payload", *lines, "free,,30"]))
    pipeline("import", path, "--queue", "jobs", "--group", "shop")
    assert [jobs.read(key).group for key in ("99", "98", "free")] == ["a", "b", None]
    ran = [n for n in run_all(jobs) if n != 30]
    assert sorted(ran, key=lambda n: n % 3) == sorted(range(30), key=lambda n: n % 3)


@pytest.fixture
def source(transactional_db, settings, monkeypatch):
    settings.DELAYQUEUE = {**settings.DELAYQUEUE, "POLL_INTERVAL": 0.01}
    monkeypatch.setattr(Project, "alias", lambda self, database=None: "default")

    def make(queue, **options):
        made = DelayQueueSource({"queue": queue.name, **options})
        made.project = Project.capture()
        return made

    yield make
    while Query.started:
        Query.started.pop().stop()


def write(source, **columns):
    writer = source.writer(from_arrow_schema((batch := pa.record_batch(columns)).schema), False)
    writer.commit([writer.write([batch])])


def rows_of(reader, partitions):
    return [row for each in partitions for part in reader.read(each) for row in part.to_pylist()]


def read(source):
    reader = source.reader(None)
    return sorted(rows_of(reader, reader.partitions()), key=lambda row: row["key"])


class Query:
    """The calls that Spark makes for `availableNow`."""

    started = []

    def __init__(self, source, offset=None):
        self.reader = source.streamReader(None)
        self.started.append(self.reader)
        self.reader.prepareForTriggerAvailableNow()
        self.offset = offset or self.reader.initialOffset()

    def next_batch(self):
        start, self.offset = self.offset, self.reader.latestOffset(self.offset, None)
        return None if self.offset == start else self.read()

    def read(self):
        rows = rows_of(self.reader, self.reader.partitions(None, self.offset))
        return sorted(row["key"] for row in rows)

    def run(self):
        return list(iter(self.next_batch, None))


@pytest.mark.parametrize("model", [None, GroupedMessage])
def test_a_repeated_write_keeps_the_order_and_a_row_with_a_time_goes_by_it(source, model):
    jobs = Queue("jobs", groups=Groups(ordered=True), model=model)
    for count in (2, 3):
        write(
            source(jobs), key=list("dcb")[:count], payload=list("234")[:count], group=["g"] * count
        )
    early = [datetime(2020, 1, 1, tzinfo=UTC)] * 2
    write(source(jobs), key=["z", "a"], payload=["0", "1"], group=["g"] * 2, scheduled_at=early)
    assert run_all(jobs) == [0, 1, 2, 3, 4]


def test_a_bad_group_is_refused(source):
    with pytest.raises(InvalidArgument, match=r"key 'b': .*group"):
        write(source(Queue("jobs")), key=["a", "b"], payload=["1", "2"], group=["g", ""])


def test_the_group_is_read_on_request_and_a_blocked_row_has_no_due_time(source):
    jobs = Queue("jobs", groups=Groups(ordered=True), keep=None)
    batch(jobs, "a1", "a2")
    rows = read(source(jobs, columns="*, group"))
    assert [(row["group"], row["due_at"] is None) for row in rows] == [("a", False), ("a", True)]
    assert list(rows[0]) == [*read(source(jobs))[0], "group"]
    run_all(jobs)
    assert [row["group"] for row in read(source(jobs, table="archive", columns="*,group"))] == [
        "a",
        "a",
    ]


@pytest.mark.parametrize(
    "options",
    [Groups(ordered=True), Groups(concurrency=1), Groups(rate="1/s")],
    ids=["ordered", "concurrency", "rate"],
)
@pytest.mark.readstream
def test_available_now_takes_all_that_was_waiting_and_no_more(source, options):
    jobs = Queue("jobs", groups=options)
    batch(jobs, "a1", "a2", "b1")
    offer(jobs, "a3")
    offer(jobs, "a9", delay=3600)
    query = Query(source(jobs))
    assert query.next_batch() == ["a1", "b1"]
    offer(jobs, "a4", "c1")
    assert query.run() == [["a2"], ["a3"]]
    assert sorted(jobs.messages.values_list("pKey", flat=True)) == ["a4", "a9", "c1"]


@pytest.mark.readstream
def test_a_group_with_no_limit_is_taken_in_full_batches(source):
    jobs = Queue("jobs", groups=Groups())
    jobs.offer_batch(Offer(n, group="a") for n in range(50))
    sizes = list(map(len, Query(source(jobs, limit="20")).run()))
    # A claim that runs out of time may leave the last row that it unblocked to the next one.
    assert sizes in ([20, 20, 10], [20, 20, 9, 1])


@pytest.mark.readstream
def test_available_now_waits_for_another_consumer_but_not_for_a_stopped_group(source, monkeypatch):
    jobs = Queue("jobs", groups=Groups(ordered=True), retry=lambda failures, error: None)
    batch(jobs, "a1", "a2", "b1", "b2")
    theirs, failing = jobs.poll_many(2)
    failing.fail("stops its group")
    claim, claims = StreamReader._claim, []

    def finish_theirs_after_a_while(reader):
        claims.append(claim(reader))
        if len(claims) == 3:
            assert theirs.ack()
        return claims[-1]

    monkeypatch.setattr(StreamReader, "_claim", finish_theirs_after_a_while)
    assert Query(source(jobs)).run() == [["a2"]]
    assert blocked(jobs) == ["b2"]


@pytest.mark.parametrize("restart", ["none", "before the ack", "with a repeat"])
@pytest.mark.readstream
def test_merged_messages_finish_with_the_one_that_was_delivered(source, restart):
    jobs = Queue("jobs", groups=Groups(debounce=60), keep=None)
    past = datetime(2020, 1, 1, tzinfo=UTC)
    for name in ("a1", "a2", "a3"):
        offer(jobs, name, at=past)
    offer(jobs, "b1")
    query = Query(source(jobs))
    assert query.next_batch() == ["a3"]
    if restart != "none":
        query = Query(source(jobs), query.offset)
    if restart == "with a repeat":
        assert query.read() == ["a3"]
    assert query.run() == []
    assert sorted(jobs.history.succeeded().values_list("pKey", flat=True)) == ["a1", "a2", "a3"]
    assert jobs.messages.get().pKey == "b1"


@pytest.mark.parametrize("checkpoint", ["the same", "a new one"])
@pytest.mark.readstream
def test_messages_wait_for_a_sink_that_is_down(source, checkpoint):
    jobs, offset = Queue("jobs"), None
    jobs.offer_batch(Offer(0, key=key) for key in "abc")

    def run(sink):
        nonlocal offset
        query = Query(source(jobs), offset)
        try:
            for keys in chain([query.read()] if offset else [], iter(query.next_batch, None)):
                if keys and not sink(keys):
                    offset = query.offset if checkpoint == "the same" else None
                    jobs.messages.running().update(scheduledAt=0)  # its lease lapses
                    return
            offset = None
        finally:
            query.reader.stop()

    for _ in range(20):
        run(lambda keys: False)
    assert (jobs.messages.count(), jobs.history.count()) == (3, 0)

    # Once the sink takes the others, one that it goes on refusing is to blame.
    for number in range(12):
        jobs.offer(0, key=f"new{number}")
        run(lambda keys: "b" not in keys)
    assert [message.pKey for message in jobs.history.failed()] == ["b"]
    assert {"a", "c"} <= {message.pKey for message in jobs.history.succeeded()}


@pytest.mark.readstream
def test_what_a_stream_has_acked_can_be_sent_again_for_a_week(source):
    jobs = Queue("jobs")
    jobs.offer_batch(Offer(0, key=key) for key in "ab")
    assert Query(source(jobs)).run() == [["a", "b"]]
    prune_after(days=6, hours=23)
    assert jobs.history.succeeded().filter(pKey="a").requeue() == 1
    jobs.history.update(finishedAt=datetime.now(UTC) - timedelta(days=7, hours=1))
    assert Query(source(jobs)).run() == [["a"]]
    assert jobs.history.get().pKey == "a"
