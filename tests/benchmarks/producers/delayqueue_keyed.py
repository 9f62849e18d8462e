from django_delayqueue import Offer
from django_delayqueue.models import DelayedMessage


def offer_each(messages):
    for number, at in messages:
        DelayedMessage.objects.offer("jobs", {"number": number}, key=f"job/{number}", at=at)


def offer_batches(batches):
    for numbers in batches:
        offers = [Offer({"number": number}, key=f"job/{number}") for number in numbers]
        DelayedMessage.objects.offer_batch("jobs", offers)
