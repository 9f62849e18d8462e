from django_delayqueue import Offer
from django_delayqueue.models import DelayedMessage
from tests.benchmarks.producers import group_of


def offer_each(messages):
    for number, at in messages:
        DelayedMessage.objects.offer("jobs", {"number": number}, group=group_of(number), at=at)


def offer_batches(batches):
    for numbers in batches:
        offers = [Offer({"number": number}, group=group_of(number)) for number in numbers]
        DelayedMessage.objects.offer_batch("jobs", offers)
