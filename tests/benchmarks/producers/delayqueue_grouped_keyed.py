from django_delayqueue.models import DelayedMessage
from tests.benchmarks.producers import group_of


def offer_each(messages):
    for number, at in messages:
        key, group = f"job/{number}", group_of(number)
        DelayedMessage.objects.offer("jobs", {"number": number}, key=key, group=group, at=at)
