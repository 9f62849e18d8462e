import pytest

from tests.support.databases import with_name

QUEUES = """
from django_delayqueue import Queue

Queue("jobs").handler(print)
"""


def test_health_as_a_probe_follows_a_real_worker(project):
    worker = project.write(QUEUES).worker().wait_until_started()
    probe = ("delayqueue", "health", "--local", "--settings=settings")
    assert project.manage(*probe).stdout == "Healthy: 1 queue.\n"
    assert worker.stop() == 0
    failed = project.manage(*probe, check=False)
    assert (failed.returncode, "jobs: no live worker" in failed.stderr) == (1, True)


@pytest.mark.once
def test_unapplied_migrations(make_project, tmp_path):
    failed = make_project(f"sqlite:///{tmp_path}/empty").manage("delayqueue", "status", check=False)
    assert failed.returncode == 1
    assert failed.stderr.endswith("has not been applied. Run `manage.py migrate`.\n")


def test_a_database_that_cannot_be_reached(project, tmp_path, database):
    absent = f"{tmp_path}/absent/db" if database == "sqlite" else "test_delayqueue_absent"
    project.url = with_name(project.url, absent)
    failed = project.manage("delayqueue", "status", check=False)
    assert failed.returncode == 1
    assert failed.stderr.startswith("CommandError: Cannot reach the database 'default'")
