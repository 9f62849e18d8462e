"""Message n goes to the queue n % settings.QUEUES."""

from django.conf import settings

from django_delayqueue import Offer
from django_delayqueue.models import DelayedMessage


def offer_batches(batches):
    numbers = [number for batch in batches for number in batch]
    for index in range(settings.QUEUES):
        offers = [Offer({"number": number}) for number in numbers[index :: settings.QUEUES]]
        DelayedMessage.objects.offer_batch(f"jobs-{index}" if index else "jobs", offers)
