"""Cancelling the messages whose keys are in a list, and counting what became of each."""

from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
from django.db.models import Max
from pyspark.sql import DataFrame

from ...core import clock
from ...storage.store import Store
from .mapping import look_up


class Cancelled(NamedTuple):
    cancelled: int
    running: int
    not_found: int


def cancel(
    rows: DataFrame, queue: str, *, campaign: str | None, connections: int, dry_run: bool
) -> Cancelled:
    keys, archive = rows.select("key"), Store.of(queue).related_table("ArchivedMessage")
    last_before = archive.aggregate(last=Max("pk"))["last"] or 0
    if not dry_run:
        options = {"campaign": campaign} if campaign else {}
        writer = keys.coalesce(connections).write.format("delayqueue").options(**options)
        writer.save(mode="append", queue=queue, action="cancel")
    # Counted from the tables, because a task that was retried would report too few.
    find = partial(_states, campaign=campaign, archived_after=None if dry_run else last_before)
    states = look_up(keys, queue, connections, find, "state string").groupBy("state").count()
    counts = dict[str, int](states.collect())
    return Cancelled(*[counts.get(state, 0) for state in Cancelled._fields])


def _states(
    store: Store, batch: pa.RecordBatch, *, campaign: str | None, archived_after: int | None
) -> pa.RecordBatch:
    """With no `archived_after`, nothing has been cancelled yet, and this says what would be."""
    keys, now = batch["key"].to_pylist(), clock.now_ms()
    same: dict[str, Any] = {"pKind": store.kind} | ({"campaign": campaign} if campaign else {})
    live = store.table.find(["pKey", "lockUuid", "scheduledAt"], "pKey", keys, **same)
    if archived_after is None:
        running = {key for key, token, lease_end in live if token and (lease_end or 0) > now}
        cancelled = {key for key, *_ in live} - running
    else:
        archive = store.related_sql("ArchivedMessage")
        found = archive.find(["pKey", "id", "outcome"], "pKey", keys, pKind=store.kind)
        cancelled = {
            k for k, id, outcome in found if id > archived_after and outcome == "cancelled"
        }
        running = {key for key, *_ in live}  # even if its handler has failed since
    states = dict.fromkeys(cancelled, "cancelled") | dict.fromkeys(running, "running")
    return pa.record_batch({"state": [states.get(key, "not_found") for key in keys]})
