from django.db import models

from django_delayqueue.models import AbstractDelayedMessage, Queued


class Order(models.Model):
    email = models.CharField(max_length=100)

    def __str__(self):
        return self.email


class Shipment(AbstractDelayedMessage):
    order = models.ForeignKey(Order, models.CASCADE)
    weight = models.DecimalField(max_digits=6, decimal_places=2, default=0)


class Invoice(Queued):
    name = models.CharField(max_length=20)

    def __str__(self):
        return self.name
