"""Removing all that is stored of some messages, such as one person's."""

from typing import Any

from django.db.models import Q, QuerySet

from .core.utils import async_twin
from .exceptions import InvalidArgument
from .lifecycle import bulk
from .models import ArchivedMessage
from .models.messages import message_tables

__all__ = ["aerase", "erase"]


def erase(where: Q) -> int:
    """Delete the matching messages, live and finished, from every table. Returns how many.

    Their step records, events and children go with them. `where` may use the columns that live and
    finished messages share.
    """
    if not (isinstance(where, Q) and where):
        raise InvalidArgument(f"erase takes a Q that chooses messages, not {where!r}.")
    tables = message_tables()
    # All are built first, so that a filter which does not fit one of them deletes nothing.
    live = [model._default_manager.using(using).filter(where) for model, using in tables]
    databases = sorted({using for _, using in tables})
    finished = [ArchivedMessage.objects.using(using).filter(where) for using in databases]
    # Live ones first, since one may finish meanwhile.
    return sum(map(_with_children, [*live, *finished]))


aerase = async_twin(erase)


def _with_children(rows: QuerySet[Any]) -> int:
    """Delete rows. That cancels their live children, which are then found in the archive."""
    count = 0
    for chunk in bulk.walk(rows, "workflow"):
        _, deleted = rows.filter(pk__in=[pk for pk, _ in chunk]).delete()
        count += deleted.get(rows.model._meta.label, 0)
        if workflows := [workflow for _, workflow in chunk if workflow]:
            children = ArchivedMessage.objects.using(rows.db).filter(parentWorkflow__in=workflows)
            count += _with_children(children)
    return count
