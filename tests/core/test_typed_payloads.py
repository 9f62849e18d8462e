"""A handler gets the value that was offered, or the offer is refused and names the field."""

import enum
from dataclasses import dataclass, field, make_dataclass
from datetime import date, datetime, time
from decimal import Decimal
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

import pydantic
import pytest
from django.db.models import TextChoices

from django_delayqueue import JSON, InvalidPayload, Offer, Queue, StepError, Topic
from django_delayqueue.admin import payloads
from django_delayqueue.serializers import decode, encode
from django_delayqueue.testing import drain

pytestmark = pytest.mark.once

BERLIN = ZoneInfo("Europe/Berlin")
REPEATED_HOUR = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN)


@dataclass
class Charge:
    amount: int


@dataclass
class Refund:
    amount: int
    reason: str


@dataclass
class Fee:
    amount: int


@dataclass
class Surcharge(Charge):
    reason: str


@dataclass(eq=False, frozen=True)
class Unequal:
    amount: int


@dataclass
class Cents:
    amount: int

    def __post_init__(self):
        self.amount *= 100


@dataclass
class Derived:
    amount: int
    double: int = field(init=False)
    cache: object = field(init=False, compare=False, default_factory=object)

    def __post_init__(self):
        self.double = 2 * self.amount


class Colour(TextChoices):
    RED = "red"


class Size(enum.Enum):
    SMALL, LARGE = 1, 2


class Opaque:
    def __init__(self, text):
        self.text = text


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Aliased(pydantic.BaseModel):
    user: int = pydantic.Field(0, serialization_alias="userId")


class Excluding(pydantic.BaseModel):
    note: str = pydantic.Field("", exclude=True)
    size: Size = pydantic.Field(Size.SMALL, exclude=True)


class Base(pydantic.BaseModel):
    amount: int


class Sub(Base):
    reason: str


class Holder(pydantic.BaseModel):
    item: Base = pydantic.Field(alias="Item")


class Varied(pydantic.BaseModel, extra="allow"):
    at: datetime
    counts: dict[int, set[str]]
    opaque: Annotated[
        Any, pydantic.AfterValidator(Opaque), pydantic.PlainSerializer(lambda each: each.text)
    ]


def boxed(hint, value):
    schema = make_dataclass("Box", [("item", hint)])
    return schema, schema(value)


def changed(value, **fields):
    vars(value).update(fields)
    return value


def test_a_union_gives_the_class_that_has_the_stored_fields():
    serializer = JSON(boxed(list[Charge | Refund | None], [])[0])
    offered = serializer.schema([Refund(50, "damaged"), Charge(50), None])
    newer = b'{"item":[{"amount":1,"new":0},{"amount":1,"reason":"r","new":0}]}'

    assert decode(serializer, encode(serializer, offered)[0]) == offered
    assert decode(serializer, newer).item == [Charge(1), Refund(1, "r")]


