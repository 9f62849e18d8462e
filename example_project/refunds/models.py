from django.db import models
from shop.models import Order

from django_delayqueue.models import AbstractDelayedMessage, Queued


class RefundRequest(AbstractDelayedMessage):
    """A table of messages with columns of its own, for the desk to join and filter on."""

    order = models.ForeignKey(Order, models.CASCADE)
    passed_on_by = models.CharField(max_length=150, blank=True, default="")


class CreditNote(Queued):
    """An ordinary row, which also knows whether it has been sent."""

    order = models.OneToOneField(Order, models.CASCADE)

    def __str__(self):
        return f"Credit note for {self.order}"


class Press(models.Model):
    """A button that was pressed on one copy of the desk's page, and what the clerk was told."""

    page = models.UUIDField()
    button = models.CharField(max_length=200)
    answer = models.CharField(max_length=300)
    at = models.DateTimeField(auto_now_add=True, db_index=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["page", "button"], name="refunds_press_once")
        ]

    def __str__(self):
        return self.button
