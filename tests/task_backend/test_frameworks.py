"""On Django 6 a project may have the backport beside django.tasks. Before that, it is alone."""

import django
import pytest

from tests.task_backend.framework import backend

pytestmark = pytest.mark.once

PACKAGES = ["django_tasks", "django.tasks"] if django.VERSION >= (6, 0) else ["django_tasks"]

TASKS = """
from importlib import import_module

from {package} import TaskContext, TaskResult, signals, task
from django_delayqueue.task_backend import DelayQueueContext, child, schedule, task_options
from tests.support.records import record

PACKAGE = "{package}"
base, exceptions = import_module(PACKAGE + ".base"), import_module(PACKAGE + ".exceptions")

def hear(signal, task_result, **kwargs):
    [name] = [name for name, each in vars(signals).items() if each is signal]
    is_own = type(task_result) is TaskResult
    record(package=PACKAGE, signal=name, path=task_result.task.module_path, is_own=is_own)

for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
    signal.connect(hear)

@task
async def double(n):
    return 2 * n

@task_options(timeout=60)
@task(takes_context=True)
def parent(context):
    assert isinstance(context, TaskContext) and isinstance(context, DelayQueueContext)
    return context.message.gather("children", [child(double, context.attempt)])

@task
def fail():
    raise KeyError

schedule(double, cron="0 0 1 1 *", args=[1])
"""

SCRIPT = """
import pickle, pytest
from django.core.management import call_command
from django_delayqueue import Queue
from django_delayqueue.task_backend import DelayQueueTask
from {package} import TaskResultStatus, default_task_backend, task_backends
from {package}.backends.base import BaseTaskBackend
from app.{module} import *

InvalidTask = getattr(exceptions, "InvalidTask", None) or exceptions.InvalidTaskError

assert isinstance(task_backends["default"], BaseTaskBackend)
for each in (double, parent, parent.using(key="k")):
    assert isinstance(each, base.Task) and isinstance(each, DelayQueueTask)
for wrong in (
    lambda: task(lambda: None),
    lambda: double.using(queue_name="unknown"),
    lambda: double.using(timeout=-1),
    lambda: double.using(retry=lambda failures, error: 1).enqueue(1),
    lambda: double.using(group=lambda: 1 / 0).enqueue(),
    lambda: schedule(double.using(key="k"), every=1),
):
    pytest.raises(InvalidTask, wrong)
for asked in (double, default_task_backend):
    pytest.raises(exceptions.TaskResultDoesNotExist, asked.get_result, "unknown")

good, bad = parent.using(key="k").enqueue(), fail.enqueue()
assert type(good) is TaskResult and good.status is TaskResultStatus.READY
for package in {packages}:
    assert import_module(package).default_task_backend.get_result(good.id) == good
assert pickle.loads(pickle.dumps(good)) == good
pytest.raises(exceptions.TaskResultMismatch, fail.get_result, good.id)

call_command("run_delayqueue_worker", "--burst")
good.refresh(), bad.refresh()
assert good.status is TaskResultStatus.SUCCESSFUL and good.return_value == [2]
assert [type(each) for each in bad.errors] == [base.TaskError]

gone = Queue.of_kind("default|task").offer(dict(task="app.gone")).key
gone = default_task_backend.get_result(gone)
assert type(gone) is TaskResult and isinstance(gone.task, base.Task) and gone.task.name == "gone"
"""


def module_of(package):
    return package.replace(".", "_dot_")


@pytest.mark.parametrize("package", PACKAGES)
def test_a_task_is_answered_in_its_own_framework(project, package):
    project.write("", TASKS={"default": backend()})
    for each in PACKAGES:
        project.add_file(f"app/{module_of(each)}.py", TASKS.format(package=each))
    project.add_file("app/tasks.py", "".join(f"import app.{module_of(p)}\n" for p in PACKAGES))

    project.script(SCRIPT.format(package=package, module=module_of(package), packages=PACKAGES))

    heard = project.records()
    assert {(each["package"], each["is_own"]) for each in heard} == {(package, True)}
    assert {(each["path"], each["signal"]) for each in heard} == {
        (f"app.{module_of(package)}.{name}", f"task_{event}")
        for name in ("double", "parent", "fail")
        for event in ("enqueued", "started", "finished")
    }


def test_the_backport_is_imported_only_by_the_project_or_if_it_is_needed(project):
    project.write("", TASKS={"default": backend()})
    project.script(f"""
        import sys
        from tests.task_backend.samples import add

        add.get_result(add.enqueue(1).id)
        assert ("django_tasks" in sys.modules) is {django.VERSION < (6, 0)}
    """)
