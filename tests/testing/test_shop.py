import os
import re
import subprocess
import sys

import pytest

from tests.support.tools import ROOT


@pytest.mark.once
@pytest.mark.slow
def test_the_example_shops_own_tests_pass():
    variables = {
        "DJANGO_SETTINGS_MODULE": "config.settings",
        "DATABASE_URL": "sqlite://:memory:",
        "TIME_ZONE": "UTC",
    }
    done = subprocess.run(
        [sys.executable, "manage.py", "test"],
        cwd=ROOT / "example_project",
        env=os.environ | variables | {"PYTHONPATH": str(ROOT), "no_proxy": "*"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"Ran [1-9]\d* tests", done.stderr)
