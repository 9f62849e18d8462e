"""A task's own `expires` and `keep`, and what reading a result costs."""

from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from django.utils import timezone

from django_delayqueue import Queue, cron
from django_delayqueue.db.store import Store
from django_delayqueue.lifecycle.prune import clear_expired, prune_history
from django_delayqueue.models import ArchivedMessage, DelayedMessage, Step, StoredSchedule
from django_delayqueue.task_backend import get_backend, ids, queues, schedule, task_options
from django_delayqueue.testing import drain
from tests.support.reading import analyse, multiply, reading, start_afresh
from tests.task_backend.framework import InvalidTask, TaskResultDoesNotExist, backend, task

DAY = 86_400


@task_options(expires=60, keep=3600)
@task(takes_context=True)
def brief(context):
    return context.message.step("one", lambda: 1)


@pytest.fixture
def clock():
    with time_machine.travel(datetime(2031, 3, 1, 12, tzinfo=UTC), tick=False) as traveller:
        yield traveller


def readable(results):
    """The indexes of those that are left after a prune."""
    list(prune_history(map(Store.of, queues.of_backend())))
    found = []
    for index, result in enumerate(results):
        try:
            result.refresh()
        except TaskResultDoesNotExist:
            continue
        found.append(index)
    return found


def test_a_call_expires_so_long_after_it_is_due(tasks, clock):
    later = timezone.now() + timedelta(hours=1)
    results = [
        brief.enqueue(),
        brief.using(expires=timedelta(minutes=5)).enqueue(),
        brief.using(run_after=later).enqueue(),
    ]
    for seconds in (61, 3590):
        clock.shift(seconds)
        drain()

    assert readable(results[1:]) == [0, 1]
    assert [result.status for result in results[1:]] == ["SUCCESSFUL"] * 2
    assert results[1].task.expires == 300
    assert readable(results[:1]) == [0]
    assert "expired before it finished" in results[0].errors[0].traceback


def test_so_does_a_scheduled_one(tasks, clock):
    schedule(brief, every=600)
    schedule(brief, every=600, name="longer", expires=120)
    StoredSchedule.objects.create(name="stored", task=brief, every=600)
    cron.refresh()
    clock.shift(600)
    cron.offer_stored()
    due = DelayedMessage.objects.all().due()
    assert sorted((row.expiresAt - row.scheduledAt).seconds for row in due) == [60, 60, 120]


@pytest.mark.parametrize(("usual", "at_first"), [(DAY, [0, 2, 3, 4]), (0, [2, 3, 4])])
def test_a_result_is_kept_for_the_tasks_own_time(tasks, clock, settings, usual, at_first):
    settings.TASKS = {"default": backend(keep=usual)}
    kept = [tasks.add, *[tasks.add.using(keep=keep) for keep in (0, 2 * DAY, None)]]
    results = [*[each.enqueue(1) for each in kept], brief.enqueue()]
    unkept_workflow = brief.using(keep=0).enqueue()
    drain()

    assert readable([*results, unkept_workflow]) == at_first
    assert [results[index].return_value for index in at_first] == [1] * len(at_first)
    clock.shift(3600)
    assert (readable(results), Step.objects.count()) == (at_first[:-1], 0)
    clock.shift(DAY)
    assert readable(results) == [2, 3]
    clock.shift(1000 * DAY)
    assert readable(results) == [3]


def test_it_covers_expired_and_replaced_calls_but_not_dead_letters(tasks, clock):
    dead = tasks.create_and_fail.using(keep=0).enqueue("x")
    drain(raise_errors=False)
    keyed = tasks.add.using(key="k", keep=3600, expires=60)
    results = [dead, keyed.enqueue(1), keyed.enqueue(2)]
    clock.shift(61)
    list(clear_expired(DelayedMessage, "default"))

    assert readable(results) == [0, 1, 2]
    clock.shift(3600)
    assert readable(results) == [0]


@pytest.mark.once
@pytest.mark.parametrize("options", [{"expires": 0}, {"keep": -1}, {"keep": "long"}])
def test_a_wrong_value_is_refused(tasks, options):
    with pytest.raises(InvalidTask, match=next(iter(options))):
        tasks.add.using(**options)


@pytest.mark.parametrize("statistics", ["none", "of an empty table", "of another queue"])
def test_reading_a_result_scans_no_table_whatever_its_statistics(tasks, clock, statistics):
    tables = DelayedMessage, ArchivedMessage
    start_afresh()
    if statistics != "none":
        other = Queue("other", keep=None)
        other.offer(None), other.offer(None), other.poll().ack()
        if statistics == "of an empty table":
            other.messages.delete(), other.history.delete()
        else:
            multiply(other.messages, 9), multiply(other.history, 9)
        analyse(*tables)
    schedule(tasks.add, every=600, args=[1])
    made = [tasks.add.enqueue(1), tasks.add.using(key="k").enqueue(1)]
    drain(until=600)
    made.append(tasks.add.enqueue(2))
    tick = ArchivedMessage.objects.get(pKey__contains="/")
    for table, result in zip(tables, (made[2], made[0]), strict=True):
        multiply(table.objects.filter(pKey__startswith=result.id), 12)

    for id in [*[result.id for result in made], ids.id_of(tick.pKey, None)]:
        read = reading(lambda id=id: get_backend().get_result(id))
        assert read.rows < 200, repr(read)
