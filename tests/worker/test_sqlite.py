"""SQLite as `startproject` leaves it: deferred transactions, which wait five seconds at most."""

import time
from textwrap import dedent

import pytest
from django.db import transaction

from django_delayqueue.models import ArchivedMessage, DelayedMessage
from tests.support.tools import ROOT
from tests.testapp.models import Effect

pytestmark = pytest.mark.only_on("sqlite")

messages = DelayedMessage.objects

PROBES = """
    import threading
    from asgiref.sync import sync_to_async
    from django.db import connections, transaction
    from django_delayqueue import Queue
    from django_delayqueue.signals import message_succeeded

    def probe(place, alias="default"):
        '''Record how a transaction begins here, and for how many seconds it waits for a lock.'''
        connection, statements = connections[alias], []
        (wait_ms,) = connection.cursor().execute("PRAGMA busy_timeout").fetchone()
        connection.connection.set_trace_callback(statements.append)
        with transaction.atomic(alias):
            record(place=place, found=[statements[0], wait_ms / 1000])

    @Queue("plain").handler
    def plain(message):
        probe("handler")
        probe("other database", "other")
        thread = threading.Thread(target=probe, args=["handler's thread"])
        thread.start()
        thread.join()

    @Queue("awaited").handler
    async def awaited(message):
        await sync_to_async(probe)("async handler")

    message_succeeded.connect(lambda **details: probe("receiver"), weak=False)
"""
PLACES = ["handler", "other database", "handler's thread", "async handler", "receiver"]


@pytest.fixture
def site(make_project, tmp_path):
    """A project with a new file, since another test may have left the shared one in WAL mode."""
    return make_project(f"sqlite:///{tmp_path}/db.sqlite3")


@pytest.fixture
def probed(site):
    """Declares the probes under these OPTIONS, and returns a function that gives their findings."""

    def probed(**options):
        site.env["OTHER_DATABASE_URL"] = f"sqlite:///{site.folder}/other.sqlite3"
        site.write(dedent(PROBES), database={"OPTIONS": options}).migrate()
        site.script("""
            from django_delayqueue.models import DelayedMessage

            DelayedMessage.objects.offer("plain", None)
            DelayedMessage.objects.offer("awaited", None)
        """)
        return lambda: {each["place"]: tuple(each["found"]) for each in site.records()}

    return probed


def advice_in(log):
    """The lines that the worker asks for."""
    return dedent(log.partition("settings:\n\n")[2].partition("\n\n")[0])


def test_a_handler_that_reads_and_then_writes_waits_for_the_site(project, declare, open_gate):
    declare(
        """
        @Queue("jobs", retry=Backoff(1), keep=None).handler
        def handle(message):
            note(message)
            gate()
            note(message, "beginning")
            with transaction.atomic():
                Effect.objects.create(key=f"after {Effect.objects.count()}")
        """,
        database={"OPTIONS": {}},
    )
    messages.offer("jobs", None)
    worker = project.worker("--burst")
    project.wait_for_records(event="start")

    with transaction.atomic():
        Effect.objects.create(key="site")
        open_gate()
        project.wait_for_records(event="beginning")
        time.sleep(0.3)  # a handler that waits gives no sign of it

    assert worker.wait() == 0
    assert ArchivedMessage.objects.get().outcome == "succeeded"
    assert Effect.objects.latest("pk").key == "after 1"


@pytest.mark.parametrize("flags", [[], ["--processes", 2]], ids=["alone", "supervised"])
def test_every_connection_of_the_workers_process_takes_the_lock_first(site, probed, flags):
    findings = probed()

    log = site.manage("run_delayqueue_worker", "--burst", *flags).stderr

    assert findings() == dict.fromkeys(PLACES, ("BEGIN IMMEDIATE", 60))
    assert log.count("transaction_mode") == 1
    assert f"# settings.py\n{advice_in(log)}\n```" in (ROOT / "docs/quickstart.md").read_text()
    assert site.query("PRAGMA journal_mode") == [("delete",)]  # it would change for the site too


def test_the_projects_own_options_stand(site, probed):
    findings = probed(transaction_mode="DEFERRED", timeout=7, init_command="PRAGMA journal_mode")

    log = site.manage("run_delayqueue_worker", "--burst").stderr

    assert findings()["handler"] == ("BEGIN DEFERRED", 7)
    assert "WARNING" not in log


def test_a_database_that_takes_no_writes_can_still_be_read_in_a_transaction(site, probed):
    findings = probed()
    with (site.folder / "settings.py").open("a") as settings:
        settings.write("DATABASES['other']['OPTIONS'] = {'init_command': 'PRAGMA query_only = 1'}")

    site.manage("run_delayqueue_worker", "--burst")

    assert findings()["other database"] == ("BEGIN", 60)


def test_a_program_that_calls_the_worker_keeps_its_connections_as_they_are(site, probed):
    findings = probed()

    done = site.script("""
        from django.core.management import call_command
        from app.queues import probe

        call_command("run_delayqueue_worker", "--burst")
        probe("afterwards")
    """)

    assert findings() == dict.fromkeys([*PLACES, "afterwards"], ("BEGIN", 5))
    assert "WARNING" not in done.stderr


def test_the_worker_asks_for_what_is_missing_until_it_has_been_added(site):
    options = {"timeout": 9, "init_command": "PRAGMA synchronous = OFF"}
    source = "from django_delayqueue import Queue; Queue('jobs').handler(print)"
    site.write(source, database={"OPTIONS": options}).migrate()

    advice = advice_in(site.manage("run_delayqueue_worker", "--burst").stderr)
    assert advice.splitlines() == [
        'DATABASES["default"]["OPTIONS"]["transaction_mode"] = "IMMEDIATE"',
        'DATABASES["default"]["OPTIONS"]["init_command"] += "; PRAGMA journal_mode = WAL"',
    ]
    with (site.folder / "settings.py").open("a") as settings:
        settings.write(advice)
    assert "WARNING" not in site.manage("run_delayqueue_worker", "--burst").stderr

    # The file stays in WAL mode, whatever the settings say.
    site.write(source, database={"OPTIONS": {"transaction_mode": "IMMEDIATE"}})
    advice = advice_in(site.manage("run_delayqueue_worker", "--burst").stderr)
    assert advice == 'DATABASES["default"]["OPTIONS"]["timeout"] = 20'


def test_a_transaction_that_outlasts_the_lease_loses_no_message_to_a_running_worker(
    project, declare, open_gate
):
    declare(
        """
        @Queue("jobs", lease=1, keep=None).handler
        def handle(message):
            note(message)
            gate()
            with transaction.atomic():
                time.sleep(2)  # no lease can be renewed meanwhile
            time.sleep(1)
        """,
        database={"OPTIONS": {}},
    )
    workers = [project.worker(), project.worker()]
    for worker in workers:
        worker.wait_until_started()
    messages.offer("jobs", None)
    project.wait_for_records()

    open_gate()

    workers[0].wait_for(ArchivedMessage.objects.exists)
    assert len(project.records()) == 1
