"""One suite for every database, run on the app's own table and on a project's."""

from datetime import UTC, datetime

import pytest
import time_machine
from django.db import connection

from django_delayqueue import Queue
from django_delayqueue.models import DelayedMessage
from tests.testapp.models import OwnMessage


@pytest.fixture(
    params=["standard", "own", pytest.param("bound", marks=pytest.mark.only_on("postgresql"))]
)
def model(request, db, monkeypatch):
    if request.param == "bound":  # as under OPTIONS={"server_side_binding": True}
        from django.db.backends.postgresql.base import ServerBindingCursor

        connection.ensure_connection()
        monkeypatch.setattr(connection.connection, "cursor_factory", ServerBindingCursor)
        monkeypatch.setattr(connection.features, "uses_server_side_binding", True)
    return OwnMessage if request.param == "own" else DelayedMessage


@pytest.fixture
def make_queue(model):
    def make(name="jobs", **options):
        return Queue(name, model=None if model is DelayedMessage else model, **options)

    return make


@pytest.fixture
def queue(make_queue):
    return make_queue()


@pytest.fixture
def now():
    return datetime(2031, 3, 1, 12, tzinfo=UTC)


@pytest.fixture
def clock(now):
    """Time stands at `now` until `clock.shift(seconds)`."""
    with time_machine.travel(now, tick=False) as traveller:
        yield traveller
