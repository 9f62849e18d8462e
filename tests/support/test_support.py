"""The test support's own promises, on which the fault tests rest."""

import pytest
from django.contrib.auth.models import Group

from tests.support.databases import query
from tests.support.processes import is_alive
from tests.support.servers import PgBouncer


@pytest.mark.django_db(transaction=True, databases=["default", "other"])
def test_a_project_shares_the_databases_of_its_test(project):
    Group.objects.create(name="here")
    Group.objects.using("other").create(name="there")
    project.write("", TIME_ZONE="Asia/Kolkata").script("""
        from django.conf import settings
        from django.contrib.auth.models import Group
        for alias in ["default", "other"]:
            record(name=Group.objects.using(alias).get().name, zone=settings.TIME_ZONE)
    """)
    assert [r["name"] for r in project.records(zone="Asia/Kolkata")] == ["here", "there"]


@pytest.mark.once
def test_closing_a_project_ends_even_orphaned_processes(project):
    parent = project.start_script("""
        import subprocess
        record(pid=subprocess.Popen(["sleep", "600"]).pid)
    """)
    assert parent.wait() == 0
    [orphan] = project.records()
    assert is_alive(orphan["pid"])
    project.close()
    assert not is_alive(orphan["pid"])


@pytest.mark.only_on("postgresql", "mariadb", "mysql")
def test_a_crashed_server_comes_back_with_what_was_committed(server):
    query(server.url, "CREATE TABLE kept (n integer)")
    query(server.url, "INSERT INTO kept VALUES (7)")
    pids = [server.process.pid, *server.process.descendants()]
    server.crash()
    assert not any(map(is_alive, pids))
    assert query(server.start().url, "SELECT n FROM kept") == [(7,)]


@pytest.mark.only_on("postgresql")
@pytest.mark.pgbouncer
def test_pgbouncer_leads_to_the_database_behind_it(project):
    Group.objects.create(name="behind")
    with PgBouncer(project.url) as pooler:
        assert query(pooler.url, "SELECT name FROM auth_group") == [("behind",)]
