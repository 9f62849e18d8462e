from datetime import timedelta

from django.core import mail
from django.test import TestCase
from shop import tests as shop
from shop.models import Order

from django_delayqueue.testing import drain

from .queues import recall_notices, recalls, reservations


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


class RecallTests(shop.Shopper, TestCase):
    def test_the_owner_gets_one_report_even_if_a_notice_fails(self):
        _, unreachable, _ = map(self.place, ["kettle", "kettle", "teapot"])
        Order.objects.filter(pk=unreachable.pk).update(email="")
        recalls.offer({"product": "kettle"})
        with self.assertLogs("django_delayqueue"):
            drain(recalls, recall_notices, raise_errors=False)
        _, report = mail.outbox
        assert report.body == f"Told: 1. Orders to follow up by hand: [{unreachable.pk}]."
