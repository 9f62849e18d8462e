"""Querysets that know which database a queue lives in."""

from typing import Self, TypeVar

from django.db import models

from .._compat import explicit_database
from ..core import registry, validation
from ..core.kinds import bounds_of
from ..storage.store import database_of

M = TypeVar("M", bound=models.Model)


class PrimaryQuerySet(models.QuerySet[M]):
    """Reads where messages are written, since a replica would show a queue as it no longer is."""

    @property
    def db(self) -> str:
        return explicit_database(self) or database_of(None, self.model)


class KindQuerySet(PrimaryQuerySet[M]):
    def in_queue(self, queue: registry.QueueRef) -> Self:
        """The messages of this name, whichever serializer wrote them."""
        queue = registry.named(queue)
        # A range, because `startswith` ignores case on SQLite.
        low, high = bounds_of(queue.name)
        rows = self.filter(pKind__gt=low, pKind__lt=high)
        return rows.using(explicit_database(self) or database_of(queue, self.model))

    def in_group(self, name: str) -> Self:
        return self.filter(group=validation.group(name))

    def in_campaign(self, name: str) -> Self:
        return self.filter(campaign=validation.campaign(name))
