import pytest
import time_machine

from django_delayqueue.core import clock
from django_delayqueue.models import WorkerRecord


@pytest.fixture
def time_stands_still():
    with time_machine.travel(clock.now(), tick=False) as traveller:
        yield traveller


@pytest.fixture
def add_worker():
    def add(name, kinds, silent_for=0, host="elsewhere"):
        beat = clock.now_ms() - silent_for * 1000
        WorkerRecord.objects.create(
            name=name, host=host, pid=1, kinds=kinds, startedAt=0, heartbeatAt=beat
        )

    return add
