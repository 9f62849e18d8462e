"""Making the hold, unhold or cancel of whole campaigns cover rows that are not messages yet.

Those are the staged rows of committed writes and, for a hold, the rows of later writes too.
"""

from typing import Any

from django.apps import apps
from django.db.models import F, Model, QuerySet
from django.db.models.expressions import Col
from django.db.models.lookups import Lookup

from ..core.kinds import queue_name_of
from ..db import app_models
from ..db.store import Store
from .memory import Memory

ACTIONS = ("hold", "unhold", "cancel")


def steer(rows: QuerySet[Any], action: str) -> None:
    """Call this before acting on the rows. It does nothing unless they are whole campaigns.

    A transaction that is publishing has either committed when this returns, so that the action
    finds its messages, or will see the write's new revision and start again.
    """
    if (scope := _scope(rows, action)) is None:
        return
    model: type[Model] = rows.model
    using, queue, campaign = rows.db, scope.get("queue"), scope.get("campaign")

    def is_their_table(other: type[Model]) -> bool:
        return other._meta.db_table == model._meta.db_table

    unfinished = app_models.BulkWrite.objects.using(using).filter(isFinished=False)
    unfinished = unfinished.exclude(steering="cancel")  # that cannot be taken back
    writes = [
        write
        for write in unfinished
        if write.terms["action"] == "offer"
        and queue in (None, queue_name_of(write.pKind))
        and campaign in (None, write.campaign)
        and is_their_table(apps.get_model(write.model))
    ]
    memories = app_models.KeyMemory.objects.using(using).filter(isCancelList=False)
    ids = []
    if action == "hold":
        found = {*rows.order_by().values_list("pKind", "campaign").distinct()}
        found |= {(write.pKind, write.campaign) for write in writes}
        for kind, name in found:
            ids += [Memory.create(Store.of_kind(kind, model, using), name).id] if name else []
    if action == "unhold" or (action == "hold" and campaign):  # even with no message left
        named = memories.filter(**scope, isHeld=action == "unhold")
        ids += [each.id for each in named if is_their_table(Store.of(each.queue, model).model)]
    memories.filter(pk__in=ids).update(isHeld=action == "hold")
    unfinished.filter(pk__in=[write.pk for write in writes]).update(
        steering="" if action == "unhold" else action, revision=F("revision") + 1
    )


def _scope(rows: QuerySet[Any], action: str) -> dict[str, str] | None:
    """Return the `queue` and `campaign` that the rows are narrowed to, or None if there is more."""
    where, scope = rows.query.where, dict[str, str]()
    if where.negated or where.connector != "AND" or rows.query.is_sliced or rows.query.combinator:
        return None
    for condition in where.children:
        if not (isinstance(condition, Lookup) and isinstance(condition.lhs, Col)):
            return None
        match condition.lhs.target.name, condition.lookup_name, condition.rhs:
            case "campaign", "exact", str(value):
                name = "campaign"
            case "pKind", "exact" | "gt", str(kind):  # `in_queue` filters by a range of kinds
                name, value = "queue", queue_name_of(kind)
            case "pKind", "lt", _:
                continue
            case "scheduledAt", "held", True if action == "unhold":
                continue
            case _:
                return None
        if scope.setdefault(name, value) != value:
            return None
    return scope
