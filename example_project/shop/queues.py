"""The shop's queues and their handlers. The worker finds this file by its name."""

import json
from datetime import timedelta
from http import HTTPStatus
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from django.conf import settings
from django.core.mail import send_mail
from django.db.models.signals import post_delete
from django.dispatch import receiver

from django_delayqueue import Backoff, Fail, Groups, Queue
from django_delayqueue.models import DelayedMessage

from .models import Order

WEEK = timedelta(days=7)

confirmations = Queue("confirmations", keep=WEEK)
reminders = Queue("reminders", keep=WEEK)
# Each warehouse is a group. It hears of one order at a time, and a retry keeps its turn. An order
# that it refuses says nothing about the next, so a dead letter does not stop the group.
webhooks = Queue(
    "webhooks",
    keep=WEEK,
    retry=Backoff(max_attempts=8, first=0.5),
    groups=Groups(ordered=True, on_failure="continue"),
)
# A warehouse's staff get one mail for a burst of orders, once it is over or has gone on too long.
digests = Queue(
    "digests",
    keep=WEEK,
    groups=Groups(debounce=settings.DIGEST_DELAY, max_wait=10 * settings.DIGEST_DELAY),
)


@receiver(post_delete, sender=Order)
def forget_order(instance, **details):
    """Remove its messages from every queue, or their handlers would look for it in vain."""
    DelayedMessage.objects.filter(pKey=instance.key).delete()


@confirmations.handler
def confirm(message):
    order = Order.objects.get(pk=message.payload["order"])
    body = f"Your {order.get_product_display()} leaves us once you have paid €{order.total}."
    send_mail(f"{order}: thank you", body, None, [order.email])
    order.log("Confirmation mailed")


@reminders.handler
def remind(message):
    order = Order.objects.get(pk=message.payload["order"])
    if order.paid_at:  # Paying drops the message, but this run may have begun just before.
        return
    send_mail(f"{order}: payment due", f"€{order.total} is still open.", None, [order.email])
    order.log("Reminder mailed")


@webhooks.handler
def tell_warehouse(message):
    order = Order.objects.get(pk=message.payload["order"])
    request = Request(
        settings.WAREHOUSE_URL,
        json.dumps(message.payload).encode(),
        # A message may be delivered twice, so the receiver gets a way to notice.
        {"Content-Type": "application/json", "Idempotency-Key": message.key},
    )
    try:
        urlopen(request, timeout=10).close()
    except HTTPError as error:
        order.log(f"Warehouse answered {error.code} on attempt {message.attempt}")
        if error.code == HTTPStatus.UNPROCESSABLE_ENTITY:
            # Trying again would not help: this makes a dead letter at once.
            raise Fail(f"The warehouse cannot ship a {order.product}.") from error
        raise  # Any other exception leads to a retry, by the queue's Backoff.
    order.log(f"Warehouse accepted on attempt {message.attempt}")


@digests.handler(batch=100)
def mail_digest(messages):
    warehouse = messages[0].group  # A debounced batch is all of one group.
    orders = Order.objects.filter(pk__in=[message.payload["order"] for message in messages])
    body = "\n".join(f"{order}: {order.get_product_display()}" for order in orders.order_by("pk"))
    subject = f"Orders to pack: {len(orders)}"
    send_mail(subject, body, None, [f"{warehouse.lower()}@example.com"])
    for order in orders:
        order.log(f"Mailed to {warehouse} in a digest of {len(orders)}")
