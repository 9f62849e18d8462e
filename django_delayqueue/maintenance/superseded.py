"""Remembering that a key was retried with a newer payload than an older dead letter has.

A retry deletes its own dead letter, so the older one becomes the key's newest. Nothing else would
show that retrying it sends stale data.
"""

from collections.abc import Sequence
from typing import Any

from django.db.models import QuerySet

from ..core.iterables import grouped
from ..lifecycle import trail

SUPERSEDED = "superseded"


def note(archive: QuerySet[Any], retried: Sequence[Any]) -> None:
    for kind, rows in grouped(retried, lambda row: row.pKind).items():
        by_key = {row.pKey: row for row in rows}
        # By key alone: given an outcome, a planner might read all of the queue's dead letters.
        found = archive.filter(pKind=kind, pKey__in=by_key).values_list("pk", "pKey", "outcome")
        for pk, key, outcome in found.order_by("pk"):
            if outcome != "succeeded" and pk < by_key[key].pk:
                _note_one(archive.filter(pk=pk), by_key[key].payload)


def _note_one(older: QuerySet[Any], newer_payload: bytes) -> None:
    row = older.only("payload", "trail").first()
    if row and row.payload != newer_payload and not is_noted(row.trail):
        older.update(trail=trail.extended(row.trail, SUPERSEDED))


def is_noted(events: Any) -> bool:
    entries = events if isinstance(events, list) else []
    return any(isinstance(each, dict) and each.get("event") == SUPERSEDED for each in entries)
