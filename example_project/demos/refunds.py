"""Two refunds: one that a handler approves, and one that passes through the staff's desk."""

import re
import sys

from demos._stage import Customer, Stage


def tell(stage):
    from django.contrib.auth.models import User
    from django.test import Client
    from refunds.models import CreditNote
    from shop.models import Event

    stage.start_site()
    stage.start_worker()
    customer = Customer(stage.url, "unhappy@example.com")
    orders = small, large = customer.order("sencha"), customer.order("kettle")
    for order in orders:
        customer.pay(order)
        customer.post(f"/orders/{order}/refund/", reason="It arrived damaged.")

    def at_the_desk(name, decision):
        clerk = Client(SERVER_NAME="127.0.0.1")
        clerk.force_login(User.objects.get_or_create(username=name, is_staff=True)[0])
        page = clerk.post("/refunds/take/", follow=True).text
        receipt = re.search(r'name="receipt" value="(.+?)"', page)[1]
        page = clerk.post(f"/refunds/orders/{large}/parcel/", follow=True).text
        answer = re.search("<strong>(It has shipped.|Not shipped.)</strong>", page)[1]
        print(
            f"{name} takes order {large}, asks after the parcel ({answer}) and picks {decision!r}."
        )
        clerk.post(f"/refunds/orders/{large}/", {"receipt": receipt, "decision": decision})

    sent = CreditNote.objects.filter(order__in=orders, lastOutcome="succeeded")
    stage.wait_until(sent.filter(order=small).exists, "the small refund")
    at_the_desk("clerk", "second opinion")
    at_the_desk("manager", "approve")
    events = Event.objects.filter(order__in=orders)
    collected = events.filter(text__startswith="Collection")
    stage.wait_until(lambda: sent.count() == 2 and collected.exists(), "the large refund")
    for event in events.order_by("order", "pk"):
        print(f"{event.order}  {event}")
    if [event.order_id for event in collected] != [large]:
        sys.exit("Only the kettle should be collected.")


if __name__ == "__main__":
    with Stage() as stage:
        tell(stage)
