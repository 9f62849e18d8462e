"""Making the hold, unhold or cancel of whole campaigns cover rows that are not messages yet.

Those are the staged rows of committed writes and, for a hold, the rows of later writes too.
"""

from typing import Any

from django.apps import apps
from django.db.models import F, Model, QuerySet
from django.db.models.expressions import Col
from django.db.models.lookups import Lookup

from ..core import registry
from ..core.kinds import bounds_of, queue_name_of
from ..db import app_models
from ..db.store import Store
from ..lifecycle import bulk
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
    bulk.lock_before_reading(rows)
    ids = []
    if action == "hold":
        found = {(write.pKind, write.campaign) for write in _unpublished(rows, scope)}
        found.update(rows.order_by().values_list("pKind", "campaign").distinct())
        if queue and _is_same_table(model, (store := Store.of(queue, model)).model):
            found.add((store.kind, campaign))  # even before its first write
        for kind, name in found:
            ids += [Memory.create(Store.of_kind(kind, model, using), name).id] if name else []
    if action == "unhold" or (action == "hold" and campaign):  # even with no message left
        ids += [each.id for each in _memories(rows, scope, is_held=action == "unhold")]
    app_models.KeyMemory.objects.using(using).filter(pk__in=ids).update(isHeld=action == "hold")
    # Listed only now: a write that is committed any later finds the memories as they are to be.
    _unfinished(using).filter(pk__in=[write.pk for write in _unpublished(rows, scope)]).update(
        steering="" if action == "unhold" else action, revision=F("revision") + 1
    )


def has_unpublished(rows: QuerySet[Any], action: str) -> bool:
    """Whether `steer` would cover any committed write that is not finished."""
    scope = _scope(rows, action) if action in ACTIONS else None
    return scope is not None and bool(_unpublished(rows, scope))


def on_hold(rows: QuerySet[Any]) -> list[str]:
    """The campaigns whose holds would end if these rows were unheld."""
    scope = _scope(rows, "unhold")
    held = [] if scope is None else _memories(rows, scope, is_held=True)
    return sorted({each.campaign for each in held})


def _memories(rows: QuerySet[Any], scope: dict[str, str], *, is_held: bool) -> list[Any]:
    named = app_models.KeyMemory.objects.using(rows.db).filter(**scope, isCancelList=False)
    return [
        each
        for each in named.filter(isHeld=is_held)
        if _is_same_table(rows.model, Store.of(each.queue, rows.model).model)
    ]


def _unfinished(using: str) -> QuerySet[Any]:
    writes = app_models.BulkWrite.objects.using(using).filter(isFinished=False)
    return writes.exclude(steering="cancel")  # that cannot be taken back


def _unpublished(rows: QuerySet[Any], scope: dict[str, str]) -> list[Any]:
    return [
        write
        for write in _unfinished(rows.db)
        if write.terms["action"] == "offer"
        and scope.get("queue") in (None, queue_name_of(write.pKind))
        and scope.get("campaign") in (None, write.campaign)
        and _is_same_table(rows.model, apps.get_model(write.model))
    ]


def _is_same_table(model: type[Model], other: type[Model]) -> bool:
    return other._meta.db_table == model._meta.db_table


def _scope(rows: QuerySet[Any], action: str) -> dict[str, str] | None:
    """Return the `queue` and `campaign` that the rows are narrowed to, or None if there is more."""
    query, where, scope, bounds = rows.query, rows.query.where, dict[str, str](), set()
    is_partial = query.is_sliced or query.combinator or query.distinct_fields
    if where.negated or where.connector != "AND" or is_partial:
        return None
    for condition in where.children:
        if not (isinstance(condition, Lookup) and isinstance(condition.lhs, Col)):
            return None
        if condition.lhs.alias != rows.model._meta.db_table:  # a related table's column
            return None
        match condition.lhs.target.name, condition.lookup_name, condition.rhs:
            case "campaign", "exact", str(value):
                name = "campaign"
            case "pKind", "exact", str(kind) if _is_declared(kind):
                name, value = "queue", queue_name_of(kind)
            case "pKind", "gt" | "lt" as side, str(kind):  # `in_queue` filters by a range of kinds
                bounds.add((side, kind))
                name, value = "queue", kind[:-1]
            case "scheduledAt", "held", True if action == "unhold":
                continue
            case _:
                return None
        if scope.setdefault(name, value) != value:
            return None
    whole_queue = set(zip(("gt", "lt"), bounds_of(scope.get("queue", "")), strict=True))
    return scope if bounds in (set(), whole_queue) else None


def _is_declared(kind: str) -> bool:
    """Whether it is the kind that writes to its queue's name have."""
    queue = registry.declared.get(queue_name_of(kind))
    return queue is not None and queue.spec.kind == kind
