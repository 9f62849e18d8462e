"""What each exit does to its row: delete it, archive it, or give it a new due time."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from django.db.models import F

from ..core import clock, encryption
from ..core.utils import grouped
from ..db import PerRow, RowRef, app_models, own_columns
from ..db.columns import chunks
from ..db.store import Store
from ..db.transactions import wake_workers
from . import encrypting, trail
from .exits import (
    AwaitsKey,
    Changed,
    Deferred,
    Exit,
    Exits,
    Expired,
    Failed,
    NoResult,
    Released,
    Removal,
    Snoozed,
    Succeeded,
    Suspended,
    stored_summary,
)
from .keys import EARLIER_RUN
from .lease import Lease

if TYPE_CHECKING:
    from ..models import AbstractDelayedMessage, ArchivedMessage


Ids = set[Any]
Rows = Sequence[RowRef]
Leases = Sequence[Lease]
Changes = Mapping[str, object]
Batch = Exit | type[Exit]
"""What rows share if one statement can write them: their exit, or the type of their result."""
Batches = dict[Batch, list[Any]]

MISSING_KEY = "a missing encryption key"
"""The `lockOwner` of a message that its last consumer could not decrypt."""

_UNLOCKED = {"lockUuid": None, "lockOwner": None}


def batches(exits: Exits) -> Batches:
    """Divide the rows among the statements that will write them."""
    if set(map(type, exits.values())) == {Succeeded}:  # the common case, without a loop in Python
        return {Succeeded: list(exits)}
    found: Batches = {}
    for row, exit in exits.items():
        batch = exit if type(exit) in (Removal, Changed) else type(exit)
        found.setdefault(batch, []).append(row)
    found.pop(NoResult, None)
    return found


def write(store: Store, exits: Exits, batches: Batches, *, wait: bool) -> Exits:
    """Write each batch, and return the exits whose rows were found."""
    writer = (_Writer if store.shape.has_keys else _QueuedWriter)(store, exits, wait)
    stored = []
    for batch, rows in batches.items():
        ids = writer.write(batch, rows)
        stored += rows if len(ids) == len(rows) else [row for row in rows if row.id in ids]
    return exits if len(stored) == len(exits) else {row: exits[row] for row in stored}


def archive_copies(
    store: Store, attempts: Iterable[tuple[Lease, Succeeded | Failed, AbstractDelayedMessage]]
) -> None:
    """Archive attempts from copies of their rows, when the rows themselves left before the end."""
    rows = [_archived(*attempt) for attempt in attempts]
    for part in chunks(rows, store.table.rows_per_write, _most_bytes):
        store.related_table(app_models.ArchivedMessage).bulk_create(part)


def _most_bytes(row: ArchivedMessage) -> int:
    """What a row may take in a statement. JSON spells some characters with a dozen bytes."""
    others = [value for value in vars(row).values() if isinstance(value, str | dict | list)]
    return len(row.payload) + 12 * len(str(others))


def _archived(
    lease: Lease, result: Succeeded | Failed, row: AbstractDelayedMessage
) -> ArchivedMessage:
    archive_model = app_models.ArchivedMessage
    shared = {field.name for field in archive_model._meta.concrete_fields}
    archived = archive_model(
        **{name: getattr(row, name) for name in shared & lease.store.shape.column_names},
        startedAt=lease.started_at,
        finishedAt=clock.now_ms(),
        source=own_columns.dump(row),
        errorSummary=stored_summary(lease, result),
    )
    if isinstance(result, Succeeded):
        archived.outcome = "succeeded"
        archived.result, archived.isOutdated = json.loads(result.result_json or "null"), None
    else:
        archived.outcome = "failed"
        archived.lastError, archived.trail = result.text, trail.failed(row.trail, lease, result)
        archived.failureCount += 1
    return archived


def kept_until(keep_ms: int | None) -> int | None:
    """The archive's `keptUntil`, for a row that finishes now and may have a `keep` of its own."""
    return None if keep_ms is None else min(clock.now_ms() + keep_ms, clock.LATEST)


