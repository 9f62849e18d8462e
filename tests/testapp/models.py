from django.db import models

from django_delayqueue.models import AbstractDelayedMessage


class Effect(models.Model):
    """Something that a handler has done."""

    key = models.CharField(max_length=200)

    def __str__(self):
        return self.key


class OwnMessage(AbstractDelayedMessage):
    """A table of messages with columns of its own, all optional."""

    effect = models.ForeignKey(Effect, null=True, on_delete=models.CASCADE)
    region = models.CharField(max_length=20, default="")
