"""Reserve two samovars, fail to deliver one, and recall both: steps, events and children."""

import os

from demos._stage import Customer, Stage


def tell(stage):
    from shop.models import Event
    from workflows.queues import deliveries, recalls, reservations

    stage.start_site()
    stage.start_worker()
    customer = Customer(stage.url, "you@example.com")
    print(f"Two samovars are reserved for {os.environ['RESERVATION_SECONDS']} s. One is paid for.")
    paid = customer.order("samovar")
    customer.pay(paid)
    orders = [paid, customer.order("samovar")]
    stage.wait_until(
        lambda: not any(reservations.has(f"order/{pk}") for pk in orders), "the reservations to end"
    )
    for event in Event.objects.filter(order__in=orders, text__startswith="Samovar"):
        print(f"  {event.order}  {event}")

    print("\nNo van takes the one that was sold. After three attempts, its delivery is undone.")
    last = Event.objects.latest("pk").pk
    key = deliveries.offer({"order": paid}).key
    stage.wait_until(lambda: not deliveries.has(key), "the delivery to end")
    for event in Event.objects.filter(order=paid, pk__gt=last):
        print(f"  {event.order}  {event}")

    print("\nEach order for a samovar gets a recall notice, and then the owner gets one report.")
    key = recalls.offer({"product": "samovar"}).key
    stage.wait_until(lambda: not recalls.has(key), "the recall to end")
    print(f"  {recalls.result(key).value}")


if __name__ == "__main__":
    os.environ.setdefault("RESERVATION_SECONDS", "5")
    with Stage() as stage:
        tell(stage)
