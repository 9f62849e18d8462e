import subprocess

import pytest

from tests.support.tools import ROOT

RELEASE = "ef5ef2de3318205849954ceb93aeca9e6042a0c3"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder that holds the released package, and nothing else."""
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "-C", ROOT, "archive", RELEASE, "django_delayqueue"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"These tests need the released commit, {RELEASE}, in the git history. In a shallow "
            f"clone, run `git fetch --unshallow`. git said: {archive.stderr.decode()}",
            pytrace=False,
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
