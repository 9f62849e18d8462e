from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group

from django_delayqueue import (
    Backoff,
    ConfigurationError,
    HandlerTimeout,
    InvalidArgument,
    InvalidPayload,
)
from django_delayqueue.core import clock, registry
from django_delayqueue.db.store import Store
from django_delayqueue.lifecycle.prune import prune_history
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.signals import message_started
from django_delayqueue.task_backend import DelayQueueBackend, schedule, task_options
from django_delayqueue.testing import assert_enqueued, assert_not_offered, drain, enqueued
from tests.task_backend.framework import IMMEDIATE, InvalidTask, backend, default_task_backend

NOON = datetime(2031, 3, 1, 12, tzinfo=UTC)


def test_a_declared_policy_retries_and_every_attempt_is_on_record(tasks, heard):
    result = tasks.third_time_lucky.enqueue()
    drain(raise_errors=False)
    result.refresh()
    assert (result.status, result.attempts, len(result.errors)) == ("READY", 1, 1)
    drain(until=600, raise_errors=False)
    result.refresh()
    assert tasks.calls == [(1, 0, result.id), (2, 1, result.id), (3, 2, result.id)]
    assert (result.return_value, result.worker_ids) == ("lucky", ["drain"] * 3)
    assert [error.traceback.split()[-1] for error in result.errors] == ["1", "2"]
    assert result.last_attempted_at - result.started_at >= timedelta(seconds=19)
    assert [name for name, *_ in heard] == ["enqueued", *["started"] * 3, "finished"]


def test_a_retry_does_not_move_the_start(tasks, monkeypatch):
    readings = iter(range(clock.now_ms(), clock.LATEST))
    monkeypatch.setattr(clock, "now_ms", lambda: next(readings))
    result = tasks.create_and_fail.using(retry=Backoff(2, first=0)).enqueue("x")
    starts = []

    def note(message, **kwargs):
        starts.append(clock.to_datetime(message._lease.started_at))

    message_started.connect(note)
    drain(raise_errors=False)
    message_started.disconnect(note)
    result.refresh()
    assert [result.started_at, result.last_attempted_at] == starts


def test_a_policy_comes_from_the_call_or_else_the_backend(tasks, settings):
    settings.TASKS = {"default": backend(retry=Backoff(max_attempts=2))}
    own = tasks.create_and_fail.using(retry=Backoff(max_attempts=4, first=timedelta(seconds=1)))
    results = [tasks.create_and_fail.enqueue("a"), own.enqueue("b")]
    drain(until=3600, raise_errors=False)
    assert [own.get_result(each.id).attempts for each in results] == [2, 4]


def test_a_task_may_ask_to_run_later(tasks):
    result = tasks.not_yet.enqueue()
    assert drain(until=3600) == 2
    result.refresh()
    assert (result.return_value, result.errors) == (2, [])


@pytest.mark.parametrize(("timeout", "text"), [(None, "0.05 s"), (timedelta(seconds=0.01), "0.01")])
def test_a_timeout(tasks, timeout, text):
    tasks.hang.using(timeout=timeout).enqueue()
    with pytest.raises(HandlerTimeout, match=text):
        drain()


@pytest.mark.parametrize(
    ("delivery", "runs", "rows"),
    [("at-least-once", 2, 2), ("exactly-once", 2, 0), ("at-most-once", 1, 1)],
)
def test_each_delivery(tasks, settings, delivery, runs, rows):
    settings.TASKS = {"default": backend(retry=Backoff(max_attempts=2))}
    failing = tasks.create_and_fail.using(delivery=delivery).enqueue("x")
    assert drain(until=3600, raise_errors=False) == runs
    assert Group.objects.count() == rows
    assert default_task_backend.get_result(failing.id).task.delivery == delivery
    looking = tasks.look_at_itself.using(delivery=delivery).enqueue()
    drain()
    looking.refresh()
    assert looking.return_value[0] == "RUNNING"


def test_a_key_merges_identical_calls_until_one_has_finished(tasks, heard):
    keyed = tasks.add.using(key="order/7")
    first, merged = keyed.enqueue(1), keyed.enqueue(1)
    other_task = tasks.acreate.using(key="order/7").enqueue("x")
    assert (merged.id, merged.args) == (first.id, [1])
    assert heard == [("enqueued", DelayQueueBackend, "READY")] * 2
    assert drain() == 2
    again = keyed.enqueue(3)
    assert len({first.id, other_task.id, again.id}) == 3
    assert len(again.id) < 64
    assert [keyed.get_result(each.id).status for each in (first, again)] == ["SUCCESSFUL", "READY"]
    drain()
    assert [keyed.get_result(each.id).return_value for each in (first, again)] == [1, 3]


def test_enqueue_all_keeps_order_across_queues_and_keys(tasks):
    keyed = tasks.add.using(key="k")
    calls = [(keyed, [1], {}), (tasks.acreate, ["x"], {}), (keyed, [1], {}), (tasks.echo, [5], {})]
    results = async_to_sync(default_task_backend.aenqueue_all)(iter(calls))
    assert drain() == 3
    values = [default_task_backend.get_result(each.id).return_value for each in results]
    assert values == [1, "x", 1, 5]


def test_enqueue_all_is_all_or_nothing(tasks, heard):
    with pytest.raises(InvalidPayload):
        default_task_backend.enqueue_all([(tasks.add, [1], {}), (tasks.acreate, [{1: 2}], {})])
    with pytest.raises(TypeError, match="args must be"):
        default_task_backend.enqueue_all([(tasks.add, [1], {}), (tasks.add, "12", {})])
    assert (DelayedMessage.objects.count(), heard) == (0, [])


