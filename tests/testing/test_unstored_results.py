"""A message has its own result, or reading it says why not."""

import pytest

from django_delayqueue import Groups, Queue, ResultNotStored
from django_delayqueue.testing import drain

pytestmark = pytest.mark.django_db

DELIVERIES = ["at-least-once", "exactly-once", "at-most-once"]
NAMES = ["alice", "bob", "carol"]


def run_batch(handler, group=None, **options):
    queue = Queue("jobs", keep=60, **options)
    queue.handler(batch=3)(handler)
    for name in NAMES:
        queue.offer(name, key=name, group=group)
    drain(until=5)
    return [queue.result(name) for name in NAMES]


@pytest.mark.parametrize("delivery", DELIVERIES)
@pytest.mark.parametrize(
    ("value", "cause"),
    [({1, 2}, "set is not JSON"), (float("nan"), "not serializable"), ("x" * 200, "too large")],
    ids=["set", "nan", "large"],
)
def test_a_value_that_cannot_be_stored_raises_when_read(delivery, value, cause, caplog, settings):
    settings.DELAYQUEUE = {"MAX_PAYLOAD_BYTES": 100}
    queue, heard = Queue("jobs", keep=60, delivery=delivery), []
    queue.handler(lambda message: value)
    queue.on_success(lambda message, result: heard.append(result))
    queue.offer(1, key="k")

    assert drain() == 1

    result = queue.result("k")
    assert (result.succeeded, result.error, heard) == (True, None, [value])
    with pytest.raises(ResultNotStored, match=cause):
        result.value  # noqa: B018
    assert cause in caplog.text


def reversing(messages):
    messages.reverse()
    return [message.payload for message in messages]


@pytest.mark.parametrize("delivery", DELIVERIES)
@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        (lambda messages: NAMES[:2], "2 values for 3 messages"),
        (lambda messages: dict.fromkeys(NAMES, "secret"), "returned dict"),
        (lambda messages: messages[-1].payload, "returned str"),
        (reversing, "changed its list"),
    ],
)
def test_no_message_of_a_batch_gets_the_value_of_another(delivery, handler, cause):
    for result in run_batch(handler, delivery=delivery):
        assert result.succeeded
        with pytest.raises(ResultNotStored, match=cause):
            result.value  # noqa: B018


def test_nor_does_its_hook():
    queue, heard = Queue("jobs"), []
    queue.handler(batch=3)(lambda messages: NAMES[:2])
    queue.on_success(lambda message, result: heard.append(result))
    for name in NAMES:
        queue.offer(name)

    assert drain() == 3
    assert heard == [None] * 3


@pytest.mark.parametrize("sequence", [list, tuple])
def test_a_batch_handler_returns_one_value_for_each(sequence):
    results = run_batch(lambda messages: sequence(message.payload for message in messages))

    assert [result.value for result in results] == NAMES


def test_a_debounced_group_shares_one_value():
    results = run_batch(len, group="g", groups=Groups(debounce=1))

    assert [result.value for result in results] == [3, 3, 3]


def test_a_parent_does_not_take_a_missing_value_for_none():
    parent, children = Queue("parent", keep=60), Queue("children")
    children.handler(batch=3)(lambda messages: NAMES[:2])
    parent.handler(lambda message: message.gather("all", map(children.child, NAMES)))
    parent.offer(None, key="k")

    drain(raise_errors=False)

    assert "2 values for 3 messages" in parent.result("k").error
