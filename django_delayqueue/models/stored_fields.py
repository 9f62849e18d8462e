"""Columns of a stored schedule that take, in a lookup too, whatever `save()` takes."""

from typing import TYPE_CHECKING, Any

from django.db import models

from ..maintenance.stored_schedules.columns import plain
from .fields import ExactCharField

if TYPE_CHECKING:
    _DurationBase = models.DurationField[Any, Any]
else:
    _DurationBase = models.DurationField


class TaskPathField(ExactCharField):
    def get_prep_value(self, value: Any) -> Any:
        return super().get_prep_value(value and plain("task", value))

    def deconstruct(self) -> Any:
        """The column is that of the base class, so migrations name that."""
        name, _, args, kwargs = super().deconstruct()
        return name, "django_delayqueue.models.fields.ExactCharField", args, kwargs


class PeriodField(_DurationBase):
    def get_prep_value(self, value: Any) -> Any:
        return self.to_python(plain("every", super().get_prep_value(value)))

    def deconstruct(self) -> Any:
        """The column is that of the base class, so migrations name that."""
        name, _, args, kwargs = super().deconstruct()
        return name, "django.db.models.DurationField", args, kwargs