class _Writer:
    """Writes exits to a table of messages. Each method returns the ids of the rows it found."""

    def __init__(self, store: Store, exits: Mapping[RowRef, Any], wait: bool) -> None:
        self.store, self.exits, self.wait = store, exits, wait

    def write(self, batch: Batch, rows: list[Any]) -> Ids:
        if isinstance(batch, Changed):
            wake_workers(self.store.connection, self.store.kind, clock.now_ms())
            return self.update(rows, batch.columns)
        if isinstance(batch, Removal):
            is_kept = batch in (Removal.CANCELLED, Removal.ABANDONED)
            return self.archive(rows, "cancelled", {}) if is_kept else self.delete(rows)
        writers: dict[Batch, Callable[[Leases], Ids]] = {
            Succeeded: self.succeed,
            Failed: self.fail,
            Snoozed: self.snooze,
            AwaitsKey: partial(self.defer, owner=MISSING_KEY),
            Suspended: self.suspend,
            Released: self.release,
            Expired: self.expire,
            Deferred: self.defer,
        }
        return writers[batch](rows)

    def succeed(self, leases: Leases) -> Ids:
        keeps = self.store.queue._own_keeps(self.store, leases)
        if self.store.spec.keep_ms == 0 and not keeps:
            return self.delete(leases)
        changes = {
            "startedAt": _each(leases, lambda lease: lease.started_at),
            "attemptCount": _each(leases, lambda lease: lease.attempt),
            "result": _each(leases, lambda lease: lease.stored(self.exits[lease].result_json)),
            "isOutdated": None,
        }
        if any(self.exits[lease].why_not_stored for lease in leases):
            changes["errorSummary"] = self.summaries(leases)
        return self.keep(leases, "succeeded", changes, keeps)

    def keep(self, rows: Rows, outcome: str, changes: Changes, own: Mapping[int, int]) -> Ids:
        """Archive rows or delete them, as their `own` keeps or else their queue's say."""
        usual = self.store.spec.keep_ms
        if own:
            until = PerRow({row.id: kept_until(own.get(row.id)) for row in rows})
            changes = {**changes, "keptUntil": until}

        def is_kept(row: RowRef) -> bool:
            # Step records follow the queue's keep, and are then pruned with the archived row.
            return own.get(row.id, usual) != 0 or (usual != 0 and row.workflow is not None)

        by_fate = grouped(rows, is_kept) if own else {usual != 0: rows}
        ids = set()
        with self.store.table.atomic_if(len(by_fate) > 1):
            for are_kept, same in by_fate.items():
                ids |= self.archive(same, outcome, changes) if are_kept else self.delete(same)
        return ids

    def fail(self, leases: Leases) -> Ids:
        changes = {
            "attemptCount": _each(leases, lambda lease: lease.attempt),
            "failureCount": F("failureCount") + 1,
            "lastError": _each(leases, lambda lease: lease.stored(self.exits[lease].text)),
            **self.failure_notes(leases),
        }
        by_fate = grouped(leases, lambda lease: self.exits[lease].delay_ms is None)
        ids = set()
        with self.store.table.atomic_if(len(by_fate) > 1):
            if retried := by_fate.get(False):
                due = _each(retried, lambda lease: clock.after(self.exits[lease].delay_ms))
                ids |= self.reschedule(retried, due, changes)
            if dead := by_fate.get(True):
                ids |= self.dead_letter(dead, changes)
        return ids

    def failure_notes(self, leases: Leases) -> Changes:
        stored = self.store.table.read(self.store.kind, leases, "trail")

        def extended(lease: Lease) -> str:
            before = (text := stored.get(lease.id)) and json.loads(text)
            return json.dumps(trail.failed(before, lease, self.exits[lease]))

        return {"trail": _each(leases, extended)}

    def dead_letter(self, leases: Leases, changes: Changes) -> Ids:
        more = {
            "startedAt": _each(leases, lambda lease: lease.started_at),
            "errorSummary": self.summaries(leases),
        }
        return self.archive(leases, "failed", {**changes, **more})

    def summaries(self, leases: Leases) -> PerRow:
        return _each(leases, lambda lease: stored_summary(lease, self.exits[lease]))

    def snooze(self, leases: Leases) -> Ids:
        return self.reschedule(leases, _each(leases, lambda lease: self.exits[lease].due_at), {})

    def suspend(self, leases: Leases) -> Ids:
        waits = _each(leases, lambda lease: self.exits[lease].waits_for)
        changes = {"waitsFor": waits, "attemptCount": 0, "failureCount": 0, "lapseCount": 0}
        due_times = _each(leases, lambda lease: self.exits[lease].due_at)
        return self.reschedule(leases, due_times, changes)

    def release(self, leases: Leases) -> Ids:
        changes: dict[str, object] = {"attemptCount": _each(leases, _runs)}
        if suspects := {lease for lease in leases if self.exits[lease].suspected}:
            spec = self.store.spec

            def lapses(lease: Lease) -> int:
                count: int = lease.row.lapseCount
                closer = max(min(count + 1, spec.lone_lapses), spec.suspect_lapses, count)
                return closer if lease in suspects else count

            changes["lapseCount"] = _each(leases, lapses)
        due_times, ids = _each(leases, lambda lease: lease.row.scheduledAt), set()
        for is_marked, some in grouped(leases, lambda lease: lease.is_marked).items():
            ids |= self.reschedule(
                some, due_times, changes | ({"progress": None} if is_marked else {})
            )
        return ids

    def defer(self, leases: Leases, owner: str = EARLIER_RUN) -> Ids:
        changes = {"attemptCount": _each(leases, _runs), "lockOwner": owner}
        return self.reschedule(leases, _each(leases, lambda each: self.exits[each].due_at), changes)

    def expire(self, rows: Rows) -> Ids:
        leases = [row for row in rows if isinstance(row, Lease)]  # none, if it is a prune
        changes = {"attemptCount": _each(leases, _runs)} if leases else {}
        return self.keep(rows, "expired", changes, self.store.queue._own_keeps(self.store, rows))

    def reschedule(self, leases: Leases, due_times: PerRow, changes: Changes) -> Ids:
        if ids := self.update(leases, {**changes, "scheduledAt": due_times}):
            wake_workers(self.store.connection, self.store.kind, min(due_times.values()))
        return ids

    def update(self, rows: Rows, changes: Changes) -> Ids:
        changes = {**_UNLOCKED, **changes}
        return self.store.table.update(self.store.kind, rows, changes, wait=self.wait)

    def delete(self, rows: Rows) -> Ids:
        return self.store.table.delete(self.store.kind, rows, wait=self.wait)

    def archive(self, rows: Rows, outcome: str, changes: Changes) -> Ids:
        store, changes = self.store, {**changes, "outcome": outcome, "finishedAt": clock.now_ms()}
        if store.model is not app_models.DelayedMessage:  # its own columns are kept as JSON
            names = [field.name for field in store.shape.own_fields]
            found = store.by_id([row.id for row in rows], "id", *names)
            rows = [row for row in rows if row.id in found]
            sources = {id: json.dumps(own_columns.dump(row)) for id, row in found.items()}
            changes["source"] = PerRow(sources)
        if store.spec.encrypted:  # a program that has not declared the queue offers in clear
            unsure = [row for row in rows if not _came_encrypted(row)]
            encrypting.encrypt_in_clear(store, unsure, wait=self.wait)
        archive = app_models.ArchivedMessage
        return store.table.archive(store.kind, rows, archive, changes, wait=self.wait)


class _QueuedWriter(_Writer):
    """Writes exits to a `Queued` model, whose finished rows stay, with no due time."""

    def succeed(self, leases: Leases) -> Ids:
        return self.update(leases, {"lastOutcome": "succeeded", "scheduledAt": None})

    def failure_notes(self, leases: Leases) -> Changes:
        return {"lastOutcome": "failed"}

    def dead_letter(self, leases: Leases, changes: Changes) -> Ids:
        return self.update(leases, {**changes, "scheduledAt": None})


def _each(leases: Leases, value_of: Callable[[Lease], object]) -> PerRow:
    return PerRow({lease.id: value_of(lease) for lease in leases})


def _came_encrypted(row: RowRef) -> bool:
    return isinstance(row, Lease) and encryption.is_encrypted(row.row.payload)


def _runs(lease: Lease) -> int:
    """The count of attempts to store. One that never started does not count; one cut off does."""
    return lease.attempt - (lease.started_at is None)
