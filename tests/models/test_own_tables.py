from datetime import UTC, datetime
from decimal import Decimal
from uuid import uuid4

import pytest
from django.db import IntegrityError, transaction
from django.db.models import Q

from django_delayqueue import Fail, InvalidArgument, Offer, Queue
from tests.testapp.models import Delivery, Effect, OwnMessage

pytestmark = pytest.mark.django_db


@pytest.fixture
def queue():
    return Queue("deliveries", model="testapp.Delivery")


@pytest.fixture
def effect():
    return Effect.objects.create(key="mine")


def test_own_columns_can_be_filtered_and_joined(queue, effect):
    other = Effect.objects.create(key="theirs")
    queue.offer_batch(
        [
            Offer("a", fields={"effect": other, "label": "rush"}),
            Offer("b", fields={"effect_id": effect.pk, "amount": "1.50", "notes": {"x": [1]}}),
        ]
    )

    row = queue.messages.get(effect__key="mine")
    assert (row.amount, row.notes, row.label) == (Decimal("1.50"), {"x": [1]}, "plain")
    assert row.stamped.year == row.changed.year
    assert [e.payload for e in queue.poll_many(9, where=Q(effect__key="mine"))] == ["b"]
    other.delete()
    assert queue.poll() is None


def test_only_given_values_make_an_offer_different(effect):
    queue = Queue("jobs", model=OwnMessage)
    queue.offer(1, key="k", delay=5, fields={"region": "eu"})
    at = queue.read("k").scheduledAt

    outcomes = [queue.offer(1, key="k", at=at, fields={"region": r}).outcome for r in ("eu", "EU")]

    assert outcomes == ["ignored", "updated"]


def test_generated_values_do_not(queue, effect):
    queue.offer(1, key="k", fields={"effect": effect})

    again = queue.offer(1, key="k", at=queue.read("k").scheduledAt, fields={"effect": effect})

    assert again.outcome == "ignored"


@pytest.mark.parametrize("can_update", [True, False])
@pytest.mark.parametrize("keys", ["b", "bc"])
def test_a_unique_column_never_makes_an_offer_replace_another_key(queue, effect, keys, can_update):
    taken = {"effect": effect, "token": uuid4()}
    queue.offer("first", key="a", fields=taken)
    fields = {"b": taken, "c": {"effect": effect}}
    offers = [Offer("second", key=key, fields=fields[key], can_update=can_update) for key in keys]

    with pytest.raises(IntegrityError, match=r"(?i)unique"), transaction.atomic():
        queue.offer_batch(offers)

    assert [(row.pKey, row.decoded_payload) for row in queue.messages] == [("a", "first")]
    assert queue.offer("third", key="a", fields=taken).outcome == "updated"


def test_a_move_within_the_table_keeps_unique_and_first_values(queue, effect):
    review, first = Queue("review", model=Delivery), datetime(2020, 1, 1, tzinfo=UTC)
    queue.offer(1, key="a", fields={"effect": effect, "token": (token := uuid4())})
    queue.messages.update(made=first)

    assert queue.poll().move(review)
    assert (review.read("a").token, review.read("a").made) == (token, first)


def test_a_requeue_passes_over_a_row_whose_unique_value_is_taken(queue, effect):
    taken = {"effect": effect, "token": uuid4()}
    queue.offer_batch(
        [Offer(1, key="a", fields=taken), Offer(1, key="c", fields={"effect": effect})]
    )
    queue.fail(queue.poll_many(2), Fail("x"))
    queue.offer(1, key="b", fields=taken)

    assert queue.history.requeue() == 1
    assert (queue.history.get().pKey, queue.has("c")) == ("a", True)


def test_a_repeated_offer_with_json_and_bytes_of_its_own_is_ignored(queue, effect):
    offer = Offer(1, key="a", fields={"effect": effect, "notes": {"a": 1}, "scan": b"x"})

    assert [each.outcome for each in queue.offer_batch([offer, offer])] == ["created", "ignored"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"effect": None}, "effect needs a value"),
        ({"effect": "text"}, "must be a"),
        ({"label": "too long"}, "at most 5"),
        ({"label": "\0"}, "NUL"),
        ({"amount": "lots"}, "decimal"),
        ({"pKey": "k"}, "no field 'pKey'"),
    ],
)
def test_bad_fields_run_no_sql(queue, effect, fields, cause, django_assert_num_queries):
    with django_assert_num_queries(0), pytest.raises(InvalidArgument, match=cause):
        queue.offer(1, fields={"effect": effect, **fields})


def test_a_dead_letter_returns_to_its_own_table_and_a_move_takes_what_fits(queue, effect):
    queue.offer(1, fields={"effect": effect, "amount": "2.25", "notes": ["é"], "label": "rush"})
    columns = ("effect", "amount", "notes", "label", "token", "stamped")
    before = list(Delivery.objects.values(*columns))
    queue.poll().fail(Fail("x"))

    assert queue.history.failed().requeue() == 1
    assert list(Delivery.objects.values(*columns)) == before

    queue.poll().move(Queue("jobs", model=OwnMessage), fields={"region": "eu"})
    assert list(OwnMessage.objects.values_list("effect", "region")) == [(effect.pk, "eu")]


def test_a_dead_letter_whose_parent_has_gone_stays_and_blocks_no_other(queue, effect):
    gone = Effect.objects.create(key="gone")
    queue.offer_batch([Offer(1, fields={"effect": gone}), Offer(2, fields={"effect": effect})])
    queue.fail(queue.poll_many(2), Fail("x"))
    gone.delete()

    assert queue.history.requeue() == 1
    assert (queue.poll().payload, queue.history.get().payload) == (2, b"1")


def test_an_offer_goes_to_the_table_that_its_queues_handler_reads():
    own, standard = Queue("own", model=OwnMessage), Queue("standard")
    for served in (own, standard):
        served.handler(print)

    Queue("own").offer(1)
    OwnMessage.objects.offer("standard", 2)

    assert (own.poll().payload, standard.poll().payload) == (1, 2)
