import subprocess
import sys

import pytest

from tests.support.tools import ROOT


@pytest.mark.once
def test_the_helpers_can_be_imported_before_django_is_set_up():
    """A project's conftest.py does that, and they bring the worker's executor with them."""
    command = [sys.executable, "-c", "import django_delayqueue.testing"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stderr
