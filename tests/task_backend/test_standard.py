"""What the framework promises of any backend."""

import logging
from contextlib import suppress
from datetime import timedelta

import pytest
import time_machine
from asgiref.sync import async_to_sync
from django.db import DatabaseError, connection, transaction
from django.utils import timezone

from django_delayqueue import InvalidPayload, Queue, TooManyLapses
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.task_backend import DelayQueueBackend, TaskCancelled, TaskNotFound
from django_delayqueue.testing import drain
from tests.task_backend.framework import (
    IMMEDIATE,
    PACKAGE,
    InvalidTask,
    TaskResultDoesNotExist,
    backend,
    default_task_backend,
    signals,
    task_backends,
)


def finished(result, **options):
    drain(raise_errors=False, **options)
    result.refresh()
    return result


def test_a_result_from_start_to_finish(tasks):
    result = tasks.add.enqueue(1, b=2)
    stored = tasks.add.get_result(result.id)
    for each in (result, stored):
        assert (each.task, each.args, each.kwargs) == (tasks.add, [1], {"b": 2})
        assert (each.status, each.attempts, each.started_at) == ("READY", 0, None)
    assert len(result.id) < 64
    finished(result)
    assert (result.status, result.return_value, result.errors) == ("SUCCESSFUL", 3, [])
    assert result.worker_ids == ["drain"]
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at


def test_a_running_task_sees_itself_and_its_progress(tasks):
    assert finished(tasks.look_at_itself.enqueue()).return_value == ["RUNNING", 1, [1, 4]]


def test_priority_queue_and_run_after_are_kept_and_obeyed(tasks):
    later = tasks.add.using(run_after=timezone.now() + timedelta(hours=1), priority=9)
    variants = [tasks.add, later, tasks.add.using(priority=5), tasks.add.using(queue_name="emails")]
    results = [each.enqueue(number) for number, each in enumerate(variants)]
    assert [tasks.add.get_result(each.id).task for each in results] == variants
    drain("default")
    assert tasks.calls == [2, 0]
    drain(until=later.run_after)
    assert tasks.calls == [2, 0, 3, 1]


def test_the_async_calls(tasks):
    result = async_to_sync(tasks.acreate.aenqueue)("staff")
    drain()
    async_to_sync(result.arefresh)()
    assert result.return_value == "staff"
    assert async_to_sync(tasks.acreate.aget_result)(result.id).is_finished


def test_a_failure_is_not_retried_unless_asked(tasks):
    result = finished(tasks.create_and_fail.enqueue("x"), until=3600)
    [error] = result.errors
    assert (result.status, result.attempts, error.exception_class) == ("FAILED", 1, KeyError)
    assert "in create_and_fail" in error.traceback


def test_a_task_is_enqueued_with_its_transaction(tasks):
    with transaction.atomic():
        result = tasks.add.enqueue(1)
        transaction.set_rollback(True)
    with pytest.raises(TaskResultDoesNotExist):
        result.refresh()


@pytest.mark.parametrize("id", ["", "nope", "a\0", "x" * 201, None, 7, "a" * 40 + "." + "b" * 16])
def test_an_unknown_id(tasks, id):
    tasks.add.enqueue(1)
    with pytest.raises(TaskResultDoesNotExist):
        default_task_backend.get_result(id)


@pytest.mark.parametrize("value", ["nul \0 é 😀", 2**70, 1e20, {"a": [None, False]}, "", 0, None])
def test_values_come_back_as_they_went_in(tasks, value):
    result = finished(tasks.echo.enqueue(value))
    assert repr(result.return_value) == repr(value)


@pytest.mark.parametrize(
    ("value", "error"),
    [(object(), TypeError), (float("nan"), InvalidPayload), ({1: 2}, InvalidPayload)],
)
def test_arguments_that_would_not_come_back_are_refused(tasks, value, error):
    with pytest.raises(error):
        tasks.echo.enqueue(value)
    assert not DelayedMessage.objects.exists()


@pytest.mark.parametrize(
    ("which", "error"), [("object", TypeError), ("nan", InvalidPayload), ("keys", InvalidPayload)]
)
def test_a_value_that_cannot_be_stored_fails_the_task_without_a_retry(tasks, which, error):
    result = finished(tasks.unstorable.enqueue(which), until=3600)
    assert (result.status, result.errors[0].exception_class) == ("FAILED", error)
    assert tasks.calls == [which]


