"""The well-known themes, each installed on demand into a folder of its own, and a site for one."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests import settings
from tests.support.servers import free_port
from tests.support.tools import ROOT

# The apps that go before the admin, and the packages. Django itself is the running one.
THEMES = {
    "django": ([], []),
    "unfold": (["unfold"], ["django-unfold<=0.112.0"]),
    "jazzmin": (["jazzmin"], ["django-jazzmin<=4.4.0"]),
    "grappelli": (["grappelli"], ["django-grappelli<=5.0.1"]),
    "admin_interface": (
        ["admin_interface", "colorfield"],
        [
            "django-admin-interface<=0.32.0",
            "django-colorfield<=0.14.0",
            "pillow",
            "python-slugify",
            "text-unidecode",
        ],
    ),
}

QUEUES = """
from django_delayqueue import Backoff, Groups, Queue

mail = Queue("newsletters", keep=None, retry=Backoff(first=600))
mail.handler(print)
mail.cron("nightly", "0 2 * * *", payload=1)
hooks = Queue("webhooks", groups=Groups(ordered=True))
flows = Queue("onboarding")

@flows.handler
def onboard(message):
    message.step("welcome", str, "sent")
    message.sleep("cool off", 86400)
"""
FILLING = """
from django.contrib.auth.models import User
from django.core.management import call_command
from django_delayqueue import Fail, Offer
from django_delayqueue.models import StoredSchedule
from django_delayqueue.testing import drain
from app.queues import flows, hooks, mail

call_command("migrate", verbosity=0)
User.objects.create_superuser("admin", password="password")
flows.offer({"user": 7}, key="user/7")
drain()
for number in range(3):
    mail.offer({"to": "ada@example.com"}, key=f"issue/{number}")
    mail.poll().fail(ConnectionError("The mail server at smtp.example.com refused the connection"))
mail.offer_batch(Offer(number, key=f"later/{number}", delay=86400) for number in range(1100))
hooks.offer_batch(Offer(number, key=f"event/{number}", group="shop") for number in range(2))
hooks.poll().fail(Fail("410 Gone"))
StoredSchedule.objects.create(queue="newsletters", name="weekly", cron="0 9 * * 1", payload=1)
"""
URLS = """
from django.apps import apps
from django.contrib import admin
from django.urls import include, path

urlpatterns = [path("admin/", admin.site.urls)]
if apps.is_installed("grappelli"):
    urlpatterns.append(path("grappelli/", include("grappelli.urls")))
"""


def installed(packages):
    """Their folder. It is renamed into place whole, since other passes may be installing too."""
    folder = ROOT / ".venvs" / "themes" / f"{packages[0]}-{sys.implementation.cache_tag}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            target = Path(scratch, "packages")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--target", target, *packages], check=True)
            with suppress(OSError):  # another pass was first
                target.rename(folder)
    return folder


def serve(project, theme, **more_settings):
    """Start a site that has this theme and some messages, and return its address."""
    apps, packages = THEMES[theme]
    if packages:
        project.env["PYTHONPATH"] += f"{os.pathsep}{installed(packages)}"
    project.add_file("urls.py", URLS)
    project.write(
        QUEUES,
        INSTALLED_APPS=[*apps, *settings.INSTALLED_APPS[:-1], "app"],
        ROOT_URLCONF="urls",
        **more_settings,
    )
    project.script(FILLING)
    address = f"127.0.0.1:{free_port()}"
    server = project.start("manage.py", "runserver", address, "--noreload", "--insecure")
    server.wait_for_log("Quit the server")
    return f"http://{address}"
