"""A project that the release filled is upgraded by `migrate` alone."""

import shutil
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.support.databases import connect
from tests.support.tools import ROOT
from tests.support.waiting import wait_until

SETTINGS = """
from tests.settings import DATABASES, DEFAULT_AUTO_FIELD, SECRET_KEY, TIME_ZONE

INSTALLED_APPS = ["django_delayqueue", "app"]
TASKS = {"default": {"BACKEND": "django_delayqueue.task_backend.DelayQueueBackend"}}
"""
TABLES = [
    "app_invoice",
    "app_order",
    "app_shipment",
    "delayed_queue",
    *[f"delayed_queue_{name}" for name in ("archive", "permit", "schedule", "state")],
    *[f"delayed_queue_{name}" for name in ("statistic", "worker")],
]
INSERT = """
INSERT INTO delayed_queue
    ("pKey", "pKind", payload, "scheduledAt", "scheduledAtInitially", "createdAt")
VALUES ('by SQL', 'jobs|json', %s, 1700000000000, 1700000000000, 1700000000000)
"""
OFFER_SHARED = """
import sys
from app.queues import shared
from django_delayqueue import Offer

shared.offer_batch(Offer(n, key=f"shared {sys.argv[1]} {n}") for n in range(25))
"""


@pytest.fixture
def filled(empty_database, make_project, release):
    """A project that the release has migrated and filled. Its processes run the release."""
    project = make_project(empty_database)
    shutil.copytree(Path(__file__).with_name("app"), project.folder / "app", dirs_exist_ok=True)
    project.add_file("settings.py", SETTINGS)
    project.env["QUIET_HOUR"] = str((datetime.now(UTC).hour + 12) % 24)
    deploy(project, release)
    project.script("""
        from django.core.management import call_command

        call_command("makemigrations", "app")
        call_command("migrate")
    """)
    worker = project.worker()
    call(project, "filling.beside_a_worker")
    worker.kill_all()  # so that its record stays
    call(project, "filling.with_no_worker")
    project.records_path.write_text("")
    return project


def deploy(project, code):
    """Let the processes that start from now on import the package in this folder."""
    project.env |= {"CODE": str(code), "PYTHONPATH": f"{project.folder}:{code}:{ROOT}"}


def call(project, function):
    project.script(f"from app import filling, using; {function}()")


def rows(project, table):
    with closing(connect(project.url)) as connection, closing(connection.cursor()) as cursor:
        cursor.execute(f"SELECT * FROM {table}")
        columns = [column[0] for column in cursor.description]
        found = [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]
    return {row.get("id") or row["name"]: row for row in found}


def ticks(project):
    waiting = rows(project, "delayed_queue").values()
    return {row["pKey"]: row["scheduledAt"] for row in waiting if row["pKey"].count("/") == 2}


def go_on_working(project, database):
    """Use all that was stored, and check that a worker runs each message once and adds no tick."""
    installed = ticks(project)
    assert len({key.split("/")[0] for key in installed}) == 6
    call(project, "using.with_no_worker")
    quote = "`" if database in ("mariadb", "mysql") else '"'
    project.query(INSERT.replace('"', quote) % """'{"order": 7}'""")
    worker = project.worker()
    call(project, "using.beside_a_worker")
    assert worker.stop() == 0
    runs = Counter((run["queue"], run["key"]) for run in project.records())
    assert (len(runs), set(runs.values())) == (23, {1})
    assert ticks(project) == installed


def test_migrate_changes_no_row_and_everything_works(filled, database):
    before = {table: rows(filled, table) for table in TABLES}
    deploy(filled, ROOT)
    filled.manage("makemigrations", "--check", "--dry-run")
    filled.migrate()

    for table, old_rows in before.items():
        assert old_rows, f"{table} was not filled"
        old_columns = next(iter(old_rows.values()))
        after = rows(filled, table)
        assert {id: {c: row[c] for c in old_columns} for id, row in after.items()} == old_rows
    go_on_working(filled, database)


def test_the_release_works_on_the_new_tables_and_beside_a_new_worker(filled, database, release):
    deploy(filled, ROOT)
    filled.migrate()
    deploy(filled, release)
    go_on_working(filled, database)

    installed, workers = ticks(filled), []
    for name, code in {"released": release, "new": ROOT}.items():
        deploy(filled, code)
        workers.append(filled.worker("--threads", 1))
        filled.script(OFFER_SHARED, name)
    for code in (release, ROOT):
        filled.wait_for_records(queue="shared", code=str(code))
    filled.add_file("both", "")
    orders = "SELECT email FROM app_order WHERE email LIKE 'shared %'"
    wait_until(lambda: len(filled.query(orders)) >= 50)

    assert [worker.stop() for worker in workers] == [0, 0]
    runs = [run["key"] for run in filled.records(queue="shared")]
    assert len(runs) == len(set(runs)) == len(filled.query(orders)) == 50
    assert ticks(filled) == installed


def test_the_sweep_frees_a_group_whose_front_the_release_has_finished(filled, release):
    deploy(filled, ROOT)
    filled.migrate()
    declare = "from django_delayqueue import *; hooks = Queue('hooks', groups=Groups(ordered=True))"
    filled.script(f"{declare}; hooks.offer_batch(Offer(n, group='a') for n in range(3))")

    deploy(filled, release)
    filled.script("""
        from django_delayqueue import Queue

        [front] = Queue("hooks").poll_many(3)
        assert front.payload == 0 and front.ack()
    """)

    deploy(filled, ROOT)
    filled.script(f"""
        {declare}
        from django.core.management import call_command

        assert hooks.poll() is None
        call_command("delayqueue", "prune")
        for expected in (1, 2):
            [message] = hooks.poll_many(3)
            assert message.payload == expected and message.ack()
    """)
