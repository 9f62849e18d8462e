"""What is read back is what was enqueued."""

import copy
import json
import pickle
from datetime import datetime, timedelta
from unittest.mock import ANY
from zoneinfo import ZoneInfo

import pytest

from django_delayqueue import Backoff, ConfigurationError, InvalidArgument
from django_delayqueue.core import clock
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.task_backend import DelayQueueContext, get_backend, get_message, task_options
from django_delayqueue.testing import assert_enqueued, assert_not_offered, assert_offered, drain
from tests.task_backend.framework import IMMEDIATE, backend, default_task_backend, signals

OPTIONS = [
    {},
    {"key": "k"},
    {"priority": 5, "queue_name": "emails"},
    {"run_after": datetime(2100, 1, 1, microsecond=123456, tzinfo=ZoneInfo("Asia/Tokyo"))},
    {"timeout": timedelta(minutes=1), "retry": Backoff(first=timedelta(seconds=3))},
    {"group": lambda *args: "computed", "delivery": "exactly-once"},
]


@pytest.fixture
def hurried_clock(monkeypatch):
    """No two readings are the same."""
    readings = iter(range(clock.now_ms(), clock.LATEST))
    monkeypatch.setattr(clock, "now_ms", lambda: next(readings))


@pytest.mark.parametrize("name", ["add", "echo"])
def test_a_fresh_result_equals_the_stored_one(tasks, hurried_clock, name):
    variants = [task_options()(getattr(tasks, name)).using(**options) for options in OPTIONS]
    results = [each.enqueue((1, b"2")) for each in [getattr(tasks, name), *variants]]
    results += get_backend().enqueue_all([(each, [[1, "2"]], {}) for each in variants * 2])

    assert [default_task_backend.get_result(each.id) for each in results] == results


def test_a_childs_result_equals_the_stored_one(tasks, hurried_clock):
    pairs = []

    def compare(task_result, **kwargs):
        pairs.append((task_result, default_task_backend.get_result(task_result.id)))

    get_backend().send_event(tasks.total_of_squares.enqueue().id, "count", 1)
    signals.task_enqueued.connect(compare)
    drain()
    signals.task_enqueued.disconnect(compare)
    [(announced, stored)] = pairs
    assert announced == stored


def test_the_payload_is_the_documented_dict(tasks):
    tasks.add.using(timeout=5).enqueue(1, b=2)
    stored = {
        "task": "tests.task_backend.samples.add",
        "args": [1],
        "kwargs": {"b": 2},
        "timeout": 5,
    }
    payload = DelayedMessage.objects.get().decoded_payload

    assert payload == stored
    assert json.loads(json.dumps(payload)) == stored
    assert pickle.loads(pickle.dumps(payload)) == copy.deepcopy(payload) == stored
    assert_offered("default", stored)
    assert_not_offered("emails")
    drain()
    assert ArchivedMessage.objects.get().decoded_payload == stored


def test_assert_enqueued_takes_the_arguments_that_enqueue_took(tasks):
    tasks.add.enqueue(b"text", b={b"key": range(2), "other": 1})

    assert_enqueued(tasks.add, b"text", b={b"key": range(2), "other": ANY})
    assert_enqueued(tasks.add, "text", b={"key": [0, 1], "other": 1})
    with pytest.raises(AssertionError):
        assert_enqueued(tasks.add, b"other", b=ANY)


def test_the_typed_spellings_say_when_the_backend_is_not_ours(settings):
    settings.TASKS = {"default": IMMEDIATE, "ours": backend()}

    assert get_backend("ours").alias == "ours"
    with pytest.raises(ConfigurationError, match="'default'] is not a DelayQueueBackend"):
        get_backend()
    assert get_message(DelayQueueContext(task_result=None, message="it")) == "it"
    with pytest.raises(InvalidArgument, match="runs on a DelayQueueBackend, not NoneType"):
        get_message(None)
