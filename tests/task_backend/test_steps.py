import pytest

from django_delayqueue import InvalidArgument
from django_delayqueue.task_backend import child
from django_delayqueue.testing import drain
from tests.task_backend.framework import default_task_backend


@pytest.mark.parametrize("key", [None, "mine"])
def test_a_task_receives_an_event_and_gathers_other_tasks(tasks, heard, key):
    result = tasks.total_of_squares.using(key=key).enqueue()
    drain()
    result.refresh()
    assert result.status == "READY"

    assert default_task_backend.send_event(result.id, "count", 4)

    drain()
    result.refresh()
    assert result.return_value == 14
    names = [name for name, _, _ in heard]
    assert (names.count("enqueued"), names.count("finished")) == (5, 5)
    assert not default_task_backend.send_event(result.id, "count", 4)


def test_a_task_waits_for_any_event_and_gives_a_step_its_own_attempts(tasks):
    result = tasks.divide_or_give_up.enqueue()
    default_task_backend.send_event(result.id, "divide", 0)

    assert drain(until=60) == 3

    result.refresh()
    assert result.return_value == "gave up"


def test_cancel_goes_by_the_result_id_and_not_by_the_key(tasks):
    keyed = tasks.total_of_squares.using(key="mine")
    first = keyed.enqueue()
    assert default_task_backend.cancel(first.id)
    second = keyed.enqueue()

    assert not default_task_backend.cancel(first.id)
    assert not default_task_backend.cancel("no such id")

    first.refresh(), second.refresh()
    assert (first.status, second.status) == ("FAILED", "READY")
    assert first.errors[0].exception_class_path.endswith("TaskCancelled")


def test_bad_children_are_refused(tasks):
    with pytest.raises(InvalidArgument, match="has a key"):
        child(tasks.square.using(key="mine"), 1)
    with pytest.raises(InvalidArgument, match="takes a task"):
        child(print)
