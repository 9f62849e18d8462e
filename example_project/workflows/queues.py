"""Three workflows: one waits for a payment, one undoes what it has done, and one fans out.

Each handler runs again from the top after every wait, so all its effects are inside steps.
"""

from datetime import timedelta

from django.conf import settings
from django.core.mail import send_mail
from shop.models import Order, Product

from django_delayqueue import Backoff, ChildFailed, EventTimeout, Fail, Queue

WEEK = timedelta(days=7)

reservations = Queue("reservations", keep=WEEK)
deliveries = Queue("deliveries", keep=WEEK)
recalls = Queue("recalls", keep=WEEK)
recall_notices = Queue("recall-notices", rate="50/s")


@reservations.handler
def reserve(message):
    """Samovars are scarce, so an order keeps one for only so long."""
    order = Order.objects.get(pk=message.payload["order"])
    message.step("reserve", order.log, "Samovar reserved")
    try:
        payment = message.receive_event("paid", timeout=settings.RESERVATION_TIME)
    except EventTimeout:
        body = "We have heard nothing from you, so the samovar is for sale again."
        message.step("tell", send_mail, f"{order}: reservation ended", body, None, [order.email])
        message.step("release", order.log, "Samovar released")
    else:
        message.step("sell", order.log, f"Samovar sold for €{payment['total']}")


class NoVan(Exception):
    pass


@deliveries.handler
def deliver(message):
    """If the order does not reach its customer, the earlier steps are undone, the last first."""
    order = Order.objects.get(pk=message.payload["order"])
    message.step("take", order.log, "Taken from stock")
    message.step("charge", order.log, "Delivery charged")
    try:
        message.using(retry=Backoff(max_attempts=3, first=1)).step("book", book_van, order)
        outcome, _ = message.receive_any(["delivered", "returned"], timeout=WEEK)
    except (NoVan, EventTimeout):
        outcome = "undelivered"
    if outcome != "delivered":
        message.step("refund", order.log, "Delivery refunded")
        message.step("restock", order.log, "Back in stock")
    return outcome


def book_van(order):
    """Stands in for the courier's API."""
    if order.product == Product.SAMOVAR:
        raise NoVan("No van has room for a samovar.")
    order.log("Van booked")


@recalls.handler
def recall(message):
    product = message.payload["product"]
    # A step, so that a later order cannot change the list between two runs.
    orders = message.step("find", orders_of, product)
    notices = [recall_notices.child({"order": pk}) for pk in orders]
    results = message.gather("notices", notices, return_exceptions=True)
    missed = [pk for pk, each in zip(orders, results, strict=True) if isinstance(each, ChildFailed)]
    body = f"Told: {len(orders) - len(missed)}. Orders to follow up by hand: {missed or 'none'}."
    message.step("report", send_mail, f"Recall of the {product}", body, None, ["owner@example.com"])
    return body


def orders_of(product):
    return list(Order.objects.filter(product=product).order_by("pk").values_list("pk", flat=True))


@recall_notices.handler
def mail_recall_notice(message):
    order = Order.objects.get(pk=message.payload["order"])
    if not order.email:
        raise Fail("The customer has no address.")
    body = f"Please send your {order.get_product_display()} back to us."
    send_mail(f"{order}: recall", body, None, [order.email])
    order.log("Recall mailed")