@pytest.mark.parametrize(
    ("name", "options", "text"),
    [
        ("add", {"key": ""}, "key is empty"),
        ("add", {"timeout": 0}, "above zero"),
        ("add", {"schedulable": "no"}, "True or False"),
        ("add", {"retry": 3}, "takes a policy"),
        ("add", {"retry": lambda failures, error: 1}, "takes a Backoff"),
        ("add", {"delivery": "twice"}, "must be one of"),
        ("add", {"delivery": "at-most-once", "retry": Backoff()}, "cannot be retried"),
        ("acreate", {"delivery": "exactly-once"}, "no async transactions"),
    ],
)
def test_bad_options_are_refused(tasks, name, options, text):
    with pytest.raises(InvalidTask, match=text):
        getattr(tasks, name).using(**options).enqueue(1)


def test_task_options_must_go_above_task(tasks):
    with pytest.raises(InvalidTask, match="above @task"):
        task_options(timeout=1)(tasks.not_a_task)


def test_options_do_no_harm_on_djangos_own_backend(tasks, settings):
    settings.TASKS = {"default": IMMEDIATE}
    schedule(tasks.add, every=60)
    assert tasks.add.using(key="k", timeout=5).enqueue(1, 2).return_value == 3


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"kep": 1}, "no option 'kep'"),
        ({"keep": "7d"}, "keep must be"),
        ({"timeout": -1}, "timeout must be"),
        ({"queues": {"mail": {}}}, "'mail', which is not in QUEUES"),
        ({"queues": ["emails"]}, "dict"),
    ],
)
def test_bad_settings_are_refused(options, text):
    with pytest.raises(ConfigurationError, match=rf"TASKS\['default'\].*{text}"):
        DelayQueueBackend("default", backend(**options)).declare_delay_queues()


def test_a_queue_may_have_options_of_its_own(tasks, settings):
    settings.TASKS = {"default": backend(queues={"emails": {"rate": "1/h"}})}
    for name in ["default", "emails"] * 2:
        tasks.add.using(queue_name=name).enqueue(1)
    assert (drain("default"), drain("emails")) == (2, 1)


def test_results_are_kept_for_seven_days(tasks):
    with time_machine.travel(NOON, tick=False) as traveller:
        tasks.add.enqueue(1)
        drain()
        for days, left in [(6.9, 1), (0.2, 0)]:
            traveller.shift(timedelta(days=days))
            list(prune_history(map(Store.of, registry.served())))
            assert ArchivedMessage.objects.count() == left


@time_machine.travel(NOON, tick=False)
def test_a_task_on_a_schedule(tasks):
    schedule(tasks.add, cron="0 14 * * *", tz="Europe/Berlin", args=[1], kwargs={"b": 2})
    schedule(tasks.add.using(priority=5), every=timedelta(hours=10), args=[10], name="often")
    assert drain(until=timedelta(hours=30)) == 5
    assert sorted(tasks.calls) == [1, 1, 10, 10, 10]
    row = ArchivedMessage.objects.get(scheduledAtInitially=NOON + timedelta(hours=1))
    assert tasks.add.get_result(row.pKey).return_value == 3


@time_machine.travel(NOON, tick=False)
def test_a_period_may_count_from_a_start(tasks):
    start = NOON + timedelta(minutes=7)
    schedule(tasks.add, every=3600, starts_at=start, args=[1])
    drain(until=7200)
    times = ArchivedMessage.objects.order_by("pk").values_list("scheduledAtInitially", flat=True)
    assert list(times) == [start, start + timedelta(hours=1)]
    with pytest.raises(InvalidArgument, match="not with cron"):
        schedule(tasks.add, cron="* * * * *", starts_at=start)


@pytest.mark.parametrize("when", [{}, {"cron": "* * * * *", "every": 1}, {"every": 1, "tz": "UTC"}])
def test_a_schedule_needs_one_kind_of_time(tasks, when):
    with pytest.raises(InvalidArgument, match="either cron"):
        schedule(tasks.add, **when)


def test_the_assertions_for_tasks(tasks):
    result = tasks.add.enqueue(1, b=2)
    tasks.echo.enqueue(5)
    assert [each.id for each in assert_enqueued(tasks.add, 1, b=2)] == [result.id]
    with pytest.raises(AssertionError, match=r"samples\.add with \(\[5\], \{\}\).*\n.*'b': 2"):
        assert_enqueued(tasks.add, 5)
    drain()
    assert enqueued(tasks.add) == []


def test_the_admins_lists_show_each_tasks_call(tasks, admin_client):
    tasks.add.enqueue(1, 2)
    tasks.add.enqueue("<b>" * 1000, "")
    for table in ("delayedmessage", "archivedmessage"):
        page = admin_client.get(f"/admin/django_delayqueue/{table}/").text
        assert "tests.task_backend.samples.add(1, 2)" in page
        assert "tests.task_backend.samples.add(…)" in page
        drain()


def test_the_assertions_see_tasks_as_they_were_enqueued(tasks):
    tasks.add.enqueue((1,), (2,))
    assert assert_enqueued(tasks.add, (1,), (2,))
    with pytest.raises(AssertionError):
        assert_not_offered("default")


def test_a_value_that_repeats_its_parts_is_refused_before_it_is_written_out(tasks):
    with pytest.raises(InvalidPayload, match="too large"):
        tasks.add.enqueue(1, b=tasks.doubled.func(30))

    result = tasks.doubled.enqueue(30)
    drain(raise_errors=False)
    result.refresh()
    assert result.status == "FAILED"
    assert "too large" in result.errors[0].traceback
