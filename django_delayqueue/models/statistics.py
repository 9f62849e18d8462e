from django.db import models
from django.utils.translation import gettext_lazy as _

from .. import validation
from .fields import EpochField, ExactCharField


class HourlyStatistic(models.Model):
    id = models.BigAutoField(primary_key=True)
    queue = ExactCharField(_("queue"), max_length=validation.MAX_KIND_LENGTH)
    hour = EpochField(_("hour"))

    class Meta:
        db_table = "delayed_queue_statistic"

    def __str__(self) -> str:
        return f"{self.queue}: {self.hour}"
