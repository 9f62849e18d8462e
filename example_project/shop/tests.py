"""Run with `manage.py test`. No worker is needed, and no test sleeps."""

from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.contrib.auth.models import User
from django.core import mail
from django.test import LiveServerTestCase, TestCase
from django.urls import reverse
from warehouse.views import calls

from django_delayqueue import Fail
from django_delayqueue.models import DelayedMessage
from django_delayqueue.testing import assert_not_offered, assert_offered, drain

from .models import Event, Order
from .queues import confirmations, digests, reminders, webhooks


class Shopper:
    def place(self, product="kettle"):
        self.client.post(reverse("place-order"), {"product": product, "email": "you@example.com"})
        return Order.objects.latest("pk")

    def pay(self, order):
        self.client.post(reverse("pay", args=[order.pk]))

    def buy(self, product):
        self.pay(order := self.place(product))
        return order


class OrderTests(Shopper, TestCase):
    def fill_in_form(self):
        form_id = self.client.get(reverse("place-order")).context["form"]["form_id"].value()
        return {"form_id": form_id, "product": "kettle", "email": "you@example.com"}

    def test_a_double_click_orders_once(self):
        form = self.fill_in_form()
        first, second = [self.client.post(reverse("place-order"), form) for _ in range(2)]
        assert first.url == second.url == Order.objects.get().get_absolute_url()
        assert Event.objects.count() == 1

    def test_a_new_form_or_a_changed_one_orders_again(self):
        form = self.fill_in_form()
        for each in [form, form | {"product": "teapot"}, self.fill_in_form()]:
            self.client.post(reverse("place-order"), each)
        assert_offered(confirmations, count=3)

    def test_the_page_shows_when_the_reminder_is_due_now(self):
        page, reminder = self.place().get_absolute_url(), DelayedMessage.objects.in_queue(reminders)
        reminder.reschedule(at=datetime(2091, 1, 1, 9, 30, tzinfo=UTC))
        with self.settings(TIME_ZONE="UTC"):
            self.assertContains(self.client.get(page), "due at 09:30:00 UTC on Monday, 1 January")

    def test_a_reminder_that_is_held_or_running_has_no_due_time(self):
        page, reminder = self.place().get_absolute_url(), DelayedMessage.objects.in_queue(reminders)
        reminder.hold()
        self.assertNotContains(self.client.get(page), "A reminder")
        reminder.reschedule()
        assert reminders.poll()
        self.assertNotContains(self.client.get(page), "A reminder")


class AdminTests(Shopper, TestCase):
    def setUp(self):
        self.client.force_login(User.objects.create_superuser("admin"))

    def open_form(self, url):
        token = self.client.get(url).context["adminform"].form["token"].value()
        order = {"email": "you@example.com", "product": "kettle", "total": 1}
        return {"token": token, **order, "events-TOTAL_FORMS": 0, "events-INITIAL_FORMS": 0}

    def test_a_double_click_in_the_popup_adds_one_order(self):
        form = self.open_form(url := reverse("admin:shop_order_add")) | {"_popup": 1}
        first, second = [self.client.post(url, form) for _ in range(2)]
        assert first.text == second.text
        assert Order.objects.count() == 1

    def test_an_older_form_does_not_undo_a_payment(self):
        order = self.place()
        form = self.open_form(url := reverse("admin:shop_order_change", args=[order.pk]))
        self.pay(order)
        self.client.post(url, form)
        assert Order.objects.get(total=1).paid_at

    def test_a_deleted_order_takes_its_messages_along(self):
        kept, deleted = self.place(), self.place("samovar")
        self.client.post(reverse("admin:shop_order_delete", args=[deleted.pk]), {"post": "yes"})
        assert {message.pKey for message in DelayedMessage.objects.all()} == {kept.key}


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

    def test_each_warehouse_gets_one_digest_for_a_burst_of_orders(self):
        kettle, sencha, teapot = map(self.buy, ["kettle", "sencha", "teapot"])
        assert drain(digests, until=settings.DIGEST_DELAY / 2) == 0
        drain(digests, until=settings.DIGEST_DELAY)
        assert sorted((message.to, message.body) for message in mail.outbox) == [
            (["hamburg@example.com"], f"{sencha}: Sencha, 100 g"),
            (["leipzig@example.com"], f"{kettle}: Copper kettle\n{teapot}: Cast-iron teapot"),
        ]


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

    def test_a_retry_holds_up_its_own_warehouse_and_no_other(self):
        kettle, teapot, sencha = map(self.buy, ["kettle", "teapot", "sencha"])
        drain(webhooks, until=timedelta(minutes=1), raise_errors=False)
        called = [event.order for event in Event.objects.filter(text__startswith="Warehouse")]
        assert [order for order in called if order != sencha] == [kettle] * 3 + [teapot] * 3
        assert called.index(sencha) < called.index(teapot)

    def test_a_refusal_does_not_hold_up_the_next_order(self):
        self.buy("samovar")
        kettle = self.buy("kettle")
        drain(webhooks, until=timedelta(minutes=1), raise_errors=False)
        assert webhooks.result(kettle.key).outcome == "succeeded"
