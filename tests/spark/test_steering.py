"""The writer's campaigns and actions. Most tests hand it Arrow batches, as a task would."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from pyspark import TaskContext

from django_delayqueue import Groups, InvalidArgument, Offer, Queue
from django_delayqueue.lifecycle import bulk
from django_delayqueue.models import ArchivedMessage
from django_delayqueue.spark.sessions import DelayQueueSource, install
from tests.groups.helpers import run_all
from tests.testapp.models import GroupedMessage, OwnMessage

pytestmark = pytest.mark.spark

LATER = datetime(2041, 3, 14, 9, tzinfo=UTC)
HOUR = timedelta(hours=1)


def offer(queue, keys):
    queue.offer_batch(Offer(1, key=key, at=LATER) for key in keys)


def keys(rows):
    return sorted(rows.values_list("pKey", flat=True))


def due_times(queue):
    return dict(queue.messages.values_list("pKey", "scheduledAt"))


@pytest.mark.parametrize("model", [None, OwnMessage])
def test_a_cancel_takes_exact_keys_passes_over_the_running_and_can_be_repeated(write, model):
    jobs, other = Queue("jobs", model=model), Queue("other", model=model)
    jobs.offer(1, key="running")
    running = jobs.poll()
    odd = ["a", "é", "50%", '{"\\,}', "held"]
    offer(jobs, [*odd, "A", "a ", "e"])
    offer(other, odd)
    jobs.messages.filter(pKey="held").hold()
    for _ in range(2):
        write({"key": [*odd, "a", "running", "unknown"]}, action="cancel")
        assert keys(jobs.messages) == ["A", "a ", "e", "running"]
        assert keys(ArchivedMessage.objects.filter(outcome="cancelled")) == sorted(odd)
    write({"key": ["unknown"]}, action="cancel")
    assert keys(other.messages) == sorted(odd)
    assert running.ack()


@pytest.mark.parametrize("model", [None, OwnMessage])
def test_a_reschedule_gives_each_key_its_own_time_and_ends_a_hold(write, model):
    jobs = Queue("jobs", model=model)
    jobs.offer(1, key="running")
    running = jobs.poll()
    names = ["a", "A", "a ", "50%", "held", *map(str, range(bulk.CHUNK))]
    offer(jobs, [*names, "unlisted"])
    jobs.messages.filter(pKey="held").hold()
    before, wanted = due_times(jobs), {key: LATER + n * HOUR for n, key in enumerate(names, 1)}
    given = wanted | {"running": LATER, "unknown": LATER}
    for _ in range(2):
        write({"key": list(given), "scheduled_at": list(given.values())}, action="reschedule")
        assert due_times(jobs) == before | wanted
    assert jobs.read("held").trail is None
    assert running.ack()


def test_a_group_goes_on_when_its_front_is_cancelled_or_put_off(write):
    jobs = Queue("jobs", groups=Groups(ordered=True))
    jobs.offer_batch(Offer(n, key=str(n), group="g") for n in range(4))
    assert jobs.messages.blocked().count() == 3
    write({"key": [0]}, action="cancel")
    write({"key": [1], "scheduled_at": [LATER]}, action="reschedule")
    assert run_all(jobs) == [2, 3]
    assert keys(jobs.messages) == ["1"]


def test_tasks_whose_keys_overlap_cancel_each_message_once(write):
    jobs, names = Queue("jobs"), [str(n) for n in range(3 * bulk.CHUNK)]
    offer(jobs, [*names, "kept"])
    with ThreadPoolExecutor() as pool:
        lists = names, names[::-1], names[::2]
        list(pool.map(lambda each: write({"key": each}, action="cancel"), lists))
    assert (keys(jobs.messages), keys(jobs.history)) == (["kept"], sorted(names))


@pytest.mark.parametrize("model", [None, GroupedMessage])
def test_a_campaign_labels_a_write_narrows_an_action_and_outlasts_a_retry(write, model):
    jobs = Queue("jobs", model=model)
    for campaign, names in [("spring", "abc"), ("Spring", "cd")]:
        rows = {"key": list(names), "payload": ["1"] * len(names)}
        write(
            rows | {"scheduled_at": [LATER] * len(names)},
            campaign=campaign,
            accept="other-campaign",
        )
    offer(jobs, "e")
    assert keys(jobs.messages.in_campaign("spring")) == ["a", "b"]

    write({"key": list("acde")}, action="cancel", campaign="spring")
    moved = {"key": list("bce"), "scheduled_at": [LATER + HOUR] * 3}
    write(moved, action="reschedule", campaign="spring")
    assert due_times(jobs) == dict.fromkeys("cde", LATER) | {"b": LATER + HOUR}
    assert jobs.history.in_campaign("spring").requeue() == 1
    assert keys(jobs.messages.in_campaign("spring")) == ["a", "b"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("more", "options"),
    [({"payload": ["1", "2"]}, {}), ({}, {"action": "reschedule"})],
)
def test_a_null_time_is_refused_by_its_key(write, more, options):
    offer(jobs := Queue("jobs"), "ab")
    with pytest.raises(InvalidArgument, match="key 'b': The scheduled_at is null"):
        write({"key": ["a", "b"], "scheduled_at": [LATER + HOUR, None], **more}, **options)
    assert due_times(jobs) == dict.fromkeys("ab", LATER)


def test_spark_cancels_despite_a_failed_task_and_reschedules_from_a_stream(spark, tmp_path):
    class Flaky(DelayQueueSource):
        def writer(self, schema, overwrite):
            writer = super().writer(schema, overwrite)
            write = writer.write

            def fail_half_way(batches):
                if TaskContext.get().attemptNumber() == 0:
                    write(batch[:2] for batch in batches)
                    (tmp_path / "failed").touch()
                    raise RuntimeError("injected")
                return write(batches)

            writer.write = fail_half_way
            return writer

    offer(jobs := Queue("jobs"), "012345")
    install(spark, Flaky)
    listed = spark.range(4, numPartitions=1).toDF("key")
    listed.write.format("delayqueue").save(mode="append", queue="jobs", action="cancel")
    assert (tmp_path / "failed").exists()
    assert keys(jobs.history.filter(outcome="cancelled")) == list("0123")

    (changes := tmp_path / "changes").mkdir()
    (changes / "a.csv").write_text(f"3,{LATER.isoformat()}\n4,{(LATER + HOUR).isoformat()}")
    stream = spark.readStream.csv(str(changes), schema="key string, scheduled_at timestamp")
    writer = stream.writeStream.format("delayqueue").options(queue="jobs", action="reschedule")
    query = writer.trigger(availableNow=True).start(checkpointLocation=str(tmp_path / "state"))
    query.awaitTermination()
    assert due_times(jobs) == {"4": LATER + HOUR, "5": LATER}


def test_no_time_is_changed_if_one_is_past_its_messages_expiry(write):
    offer(jobs := Queue("jobs"), "a")
    jobs.offer(1, key="b", expires=3600)
    with pytest.raises(InvalidArgument, match="'b' would expire before its new time"):
        write({"key": ["a", "b"], "scheduled_at": [LATER + HOUR] * 2}, action="reschedule")
    assert due_times(jobs)["a"] == LATER