@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        (*boxed(Charge | Fee, Fee(1)), "payload.item is Fee, but .* as Charge"),
        (*boxed(dict[str, list[Charge]], {"k": [Surcharge(1, "hush")]}), r"item\[...\]\[0\] is"),
        (*boxed(Any, Charge(1)), "payload.item is Charge, but .* as dict"),
        (*boxed(Any, Decimal(1)), "payload.item is Decimal, but .* as str"),
        (*boxed(str | date, date.min), "payload.item is date, but .* as str"),
        (*boxed(time, time(9, tzinfo=BERLIN)), "payload.item would"),
        (*boxed(set[int], [1, 1]), "payload.item has 2 items"),
        (boxed(Charge | Fee, 0)[0], {"item": Fee(1)}, "payload.item is Fee"),
        (Charge, Surcharge(1, "hush"), "payload is Surcharge, .* without reason"),
        (Cents, Cents(1), "payload.amount would"),
        (Derived, changed(Derived(1), double=3), "payload.double would"),
        (Login, Login(password="hush"), "payload.password is a secret"),
        (Aliased, Aliased(user=7), "payload.user would"),
        (Excluding, Excluding(note="hush"), "payload.note would"),
        (Excluding, Excluding(size=Size.LARGE), "payload.size would"),
        (Base, Sub(amount=1, reason="hush"), "payload is Sub, .* without reason"),
        (Holder, Holder(Item=Sub(amount=1, reason="hush")), "payload.item is Sub"),
        (Holder, {"Item": Sub(amount=1, reason="hush")}, "payload.item is Sub"),
    ],
)
def test_what_would_arrive_changed_is_refused_by_name(schema, value, cause):
    with pytest.raises(InvalidPayload, match=cause) as refusal:
        encode(JSON(schema), value)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        boxed(datetime, REPEATED_HOUR),
        boxed(frozenset[datetime], {REPEATED_HOUR, datetime.min}),
        boxed(list[int], (1, 2)),
        boxed(Any, {"a": (1, [2.0, None])}),
        boxed(set[Unequal], {Unequal(1), Unequal(2), Unequal(3)}),
        boxed(str, Colour.RED),
        boxed(Size | Literal["none"], Size.LARGE),
        boxed(float, 1),
        boxed(Decimal, Decimal("NaN")),
        boxed(Charge, {"amount": 1}),
        (boxed(date, 0)[0], {"item": "2030-01-01", "unknown": 1}),
        (Unequal, Unequal(1)),
        (Derived, Derived(1)),
        (Excluding, Excluding()),
        (Login, {"password": "plain"}),
        (Varied, Varied(at=REPEATED_HOUR, counts={1: {"a", "b"}}, opaque="x", more=(1,))),
    ],
)
def test_what_arrives_the_same_is_taken(schema, value):
    assert type(decode(JSON(schema), encode(JSON(schema), value)[0])) is schema


@pytest.mark.parametrize(
    ("schema", "stored", "name", "value"),
    [
        (Charge, b'{"amount":1,"reason":"r"}', "amount", 1),
        (Aliased, b'{"userId":7}', "user", 0),
        (Login, b'{"password":"**********"}', "password", pydantic.SecretStr("*" * 10)),
    ],
)
def test_what_was_stored_without_the_check_still_decodes(schema, stored, name, value):
    assert getattr(decode(JSON(schema), stored), name) == value


@pytest.mark.django_db
def test_every_way_of_offering_checks():
    queue, value, topic = Queue("pay", serializer=JSON(Charge)), Surcharge(1, "r"), Topic("t")
    topic.subscribe(queue)
    parent = Queue("parent")
    parent.handler(lambda message: message.gather("all", [queue.child(value)]))
    parent.offer(1)
    source = Queue("source", serializer=JSON(Surcharge, name="other"))
    source.offer(value, reply_to=queue)
    message = source.poll()

    for offer in [
        lambda: queue.offer(value),
        lambda: queue.offer_batch([Offer(Charge(1)), Offer(value)]),
        lambda: topic.publish(value),
        lambda: message.reply(value),
        lambda: message.move(queue),
        lambda: drain(parent),
    ]:
        with pytest.raises((InvalidPayload, StepError), match="without reason"):
            offer()
    assert not queue.messages.exists()
    assert "without reason" in queue.every("tick", 60, payload=value).problem


def test_the_admin_takes_json_that_only_its_typed_value_could_not_write():
    queue = Queue("logins", serializer=JSON(Login))

    assert payloads.from_text(queue, '{"password": "x"}', False) == (b'{"password":"x"}', True)


@pytest.mark.django_db
def test_so_does_a_move():
    source, target = (Queue(name, serializer=JSON(Login)) for name in ("source", "target"))
    source.offer({"password": "x"})

    assert source.poll().move(target)
    assert target.poll().payload.password.get_secret_value() == "x"
