"""Tasks as what stored schedules run."""

import sys
from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from django.forms import modelform_factory

from django_delayqueue import cron
from django_delayqueue.models import ArchivedMessage, StoredSchedule
from django_delayqueue.testing import drain
from tests.task_backend.framework import default_task_backend

ADD = "tests.task_backend.samples.add"


def test_a_task_runs_on_its_own_queue_with_its_arguments(tasks):
    arguments = {"args": [2], "kwargs": {"b": 3}}
    schedule = StoredSchedule(name="sum", task=tasks.add, payload=arguments, every=3600)
    schedule.allow_any_task = True
    schedule.full_clean()
    schedule.save()
    assert (schedule.queue, schedule.task) == ("default", ADD)
    assert drain(until=timedelta(hours=2)) == 2
    assert default_task_backend.get_result(ArchivedMessage.objects.first().pKey).return_value == 5


def test_a_task_can_be_looked_up_and_brings_its_queue_to_an_update(tasks):
    schedules, call = StoredSchedule.objects, {"payload": {"args": [2]}, "every": 3600}
    made = [schedules.update_or_create(task=tasks.add, name="sum", defaults=call)[1] for _ in "12"]
    assert made == [True, False]
    schedules.update(task="", queue="jobs")
    schedules.update(task=tasks.add, queue="")
    assert schedules.get().queue == "default"
    assert drain(until=timedelta(hours=1)) == 1


def test_a_task_that_this_process_has_not_imported_is_active(tasks, monkeypatch):
    StoredSchedule.objects.create(name="sum", task=ADD, payload={"args": [2]}, every=3600)
    monkeypatch.delitem(sys.modules, tasks.__name__)
    monkeypatch.setattr(
        "tests.task_backend.samples", tasks, raising=False
    )  # importing it rebinds this
    assert [each.status for each in cron.schedules()] == ["active"]


@pytest.mark.once
def test_a_form_without_a_queue_needs_a_task(tasks):
    form_class = modelform_factory(StoredSchedule, fields=["name", "task", "cron"])
    assert form_class({"name": "new", "cron": "@daily"}).errors == {"task": ["Choose a task."]}


def test_a_task_that_has_been_removed_stops_no_other(tasks, monkeypatch, caplog):
    for task in (tasks.add, tasks.echo):
        StoredSchedule.objects.create(name=task.name, task=task, payload={"args": [1]}, every=3600)
    monkeypatch.delattr(tasks, "echo")
    assert drain(until=timedelta(hours=2)) == 2
    assert "Cannot import the task 'tests.task_backend.samples.echo'" in caplog.text
    assert [each.status for each in cron.schedules()] == ["active", "invalid"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("fields", "at", "complaint"),
    [
        ({"task": "os.system"}, "task", "not a registered task"),
        ({"task": "this.s"}, "task", "not a registered task"),
        ({"task": "this.s", "queue": "default"}, "task", "not a registered task"),
        ({"task": ADD}, "payload", "missing a required argument"),
        ({"task": ADD, "payload": {"a": 1}}, "payload", "arguments as"),
        ({"task": ADD, "queue": "jobs"}, "queue", "not a queue of the task's backend"),
        ({"queue": "default", "payload": {"task": "os.system"}}, "queue", "choose a task"),
    ],
)
def test_a_mistake_is_reported_at_its_field(tasks, fields, at, complaint):
    schedule = StoredSchedule(name="new", cron="@daily", **fields)
    schedule.allow_any_task = True
    with pytest.raises(ValidationError, match=complaint) as caught:
        schedule.full_clean()
    assert list(caught.value.message_dict) == [at]
    assert "this" not in sys.modules
