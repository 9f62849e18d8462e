"""A message is not acked if its handler only returned the work, undone."""

from contextlib import contextmanager

import pytest

from django_delayqueue import InvalidArgument, Queue
from django_delayqueue.testing import drain

pytestmark = pytest.mark.django_db


def generator(message):
    yield


async def async_generator(message):
    yield


def decorated(function):
    return lambda message: function(message)


def decorated_async(function):
    async def wrapper(message):
        return function(message)

    return wrapper


@pytest.mark.parametrize("batch", [None, 2])
@pytest.mark.parametrize("decorate", [decorated, decorated_async])
@pytest.mark.parametrize(
    "function",
    [generator, async_generator, contextmanager(generator), lambda message: map(print, [message])],
)
def test_a_generator_behind_a_decorator_is_a_failure(function, decorate, batch):
    queue = Queue("jobs")
    queue.handler(batch=batch)(decorate(function))
    queue.offer(1)

    drain(raise_errors=False)

    assert "whose body never ran" in queue.history.failed().get().lastError


def test_so_is_one_among_the_values_of_a_batch():
    queue = Queue("jobs")
    queue.handler(batch=2)(lambda messages: [generator(message) for message in messages])
    queue.offer(1)
    queue.offer(2)

    drain(raise_errors=False)

    assert queue.history.failed().count() == 2


@pytest.mark.parametrize("function", [generator, async_generator])
def test_a_hook_cannot_be_a_generator(function):
    with pytest.raises(InvalidArgument, match="hook cannot be a generator"):
        Queue("jobs").on_success(function)
