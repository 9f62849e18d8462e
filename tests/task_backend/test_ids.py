"""A result's id is short, leads to its own call, and gives away no other."""

import pickle
from datetime import UTC, datetime

import pytest
import time_machine
from django.core.cache import cache

from django_delayqueue import Backoff, Queue
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.task_backend import get_backend, schedule
from django_delayqueue.testing import drain, enqueued
from tests.task_backend.framework import TaskResultDoesNotExist, signals


@pytest.fixture
def started():
    results = []

    def receiver(task_result, **kwargs):
        results.append(task_result)

    signals.task_started.connect(receiver)
    yield results
    signals.task_started.disconnect(receiver)


def assert_unguessable(ids):
    """Each is found, and differs from every other in too many characters to try."""
    assert len(ids) > 1
    for index, id in enumerate(ids):
        assert len(id) < 64
        assert get_backend().get_result(id).id == id
        for other in ids[:index]:
            assert sum(a != b for a, b in zip(id, other, strict=True)) >= 8
        assert_unknown(id[:-1] + "01"[id[-1] == "0"])


def assert_unknown(id):
    with pytest.raises(TaskResultDoesNotExist):
        get_backend().get_result(id)
    assert not get_backend().cancel(id)


def test_the_ids_of_a_batch(tasks):
    results = get_backend().enqueue_all([(tasks.add, [n], {}) for n in range(5)])
    assert_unguessable([each.id for each in results])


def test_the_ids_of_children(tasks, started):
    get_backend().send_event(tasks.total_of_squares.enqueue().id, "count", 4)
    drain()
    children = [each for each in started if each.task.name == "square"]
    assert_unguessable([each.id for each in children])
    assert sorted(tasks.square.get_result(each.id).return_value for each in children) == [
        0,
        1,
        4,
        9,
    ]
    assert_unknown(children[0].id.rpartition(".")[0])


def test_the_id_of_a_keyed_call_does_not_lead_to_the_next(tasks):
    first = tasks.add.using(key="k").enqueue(1)
    drain()
    second = tasks.add.using(key="k").enqueue(2)
    assert_unguessable([first.id, second.id])
    assert_unknown(first.id.rpartition(".")[0])


@pytest.mark.parametrize("name", [None, "n", "long." * 19, "a" + "é" * 30])
def test_the_ids_of_scheduled_runs(tasks, started, name):
    with time_machine.travel(datetime(2031, 3, 1, 12, 1, tzinfo=UTC), tick=False):
        schedule(tasks.add, every=600, args=[1], name=name)
        schedule(tasks.add, every=600, args=[2], name=f"{name or tasks.add.module_path}2")
        drain(until=1800)
        ones = [each.id for each in started if each.args == [1]]
        assert_unguessable(ones)
        assert [tasks.add.get_result(each.id).return_value for each in started] == tasks.calls

        for row in ArchivedMessage.objects.all():  # its key is what earlier versions handed out
            assert tasks.add.get_result(row.pKey).id == row.pKey
        waiting = enqueued(tasks.add)[0]
        assert get_backend().cancel(waiting.id)
        assert tasks.add.get_result(waiting.id).status == "FAILED"


def test_a_child_that_an_earlier_version_stored_is_found_by_its_key(tasks):
    key = f"gather~{'a' * 32}/000001"
    tasks.add.enqueue(1)
    DelayedMessage.objects.update(pKey=key)
    assert tasks.add.get_result(key).args == [1]


@pytest.mark.parametrize("head", ["AAAA", "AAAAA", "_-_-", "YS8", "é" * 4])
def test_an_id_that_only_looks_like_a_scheduled_runs(tasks, head):
    assert_unknown(f"{head}.{'0' * 32}")


@pytest.mark.parametrize(
    "options", [{}, {"key": "k", "timeout": 5, "retry": Backoff(2)}, {"group": lambda: "g"}]
)
def test_a_result_can_be_pickled_whatever_the_options_of_its_task(tasks, options):
    result = tasks.with_lambdas.using(**options).enqueue()
    cache.set("result", result)
    copy = cache.get("result")
    assert copy == result
    drain()
    copy.refresh()
    assert pickle.loads(pickle.dumps(copy)).return_value == "done"


def test_so_can_the_result_of_a_task_whose_code_is_gone(tasks):
    result = get_backend().get_result(Queue.of_kind("default|task").offer({"task": "a.b"}).key)
    assert pickle.loads(pickle.dumps(result)) == result
