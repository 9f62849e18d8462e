from datetime import UTC, datetime

import pytest
import time_machine

from django_delayqueue import Groups, Queue
from django_delayqueue.models import DelayedMessage

GROUP_OPTIONS = ("ordered", "concurrency", "rate", "debounce", "max_wait", "on_failure")


@pytest.fixture
def now():
    return datetime(2031, 3, 1, 12, tzinfo=UTC)


@pytest.fixture
def clock(now):
    """Time stands at `now` until `clock.shift(seconds)`."""
    with time_machine.travel(now, tick=False) as traveller:
        yield traveller


@pytest.fixture
def model():
    return DelayedMessage


@pytest.fixture
def make_queue(db, clock, model):
    """`make_queue(ordered=True, keep=60)` tells the options of Groups from those of the queue."""

    def make(name="jobs", *, queue=None, **options):
        of_groups = {name: options.pop(name) for name in list(options) if name in GROUP_OPTIONS}
        own = None if model is DelayedMessage else model
        return Queue(name, groups=Groups(**of_groups), model=own, **options, **(queue or {}))

    return make
