"""How each contender enqueues. All of this runs in a process of the contender's project.

A module here has `offer_each(messages)`, for pairs of a number and a due time or None, and
`offer_batches(batches)`, for ranges of numbers, if the contender can. Both draw lazily, so the
caller can time them or pace them.
"""

import time
from importlib import import_module

from django.conf import settings

BATCH = 1000


def current():
    from django.db import connection

    connection.ensure_connection()
    return import_module(settings.PRODUCER)


def group_of(number):
    return f"group/{number % settings.GROUPS}"


def batches(start, stop):
    return (range(first, min(first + BATCH, stop)) for first in range(start, stop, BATCH))


def timed(offer, items):
    """The times at which `offer` drew the first item and had finished with the last."""
    span = []

    def drawn():
        span.append(time.time())
        yield from items
        span.append(time.time())

    offer(drawn())
    return span


def offer_singly(start, stop):
    return timed(current().offer_each, ((number, None) for number in range(start, stop)))


def offer_in_batches(start, stop):
    return timed(current().offer_batches, batches(start, stop))


def fill(count):
    """Enqueue the messages 0 to `count` - 1, by the quickest way."""
    from django.db import transaction

    if hasattr(current(), "offer_batches"):
        offer_in_batches(0, count)
    else:
        with transaction.atomic():
            offer_singly(0, count)
