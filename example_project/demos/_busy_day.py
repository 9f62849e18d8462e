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

from django_delayqueue import Fail, Offer, Queue
from django_delayqueue.models import ArchivedMessage, DelayedMessage

HOUR = timedelta(hours=1)
ORDERS = 600
chance = random.Random(0)


@transaction.atomic
def make_up():
    now = timezone.now()
    # Trade peaks once a day.
    weights = [1.3 + math.sin(hour / 24 * 2 * math.pi) for hour in range(23)]
    ages = sorted(chance.choices(range(23), weights, k=ORDERS), reverse=True)
    orders = [place(now - (age + chance.random()) * HOUR) for age in ages]
    paid = [order for order in orders if order.paid_at]
    chance.shuffle(paid)

    history = [success(confirmations, order, order.placed_at) for order in orders]
    history += [success(webhooks, order, order.paid_at) for order in paid[:-40]]
    ArchivedMessage.objects.bulk_create(history)
    reminders.offer_batch(
        Offer(payload(order), key=order.key, at=order.placed_at + 24 * HOUR)
        for order in orders
        if not order.paid_at
    )
    disputed = Q(payload__json__product="samovar", payload__json__customer__country="CH")
    DelayedMessage.objects.in_queue(reminders).filter(disputed).hold()
    logging.disable()  # these failures are no news
    for order in paid[-40:]:
        fail_webhook(order)
    logging.disable(logging.NOTSET)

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


def success(queue, order, at):
    started = at + timedelta(milliseconds=chance.lognormvariate(3.5, 0.7))
    return ArchivedMessage(
        pKind=queue.kind,
        pKey=order.key,
        payload=queue.serializer.dumps(payload(order)),
        payloadIsJson=True,
        createdAt=at,
        scheduledAtInitially=at,
        startedAt=started,
        finishedAt=started + timedelta(milliseconds=80),
        attemptCount=1,
        outcome="succeeded",
    )


def fail_webhook(order):
    """Leave a dead letter, or a message that waits for its second attempt."""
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
    ArchivedMessage.objects.filter(**same).update(finishedAt=order.paid_at)
