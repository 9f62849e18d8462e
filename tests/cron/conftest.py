from datetime import UTC, datetime, timedelta

import pytest
import time_machine

from django_delayqueue import Queue, cron
from django_delayqueue.models import DelayedMessage
from tests.testapp.models import OwnMessage

NOON = datetime(2031, 3, 1, 12, tzinfo=UTC)


class Timeline:
    """Time in minutes after noon. It stands still between moves."""

    def __init__(self, traveller):
        self._traveller = traveller

    def at(self, minutes):
        return NOON + timedelta(minutes=minutes)

    def go(self, minutes):
        self._traveller.move_to(self.at(minutes))

    def minutes(self, moment):
        return (moment - NOON) / timedelta(minutes=1)

    def installed(self, queue):
        rows = (queue.model or DelayedMessage).objects.in_queue(queue)
        return sorted(self.minutes(row.scheduledAtInitially) for row in rows)

    def handle(self, queue):
        """Finish what is due, and return the nominal times."""
        messages = queue.poll_many(2000)
        queue.ack(messages)
        return [self.minutes(message.scheduled_at) for message in messages]

    def work(self, queue, minutes):
        """What a worker would run if it came along at this time."""
        self.go(minutes)
        cron.refresh([queue])
        cron.offer_stored([queue])
        return self.handle(queue)


@pytest.fixture
def timeline():
    with time_machine.travel(NOON, tick=False) as traveller:
        yield Timeline(traveller)


@pytest.fixture
def queue(db):
    return Queue("jobs")


@pytest.fixture(params=[None, OwnMessage], ids=["standard", "own"])
def any_queue(request, db):
    return Queue("jobs", model=request.param)
