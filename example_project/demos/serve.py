"""Serve the shop and its admin on loopback, with a worker, until Ctrl-C."""

import argparse
import math
import os
import secrets
import shlex
import sys
from contextlib import suppress
from itertools import cycle, islice

from demos._stage import MANAGE, Customer, Stage, free_port


def reset_admin():
    from django.contrib.auth.models import User

    password = os.environ.get("ADMIN_PASSWORD") or secrets.token_urlsafe(9)
    admin, _ = User.objects.get_or_create(username="admin", is_staff=True, is_superuser=True)
    admin.set_password(password)
    admin.save()
    return password


def place_first_orders(site):
    """Give the admin something to show: reminders, retries, history, dead letters and charts."""
    from shop.models import Order, Product

    from demos import _busy_day

    if not Order.objects.exists():
        for number, product in enumerate(islice(cycle(Product), 12), start=1):
            customer = Customer(site, f"customer{number}@example.com")
            order = customer.order(product)
            if number % 3:
                customer.pay(order)
    if _busy_day.is_needed():
        _busy_day.make_up()
        print("The last day's orders, and their figures in the admin's charts, are made up.")


def serve(port):
    with Stage(port, lasting=True) as stage:
        password = reset_admin()
        stage.start_site()
        place_first_orders(stage.url)
        print(f"Shop:  {stage.url}\nAdmin: {stage.url}admin/ (admin, password {password})")
        print("The worker's log and its mail follow. Stop with Ctrl-C.\n", flush=True)
        stage.outlive(stage.start_worker(quiet=False))
        command = shlex.join([sys.executable, str(MANAGE), "run_delayqueue_worker"])
        print("\nThe worker has stopped. The shop stays open, and its messages wait for another:")
        print(f"WAREHOUSE_URL={os.environ['WAREHOUSE_URL']} {command}", flush=True)
        stage.wait_until(lambda: False, "Ctrl-C", patience=math.inf)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="example_project/run serve", description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    port = parser.parse_args().port
    try:
        free_port(port)
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {port}: {error}. Choose another with --port.")
    with suppress(KeyboardInterrupt):
        serve(port)
