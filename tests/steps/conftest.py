from datetime import UTC, datetime

import pytest
import time_machine

from django_delayqueue import Queue
from django_delayqueue.models import DelayedMessage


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
def delivery():
    return "at-least-once"


@pytest.fixture
def flow(db, clock, model, delivery):
    """`flow(handler, **options)` declares a queue. It retries once, after a second."""

    def declare(handler, name="flows", **options):
        defaults = {
            "model": None if model is DelayedMessage else model,
            "delivery": delivery,
            "retry": lambda failures, _: 1 if failures < 2 else None,
        }
        queue = Queue(name, **defaults | options)
        if handler is not None:
            queue.handler(handler)
        return queue

    return declare
