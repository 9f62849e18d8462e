"""Several `Queue` objects for one kind share its options."""

import pydoc

import pytest
from django.apps import apps

from django_delayqueue import Offer, Queue
from django_delayqueue.core import registry
from django_delayqueue.core.spec import OPTIONS
from django_delayqueue.models import ArchivedMessage, DelayedMessage
from django_delayqueue.testing import drain
from tests.testapp.models import OwnMessage

pytestmark = pytest.mark.django_db(databases=["default", "other"])


@pytest.fixture(params=["later", "later than its handler", "earlier"])
def second(request):
    """Declares "mail" with these options, and returns a second object that gives none."""

    def declare(**options):
        early = Queue("mail")
        first = Queue("mail", **options)
        if "handler" in request.param:
            first.handler(print)
        return early if request.param == "earlier" else Queue("mail")

    return declare


def test_its_ack_keeps_history(second):
    mail = second(keep=60)
    mail.offer(1, key="k")

    assert mail.poll().ack(result=2)
    assert mail.result("k").value == 2


def test_its_claims_keep_to_the_limits(second):
    mail = second(concurrency=2)
    mail.offer_batch(map(Offer, range(5)))

    assert len(mail.poll_many(5)) == 2


def test_its_history_is_in_the_queues_database(second):
    mail = second(using="other", keep=60)
    mail.offer(1)
    mail.poll().ack()

    assert (mail.history.count(), ArchivedMessage.objects.using("other").count()) == (1, 1)


def test_the_options_that_it_does_give_are_its_own():
    Queue("mail", keep=60, concurrency=1).handler(print)
    unlimited = Queue("mail", concurrency=None)
    unlimited.offer_batch(map(Offer, range(3)))

    assert DelayedMessage.objects.poll_many("mail", 3)[0].reject()
    assert unlimited.ack(unlimited.poll_many(3)) == unlimited.history.count() == 3


def test_a_declaration_with_a_handler_of_its_own_starts_afresh():
    Queue("mail", keep=60, concurrency=1).handler(print)
    again = Queue("mail", lease=5)
    again.handler(print)

    assert (again.spec.concurrency, Queue.named("mail")) == (None, again)


def test_none_does_not_take_it_out_of_the_queues_table_or_database():
    Queue("mail", model=OwnMessage, using="other").handler(print)

    Queue("mail", model=None, using=None).offer(1)

    assert OwnMessage.objects.using("other").count() == 1


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_imports_does_not_matter(monkeypatch, order):
    with monkeypatch.context() as starting:
        starting.setattr(apps, "ready", False)
        starting.setattr(registry, "startup_handlers", {})
        for declare in [lambda: Queue("mail", keep=60), lambda: Queue("mail").handler(print)][
            ::order
        ]:
            declare()
    DelayedMessage.objects.offer("mail", 1)

    assert drain() == ArchivedMessage.objects.count() == 1


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_cannot_be_set_afterwards(option):
    with pytest.raises(AttributeError, match=f"The {option} of <Queue 'mail'> cannot be changed"):
        setattr(Queue("mail"), option, 5)


def test_help_shows_the_options():
    signature, _, text = pydoc.plaintext.document(Queue).partition("A named queue")

    assert "*args" not in signature
    for option in OPTIONS:
        assert f"{option}:" in signature
        assert f"  {option}  " in text
