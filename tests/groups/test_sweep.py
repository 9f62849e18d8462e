"""The one place where the sweep runs. It repairs what did not go through `finish`."""

from datetime import timedelta

import pytest
from django.core.management import call_command

from django_delayqueue import Groups, Queue
from django_delayqueue.db.store import Store
from django_delayqueue.groups.repair import sweep
from django_delayqueue.models import ArchivedMessage, GroupPermit
from tests.groups.helpers import batch, blocked, run_all


def swept(queue):
    return sum(sweep([Store.of(queue)]))


def in_sql(queue, key):
    return Store.of(queue).rows.filter(pKey=key)


@pytest.mark.parametrize("options", [{}, {"concurrency": 1}, {"ordered": True}], ids=str)
@pytest.mark.parametrize("change", ["delete", "hold", "put off"])
def test_after_raw_sql(make_queue, now, options, change):
    queue = make_queue(**options)
    batch(queue, "a1", "a2", "a3")
    if change == "delete":
        in_sql(queue, "a1")._raw_delete("default")
    else:
        in_sql(queue, "a1").update(scheduledAt=None if change == "hold" else now + timedelta(1))
    assert run_all(queue) == []

    assert swept(queue) == 1
    assert run_all(queue) == ["a2", "a3"]


CHOICES = [None, Groups(), Groups(ordered=True), Groups(concurrency=1), Groups(rate="1/d")]


@pytest.mark.parametrize("after", CHOICES[:4], ids=repr)
@pytest.mark.parametrize("before", CHOICES[1:], ids=repr)
def test_after_a_deploy_that_changes_the_options(db, clock, before, after):
    old = Queue("jobs", groups=before, retry=lambda *_: None)
    batch(old, "a1", "a2", "a3")
    old.poll().fail("no")
    old.poll_many(1, lease=1)
    clock.shift(1)

    new = Queue("jobs", groups=after)
    swept(new)

    stays_stopped = before == after == Groups(ordered=True)
    assert sorted(run_all(new)) == ([] if stays_stopped else ["a2", "a3"])


def test_after_a_dead_letter_was_deleted_in_sql(make_queue):
    queue = make_queue(ordered=True, retry=lambda *_: None)
    batch(queue, "a1", "a2")
    queue.poll().fail("no")
    assert run_all(queue) == []
    ArchivedMessage._base_manager.all().delete()

    call_command("delayqueue", "prune")

    assert run_all(queue) == ["a2"]
    assert GroupPermit.objects.count() == 0


@pytest.mark.parametrize(
    "options", [{"ordered": True}, {"concurrency": 1}, {"rate": "1/m"}, {"debounce": 5}], ids=str
)
def test_it_leaves_alone_what_waits_for_a_reason(make_queue, options):
    queue = make_queue(**options)
    batch(queue, "a1", "a2", "a3")
    queue.poll()
    before = blocked(queue)

    assert swept(queue) == 0
    assert blocked(queue) == before != []


def test_a_front_that_was_unblocked_a_moment_later_keeps_its_turn(make_queue, clock):
    batch(queue := make_queue(ordered=True), "a1", "a2", "a3", keyed=False)
    first = queue.poll()
    clock.shift(2)
    assert first.ack()
    clock.shift(-1)  # the sweep read the time before that ack, or its machine's clock is behind

    assert swept(queue) == 0

    clock.shift(1)
    assert run_all(queue) == ["a2", "a3"]
