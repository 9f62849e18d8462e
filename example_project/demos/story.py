"""Place two orders and pay one, through the real views and a real worker. The default."""

import os
import sys

from demos._stage import Customer, Stage

INTRODUCTION = """
Placing an order offers a confirmation for now and a payment reminder for {seconds} seconds later.
Order {paid} is paid at once. That drops its reminder and offers a webhook to the warehouse,
which fails twice. Order {unpaid} is left unpaid.
"""


def tell(stage):
    from shop.models import Event, Order
    from shop.queues import confirmations, reminders, webhooks

    stage.start_site()
    prompt = Customer(stage.url, "prompt@example.com")
    prompt.pay(paid := prompt.order("kettle"))
    stage.start_worker()
    unpaid = Customer(stage.url, "forgetful@example.com").order("teapot")
    print(INTRODUCTION.format(seconds=os.environ["REMINDER_SECONDS"], paid=paid, unpaid=unpaid))

    orders = Order.objects.filter(pk__in=[paid, unpaid])
    events = Event.objects.filter(order__in=orders)
    start, shown = events.first().at, set()

    def print_news_and_see_if_done():
        queues = (confirmations, reminders, webhooks)
        done = not any(queue.has(order.key) for queue in queues for order in orders)
        for event in events.exclude(pk__in=shown):
            shown.add(event.pk)
            print(f"{(event.at - start).total_seconds():5.1f} s  {event.order}  {event}")
        return done

    stage.wait_until(print_news_and_see_if_done, "the messages to be handled")
    outcome = {
        (unpaid, "Confirmation mailed"): 1,
        (unpaid, "Reminder mailed"): 1,
        (paid, "Confirmation mailed"): 1,
        (paid, "Reminder mailed"): 0,
        (paid, "Warehouse accepted on attempt 3"): 1,
    }
    for (order, text), expected in outcome.items():
        if (found := events.filter(order=order, text=text).count()) != expected:
            sys.exit(f"Order {order} has {text!r} {found} times, and should have it {expected}.")
    print("\nEvery message is handled. `example_project/run serve` opens the shop and its admin.")


if __name__ == "__main__":
    os.environ.setdefault("REMINDER_SECONDS", "3")
    with Stage() as stage:
        tell(stage)
