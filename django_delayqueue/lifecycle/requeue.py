"""Bringing archived messages back to life."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.db import IntegrityError, connections, transaction
from django.db.models import Exists, Model, OuterRef, Q, QuerySet, Value
from django.db.models.functions import Length, StrIndex
from django.db.models.lookups import GreaterThan

from .. import db
from ..campaigns.memory import not_listed, remember_requeued
from ..core import clock, encryption, strict_json, validation
from ..db import NewRow, app_models, own_columns, transactions
from ..db.columns import OFFERED, chunks
from ..db.store import Store
from ..exceptions import InvalidArgument
from ..groups import exits as group_exits
from ..groups import offers as group_offers
from ..offers import Outcome
from ..steps import outcomes, repair
from . import bulk, keys, trail
from .offer import write_rows

if TYPE_CHECKING:
    from ..models import ArchivedMessage
    from ..models.archive import ArchiveQuerySet

_LIVE_ONLY = ("scheduledAt", "groupPosition")
_IS_NEWER = Q(pKind=OuterRef("pKind"), pKey=OuterRef("pKey"), pk__gt=OuterRef("pk"))


def dead_letters(keys: Collection[str], error: str | None) -> ArchiveQuerySet:
    """The dead letters of these keys, or with none of any, whose summaries have this text."""
    letters = app_models.ArchivedMessage.objects.failed()
    if keys:
        letters = letters.filter(pKey__in=keys)
    if error is None:
        return letters
    text = validation.text(error, "error text", 1000)
    # `contains` would ignore case on SQLite alone.
    return letters.filter(GreaterThan(StrIndex("errorSummary", Value(text)), 0))


def is_outdated(archive: QuerySet[ArchivedMessage]) -> Q:
    """Matches the rows of the archive whose keys have been offered again since."""
    return Q(isOutdated=True) | Q(Exists(archive.filter(_IS_NEWER)))


def requeue(archived: QuerySet[ArchivedMessage], *, force: bool, resume: bool = True) -> int:
    """Offer the newest archived row of each key again, and return how many are live now.

    Without `force`, outdated dead letters are left out. Without `resume`, what becomes of a
    workflow's records is up to the caller.
    """
    if archived.query.is_sliced:
        raise InvalidArgument("An action cannot be used on a slice: filter by pk instead.")
    using = archived.db
    whole = archived.model._base_manager.using(using)
    # Rows are walked oldest first. Otherwise, once a key's newest row had left the archive, the
    # one before it would pass for the newest.
    is_last = ~Exists(whole.filter(_IS_NEWER))
    is_last_chosen = ~Exists(archived.filter(_IS_NEWER))
    # The second test is needed only for a key that has several rows. That matters, because the
    # caller's filters may lead a planner to read all the chosen rows for each of them.
    if force:
        newest = archived.filter(is_last | is_last_chosen)
    else:
        succeeded = Q(outcome="succeeded") & (is_last | is_last_chosen)
        newest = archived.filter(succeeded | (~Q(isOutdated=True) & is_last))
    newest = newest.annotate(size=Length("payload"))
    # What fails again while this runs is not retried a second time.
    last = whole.order_by("-pk").values_list("pk").first()
    count = 0
    newest = newest.filter(pk__lte=last[0] if last else 0)
    passes = newest.filter(group_offers.WAS_MERGED), newest.exclude(group_offers.WAS_MERGED)
    for chunk in chain.from_iterable(bulk.walk(rows, "size", may_analyse=True) for rows in passes):
        for part in chunks(chunk, bulk.CHUNK, lambda row: row[1]):
            restore = partial(_restore, using, [pk for pk, _ in part], force=force, resume=resume)
            count += bulk.count_changed(using, transactions.run(connections[using], restore))
    return count


def _restore(using: str, ids: Sequence[int], *, force: bool, resume: bool) -> list[bulk.KindAndKey]:
    """Requeue one chunk of the archive, in one transaction, and return what is live again."""
    archive, standard = (
        app_models.ArchivedMessage._base_manager.using(using),
        app_models.DelayedMessage,
    )
    with db.of(connections[using], standard).table.transaction(savepoint=True):
        groups: dict[tuple[str, type[Model]], list[ArchivedMessage]] = {}
        # Locked, so that of two operators who retry a dead letter only one succeeds.
        for row in archive.filter(pk__in=ids).order_by("pk").select_for_update():
            if row.isOutdated and row.outcome != "succeeded" and not force:
                continue  # a later message has been claimed since this one was chosen
            model = apps.get_model(row.source["model"]) if row.source else standard
            groups.setdefault((row.pKind, model), []).append(row)
        restored = []
        stopping = set(
            group_exits.stopping(archive.filter(pk__in=ids)).values_list("pk", flat=True)
        )
        for (kind, model), rows in groups.items():
            store = Store.of_kind(kind, model, using)
            rows = _whose_parents_exist(store, not_listed(store, rows))
            created = _offer_again(store, group_offers.in_requeue_order(store, rows), stopping)
            group_exits.lift_at_next_claim(store, [r.pk for r in created if r.pk in stopping])
            # Among other things, this tells a schedule that the tick is no longer its to remove.
            live = keys.find(store, [row.pKey for row in created]).values()
            requeued = json.dumps(trail.extended(None, "requeued"))
            store.table.update(store.kind, list(live), {"trail": requeued})
            # A success is sent again from the start, and its records stay with its history.
            undone = [row for row in created if row.outcome != "succeeded"]
            outcomes.reopen(store, [row.pKey for row in undone])
            for row in undone if resume else ():
                if row.workflow is not None:
                    repair.resume(store, row, row.workflow, partial(requeue, force=False))
            remember_requeued(store, created)
            restored += created
        # A success stays in the history. Anything else has been undone.
        archive.filter(pk__in=[row.pk for row in restored if row.outcome != "succeeded"]).delete()
    return [(row.pKind, row.pKey) for row in restored]


def _offer_again(
    store: Store, rows: list[ArchivedMessage], stopping: set[int]
) -> list[ArchivedMessage]:
    """Offer archived rows, and return those that are live. One that a constraint refuses is not."""
    # Ranked here, or a claim would take a row with its old due time for a delayed one.
    new = group_offers.ranked(store, [_new_row(store, row, row.pk in stopping) for row in rows])
    try:
        with transaction.atomic(store.using):
            written = write_rows(store, new)
    except IntegrityError:
        return (
            [] if len(rows) == 1 else [row for row in rows if _offer_again(store, [row], stopping)]
        )
    return [row for row, outcome in zip(rows, written, strict=True) if outcome is Outcome.CREATED]


def _whose_parents_exist(store: Store, rows: list[ArchivedMessage]) -> list[ArchivedMessage]:
    """Leave out rows whose foreign keys point to nothing now. The archive has no constraints."""
    field: Any
    for field in store.shape.own_fields:
        if field.is_relation:
            wanted = {row: field.to_python(row.source["fields"].get(field.attname)) for row in rows}
            column = field.target_field.attname
            parents = field.related_model._base_manager.using(store.using)
            found = parents.filter(**{f"{column}__in": wanted.values()}).values_list(
                column, flat=True
            )
            existing = {None, *found}
            rows = [row for row in rows if wanted[row] in existing]
    return rows


def _new_row(store: Store, row: ArchivedMessage, goes_first: bool) -> NewRow:
    now = clock.now_ms()
    kept = {name: getattr(row, name) for name in OFFERED if name not in _LIVE_ONLY}
    new = NewRow(**kept, scheduledAt=now, can_update=False)._replace(
        scheduledAtInitially=clock.to_ms(row.scheduledAtInitially),
        createdAt=now,
        headers=strict_json.sorted_text(row.headers) if row.headers else None,
        context=strict_json.sorted_text(row.context) if row.context else None,
        expiresAt=None,
        groupPosition=group_offers.requeued_position(row.pk, had_stopped_its_group=goes_first),
    )
    if store.spec.encrypted:
        new = new._replace(payload=encryption.encrypt(new.payload), payloadIsJson=False)
    if row.source is None:
        return new
    return own_columns.add(store, new, own_columns.load(store.model, row.source["fields"]))
