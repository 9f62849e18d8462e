import os
import secrets
from contextlib import ExitStack

import hypothesis
import pytest
from django.db import connections

from tests.support import selection
from tests.support.databases import query, with_name
from tests.support.processes import unwind_on_signals
from tests.support.project import Project
from tests.support.servers import SERVERS

hypothesis.settings.register_profile(
    "quick",
    max_examples=30,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[
        hypothesis.HealthCheck.too_slow,
        hypothesis.HealthCheck.function_scoped_fixture,
    ],
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("quick"), max_examples=1000, derandomize=False
)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

PROJECTS = pytest.StashKey[list[Project]]()
LOG_TAIL = 10_000


def pytest_configure(config):
    config.pluginmanager.register(selection)
    unwind_on_signals()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show the logs of a failed test's processes."""
    report = yield
    if report.failed:
        for project in item.stash.get(PROJECTS, []):
            report.sections += [(str(p), p.log[-LOG_TAIL:]) for p in project.processes]
    return report


@pytest.fixture(scope="session")
def database():
    """This pass's database: "postgresql", "mariadb", "mysql" or "sqlite"."""
    return selection.this_database()


@pytest.fixture
def make_project(request, tmp_path):
    """Makes a Project on the database at a URL, whose processes end with the test."""
    projects = request.node.stash.setdefault(PROJECTS, [])
    with ExitStack() as stack:

        def make(url):
            projects.append(stack.enter_context(Project(tmp_path / f"project{len(projects)}", url)))
            return projects[-1]

        yield make


@pytest.fixture
def project(transactional_db, make_project):
    """A Project on this test's own database, so that the test can use the ORM beside it."""
    names = {alias: connections[alias].settings_dict["NAME"] for alias in connections}
    with make_project(with_name(selection.database_url(), names["default"])) as project:
        project.env["OTHER_DATABASE_URL"] = f"sqlite:///{names['other']}"
        yield project


@pytest.fixture
def empty_database(database, tmp_path):
    """The URL of a database of this pass's kind, with no tables."""
    if database == "sqlite":
        yield f"sqlite:///{tmp_path}/empty.sqlite3"
        return
    name = f"test_delayqueue_{secrets.token_hex(6)}"
    charset = "" if database == "postgresql" else "CHARACTER SET utf8mb4"
    query(selection.database_url(), f"CREATE DATABASE {name} {charset}")
    yield with_name(selection.database_url(), name)
    force = "WITH (FORCE)" if database == "postgresql" else ""
    query(selection.database_url(), f"DROP DATABASE {name} {force}")


@pytest.fixture
def server(database):
    """A durable server of this pass's kind, for this test alone to crash. Not for SQLite."""
    with SERVERS[database]() as server:
        yield server
