from django.db import models
from django.utils.translation import gettext_lazy as _

from .. import validation
from .fields import ExactCharField


class ScheduleState(models.Model):
    id = models.BigAutoField(primary_key=True)
    queue = ExactCharField(_("queue"), max_length=validation.MAX_KIND_LENGTH)
    name = ExactCharField(_("name"), max_length=validation.MAX_KEY_LENGTH)

    class Meta:
        db_table = "delayed_queue_schedule"

    def __str__(self) -> str:
        return f"{self.queue}: {self.name}"
