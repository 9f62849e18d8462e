"""One suite for every database, run on the app's own table and on a project's."""

from datetime import UTC, datetime

import pytest
import time_machine

from django_delayqueue import Queue
from django_delayqueue.models import DelayedMessage
from tests.testapp.models import OwnMessage


@pytest.fixture(params=[DelayedMessage, OwnMessage], ids=["standard", "own"])
def model(request, db):
    return request.param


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