@pytest.mark.parametrize(
    "path", ["tests.task_backend.samples.not_a_task", "gone.away", "undotted", ""]
)
def test_a_path_that_is_no_task_is_a_recorded_failure_after_a_day(tasks, path):
    key = Queue.of_kind("default|task").offer({"task": path}).key
    result = finished(default_task_backend.get_result(key))
    assert result.status == "READY"
    with time_machine.travel(timezone.now() + timedelta(days=1)):
        finished(result)
    assert (result.status, result.task.module_path) == ("FAILED", path)
    assert result.errors[0].exception_class is TaskNotFound
    assert tasks.calls == []


@pytest.mark.parametrize("payload", [[], {"task": 1}, {"task": "a.b", "retry": {"first": -1}}])
def test_a_payload_that_is_no_call_is_a_recorded_failure(tasks, payload, heard):
    key = Queue.of_kind("default|task").offer(payload).key
    result = finished(default_task_backend.get_result(key))
    assert result.errors[0].exception_class is InvalidPayload
    assert heard == [("finished", DelayQueueBackend, "FAILED")]


def test_a_cancelled_task_has_failed_until_it_is_requeued(tasks):
    result = tasks.add.enqueue(1)
    DelayedMessage.objects.all().cancel()
    assert (finished(result).status, result.errors[0].exception_class) == ("FAILED", TaskCancelled)
    ArchivedMessage.objects.all().requeue()
    assert finished(result).return_value == 1


def test_a_task_whose_workers_keep_dying_fails(tasks, settings, heard):
    settings.TASKS = {"default": backend(max_lapses=1)}
    result = tasks.add.enqueue(1)
    Queue.of_kind("default|task").poll(lease=10)
    assert finished(result, until=60).errors[0].exception_class is TooManyLapses
    assert heard[-1] == ("finished", DelayQueueBackend, "FAILED")


@pytest.mark.parametrize(
    ("name", "last"),
    [("echo", "SUCCESSFUL"), ("acreate", "SUCCESSFUL"), ("create_and_fail", "FAILED")],
)
def test_the_three_signals(tasks, heard, name, last):
    finished(getattr(tasks, name).enqueue("x"))
    assert heard == [
        ("enqueued", DelayQueueBackend, "READY"),
        ("started", DelayQueueBackend, "RUNNING"),
        ("finished", DelayQueueBackend, last),
    ]


@pytest.mark.parametrize("hidden", [(), (DatabaseError,)])
def test_a_receivers_failed_query_does_not_undo_the_enqueue(tasks, hidden):
    def receiver(**kwargs):
        with suppress(*hidden), connection.cursor() as cursor:
            cursor.execute("SELECT * FROM no_such_table")

    signals.task_enqueued.connect(receiver)
    try:
        result = tasks.add.enqueue(1)
    finally:
        signals.task_enqueued.disconnect(receiver)
    assert finished(result).return_value == 1


def test_the_frameworks_log_gets_the_exception(tasks, caplog):
    finished(tasks.create_and_fail.enqueue("x"))
    [record] = [r for r in caplog.records if (r.name, r.levelno) == (PACKAGE, logging.ERROR)]
    assert record.exc_info[0] is KeyError


def test_backends_keep_their_tasks_apart(tasks, settings):
    settings.TASKS = {"default": IMMEDIATE, "one": backend(), "two": backend(keep=0)}
    one, two = (tasks.echo.using(backend=alias).enqueue(alias) for alias in ("one", "two"))
    with pytest.raises(TaskResultDoesNotExist):
        task_backends["one"].get_result(two.id)
    assert drain("default") == 2
    assert (finished(one).return_value, one.backend) == ("one", "one")
    with pytest.raises(TaskResultDoesNotExist):
        two.refresh()


def test_a_projects_own_queue_may_share_a_name_with_tasks(tasks):
    DelayedMessage.objects.offer("emails", "mine")
    tasks.add.using(queue_name="emails").enqueue(1)
    assert [each.payload for each in DelayedMessage.objects.poll_many("emails", 5)] == ["mine"]
    assert drain("emails") == 1


def test_an_unlisted_queue_is_refused_unless_any_is_allowed(tasks, settings):
    with pytest.raises(InvalidTask):
        tasks.add.using(queue_name="made-up")
    settings.TASKS = {"default": backend(names=[])}
    result = tasks.add.using(queue_name="made-up").enqueue(1)
    assert drain("default") == 1
    assert tasks.add.get_result(result.id).task.queue_name == "made-up"
