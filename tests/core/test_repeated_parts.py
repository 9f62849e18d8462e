"""Were one of these values written out, its test would run for minutes and take gigabytes."""

from dataclasses import dataclass
from typing import Any

import pydantic
import pytest

from django_delayqueue import JSON, InvalidArgument, InvalidPayload, Offer, Queue
from django_delayqueue.testing import drain
from tests.testapp.models import Delivery, Effect

pytestmark = [pytest.mark.once, pytest.mark.django_db]


@dataclass
class Pair:
    left: Any
    right: Any


class Model(pydantic.BaseModel):
    left: Any
    right: Any


def doubled(pair=lambda x: [x, x], times=30):
    value = 0
    for _ in range(times):
        value = pair(value)
    return value


@pytest.mark.parametrize(
    "make",
    [doubled, lambda: doubled(lambda x: {"a": x, "b": (x,)}), lambda: ["x" * 10**6] * 10**4],
    ids=["lists", "dicts", "text"],
)
def test_they_are_refused_wherever_json_is_taken(make):
    queue, value = Queue("jobs", keep=None), make()
    queue.offer(1)
    running = queue.poll()
    own = {"effect": Effect.objects.create(), "notes": value}

    for use in [
        lambda: queue.offer(value),
        lambda: queue.offer_batch([Offer(1), Offer(value)]),
        lambda: queue.offer(1, headers={"h": value}),
        lambda: running.ack(result=value),
        lambda: Queue("own", model=Delivery).offer(1, fields=own),
    ]:
        with pytest.raises(InvalidArgument, match="too large"):
            use()
    assert queue.messages.count() == 1
    assert "too large" in queue.every("tick", 60, payload=1, config=value).problem


@pytest.mark.parametrize("schema", [Pair, Model])
def test_typed_payloads_too(schema):
    queue = Queue("jobs", serializer=JSON(schema))
    for pair in (lambda x: schema(left=x, right=x), lambda x: [x, x]):
        with pytest.raises(InvalidPayload, match="too large"):
            queue.offer(schema(left=doubled(pair), right=0))


def cyclic():
    value = []
    value += [value, {"again": value}]
    return value


@pytest.mark.parametrize("make", [lambda: doubled(times=60), cyclic], ids=["doubled", "cyclic"])
def test_no_call_of_a_handler_hangs_on_them(make):
    queue, value, refused = Queue("jobs", keep=None), make(), []

    @queue.handler
    def handle(message):
        for use in [
            lambda: message.progress(value),
            lambda: message.progress(1, value),
            lambda: message.reply(value),
            lambda: message.reply(1, headers={"h": value}),
            lambda: message.ack(result=value),
            lambda: queue.send_event("k", "event", value),
            lambda: Queue("typed", serializer=JSON(Pair)).offer(Pair(value, 0)),
            lambda: Queue("typed", serializer=JSON(Model)).offer(Model(left=value, right=0)),
            lambda: message.step("step", lambda: value),
        ]:
            with pytest.raises(InvalidArgument) as refusal:
                use()
            refused.append(refusal)

    other = Queue("returns", keep=None)
    other.handler(lambda message: value)
    queue.offer(1, key="k", reply_to="answers")
    other.offer(1, key="k")
    drain(raise_errors=False)

    assert len(refused) == 9
    assert other.result("k").succeeded


def test_repeats_that_fit_are_taken():
    queue, value = Queue("jobs"), [doubled(times=14), ["x" * 10**6] * 3]
    queue.offer_batch([Offer(value)] * 3)

    assert [each.payload == value for each in queue.poll_many(9)] == [True] * 3
