from datetime import timedelta

import pytest
from django.core.management import call_command

from django_delayqueue import Queue, cron
from django_delayqueue.core import encryption
from django_delayqueue.models import StoredSchedule
from tests.encryption.conftest import NEW, OLD, SECRET, columns_with
from tests.encryption.test_messages import redeclare, undeclare
from tests.task_backend import samples
from tests.task_backend.framework import backend

pytestmark = pytest.mark.django_db

schedules = StoredSchedule.objects


def create(name="poll", queue="jobs", payload=SECRET, **fields):
    return schedules.create(name=name, queue=queue, payload=payload, every=600, **fields)


def tick(timeline, queue, minutes):
    timeline.go(minutes)
    cron.offer_stored([queue])
    return [message.payload for message in queue.poll_many(10, lease=timedelta(days=1))]


def test_no_way_of_writing_a_schedule_sends_its_payload_in_clear(
    timeline,
    settings,
    tmp_path,
    django_assert_max_num_queries,
):
    settings.TASKS = {"default": backend(encrypted=True)}
    queue, _ = Queue("jobs", encrypted=True), Queue("plain")
    create("open", "plain", "before")
    with django_assert_max_num_queries(1000) as statements:
        create("saved")
        create("task", "", {"args": [SECRET]}, task=samples.echo)
        edited = create("edited", payload=1)
        edited.payload = {"in": SECRET}
        schedules.bulk_update([edited], ["payload"])
        create("updated", payload=1)
        schedules.filter(name="updated").update(payload=[SECRET])
        schedules.bulk_create(
            [StoredSchedule(name="bulk", queue="jobs", payload=SECRET, every=600)]
        )
        schedules.filter(name="saved").update(priority=1)
    assert [each for each in statements.captured_queries if SECRET in each["sql"]] == []
    assert edited.payload == {"in": SECRET}
    create("moved", "plain")
    schedules.filter(name="moved").update(queue="jobs")
    call_command("dumpdata", "django_delayqueue", output=tmp_path / "dump.json", verbosity=0)
    call_command("loaddata", tmp_path / "dump.json", verbosity=0)

    payloads = tick(timeline, queue, 10)
    assert sorted(payloads, key=repr) == [SECRET, SECRET, SECRET, [SECRET], {"in": SECRET}]
    assert SECRET not in (tmp_path / "dump.json").read_text()
    undeclare("jobs")
    schedules.get(name="saved").save()
    assert columns_with() == set()
    assert columns_with("before") == {"delayed_queue_stored_schedule.payload"}


def test_a_schedule_follows_the_keys_and_waits_for_one_that_is_missing(
    timeline,
    use_keys,
    command,
):
    use_keys(OLD)
    queue = Queue("jobs")
    create()
    redeclare(queue, encrypted=True)
    command("encrypt")
    assert columns_with() == set()

    use_keys(NEW)
    assert tick(timeline, queue, 10) == []
    assert "which this process lacks" in schedules.get().error
    unread = schedules.get()
    unread.payload = str(unread.payload)  # as a form posts it
    unread.save()
    use_keys(NEW, OLD)
    command("encrypt")
    use_keys(NEW)
    assert tick(timeline, queue, 19) == [SECRET]
    assert columns_with(encryption.Key.of(OLD).head.decode()) == set()


def test_a_declared_schedule_stores_no_hash_or_error_that_shows_its_payload(
    timeline,
    use_keys,
):
    def broken(at):
        raise LookupError(SECRET)

    hashes = set()
    for secret in (OLD, OLD, NEW):
        use_keys(secret)
        queue = Queue("jobs", encrypted=True)
        hashes.add(queue.every("poll", 600, payload=SECRET).config_hash)
    queue.every("broken", 600, payload=broken)
    with pytest.raises(LookupError):
        cron.refresh([queue])

    assert len(hashes) == 2
    assert queue.messages.exists()
    assert columns_with() == set()
    assert columns_with("LookupError") == {"delayed_queue_schedule.error"}
