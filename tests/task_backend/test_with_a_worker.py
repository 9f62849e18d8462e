"""A project whose only set-up is the TASKS setting."""

from textwrap import dedent

import django
import pytest

from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.support.waiting import wait_until
from tests.task_backend.framework import PACKAGE, backend

HEADER = f"""
import os, signal, threading
from {PACKAGE} import task
from django_delayqueue import Backoff
from django_delayqueue.task_backend import schedule, task_options
from tests.support.records import record
from tests.support.waiting import wait_until
"""
SCRIPT = """
from app.tasks import *

def finished(result):
    wait_until(lambda: result.refresh() or result.is_finished)
    return result
"""
MAIL = "django.core.mail.backends.console.EmailBackend"


@pytest.fixture
def write(project):
    def write(source, **options):
        if django.VERSION >= (6, 1):
            mail = {"MAILERS": {"default": {"BACKEND": MAIL}}}
        else:
            mail = {"EMAIL_BACKEND": MAIL}
        project.write("", TASKS={"default": backend(**options)}, **mail)
        project.add_file("app/tasks.py", HEADER + dedent(source))

    return write


def check(project, source):
    project.script(SCRIPT + dedent(source))


def test_what_djangos_documentation_describes(project, write):
    write("""
        from django.contrib.auth.models import Group
        from django.core.mail import send_mail

        @task(priority=2, queue_name="emails", takes_context=True)
        def notify(context, to, subject):
            record(attempt=context.attempt, id=context.task_result.id)
            return send_mail(subject, "Hello", None, to)

        @task()
        def use_as_key(value):
            return {value: 1}

        @task
        def find_group(name):
            return Group.objects.get(name=name).name

        @task
        async def answer():
            return 42

        @task
        def wait_for(path):
            wait_until(lambda: os.path.exists(path))
    """)
    worker = project.worker()
    check(
        project,
        """
        import asyncio, datetime, pathlib, pytest
        from django.db import transaction
        from django.utils import timezone
        from tests.task_backend.framework import *

        assert (notify.priority, notify.using(priority=10).priority) == (2, 10)
        result = notify.enqueue(to=["to@example.com"], subject="Post")
        assert finished(result).status == TaskResultStatus.SUCCESSFUL
        assert notify.get_result(result.id).return_value == 1
        assert default_task_backend.get_result(result.id).task == notify
        record(enqueued=result.id)
        with pytest.raises(TaskResultMismatch):
            answer.get_result(result.id)

        with pytest.raises(TypeError):
            find_group.enqueue(datetime.datetime.now())
        result = finished(use_as_key.enqueue((1, 2, 3)))
        assert (result.status, result.errors[0].exception_class) == ("FAILED", TypeError)
        assert "unhashable type: 'list'" in result.errors[0].traceback
        with pytest.raises(ValueError, match="Task failed"):
            result.return_value

        results = []
        with transaction.atomic():
            results.append(find_group.enqueue(name="staff"))
            transaction.on_commit(lambda: results.append(find_group.enqueue(name="staff")))
            Group.objects.create(name="staff")
        assert [finished(each).return_value for each in results] == ["staff", "staff"]

        result = wait_for.enqueue("go")
        wait_until(lambda: result.refresh() or result.status == "RUNNING")
        with pytest.raises(ValueError, match="Task has not finished yet"):
            result.return_value
        pathlib.Path("go").touch()
        assert finished(result).return_value is None

        soon = timezone.now() + datetime.timedelta(seconds=0.3)
        result = finished(asyncio.run(answer.using(run_after=soon).aenqueue()))
        assert asyncio.run(answer.aget_result(result.id)).return_value == 42
        assert result.started_at > soon - datetime.timedelta(milliseconds=1)
        """,
    )
    [ran] = project.records(attempt=1)
    assert project.records(enqueued=ran["id"])
    assert worker.stop() == 0
    assert "Subject: Post" in worker.log


@pytest.mark.parametrize(
    ("delivery", "outcome", "runs"),
    [("at-least-once", "SUCCESSFUL", 2), ("at-most-once", "FAILED", 1)],
)
def test_a_crash(project, write, delivery, outcome, runs):
    write(
        f"""
        @task_options(delivery={delivery!r})
        @task(takes_context=True)
        def crash_once(context):
            record(run=True)
            if context.attempt == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        """,
        lease=2,
    )
    worker = project.worker("--processes", 1)
    check(project, "record(status=finished(crash_once.enqueue()).status)")
    assert project.records(status=outcome)
    assert len(project.records(run=True)) == runs
    assert worker.stop() == 0


@pytest.mark.once
def test_a_task_that_hangs_times_out_and_the_worker_goes_on(project, write):
    write("""
        @task_options(timeout=1, retry=Backoff(first=0))
        @task(takes_context=True)
        def hang_once(context):
            if context.attempt == 1:
                threading.Event().wait()
    """)
    worker = project.worker()
    check(
        project,
        """
        result = finished(hang_once.enqueue())
        assert (result.status, len(set(result.worker_ids))) == ("SUCCESSFUL", 2), result
        assert result.errors[0].exception_class.__name__ == "HandlerTimeout"
        """,
    )
    assert worker.stop() == 0


