from dataclasses import dataclass
from datetime import timedelta
from unittest.mock import ANY

import pytest
from django.utils import timezone

from django_delayqueue import JSON, Groups, InvalidArgument, Offer, Queue
from django_delayqueue.models import DelayedMessage
from django_delayqueue.testing import assert_not_offered, assert_offered, offered

pytestmark = pytest.mark.django_db


@dataclass
class Contact:
    email: str


def test_offered_lists_decoded_messages_without_claiming_them():
    queue = Queue("contacts", serializer=JSON(Contact))
    queue.offer(Contact("b@example.com"), key="b", delay=60)
    queue.offer(Contact("a@example.com"), key="a")
    assert [each.payload.email for each in offered("contacts")] == [
        "b@example.com",
        "a@example.com",
    ]
    assert queue.poll().attempt == 1


def test_a_tuple_matches_the_list_that_it_was_stored_as():
    Queue("jobs").offer({"ids": (1, 2)})
    assert_offered("jobs", {"ids": (1, 2)}, count=1)


def test_a_match_is_returned():
    queue, at = Queue("jobs"), timezone.now() + timedelta(hours=1)
    queue.offer({"order": 1, "token": "x"}, key="k", at=at, priority=3, headers={"a": 1})
    queue.offer(None)
    [found] = assert_offered(queue, {"order": 1, "token": ANY}, at=at, priority=3, headers={"a": 1})
    assert found.key == "k"
    assert len(assert_offered("jobs", count=2)) == 2
    assert len(assert_offered("jobs", None)) == 1
    assert_not_offered(queue, key="other")


def test_a_group_is_shown_and_matched_even_while_blocked():
    queue = Queue("jobs", groups=Groups(ordered=True))
    queue.offer_batch([Offer(1, group="a"), Offer(2, group="a"), Offer(3)])
    assert queue.messages.blocked().count() == 1
    assert [each.group for each in offered(queue)] == ["a", "a", None]
    assert assert_offered(queue, 2, group="a")[0].at <= timezone.now()
    assert_offered(queue, group=None, count=1)
    assert_not_offered(queue, group="b")


def test_a_failure_shows_what_is_waiting():
    queue = Queue("jobs")
    queue.offer({"order": 1})
    with pytest.raises(AssertionError, match=r"1 or more in 'jobs'.*'order': 2.*\n.*'order': 1"):
        assert_offered(queue, {"order": 2})
    with pytest.raises(AssertionError, match=r"Expected 2 .* found 1"):
        assert_offered(queue, count=2)
    with pytest.raises(AssertionError, match=r"Expected 0 .* found 1"):
        assert_not_offered(queue)


def test_a_mistyped_field_cannot_pass():
    with pytest.raises(InvalidArgument, match="'kye'"):
        assert_not_offered("jobs", kye="k")


@pytest.mark.parametrize("misspelt", ["remindrs", "reminder", "REMINDERS"])
def test_a_misspelt_queue_cannot_pass(misspelt):
    Queue("reminders").offer(1)
    with pytest.raises(InvalidArgument, match="Did you mean 'reminders'"):
        assert_not_offered(misspelt)
    with pytest.raises(InvalidArgument, match="Did you mean 'reminders'"):
        assert_offered(misspelt, count=0)


@pytest.mark.filterwarnings("error")
def test_an_undeclared_queue_is_questioned_until_it_is_seen_to_be_meant():
    with pytest.warns(UserWarning, match="No queue named 'outbox'"):
        assert_not_offered("outbox")
    DelayedMessage.objects.offer("outbox", 1)
    assert_not_offered("outbox", 2)
    assert_not_offered(Queue("inbox"))
    assert_not_offered("inbox")
