"""A made-up day of trade, so that the admin has something of everything to show."""

import logging
import math
import random
from datetime import timedelta
from urllib.error import HTTPError

from django.db import transaction
from django.db.models import Q
from django.utils import timezone
from shop.models import PRICES, Order
from shop.queues import confirmations, reminders, webhooks

from demos import _metrics
from django_delayqueue import Fail, Offer, Queue
from django_delayqueue.models import ArchivedMessage, DelayedMessage

MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)
ORDERS, ORDERS_IN_SALE = 600, 150
FAILED_WEBHOOKS = 40
# How many minutes ago the confirmations stopped, started again, and had caught up.
OUTAGES = [(900, 750, 690), (45, 30, 20)]
chance = random.Random(0)


def is_needed():
    """Whether the charts of the last day would be empty."""
    return not _metrics.are_stored_since(timezone.now() - 24 * HOUR)


def make_up():
    logging.disable()  # its failures, which are logged at the commit, are no news
    with transaction.atomic():
        trade()
    logging.disable(logging.NOTSET)


def trade():
    now = timezone.now()
    # Trade peaks once a day, and there was a sale in the last hour.
    weights = [1.3 + math.sin(hour / 24 * 2 * math.pi) for hour in range(23)]
    hours_ago = [*chance.choices(range(23), weights, k=ORDERS), *[0] * ORDERS_IN_SALE]
    times = sorted(now - MINUTE - (hours + chance.random()) * HOUR for hours in hours_ago)
    orders = list(map(place, times))
    paid = [order for order in orders if order.paid_at]
    chance.shuffle(paid)
    unlucky, lucky = paid[:FAILED_WEBHOOKS], paid[FAILED_WEBHOOKS:]

    history = [success(confirmations, order, confirmed_at(order, now)) for order in orders]
    history += [success(webhooks, order, order.paid_at) for order in lucky]
    ArchivedMessage.objects.bulk_create(history)
    attempts = list(map(attempt_of, history))
    reminders.offer_batch(
        Offer(payload(order), key=order.key, at=order.placed_at + 24 * HOUR)
        for order in orders
        if not order.paid_at
    )
    disputed = Q(payload__json__product="samovar", payload__json__customer__country="CH")
    DelayedMessage.objects.in_queue(reminders).filter(disputed).hold()
    attempts += map(fail_webhook, unlucky)
    _metrics.store(attempts)

    # Nothing declares this queue, so the overview warns that no worker serves it.
    Queue.named("newsletters").offer_batch(
        Offer({"edition": 12, "to": order.email}, at=now + (number - 8) * HOUR / 10)
        for number, order in enumerate(orders[:45])
    )


def place(at):
    product = chance.choice(list(PRICES))
    order = Order.objects.create(
        email=f"customer{chance.randrange(100, 999)}@example.com",
        product=product,
        total=PRICES[product],
        paid_at=at if chance.random() < 0.6 else None,
    )
    order.placed_at = at
    order.save()
    return order


def payload(order):
    customer = {"email": order.email, "country": ("DE", "FR", "NL", "AT", "CH")[order.pk % 5]}
    total = str(order.total)
    return {"order": order.pk, "product": str(order.product), "total": total, "customer": customer}


def confirmed_at(order, now):
    for outage in OUTAGES:
        stopped, resumed, caught_up = (now - minutes * MINUTE for minutes in outage)
        if stopped < order.placed_at < caught_up:
            place_in_line = (order.placed_at - stopped) / (caught_up - stopped)
            return resumed + place_in_line * (caught_up - resumed)
    return order.placed_at


def success(queue, order, at):
    started = at + timedelta(milliseconds=chance.lognormvariate(3.5, 0.7))
    return ArchivedMessage(
        pKind=queue.kind,
        pKey=order.key,
        payload=queue.serializer.dumps(payload(order)),
        payloadIsJson=True,
        createdAt=order.placed_at,
        scheduledAtInitially=order.placed_at,
        startedAt=started,
        finishedAt=started + timedelta(milliseconds=chance.lognormvariate(4.4, 0.5)),
        attemptCount=1,
        outcome="succeeded",
    )


def attempt_of(row):
    took = row.finishedAt - row.startedAt
    return _metrics.Attempt(row.queue_name, row.outcome, row.createdAt, row.startedAt, took)


def fail_webhook(order):
    """Leave a dead letter, or a message that waits for its second attempt. Returns the attempt."""
    webhooks.offer(payload(order), key=order.key, headers={"request_id": f"{order.pk:08x}"})
    message = webhooks.poll(where=Q(pKey=order.key))
    try:
        if order.product == "samovar":
            raise Fail("The warehouse cannot ship a samovar.")
        if order.pk % 5 == 4:
            raise Fail("The warehouse does not ship to CH.")
        raise HTTPError("/warehouse/", 503, "Service Unavailable", {}, None)
    except (Fail, HTTPError) as error:
        message.fail(error)
    same = {"pKind": webhooks.kind, "pKey": order.key}
    DelayedMessage.objects.filter(**same).reschedule(delay=chance.uniform(0.2, 2) * HOUR)
    is_dead = ArchivedMessage.objects.filter(**same).update(finishedAt=order.paid_at)
    outcome, took = "failed" if is_dead else "retried", timedelta(milliseconds=80)
    return _metrics.Attempt(webhooks.name, outcome, order.paid_at, order.paid_at, took)
