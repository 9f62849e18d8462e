from typing import Any

from django.db import models
from django.db.models.signals import class_prepared
from django.dispatch import receiver

from .columns import Linked
from .fields import ExactCharField
from .indexes import GroupIndex


class ExtendedMessageMixin(Linked):
    """Columns for groups, steps, middleware and campaigns, for an `AbstractDelayedMessage`."""

    groupPosition = models.BigIntegerField(null=True, blank=True, db_default=0, editable=False)
    """Its place in its group's line. `lifecycle.groups.positions` says what the numbers mean."""
    waitsFor = ExactCharField(max_length=250, null=True, blank=True, editable=False)
    """The wait at which its handler last left off. It may be over by now."""

    _has_extended_columns = True

    class Meta:
        abstract = True


@receiver(class_prepared)
def _add_index(sender: type[models.Model], **details: Any) -> None:
    # Not in Meta, because Django takes a model's Meta from only one of its bases.
    is_extended = issubclass(sender, ExtendedMessageMixin)
    if is_extended and sender._meta.get_field("group").model is sender:
        index = GroupIndex(fields=["pKind", "group", "groupPosition", "id"])
        index.set_name_with_model(sender)
        sender._meta.indexes = sender._meta.original_attrs["indexes"] = [
            *sender._meta.indexes,
            index,
        ]
