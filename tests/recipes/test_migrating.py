import django
import pytest

from tests.recipes.pages import blocks, section

TASKS = {"default": {"BACKEND": "django_delayqueue.task_backend.DelayQueueBackend"}}
AFTERWARDS = """
from django_delayqueue.models import ArchivedMessage
from django_delayqueue.testing import drain

def note():
    for result in (now, later, unwanted):
        result.refresh()
    record(statuses=[now.status, later.status, unwanted.status])

drain()
note()
drain(until=timedelta(days=1))
note()
nightly = ArchivedMessage.objects.get(payload__json__args=["Leipzig"]).scheduledAtInitially
record(value=now.return_value, called=sync_stock.call("Ulm"), hour=nightly.hour)
record(delays=[delay and round(delay, -1) for delay in map(sync_stock.retry, [1, 2, 3, 4])])
"""


@pytest.mark.once
def test_the_example_for_huey_and_django_rq(project):
    text = section("switching.md", "From Huey or django-rq").replace("shop.", "app.")
    code = blocks(
        text if django.VERSION >= (6, 0) else text.replace("django.tasks", "django_tasks")
    )
    project.write("", TASKS=TASKS).add_file("app/tasks.py", code["shop/tasks.py"])

    project.script(code[""] + AFTERWARDS)

    assert project.records() == [
        {"statuses": ["SUCCESSFUL", "READY", "FAILED"]},
        {"statuses": ["SUCCESSFUL", "SUCCESSFUL", "FAILED"]},
        {"value": "Hamburg is up to date", "called": "Ulm is up to date", "hour": 3},
        {"delays": [10, 10, 10, None]},
    ]
