"""A mistake in the selection would drop tests silently, so it has tests of its own."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.passes import with_a_pass_for_once
from tests.support.selection import QUICK_WITH_A_WORKER
from tests.support.tools import ROOT

pytestmark = pytest.mark.once

SUITE = """
from pytest import mark, skip

def test_plain(): pass

@mark.once
def test_once(): pass

@mark.only_on("mysql")
def test_mysql(): pass

@mark.once
@mark.only_on("mysql", "postgresql")
def test_once_on_a_server(): pass

def test_skipping(): skip()
"""
SLOW_SUITE = """
from pytest import fixture, mark

@fixture
def make_project(): pass

def test_plain(): pass

@mark.slow
def test_marked(): pass

def test_with_a_project(make_project): pass
"""


def outcomes(folder, suite=SUITE, path="test_suite.py", **variables):
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    (folder / path).write_text(suite)
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), **variables}
    flags = ["--disable-plugin-autoload", "-p", "tests.support.selection", "-v", path]
    command = [sys.executable, "-m", "pytest", *flags]
    output = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout
    return dict(re.findall(rf"^{path}::test_(\w+) ([A-Z]+)", output, re.MULTILINE))


@pytest.mark.parametrize(
    ("url", "selected"),
    [("", "once"), ("postgres://127.0.0.1/never-opened", "once_on_a_server")],
)
def test_once_means_the_first_pass_that_can_run_the_test(tmp_path, url, selected):
    found = outcomes(tmp_path, DATABASE_URL=url, TESTS_DATABASES="sqlite postgresql mysql")
    assert found == {"plain": "PASSED", selected: "PASSED", "skipping": "SKIPPED"}


def test_a_quick_run_leaves_out_slow_tests_and_those_with_a_project(tmp_path):
    everything = outcomes(tmp_path, SLOW_SUITE).keys()
    quick = outcomes(tmp_path, SLOW_SUITE, TESTS_QUICK="1").keys()

    assert (everything - quick, quick) == ({"marked", "with_a_project"}, {"plain"})
    assert (ROOT / QUICK_WITH_A_WORKER).exists()


def test_a_brief_pass_leaves_out_only_the_listed_slow_tests_of_its_database(tmp_path):
    suite = SLOW_SUITE + "@mark.slow\n@mark.only_on('sqlite')\ndef test_particular(): pass"

    def selected(folder, brief):
        return set(outcomes(tmp_path, suite, f"tests/{folder}/test_suite.py", TESTS_BRIEF=brief))

    assert selected("worker", "sqlite") == {"plain", "particular"}
    assert len(selected("worker", "mysql")) == len(selected("faults", "sqlite")) == 4


def test_a_skip_fails_in_ci(tmp_path):
    assert outcomes(tmp_path, CI="1") == {"plain": "PASSED", "once": "PASSED", "skipping": "FAILED"}


def test_the_pass_for_once_runs_just_what_the_sqlite_pass_then_leaves_out(tmp_path):
    sqlite, once = with_a_pass_for_once({"sqlite": {"TESTS_DATABASES": "sqlite mysql"}}).values()

    assert set(outcomes(tmp_path, **sqlite)) == {"plain", "skipping"}
    assert set(outcomes(tmp_path, **once)) == {"once"}
