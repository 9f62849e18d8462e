"""Run with `manage.py test`. No worker is needed, and no test sleeps."""

from datetime import timedelta

from django.conf import settings
from django.core import mail
from django.test import LiveServerTestCase, TestCase
from django.urls import reverse
from warehouse.views import calls

from django_delayqueue import Fail
from django_delayqueue.testing import assert_not_offered, assert_offered, drain

from .models import Order
from .queues import confirmations, reminders, webhooks


class Shopper:
    def place(self, product="kettle"):
        self.client.post(reverse("place-order"), {"product": product, "email": "you@example.com"})
        return Order.objects.latest("pk")

    def pay(self, order):
        self.client.post(reverse("pay", args=[order.pk]))


class MailTests(Shopper, TestCase):
    def subjects(self):
        return [message.subject for message in mail.outbox]

    def test_an_order_is_confirmed_at_once(self):
        order = self.place()
        assert_offered(confirmations, {"order": order.pk}, count=1)
        drain(confirmations, reminders)
        assert self.subjects() == [f"{order}: thank you"]

    def test_an_unpaid_order_gets_a_reminder(self):
        order = self.place()
        drain(reminders, until=settings.REMINDER_DELAY)
        assert self.subjects() == [f"{order}: payment due"]

    def test_paying_drops_the_reminder_and_tells_the_warehouse(self):
        order = self.place()
        self.pay(order)
        assert_not_offered(reminders)
        assert_offered(webhooks, key=order.key)


class WarehouseTests(Shopper, LiveServerTestCase):
    def setUp(self):
        calls.clear()
        self.enterContext(self.settings(WAREHOUSE_URL=f"{self.live_server_url}/warehouse/"))
        self.enterContext(self.assertLogs("django_delayqueue"))

    def test_a_busy_warehouse_is_tried_until_it_accepts(self):
        order = self.place()
        self.pay(order)
        assert drain(webhooks, until=timedelta(minutes=1), raise_errors=False) == 3
        assert order.events.last().text == "Warehouse accepted on attempt 3"

    def test_a_refusal_is_not_tried_again(self):
        order = self.place("samovar")
        self.pay(order)
        with self.assertRaisesMessage(Fail, "cannot ship a samovar"):
            drain(webhooks)
        assert webhooks.result(order.key).outcome == "failed"
