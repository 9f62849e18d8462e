from datetime import UTC, datetime
from functools import partial

import pytest
import time_machine
from django.contrib.auth.models import Permission, User
from django.test import Client

from django_delayqueue import Backoff, Queue
from tests.admin.browser import logged_in


@pytest.fixture(autouse=True)
def _sites(settings):
    settings.ROOT_URLCONF = "tests.admin.sites"


@pytest.fixture
def clock():
    """Time stands at noon on 1 March 2031 until `clock.shift(seconds)`."""
    with time_machine.travel(datetime(2031, 3, 1, 12, tzinfo=UTC), tick=False) as traveller:
        yield traveller


@pytest.fixture
def queue(db):
    return Queue("jobs", keep=None, retry=Backoff(max_attempts=2, first=60, jitter=0))


@pytest.fixture
def staff(db):
    """Makes the client of a member of staff who has the permissions of these names."""

    def make(*codenames, **options):
        user = User.objects.create(username=f"staff{User.objects.count()}", is_staff=True)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        client = Client(**options)
        client.force_login(user)
        return client

    return make


@pytest.fixture
def boss(clock, admin_client):
    """The client of a superuser, logged in once time stands."""
    return admin_client


@pytest.fixture
def visit(live_server, settings):
    """`visit(username)` logs a user in, in Chromium, under a strict Content-Security-Policy."""
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "tests.admin.browser.strict_policy"]
    return partial(logged_in, live_server.url)
