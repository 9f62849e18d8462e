"""Wherever tasks.py is first imported, and in whatever order the apps are, its schedules run."""

import pytest

from tests.task_backend.framework import PACKAGE, backend

pytestmark = pytest.mark.once

TASKS = f"""
from {PACKAGE} import task
from django_delayqueue.task_backend import schedule, task_options
from tests.support.records import record

@task
def tidy():
    record(ran="tidy")

schedule(tidy, every=1)

@task_options(group="all")
@task(queue_name="emails")
async def digest():
    record(ran="digest")

schedule(digest, every=1)
"""
IN_READY = """
from django.apps import AppConfig

class Config(AppConfig):
    name = "app"

    def ready(self):
        import app.tasks
"""
AT_THE_TOP = "import app.tasks"


@pytest.mark.parametrize(
    ("file", "source", "place", "names"),
    [
        ("__init__.py", AT_THE_TOP, "first", ["default", "emails"]),
        ("apps.py", AT_THE_TOP, "last", []),
        ("models.py", AT_THE_TOP, "first", []),
        ("models.py", AT_THE_TOP, "last", ["default", "emails"]),
        ("apps.py", IN_READY, "first", ["default", "emails"]),
        ("queues.py", AT_THE_TOP, "last", []),
    ],
    ids=["package", "apps", "models first", "models last", "ready", "queues"],
)
def test_schedules_run(project, file, source, place, names):
    apps = ["app", "django_delayqueue"] if place == "first" else ["django_delayqueue", "app"]
    tasks = backend(names, queues={"emails": {"groups": {"ordered": True}}})
    project.write("", TASKS={"default": tasks}, INSTALLED_APPS=apps, ROOT_URLCONF=None)
    project.add_file("app/tasks.py", TASKS)
    project.add_file(f"app/{file}", source)

    worker = project.worker()  # which runs the system checks first
    project.wait_for_records(ran="tidy")
    project.wait_for_records(ran="digest")
    assert worker.stop() == 0


def test_schedules_follow_a_change_of_the_setting(project):
    project.write("", TASKS={"default": backend()})
    project.add_file("app/tasks.py", TASKS)
    project.script(f"""
        from django.core.management import call_command
        from django.test import override_settings
        from django_delayqueue import Queue

        with override_settings(TASKS={{"default": {backend(max_lapses=9)}}}):
            call_command("check")
            [schedule] = Queue.of_kind("default|task").schedules
            assert schedule.queue.max_lapses == 9
    """)
