import pytest

from django_delayqueue import Offer
from django_delayqueue.models import DelayedMessage
from tests.testapp.models import GroupedMessage

on_both_tables = pytest.mark.parametrize("model", [DelayedMessage, GroupedMessage])


def offer(queue, *names, **options):
    """One by one. The name "a1" is the key and the payload of a message in the group "a"."""
    for name in names:
        queue.offer(name, **{"key": name, "group": name[0], **options})


def batch(queue, *names, keyed=True):
    return queue.offer_batch(Offer(n, key=n if keyed else None, group=n[0]) for n in names)


def payloads(envelopes):
    return [envelope.payload for envelope in envelopes]


def run_all(queue, clock=None):
    """Poll and ack one at a time, until nothing is due."""
    ran = []
    while message := queue.poll():
        ran.append(message.payload)
        if clock is not None:
            clock.shift(0.002)
        assert message.ack()
    return ran


def blocked(queue):
    return sorted(row.decoded_payload for row in queue.messages.blocked())
