"""Putting workflows right again: after a requeue, and after raw SQL has changed their rows."""

from __future__ import annotations

import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.db.models import Exists, ExpressionWrapper, F, OuterRef, QuerySet, TextField

from ..core.utils import grouped
from ..db import app_models
from ..db.store import Store
from ..lifecycle import bulk
from ..lifecycle.finish import finish
from . import cleanup, gathers, outcomes

if TYPE_CHECKING:
    from ..models import ArchivedMessage


SAMPLE = 200


def resume(
    store: Store,
    row: ArchivedMessage,
    workflow: str,
    requeue: Callable[[QuerySet[ArchivedMessage]], int],
) -> None:
    """Give a requeued message back its records, and undo the failure that ended it, if any did."""
    store.with_key(row.pKey).update(workflow=workflow)
    cleanup.forget_fatal(store, workflow, row.errorSummary or "", row.lastError or "")
    for gather in gathers.of_workflows(store, [workflow]):
        if gather.isFatal or gather.pending:
            kinds = [each.kind for each in gather.child_stores(store)]
            children = store.related_table(app_models.ArchivedMessage).exclude(outcome="succeeded")
            children = children.filter(gathers.keys_of(gather.id), pKind__in=kinds)
            if not gather.isFatal:  # only those that were cancelled along with it
                counted = gathers.results_of(store, gather.id).values("key")
                children = children.exclude(pKey__in=counted)
            requeue(children)
            count_missing_children(store, gather.id)


def sweep_workflows(stores: Iterable[Store], *, whole: bool) -> Iterator[int]:
    """Delete records that have no message, and wake parents whose children have vanished.

    It yields how many workflows it has repaired, chunk by chunk. Unless `whole`, it looks at a
    random sample, so that a worker costs the same beside any number.
    """
    for store in {store.using: store for store in stores}.values():
        for chunk in _chunks(store, store.related_table(app_models.Step).all(), whole):
            yield store.run(partial(_delete_orphans, store, chunk))
        for chunk in _chunks(
            store, store.related_table(app_models.Gather).filter(pending__gt=0), whole
        ):
            yield sum(store.run(partial(count_missing_children, store, id)) for id, _ in chunk)


def _chunks(store: Store, rows: QuerySet[Any], whole: bool) -> Iterator[list[Any]]:
    if whole:
        yield from bulk.walk(rows, "table")
        return
    ordered = rows.order_by("pk").values_list("pk", "table")
    sample = store.run(lambda: list(ordered[: SAMPLE + 1]))
    if len(sample) > SAMPLE:  # the ids are random, so any stretch of them will do
        sample = store.run(lambda: list(ordered.filter(pk__gte=secrets.token_hex(16))[:SAMPLE]))
    yield sample


def _delete_orphans(store: Store, chunk: Sequence[Any]) -> int:
    same = {name: OuterRef(name) for name in ("pKind", "pKey", "workflow")}
    archived, orphans = store.related_table(app_models.ArchivedMessage).filter(**same), set()
    for label, rows in grouped(chunk, lambda row: row[1]).items():
        # One statement, so that a message on its way from one table to the other is seen in one.
        steps = store.related_table(app_models.Step).filter(
            ~Exists(archived), pk__in=[pk for pk, _ in rows]
        )
        try:
            live = apps.get_model(label)._base_manager.using(store.using).filter(**same)
        except LookupError:  # this program does not know that table, and cannot tell
            continue
        orphans |= set(steps.filter(~Exists(live)).values_list("workflow", flat=True))
    with store.table.atomic_if(bool(orphans)):
        cleanup.discard(store, orphans, finish)
    return len(orphans)


def count_missing_children(store: Store, id: str) -> int:
    """End a gather that has no live child left, or its parent would wait for ever.

    Returns 1 if it did, and otherwise 0.
    """
    if not _is_stranded(store, gathers.read(store, [id]).get(id)):
        return 0
    with store.table.transaction():
        gather = gathers.read(store, [id], lock="skip").get(id)
        if gather is None or not _is_stranded(store, gather):
            return 0
        endings: dict[str, outcomes.Ending] = {
            gathers.child_key(id, index): (outcomes.LOST, None) for index in range(gather.total)
        }
        kinds = [each.kind for each in gather.child_stores(store)]
        archived = store.related_table(app_models.ArchivedMessage).filter(
            gathers.keys_of(id), pKind__in=kinds
        )
        # As text, so that a result stays as it is stored, which may be encrypted.
        columns = ("pKey", "outcome", ExpressionWrapper(F("result"), TextField()), "errorSummary")
        for key, outcome, result, error in archived.order_by("pk").values_list(*columns):
            if key in endings:
                is_unread = error and outcome == outcomes.SUCCEEDED  # its result was not stored
                endings[key] = (
                    outcomes.FAILED if is_unread else outcome,
                    json.dumps(error) if error else result,
                )
        outcomes.record(store, endings)
        return 1


def _is_stranded(store: Store, gather: gathers.Gather | None) -> bool:
    if gather is None or not gather.pending:
        return False
    try:
        children = [
            own.rows.filter(gathers.keys_of(gather.id)) for own in gather.child_stores(store)
        ]
        has_none = not any(rows.exists() for rows in children)
        return has_none and any(parents for _, parents in outcomes.live_parents(store, [gather]))
    except LookupError:
        return False
