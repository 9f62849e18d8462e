"""A project whose manage.py lets gevent patch the standard library."""

import signal

import pytest

from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.support.processes import is_alive
from tests.support.project import MANAGE
from tests.support.waiting import wait_until
from tests.task_backend.framework import PACKAGE, backend

messages, archive = DelayedMessage.objects, ArchivedMessage.objects


@pytest.fixture(autouse=True)
def patched(project):
    project.add_file("manage.py", "from gevent import monkey; monkey.patch_all()\n" + MANAGE)


@pytest.mark.parametrize("flags", [[], ["--processes", 1]], ids=["alone", "supervised"])
def test_plain_handlers_run_and_the_worker_stops(project, declare, flags):
    declare('Queue("jobs", keep=None).handler(lambda message: Effect.objects.count())')
    worker = project.worker(*flags).wait_until_started()
    messages.offer("jobs", 0)

    worker.wait_for(archive.succeeded().exists)
    assert worker.stop() == 0
    assert "Traceback" not in worker.log


@pytest.mark.once
def test_a_timeout_replaces_the_child_and_the_next_dies_with_its_supervisor(project, declare):
    declare("""
        import subprocess

        @Queue("jobs", timeout=1, retry=Backoff(1)).handler
        def handle(message):
            sleep = subprocess.Popen(["sleep", "900"])
            record(pid=sleep.pid)
            sleep.wait()
    """)
    messages.offer("jobs", 0)
    supervisor = project.worker().wait_for_log("started on", 2)

    wait_until(archive.failed().exists)
    wait_until(lambda: not is_alive(project.records()[0]["pid"]))

    supervisor.signal(signal.SIGKILL)
    wait_until(lambda: not supervisor.descendants())


@pytest.mark.once
def test_an_async_handler_is_refused_unless_its_queue_is_left_out(project, declare):
    declare("""
        Queue("plain").handler(note)

        @Queue("awaited").handler
        async def handle(message): ...
    """)
    worker = project.worker()

    assert worker.wait() == 1
    assert "The queue 'awaited' has an async handler. gevent has patched" in worker.log
    assert project.worker("--burst", "--queues", "plain").wait() == 0


@pytest.mark.once
@pytest.mark.parametrize("flags", [[], ["--processes", 1]], ids=["alone", "supervised"])
def test_plain_tasks_run_and_async_ones_are_left(project, declare, flags):
    declare("", TASKS={"default": backend(["default"])})
    tasks = f"""
        from {PACKAGE} import task

        @task
        def plain(): ...

        @task
        async def awaited(): ...
    """
    project.add_file("app/tasks.py", tasks)
    project.script("from app.tasks import *; awaited.enqueue(); plain.enqueue()")
    worker = project.worker("--burst", *flags)

    assert worker.wait() == 0
    assert "Async tasks in 'default' are left for other workers" in worker.log
    assert (archive.succeeded().count(), messages.get().attemptCount) == (1, 0)
