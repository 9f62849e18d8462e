from django.db import models


class Effect(models.Model):
    """What a handler writes, in the scenarios where it writes."""

    number = models.IntegerField()

    def __str__(self):
        return str(self.number)
