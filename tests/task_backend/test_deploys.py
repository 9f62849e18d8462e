"""A worker claims a call that only newer code can make."""

import sys
from datetime import timedelta
from importlib import import_module, invalidate_caches

import pytest
import time_machine
from django.utils import timezone

from django_delayqueue import Backoff
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.task_backend import TaskNotFound, get_backend
from django_delayqueue.testing import drain
from tests.task_backend.framework import PACKAGE, backend

HEADER = f"""
from functools import wraps
from {PACKAGE} import task
from django.db import transaction
from django_delayqueue.task_backend import task_options
"""
NEW = """
@task(takes_context=True)
def greet(context, name, loudly=False):
    return [context.attempt, name, loudly]
"""
OLD = {
    "no task": "",
    "a plain function": "def greet(): pass",
    "a failing import": "import not_installed_yet",
    "an unknown queue": "@task(queue_name='new')\ndef greet(): pass",
    "no such keyword": "@task(takes_context=True)\ndef greet(context, name): 1 / 0",
    "another argument": "@task\ndef greet(name, title, loudly): 1 / 0",
    "a decorator": "@task\n@transaction.atomic\ndef greet(name): 1 / 0",
}
DAY = timedelta(days=1)


@pytest.fixture
def deploy(tasks, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def deploy(source):
        (tmp_path / "deployed.py").write_text(HEADER + source)
        sys.modules.pop("deployed", None)
        invalidate_caches()

    deploy(NEW)
    yield deploy
    sys.modules.pop("deployed", None)


def greet(**options):
    return import_module("deployed").greet.using(**options).enqueue("Ada", loudly=True).id


def read(id):
    return get_backend().get_result(id)


@pytest.mark.parametrize("old", OLD)
@pytest.mark.parametrize("delivery", ["at-least-once", "at-most-once", "exactly-once"])
def test_it_waits_for_a_worker_that_knows_it(tasks, deploy, heard, old, delivery):
    id, other = greet(delivery=delivery, priority=9), tasks.add.enqueue(1).id
    deploy(OLD[old])
    heard.clear()
    assert drain(until=12) == 1
    assert (read(id).status, read(id).attempts, read(id).errors) == ("READY", 0, [])
    assert (read(other).return_value, len(heard)) == (1, 2)

    deploy(NEW)
    assert drain(until=60) == 1
    assert (read(id).return_value, read(id).worker_ids) == ([1, "Ada", True], ["drain"])


def test_an_async_task_waits_too(deploy):
    new = "@task\nasync def greet(name, loudly): return name"
    deploy(new)
    id = greet()
    deploy("")
    assert drain() == 0
    deploy(new)
    drain(until=60)
    assert (read(id).return_value, read(id).attempts) == ("Ada", 1)


@pytest.mark.parametrize(
    ("old", "error"), [("a failing import", TaskNotFound), ("no such keyword", TypeError)]
)
def test_it_is_a_dead_letter_a_day_after_it_was_first_met(deploy, settings, old, error):
    settings.TASKS = {"default": backend(retry=Backoff())}
    with time_machine.travel(timezone.now(), tick=False) as clock:
        id = greet()
        deploy(OLD[old])
        for wait in (3 * DAY, DAY - timedelta(minutes=10)):
            clock.shift(wait)
            assert (drain(), read(id).status) == (0, "READY")
        clock.shift(timedelta(minutes=10))
        drain(raise_errors=False)
        assert (read(id).status, read(id).attempts) == ("FAILED", 1)
        assert [each.exception_class for each in read(id).errors] == [error]

        ArchivedMessage.objects.failed().requeue()
        assert (drain(), read(id).status) == (0, "READY")


def test_a_workflow_that_meets_old_workers_days_apart_waits_each_time(deploy):
    new = NEW.replace("return", "context.message.sleep('z', 200_000); return")
    with time_machine.travel(timezone.now(), tick=False) as clock:
        deploy(new)
        id = greet()
        for source, wait in [("", 0), (new, 60), ("", 200_000), (new, 60)]:
            deploy(source)
            clock.shift(wait)
            drain()
        assert read(id).status == "SUCCESSFUL"


def test_it_keeps_its_turn_in_an_ordered_group_and_holds_up_no_other(tasks, deploy, settings):
    settings.TASKS = {"default": backend(groups={"ordered": True})}
    id = greet(group="a")
    tasks.plain_step.enqueue("a2"), tasks.plain_step.enqueue("b1")
    deploy("")
    drain(until=12)
    assert tasks.calls == ["b1"]
    deploy(NEW)
    drain(until=60)
    assert (read(id).status, tasks.calls) == ("SUCCESSFUL", ["b1", "a2"])


def test_it_uses_none_of_its_queues_rate(tasks, deploy, settings):
    settings.TASKS = {"default": backend(rate="2/h")}
    for number in range(3):
        greet(priority=9), tasks.add.enqueue(number)
    deploy("")
    drain()
    assert tasks.calls == [0, 1]


def test_the_log_and_the_admin_say_why_it_waits(deploy, caplog, admin_client):
    greet(), greet()
    deploy(OLD["a failing import"])
    drain(until=12)
    [line] = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert "waits up to a day" in line
    assert "deployed.greet" in line
    row = DelayedMessage.objects.first()
    assert len(row.trail) == 1
    page = admin_client.get(f"/admin/django_delayqueue/delayedmessage/{row.pk}/change/").text
    assert "It waits for a worker that has the code" in page
    assert "not_installed_yet" in page


def test_arguments_that_the_callers_own_code_refuses_fail_at_once(tasks):
    tasks.add.enqueue(1, typo=2)
    with pytest.raises(TypeError, match="typo"):
        drain()


def test_a_decorator_may_add_and_remove_arguments(deploy):
    deploy("""
def adapt(function):
    return wraps(function)(lambda name, loudly: function("Hello", name))

@task
@adapt
def greet(word, name):
    return f"{word}, {name}"
""")
    id = greet()
    drain()
    assert read(id).return_value == "Hello, Ada"
