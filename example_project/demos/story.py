"""Place four orders and pay three, through the real views and a real worker. The default."""

import os
import sys

from demos._stage import Customer, Stage

INTRODUCTION = """
Placing an order offers a confirmation for now and a payment reminder for {seconds} seconds later.
Paying drops the reminder and offers a webhook to the order's warehouse, which fails twice.

Orders {first} and {second} are paid. Both ship from Leipzig, so their webhooks go in order.
Order {other} is paid too, but ships from Hamburg and waits for neither. Order {unpaid} is unpaid.
Each warehouse also gets one digest by mail, once it has had no new order for {quiet} seconds.
"""


def tell(stage):
    from shop.models import Event, Order
    from shop.queues import confirmations, digests, reminders, webhooks

    stage.start_site()
    prompt = Customer(stage.url, "prompt@example.com")
    paid = first, second, other = [prompt.order(each) for each in ("kettle", "teapot", "sencha")]
    for order in paid:
        prompt.pay(order)
    stage.start_worker()
    unpaid = Customer(stage.url, "forgetful@example.com").order("teapot")
    delays = {"seconds": os.environ["REMINDER_SECONDS"], "quiet": os.environ["DIGEST_SECONDS"]}
    print(INTRODUCTION.format(first=first, second=second, other=other, unpaid=unpaid, **delays))

    orders = Order.objects.filter(pk__in=[*paid, unpaid])
    events = Event.objects.filter(order__in=orders)
    start, shown = events.first().at, set()

    def print_news_and_see_if_done():
        queues = (confirmations, digests, reminders, webhooks)
        done = not any(queue.has(order.key) for queue in queues for order in orders)
        for event in events.exclude(pk__in=shown):
            shown.add(event.pk)
            print(f"{(event.at - start).total_seconds():5.1f} s  {event.order}  {event}")
        return done

    stage.wait_until(print_news_and_see_if_done, "the messages to be handled")
    outcome = {
        (unpaid, "Confirmation mailed"): 1,
        (unpaid, "Reminder mailed"): 1,
        (first, "Mailed to Leipzig in a digest of 2"): 1,
        (second, "Mailed to Leipzig in a digest of 2"): 1,
        (other, "Mailed to Hamburg in a digest of 1"): 1,
    }
    for order in paid:
        outcome[order, "Confirmation mailed"] = 1
        outcome[order, "Reminder mailed"] = 0
        outcome[order, "Warehouse accepted on attempt 3"] = 1
    for (order, text), expected in outcome.items():
        if (found := events.filter(order=order, text=text).count()) != expected:
            sys.exit(f"Order {order} has {text!r} {found} times, and should have it {expected}.")
    calls = events.filter(order__in=[first, second], text__startswith="Warehouse")
    if [event.order_id for event in calls] != [first] * 3 + [second] * 3:
        sys.exit(f"Leipzig heard of order {second} before it had accepted order {first}.")
    print("\nEvery message is handled. `example_project/run serve` opens the shop and its admin.")


if __name__ == "__main__":
    os.environ.setdefault("REMINDER_SECONDS", "3")
    os.environ.setdefault("DIGEST_SECONDS", "2")
    with Stage() as stage:
        tell(stage)
