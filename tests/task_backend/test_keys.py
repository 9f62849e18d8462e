"""A keyed call meets an earlier one. Each caller reads what became of their own arguments."""

from datetime import timedelta
from io import StringIO
from textwrap import dedent

import pytest
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.utils import timezone

from django_delayqueue import InvalidPayload, Queue
from django_delayqueue.models import ArchivedMessage
from django_delayqueue.task_backend import TaskCancelled, get_backend
from django_delayqueue.testing import drain
from tests.support.interleaving import with_row_locks
from tests.task_backend.framework import PACKAGE, InvalidTask, backend
from tests.task_backend.test_with_a_worker import HEADER, SCRIPT


def read(result):
    return get_backend().get_result(result.id)


def assert_replaced(result):
    [error] = read(result).errors
    assert (read(result).status, error.exception_class) == ("FAILED", TaskCancelled)
    assert "replaced by a later call" in error.traceback


@pytest.mark.parametrize("other", [2, 1.0, True])
def test_other_arguments_replace_a_waiting_call(tasks, other):
    keyed = tasks.add.using(key="k")
    first, second = keyed.enqueue(1), keyed.enqueue(other)
    assert_replaced(first)
    assert not get_backend().cancel(first.id)
    assert drain() == 1
    assert repr(tasks.calls) == repr([other])
    assert (read(first).args, read(second).return_value) == ([1], other)
    assert_replaced(first)
    assert ArchivedMessage.objects.exclude(outcome="succeeded").requeue() == 0


def test_the_order_of_keywords_makes_no_other_call(tasks):
    keyed = tasks.add.using(key="k")
    assert keyed.enqueue(a=1, b=2).id == keyed.enqueue(b=2, a=1).id


def test_a_batch_is_as_its_calls_one_after_another(tasks, settings):
    settings.TASKS = {"default": backend(groups={"ordered": True})}
    keyed, plain = tasks.add.using(key="k", group="g"), tasks.add.using(group="g")
    calls = [(keyed, 1), (keyed, 1), (plain, 10), (keyed, 2), (plain, 20), (keyed, 2)]
    results = get_backend().enqueue_all([(task, [n], {}) for task, n in calls])
    drain()
    assert tasks.calls == [10, 2, 20]
    assert_replaced(results[0])
    assert results[0].id == results[1].id
    assert [read(each).return_value for each in results[2:]] == [10, 2, 20, 2]


def test_a_refused_call_replaces_nothing(tasks):
    first = tasks.add.using(key="k").enqueue(1)
    with pytest.raises(InvalidPayload):
        tasks.add.using(key="k").enqueue(float("nan"))
    assert (read(first).status, ArchivedMessage.objects.count()) == ("READY", 0)


def test_a_key_holds_across_kinds(tasks):
    keyed, atomic = tasks.add.using(key="k"), tasks.add.using(key="k", delivery="exactly-once")
    first = keyed.enqueue(1)
    assert atomic.enqueue(1).id == first.id
    second = atomic.enqueue(2)
    drain()
    assert_replaced(first)
    assert (tasks.calls, read(second).return_value) == ([2], 2)

    keyed.enqueue(3)
    Queue.of_kind("default|task").poll()
    with pytest.raises(InvalidTask, match="same delivery"):
        atomic.enqueue(4)


def test_a_task_may_enqueue_its_own_key(tasks):
    first = tasks.count_down.enqueue(2)
    assert drain() == 3
    assert read(first).return_value == 2
    rows = ArchivedMessage.objects.order_by("pk").values_list("outcome", "result")
    assert list(rows) == [("succeeded", 2), ("succeeded", 1), ("succeeded", 0)]


TASKS = """
import asyncio
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.utils import timezone
from {package}.signals import task_finished

def work(version):
    record(event="start " + version)
    wait_until(lambda: os.path.exists("go"))
    record(event="end " + version)
    assert version != "bad"
    return version

@task_options(key="k", retry=Backoff(first=0))
@task
def plain(version):
    return work(version)

@task_options(key="k")
@task
async def awaited(version):
    return await asyncio.to_thread(work, version)

@task_options(key="k", delivery="at-most-once")
@task
def once(version):
    return work(version)

def finished_signal(task_result, **kwargs):
    record(finished=task_result.args[0], status=task_result.status)

task_finished.connect(finished_signal)
"""


