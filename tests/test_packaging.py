"""The package as a user gets it: built, installed, and added to a new project."""

import os
import re
import subprocess
import sys
import zipfile

import pytest

from tests.support.checkout import copy_checkout
from tests.support.environments import DEPENDENCIES, EXTRAS, lowest

pytestmark = [pytest.mark.once, pytest.mark.slow]

QUEUES = """
from pathlib import Path
from django_delayqueue import Queue

greetings = Queue("greetings")

@greetings.handler
def greet(message):
    Path("handled").write_text(message.payload["text"])
"""
OFFER = "from mysite.queues import greetings; greetings.offer({'text': 'hello'})"


def run(folder, *command):
    """Run with nothing of the test suite's in the environment."""
    ours = ("PYTHONPATH", "DJANGO_SETTINGS_MODULE", "DATABASE_URL")
    env = {name: value for name, value in os.environ.items() if name not in ours}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return copy_checkout(tmp_path_factory.mktemp("packaging") / "checkout")


@pytest.fixture(scope="module")
def wheel(checkout):
    """Built by way of the sdist, so that it is tested too."""
    run(checkout, sys.executable, "-m", "build", "--outdir", checkout.parent)
    [path] = checkout.parent.glob("*.whl")
    return path


@pytest.fixture
def git_url(checkout):
    identity = ["-c", "user.name=Tests", "-c", "user.email=tests@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
        run(checkout, "git", *identity, *command)
    return f"git+{checkout.as_uri()}"


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(checkout, wheel):
    package = checkout / "django_delayqueue"
    source = {str(path.relative_to(checkout)) for path in package.rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == source
    assert {"django_delayqueue/py.typed", "django_delayqueue/migrations/0001_initial.py"} <= shipped


def test_every_requirement_has_a_lowest_version_to_be_tested_at():
    declared = [*DEPENDENCIES, *[each for extra in EXTRAS.values() for each in extra]]
    assert [each for each in declared if not re.fullmatch(r"[^<>=]+==[\d.]+", lowest(each))] == []


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_a_new_project_handles_a_message_with_no_extra_installed(source, request, tmp_path):
    python = tmp_path / "venv" / "bin" / "python"
    run(tmp_path, sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(tmp_path, *pip, "install", "--no-compile", request.getfixturevalue(source))

    run(tmp_path, python, "-m", "django", "startproject", "mysite")
    site = tmp_path / "mysite"
    with (site / "mysite" / "settings.py").open("a") as settings:
        settings.write('INSTALLED_APPS += ["django_delayqueue", "mysite"]\n')
    (site / "mysite" / "queues.py").write_text(QUEUES)

    run(site, python, "manage.py", "migrate")
    run(site, python, "manage.py", "check", "--database=default", "--fail-level=WARNING")
    run(site, python, "manage.py", "shell", "-c", OFFER)
    run(site, python, "manage.py", "run_delayqueue_worker", "--burst")
    assert (site / "handled").read_text() == "hello"
