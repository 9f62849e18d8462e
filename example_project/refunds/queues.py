"""Refunds show each messaging pattern at work."""

from datetime import timedelta

from django.core.mail import send_mail
from django.db.models import Q
from shop.models import Order, Product

from django_delayqueue import Queue, Topic

from .models import CreditNote, RefundRequest

WORKING_DAY = timedelta(hours=8)
SMALL = 10

# People work on these two. A handler takes the small amounts off their hands.
requests = Queue("refunds", model=RefundRequest, delivery="exactly-once")
second_opinions = Queue("refunds-second-opinion", model=RefundRequest)

bookkeeping = Queue("bookkeeping", delivery="exactly-once")
collections = Queue("collections")
refunded = Topic("refunded")
refunded.subscribe(bookkeeping)
refunded.subscribe(collections, where=lambda refund: refund["product"] != Product.SENCHA)

credit_notes = Queue("credit-notes", model=CreditNote)
parcel_checks = Queue("parcel-checks")


def approve(order, by):
    """A key is unique only in one queue, and only until its message is done. So what keeps an
    order from being refunded twice is a row: it can have only one credit note.
    """
    _, is_first = CreditNote.objects.get_or_create(order=order)
    if is_first:
        order.log(f"Refund approved by {by}")
        refunded.publish({"order": order.pk, "product": order.product}, key=order.key)


@requests.handler(where=Q(order__total__lt=SMALL))
def approve_small_amount(message):
    approve(Order.objects.get(pk=message.payload["order"]), by="the shop's rules")


@bookkeeping.handler
def issue_credit_note(message):
    CreditNote.objects.get(order=message.payload["order"]).schedule()


@collections.handler
def book_collection(message):
    Order.objects.get(pk=message.payload["order"]).log("Collection of the goods booked")


@credit_notes.handler
def send_credit_note(note):
    send_mail(str(note), f"We are paying back €{note.order.total}.", None, [note.order.email])
    note.order.log("Credit note mailed")


@parcel_checks.handler
def check_parcel(message):
    order = Order.objects.get(pk=message.payload["order"])
    message.reply({"shipped": order.events.filter(text__startswith="Warehouse accepted").exists()})
