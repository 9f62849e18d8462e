from django.db import models

from django_delayqueue.models import Queued


class Customer(models.Model):  # noqa: DJ008
    pass


class Invoice(Queued):
    pass
