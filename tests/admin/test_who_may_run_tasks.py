"""Only a superuser runs a task that has not opted in, by whichever page."""

import json

import pytest
from django.contrib import admin
from django.forms import modelform_factory

from django_delayqueue.models import DelayedMessage, StoredSchedule
from django_delayqueue.task_backend import task_options
from tests.admin.pages import MESSAGES, notices, submit
from tests.admin.pages import page_of as message_page
from tests.admin.test_stored_schedules import ADD, FORM, STORED, errors, page_of
from tests.task_backend.framework import backend, task

pytestmark = pytest.mark.once

schedules = StoredSchedule.objects


@task_options(schedulable=True)
@task
def report(customer): ...


@task_options()
@task
def refund(customer): ...


@pytest.fixture
def editor(staff, settings):
    settings.TASKS = {"default": backend()}
    models = ("storedschedule", "delayedmessage")
    return staff(
        "view_payloads", *[f"{verb}_{model}" for verb in ("add", "change") for model in models]
    )


def form_for(chosen, customer=1):
    return FORM | {"queue": "", "task": chosen.module_path, "payload": f'{{"args": [{customer}]}}'}


def call_of(chosen, customer=1):
    return json.dumps({"task": chosen.module_path, "args": [customer]})


def create(chosen):
    return schedules.create(name=chosen.name, task=chosen, payload={"args": [1]}, cron="@daily")


def test_only_a_task_that_opts_in_can_be_chosen(editor, admin_client):
    page = editor.get(ADD)
    assert report.module_path in page.text
    assert refund.module_path not in page.text
    assert "Only a superuser" in errors(submit(page, **form_for(refund)))["task"][0]
    by_hand = FORM | {"queue": "default", "payload": call_of(refund)}
    assert "choose a task" in errors(submit(editor.get(ADD), **by_hand))["queue"][0]
    submit(editor.get(ADD), **form_for(report))
    page = editor.get(page_of(schedules.get()))
    assert "Only a superuser" in errors(submit(page, **form_for(refund)))["task"][0]
    assert schedules.get().task == report.module_path
    submit(admin_client.get(page_of(schedules.get())), **form_for(refund))
    assert schedules.get().task == refund.module_path


def test_a_superusers_schedule_cannot_be_edited_run_or_copied(editor, monkeypatch):
    monkeypatch.setattr(admin.site.get_model_admin(StoredSchedule), "save_as", True)
    closed, opened = create(refund), create(report)
    assert 'value="run_now"' not in editor.get(page_of(closed)).text
    assert editor.post(page_of(closed), form_for(refund, 2)).status_code == 403
    assert editor.post(page_of(closed, "act"), {"action": "run_now"}).status_code == 403
    copied = editor.post(page_of(closed), form_for(refund) | {"_saveasnew": "1"})
    assert list(errors(copied)) == ["task"]
    both = {"index": 0, "_selected_action": [closed.pk, opened.pk]}
    for action in ("run_now", "pause"):
        assert "left out" in notices(submit(editor.get(STORED), action=action, **both))[0]
    assert DelayedMessage.objects.get().pKey.startswith("report/")
    assert list(schedules.order_by("pk").values_list("enabled", "payload")) == [
        (True, {"args": [1]}),
        (False, {"args": [1]}),
    ]


def test_a_projects_own_form_keeps_to_tasks_that_opt_in(editor):
    form_class = modelform_factory(StoredSchedule, fields=["name", "task", "payload", "cron"])
    assert form_class(form_for(report)).is_valid()
    assert list(form_class(form_for(refund)).errors) == ["task"]
    assert form_class(form_for(refund), instance=create(refund)).is_valid()
    assert list(form_class(form_for(refund, 2), instance=schedules.get()).errors) == ["task"]


def test_a_message_cannot_be_written_to_run_another_task(editor, admin_client):
    def add(client, chosen):
        page = client.get(f"{MESSAGES}add/")
        return submit(page, queue="default|task", key=chosen.name, payload=call_of(chosen))

    assert "Only a superuser" in errors(add(editor, refund))["payload"][0]
    add(editor, report), add(admin_client, refund)
    opened, closed = (message_page(row, "edit") for row in DelayedMessage.objects.order_by("pk"))
    edited = submit(editor.get(opened), payload=call_of(refund))
    assert "Only a superuser" in errors(edited)["payload"][0]
    assert "was changed" in notices(submit(editor.get(opened), payload=call_of(report, 2)))[0]
    assert editor.post(closed, {"payload": call_of(refund, 2)}).status_code == 403
    assert "was changed" in notices(submit(admin_client.get(closed), payload=call_of(refund, 2)))[0]
