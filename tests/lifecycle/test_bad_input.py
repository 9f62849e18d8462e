from datetime import UTC, datetime, timedelta

import pytest
from django.db.models import Q

from django_delayqueue import DelayQueueError, InvalidArgument, Offer, Queue
from django_delayqueue.models import DelayedMessage

pytestmark = [pytest.mark.django_db, pytest.mark.once]
messages = DelayedMessage.objects


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


circular = []
circular.append(circular)

BAD_OFFERS = [
    ({"key": ""}, "key is empty"),
    ({"key": "x" * 201}, "key is too long"),
    ({"key": "a\0"}, "NUL"),
    ({"key": "\ud800"}, "surrogate"),
    ({"key": 7}, "must be a string"),
    ({"at": datetime(2030, 1, 1)}, "naive"),
    ({"at": datetime(1969, 1, 1, tzinfo=UTC)}, "out of range"),
    ({"at": datetime.max.replace(tzinfo=UTC)}, "out of range"),
    ({"at": "tomorrow"}, "must be a datetime"),
    ({"at": datetime(2030, 1, 1, tzinfo=UTC), "delay": 0}, "not both"),
    ({"delay": -1}, "zero or more"),
    ({"delay": float("nan")}, "out of range"),
    ({"delay": timedelta.max}, "out of range"),
    ({"delay": 10**400}, "out of range"),
    ({"delay": "5"}, "timedelta or a number"),
    ({"priority": 101}, "-100 to 100"),
    ({"priority": 1.0}, "whole number"),
    ({"priority": True}, "whole number"),
    ({"headers": ["a"]}, "must be a dict"),
    ({"headers": {"a": "\0"}}, "NUL"),
    ({"headers": {"a": "x" * 20_000}}, "too large"),
    ({"expires": 0}, "above zero"),
    ({"fields": 5}, "must be a dict"),
    ({"fields": {"colour": "red"}}, "no field 'colour'"),
    ({"payload": "x" * 2**22}, "too large"),
    ({"payload": nested(101)}, "too deep"),
    ({"payload": nested(100_000)}, "too deep"),
    ({"payload": circular}, "Circular"),
    ({"payload": {"a": object()}}, "not serializable"),
    ({"payload": float("inf")}, "not serializable"),
    ({"payload": [{1: "a"}]}, "keys must be strings"),
    ({"payload": "\udc00"}, "surrogate"),
]


@pytest.mark.parametrize(("options", "cause"), BAD_OFFERS, ids=[cause for _, cause in BAD_OFFERS])
def test_a_bad_offer_runs_no_sql(options, cause, django_assert_num_queries):
    options = {"payload": 1, **options}
    with django_assert_num_queries(0):
        with pytest.raises(DelayQueueError, match=cause):
            messages.offer("jobs", **options)
        with pytest.raises(DelayQueueError, match=f"Offer 1 of the batch: .*{cause}"):
            messages.offer_batch("jobs", [Offer("good"), Offer(**options)])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: messages.offer("", 1), "queue name is empty"),
        (lambda: messages.offer("a|b", 1), "contains '|'"),
        (lambda: messages.offer("x" * 96, 1), "too long"),
        (lambda: messages.offer(None, 1), "must be a string"),
        (lambda: messages.offer_batch("jobs", [1]), "Offer objects"),
        (lambda: messages.offer_batch("jobs", Offer(1)), "iterable"),
        (lambda: messages.poll_many("jobs", 0), "limit"),
        (lambda: messages.poll("jobs", lease=0), "above zero"),
        (lambda: messages.poll("jobs", owner="x" * 201), "owner is too long"),
        (lambda: messages.poll("jobs", where={"a": 1}), "Q object"),
        (lambda: messages.poll("jobs", where=Q(colour=1)), "colour"),
        (lambda: messages.ack(None), "envelope or a receipt"),
        (lambda: messages.ack([], result=object()), "result is not serializable"),
        (lambda: messages.fail([], 7), "exception or a string"),
        (lambda: messages.has("jobs", "\0"), "NUL"),
        (lambda: messages.all()[:1].cancel(), "slice"),
        (lambda: messages.all().reschedule(delay=-1), "zero or more"),
        (lambda: Queue("jobs", delivery="twice"), "delivery"),
        (lambda: Queue("jobs", rate="fast"), "100/m"),
        (lambda: Queue("jobs", concurrency=0), "concurrency"),
        (lambda: Queue("jobs", retry=3), "Backoff"),
        (lambda: Queue("jobs", serializer="json"), "dumps"),
    ],
)
def test_other_bad_arguments(call, cause, django_assert_num_queries):
    with django_assert_num_queries(0), pytest.raises(InvalidArgument, match=cause):
        call()


def test_the_limits_themselves_are_allowed():
    messages.offer(
        "x" * 95, nested(100), key="😀" * 200, priority=-100, at=datetime.fromtimestamp(0, UTC)
    )

    assert messages.poll("x" * 95).payload == nested(100)


def test_naive_times_without_use_tz(settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Kolkata"
    messages.offer("jobs", 1, key="k", at=datetime(2020, 1, 1, 5, 30))

    assert messages.filter(scheduledAt=datetime(2020, 1, 1, tzinfo=UTC)).exists()
    assert messages.poll("jobs").scheduled_at == datetime(2020, 1, 1, 5, 30)