@pytest.mark.parametrize(
    ("name", "version"), [("plain", "v1"), ("plain", "bad"), ("awaited", "v1"), ("once", "v1")]
)
def test_other_arguments_run_after_a_running_call(project, name, version):
    project.write("", TASKS={"default": backend()})
    project.add_file("app/tasks.py", HEADER + TASKS.format(package=PACKAGE))
    worker = project.worker()
    source = f"""
        from pathlib import Path

        first = {name}.enqueue("{version}")
        wait_until(lambda: "start" in Path("records.jsonl").read_text())
        assert {name}.enqueue("{version}").id == first.id
        second, third = {name}.enqueue("v2"), {name}.enqueue("v3")
        finished(second)  # a claim may have had it for a moment
        statuses = [each.refresh() or each.status for each in (first, second, third)]
        assert statuses[:2] == ["RUNNING", "FAILED"], statuses
        assert (first.errors, first.finished_at) == ([], None)
        Path("go").touch()
        assert finished(third).return_value == "v3"
        if finished(first).status == "SUCCESSFUL":
            assert first.return_value == "v1"
        else:
            assert [each.exception_class for each in first.errors] == [AssertionError]
        record(first=first.status)
    """
    project.script(SCRIPT + dedent(source))
    assert worker.stop() == 0
    events = [each["event"] for each in project.records() if "event" in each]
    assert events == [f"start {version}", f"end {version}", "start v3", "end v3"]
    status = "FAILED" if version == "bad" else "SUCCESSFUL"
    assert project.records(first=status)
    assert len(project.records(finished=version, status=status)) == 1


def test_an_async_call_that_is_replaced_is_told_so_and_not_cancelled(project):
    project.write("", TASKS={"default": backend()})
    source = """
        import asyncio
        from django_delayqueue import Interrupted

        @task_options(key="k")
        @task(takes_context=True)
        async def watch(context, waits):
            record(started=waits)
            try:
                while waits:
                    await asyncio.sleep(0.01)
                    context.message.raise_if_interrupted()
            except Interrupted as interruption:
                record(cause=interruption.cause)
    """
    project.add_file("app/tasks.py", HEADER + dedent(source))
    project.worker()
    project.script(SCRIPT + "watch.enqueue(True)")
    project.wait_for_records(started=True)
    project.script(SCRIPT + "finished(watch.enqueue(False))")

    assert project.records() == [{"started": True}, {"cause": "lost"}, {"started": False}]


def test_an_exactly_once_call_that_is_replaced_commits_with_its_result(tasks):
    first = tasks.count_down.using(delivery="exactly-once").enqueue(1)
    drain()
    assert read(first).return_value == 1
    assert Group.objects.count() == 2


def test_callers_who_race_for_a_key_each_read_their_own_outcome(project):
    project.write("", TASKS={"default": backend()})
    project.add_file(
        "app/tasks.py", HEADER + "@task_options(key='k')\n@task\ndef echo(n): return n"
    )
    worker = project.worker().wait_until_started()
    source = SCRIPT + dedent("""
        for result in [echo.enqueue([os.getpid(), n]) for n in range(30)]:
            if finished(result).status == "SUCCESSFUL":
                assert [result.return_value] == result.args
            else:
                assert result.errors[0].exception_class.__name__ == "TaskCancelled"
            record(status=result.status)
    """)
    for caller in [project.start_script(source) for _ in range(3)]:
        assert caller.wait() == 0
    assert worker.stop() == 0
    assert len(project.records()) == ArchivedMessage.objects.count() == 90
    assert len(project.records(status="SUCCESSFUL")) == ArchivedMessage.objects.succeeded().count()
    assert ArchivedMessage.objects.latest("pk").outcome == "succeeded"


def test_only_a_keyed_call_pays_for_keys(tasks, django_assert_num_queries):
    tasks.add.enqueue(1)
    with django_assert_num_queries(1):
        tasks.add.enqueue(1)


@with_row_locks
@pytest.mark.django_db(transaction=True)
def test_a_call_that_has_absorbed_another_waits_for_that_one_to_commit(tasks, sessions):
    view, keyed = sessions[0], tasks.add.using(key="k")
    keyed.enqueue(1)

    view.begin()
    view(keyed.enqueue, 1)
    assert drain() == 0  # or it would miss what the view has written
    view.end(commits=True)

    assert drain() == 1


def test_a_replaced_call_is_pruned_and_a_cancelled_one_is_kept(tasks):
    keyed = tasks.add.using(key="k")
    keyed.enqueue(1)
    assert get_backend().cancel((cancelled := keyed.enqueue(2)).id)
    keyed.enqueue(3)
    drain()
    ArchivedMessage.objects.update(finishedAt=timezone.now() - timedelta(days=8))

    call_command("delayqueue", "prune", stdout=StringIO())

    assert (ArchivedMessage.objects.count(), read(cancelled).args) == (1, [2])
