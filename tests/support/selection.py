"""A pytest plugin that decides which tests a pass runs. It deselects, and never skips."""

import os
import re
from functools import cache

import pytest

from tests.support import tools
from tests.support.databases import DATABASES, kind_of

# A test module that imports one of these cannot even be collected without it.
IMPORTS = {"spark": "pyspark|pyarrow", "browser": "playwright"}
# A quick run keeps these slow tests, so that it still tries a real worker.
QUICK_WITH_A_WORKER = "tests/worker/test_delivery.py"
# The slow tests here add little SQL to the rest, so a brief pass leaves them out.
NOT_BRIEF = re.compile(
    r"tests/(worker/(?!test_delivery)|task_backend|status|testing|spark/(?!test_source)"
    r"|test_example|upgrade/test_interrupted)"
)


def database_url():
    return os.environ.get("DATABASE_URL") or "sqlite://:memory:"


@cache
def this_database():
    return kind_of(database_url())


def listed(variable):
    return os.environ.get(variable, "").split()


@cache
def left_out():
    """The features that this machine lacks, or that the run was told to do without."""
    return {
        name for name in tools.FEATURES if name in listed("TESTS_WITHOUT") or tools.missing(name)
    }


def is_slow(item):
    """Each process that a test starts takes about a second to set Django up."""
    return bool(item.get_closest_marker("slow")) or "make_project" in item.fixturenames


def is_brief(item):
    is_costly = is_slow(item) or "spark" in item.fixturenames
    return item.get_closest_marker("only_on") or not (is_costly and NOT_BRIEF.match(item.nodeid))


def is_selected(item):
    if listed("TESTS_QUICK") and is_slow(item) and not item.nodeid.startswith(QUICK_WITH_A_WORKER):
        return False
    if this_database() in listed("TESTS_BRIEF") and not is_brief(item):
        return False
    if any(item.get_closest_marker(name) for name in left_out()):
        return False
    if "server" in item.fixturenames and tools.missing(this_database()):
        return False
    databases = listed("TESTS_DATABASES") or [this_database()]
    for marker in item.iter_markers("only_on"):
        if not marker.args or not set(marker.args) <= set(DATABASES):
            raise pytest.UsageError(f"{item.nodeid}: only_on takes some of {DATABASES}.")
        databases = [name for name in databases if name in marker.args]
    if item.get_closest_marker("once"):
        databases = [] if "once" in listed("TESTS_WITHOUT") else databases[:1]
    elif listed("TESTS_ONLY_ONCE"):
        return False
    return this_database() in databases


def pytest_report_header():
    without = f"; without {', '.join(sorted(left_out()))}" if left_out() else ""
    return f"database: {this_database()}{without}"


def pytest_ignore_collect(collection_path):
    for name in left_out() & IMPORTS.keys():
        if collection_path == tools.ROOT / "tests" / name:
            return True
        if collection_path.match("test_*.py") and re.search(
            rf"^(from|import) ({IMPORTS[name]})\b", collection_path.read_text(), re.MULTILINE
        ):
            return True
    return None


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


def refuse_skip(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skip and no expected failure: {report.longrepr}"
        vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return refuse_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return refuse_skip((yield))
