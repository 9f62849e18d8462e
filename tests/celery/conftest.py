import pytest

from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.celery.app import app
from tests.celery.results import backend_in
from tests.support.waiting import wait_until

QUIET = ("--without-mingle", "--loglevel", "INFO")


@pytest.fixture(scope="session", autouse=True)
def _results(tmp_path_factory):
    """Each module that imports this fixture runs it anew, but the app keeps its first folder."""
    (folder := tmp_path_factory.getbasetemp() / "results").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CELERY_RESULT_BACKEND", backend_in(folder))
        yield


@pytest.fixture(autouse=True)
def _current_app():
    app.set_current()


def celery(*arguments):
    return "-m", "celery", "--app", "tests.celery.app", *arguments


def start_worker(project, *flags, env=None):
    worker = project.start(*celery("worker", "--concurrency", 1, *QUIET, *flags), env=env)
    return worker.wait_for_log(" started on ")


def rows(result):
    return DelayedMessage.objects.filter(pKey__startswith=result.id)


def archived(result):
    """Wait until the task's row is in the archive."""
    return wait_until(ArchivedMessage.objects.filter(pKey__startswith=result.id).first)


def value(result):
    return result.get(timeout=60, interval=0.02)
