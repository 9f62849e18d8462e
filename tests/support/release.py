"""The released package, from the git history."""

import subprocess

from tests.support.tools import ROOT

RELEASE = "ef5ef2de3318205849954ceb93aeca9e6042a0c3"


def unpack_release(folder):
    command = ["git", "-C", ROOT, "archive", RELEASE, "django_delayqueue"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        raise LookupError(
            f"This needs the released commit, {RELEASE}, in the git history. In a shallow "
            f"clone, run `git fetch --unshallow`. git said: {archive.stderr.decode()}"
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
