import os
import subprocess
import sys

import pytest

from tests.support.tools import ROOT

SCRIPT = """
from datetime import timedelta
from django.core.management import call_command
from django.utils import timezone
from shop.models import Order

for days, total in [(0, 1), (1, 20), (1, 300), (2, 4000)]:
    paid_at = timezone.now() - timedelta(days)
    Order.objects.create(email="a@example.com", product="kettle", total=total, paid_at=paid_at)
call_command("delayqueue", "schedules", "reports", "--run-now", "nightly")
call_command("run_delayqueue_worker", "--burst", "--queues", "reports")
"""


@pytest.mark.once
@pytest.mark.slow
def test_the_example_shop_reports_yesterdays_sales(tmp_path):
    env = os.environ | {
        "DATABASE_URL": f"sqlite:///{tmp_path}/shop.sqlite3",
        "DJANGO_SETTINGS_MODULE": "config.settings",
        "PYTHONPATH": str(ROOT),
    }
    manage = [sys.executable, ROOT / "example_project" / "manage.py"]
    subprocess.check_output([*manage, "migrate"], env=env)
    mailed = subprocess.check_output([*manage, "shell", "-c", SCRIPT], env=env, text=True)
    assert "Orders paid: 2. Takings: €320.00." in mailed
