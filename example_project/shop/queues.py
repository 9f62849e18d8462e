"""The shop's queues and their handlers. The worker finds this file by its name."""

import json
from datetime import timedelta
from http import HTTPStatus
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from django.conf import settings
from django.core.mail import send_mail

from django_delayqueue import Backoff, Fail, Queue

from .models import Order

WEEK = timedelta(days=7)

confirmations = Queue("confirmations", keep=WEEK)
reminders = Queue("reminders", keep=WEEK)
webhooks = Queue("webhooks", keep=WEEK, retry=Backoff(max_attempts=8, first=0.5))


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
