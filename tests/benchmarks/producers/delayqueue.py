from django_delayqueue import Offer
from django_delayqueue.models import DelayedMessage


def offer_each(messages):
    for number, at in messages:
        DelayedMessage.objects.offer("jobs", {"number": number}, at=at)


def offer_batches(batches):
    for numbers in batches:
        DelayedMessage.objects.offer_batch("jobs", [Offer({"number": n}) for n in numbers])
