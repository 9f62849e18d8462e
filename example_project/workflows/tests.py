from datetime import timedelta

from django.core import mail
from django.test import TestCase
from shop import tests as shop
from shop.models import Order

from django_delayqueue.testing import drain

from .queues import deliveries, recall_notices, recalls, reservations


class ReservationTests(shop.Shopper, TestCase):
    def test_a_samovar_that_is_paid_for_in_time_is_sold(self):
        order = self.place("samovar")
        drain(reservations, until=timedelta(days=2))
        self.pay(order)
        drain(reservations)
        assert order.events.last().text == "Samovar sold for €240.00"

    def test_after_three_days_it_is_released(self):
        order = self.place("samovar")
        drain(reservations, until=timedelta(days=3, minutes=1))
        texts = [event.text for event in order.events.all()]
        assert texts == ["Placed", "Samovar reserved", "Samovar released"]
        assert [each.subject for each in mail.outbox] == [f"{order}: reservation ended"]


class DeliveryTests(shop.Shopper, TestCase):
    def deliver(self, product, event):
        order = self.place(product)
        deliveries.offer({"order": order.pk}, key=order.key)
        drain(deliveries, until=timedelta(minutes=1))
        deliveries.send_event(order.key, event)
        drain(deliveries)
        return [each.text for each in order.events.all()][3:]

    def test_nothing_is_undone_after_a_delivery(self):
        assert self.deliver("kettle", "delivered") == ["Van booked"]

    def test_a_return_undoes_the_earlier_steps(self):
        texts = self.deliver("kettle", "returned")
        assert texts == ["Van booked", "Delivery refunded", "Back in stock"]

    def test_so_does_a_step_that_has_used_up_its_attempts(self):
        assert self.deliver("samovar", "delivered") == ["Delivery refunded", "Back in stock"]


class RecallTests(shop.Shopper, TestCase):
    def test_the_owner_gets_one_report_even_if_a_notice_fails(self):
        _, unreachable, _ = map(self.place, ["kettle", "kettle", "teapot"])
        Order.objects.filter(pk=unreachable.pk).update(email="")
        recalls.offer({"product": "kettle"})
        with self.assertLogs("django_delayqueue"):
            drain(recalls, recall_notices, raise_errors=False)
        _, report = mail.outbox
        assert report.body == f"Told: 1. Orders to follow up by hand: [{unreachable.pk}]."
