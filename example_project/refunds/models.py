from django.db import models
from shop.models import Order

from django_delayqueue.models import AbstractDelayedMessage, Queued


class RefundRequest(AbstractDelayedMessage):
    """A table of messages with a column of its own, so that the desk can join on the order."""

    order = models.ForeignKey(Order, models.CASCADE)


class CreditNote(Queued):
    """An ordinary row, which also knows whether it has been sent."""

    order = models.OneToOneField(Order, models.CASCADE)

    def __str__(self):
        return f"Credit note for {self.order}"