@pytest.mark.once
def test_a_schedule_and_a_queue_named_only_in_tasks_py_are_found(project, write):
    write(
        """
        @task(queue_name="reports", takes_context=True)
        def report(context, kind):
            record(kind=kind, microsecond=context.message.scheduled_at.microsecond)

        schedule(report, every=1, args=["sales"])
        """,
        names=[],
    )
    worker = project.worker("--queues", "reports")
    project.wait_for_records(2, kind="sales", microsecond=0)
    wait_until(ArchivedMessage.objects.in_queue("reports").succeeded().exists)
    assert worker.stop() == 0


def test_new_tasks_outlast_a_worker_with_the_old_code(project, write):
    write("")
    old = project.worker().wait_until_started()
    write("""
        @task_options(delivery="at-most-once")
        @task(takes_context=True)
        def plain(context):
            record(attempt=context.attempt)

        @task(takes_context=True)
        async def awaited(context):
            record(attempt=context.attempt)
    """)
    check(project, "plain.enqueue(), awaited.enqueue()")
    declined = DelayedMessage.objects.filter(trail__isnull=False, lockUuid=None)
    wait_until(lambda: declined.count() == 2)
    assert old.stop() == 0
    new = project.worker()
    project.wait_for_records(2, attempt=1)
    assert new.stop() == 0


def test_callers_who_share_a_key_each_get_an_answer(project, write):
    write("""
        @task_options(key="one at a time")
        @task
        def rebuild():
            return "built"
    """)
    worker = project.worker().wait_until_started()
    source = SCRIPT + dedent("""
        results = {each.id: each for each in [rebuild.enqueue() for _ in range(40)]}
        for id, result in results.items():
            record(id=id, value=finished(result).return_value)
    """)
    for caller in [project.start_script(source) for _ in range(2)]:
        assert caller.wait() == 0
    ids = {each["id"] for each in project.records(value="built")}
    assert len(ids) == ArchivedMessage.objects.succeeded().count() > 0
    assert worker.stop() == 0


def test_groups_hold_across_plain_async_and_exactly_once_tasks(project, write):
    write(
        """
        import asyncio, time

        def timed(name, started):
            return [name, started, time.time()]

        @task_options(group=lambda name: name[0])
        @task
        def plain(name):
            started = time.time()
            time.sleep(0.02)
            return timed(name, started)

        @task_options(group=lambda name: name[0])
        @task
        async def awaited(name):
            started = time.time()
            await asyncio.sleep(0.02)
            return timed(name, started)

        WAYS = [plain, awaited, plain.using(delivery="exactly-once")]
        """,
        names=["default", "limited", "debounced"],
        queues={
            "default": {"groups": {"ordered": True}},
            "limited": {"groups": {"concurrency": 2}, "threads": 3},
            "debounced": {"groups": {"debounce": 0.2}},
        },
    )
    worker = project.worker()
    check(
        project,
        """
        from django.db import transaction

        names = [f"{group}{n}" for n in range(9) for group in "ab"]
        with transaction.atomic():
            queues = [
                [WAYS[int(name[1]) % 3].using(queue_name=queue).enqueue(name) for name in names]
                for queue in ("default", "limited", "debounced")
            ]
        ordered, limited, debounced = [[finished(r).return_value for r in q] for q in queues]

        def most_at_once(runs):
            return max(sum(start <= at < end for _, start, end in runs) for _, at, _ in runs)

        for first in (0, 1):
            runs = ordered[first::2]
            assert runs == sorted(runs, key=lambda run: run[1]) and most_at_once(runs) == 1
            assert most_at_once(limited[first::2]) <= 2
            runs = debounced[first::2]
            assert [name[1] for name, *_ in runs] == list("678") * 3
            assert runs == runs[:3] * 3 and most_at_once(runs[:3]) == 1
        """,
    )
    assert worker.stop() == 0


@pytest.mark.once
def test_the_only_listener_hears_a_task(project, write):
    """Signals that nobody would notice are not sent, and pytest's own logging always would."""
    write("@task\ndef work(): pass")
    check(
        project,
        """
        import io, logging
        from django.test import override_settings
        from django_delayqueue.testing import drain
        from tests.task_backend.framework import PACKAGE, signals

        def logged():
            stream = io.StringIO()
            console.setStream(stream)
            work.enqueue()
            drain()
            return stream.getvalue()

        def receiver(task_result, **kwargs):
            record(status=task_result.status)

        console, logger = logging.getLogger("django").handlers[0], logging.getLogger(PACKAGE)
        logger.parent = logging.getLogger("django")  # as it is already, except in the backport
        assert logged() == ""
        with override_settings(DEBUG=True):
            assert logged().count("app.tasks.work") == 2
        signals.task_finished.disconnect(signals.log_task_finished)
        signals.task_finished.connect(receiver)
        logged()
        """,
    )
    assert project.records() == [{"status": "SUCCESSFUL"}]


@pytest.mark.once
def test_without_the_setting_neither_the_framework_nor_tasks_py_is_imported(project):
    project.add_file("app/tasks.py", "raise SystemExit('imported')")
    project.script("""
        import sys, django_delayqueue.testing
        assert not {"django_tasks", "django_delayqueue.task_backend"} & sys.modules.keys()
    """)
