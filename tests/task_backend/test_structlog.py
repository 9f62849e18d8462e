"""django-structlog's lines for a task, which rely on the order and the context of the signals."""

import django
import pytest

from tests.task_backend.framework import IMMEDIATE, backend

TASKS = """
import structlog
from django.tasks import task
from tests.support.records import record

def keep(logger, level, line):
    record(**{name: line.get(name) for name in ("event", "task_id", "request_id", "order")})
    raise structlog.DropEvent

structlog.configure(processors=[structlog.contextvars.merge_contextvars, keep])

@task
def plain(fails):
    structlog.contextvars.bind_contextvars(order=7)
    structlog.get_logger().info("working")
    assert not fails

@task
async def awaited(fails):
    plain.func(fails)
"""
SCRIPT = """
import time
from django_structlog.tasks.signals import modify_context_before_task_publish
from app.tasks import *
from tests.support.waiting import wait_until

# Give a worker the time to start the task before django-structlog has stored its context.
def dawdle(**kwargs):
    time.sleep(0.2)

modify_context_before_task_publish.connect(dawdle)

for each in (plain, awaited):
    for fails in (False, True):
        structlog.contextvars.clear_contextvars()
        structlog.contextvars.bind_contextvars(request_id=f"{each.name} {fails}")
        result = each.enqueue(fails)
        wait_until(lambda: result.is_finished or result.refresh())
"""
FILE_CACHE = "django.core.cache.backends.filebased.FileBasedCache"


def lines_by_request(project):
    lines = {}
    for line in project.records():
        lines.setdefault(line["request_id"], []).append(line)
    for same in lines.values():
        assert len({line["task_id"] for line in same}) == 1
    return {name: [(line["event"], line["order"]) for line in same] for name, same in lines.items()}


if django.VERSION >= (6, 0):  # django-structlog does not listen to the backport

    @pytest.mark.parametrize("tasks", [IMMEDIATE, backend()], ids=["immediate", "ours"])
    def test_every_line_has_its_task_and_its_request(project, tmp_path, tasks):
        caches = {"BACKEND": FILE_CACHE, "LOCATION": str(tmp_path / "cache")}
        project.write(
            "",
            TASKS={"default": tasks},
            CACHES={"default": caches, "django_structlog": caches},
            DJANGO_STRUCTLOG_DJANGO_TASKS_ENABLED=True,
        )
        project.add_file("app/tasks.py", TASKS)
        settings = (project.folder / "settings.py").read_text()
        project.add_file("settings.py", settings + 'INSTALLED_APPS += ["django_structlog"]')
        worker = None if tasks is IMMEDIATE else project.worker().wait_until_started()
        project.script(SCRIPT)
        assert worker is None or worker.stop() == 0

        start = [("task_enqueued", None), ("task_started", None), ("working", 7)]
        assert lines_by_request(project) == {
            f"{name} {fails}": [*start, ("task_failed" if fails else "task_succeeded", 7)]
            for name in ("plain", "awaited")
            for fails in (False, True)
        }
