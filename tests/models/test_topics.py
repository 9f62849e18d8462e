import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from django_delayqueue import ConfigurationError, Fail, InvalidPayload, Outcome, Queue, Text, Topic
from django_delayqueue.core import registry
from django_delayqueue.models import DelayedMessage
from tests.testapp.models import OwnMessage

pytestmark = pytest.mark.django_db


def topic_of(*queues):
    topic = Topic(f"topic {len(registry.subscribers)}")
    for queue in queues:
        topic.subscribe(queue)
    return topic


def test_each_matching_queue_gets_a_copy_of_its_own():
    mail, stock, fraud = Queue("mail"), Queue("stock", model=OwnMessage), Queue("fraud")
    orders = topic_of(mail, "stock")
    orders.subscribe(fraud, where=lambda order: order["total"] > 100)

    small = orders.publish({"total": 5})
    mail.poll().fail(Fail("only here"))
    fraud.offer("already there", key="k")
    large = orders.publish({"total": 500}, key="k", can_update=False)

    assert small == dict.fromkeys(["mail", "stock"], (small["mail"].key, Outcome.CREATED))
    assert [result.outcome for result in large.values()] == ["created", "created", "ignored"]
    assert [e.payload["total"] for e in stock.poll_many(9)] == [5, 500]
    assert Topic("nobody listens").publish(1) == {}


def test_topics_of_one_name_share_their_subscribers():
    Topic("orders").subscribe("mail")
    Topic("orders").subscribe("stock")

    assert list(Topic("orders").publish(1)) == ["mail", "stock"]


def test_all_copies_or_none():
    with transaction.atomic():
        topic_of(Queue("a"), Queue("b")).publish(1)
        transaction.set_rollback(True)
    with pytest.raises(InvalidPayload):
        topic_of(Queue("a"), Queue("text", serializer=Text())).publish(1)

    assert not DelayedMessage.objects.exists()


def test_the_number_of_statements_does_not_depend_on_the_number_of_queues():
    counts = []
    for size in (2, 10):
        with CaptureQueriesContext(connection) as queries:
            assert len(topic_of(*map(str, range(size))).publish(1)) == size
        counts.append(len(queries))

    assert counts[0] == counts[1] <= 4


@pytest.mark.parametrize(("second", "cause"), [("far", "could not be atomic"), ("near", "already")])
def test_refused_subscriptions(second, cause):
    Queue("far", using="other")

    with pytest.raises(ConfigurationError, match=cause):
        topic_of("near", second)
