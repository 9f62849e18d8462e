"""Turning the staged rows of a committed write into messages, in many short transactions.

Each transaction also strikes its rows off their chunk, so any process can go on where another
stopped. Workers do, with `finish_stalled`.
"""

import json
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple

from django.apps import apps
from django.db import DatabaseError, DataError, IntegrityError
from django.db.models import F, Min, QuerySet

from ..core import clock, encryption
from ..core.clock import DAY_MS
from ..db import NewRow, app_models, own_columns
from ..db.base.sql import LONGEST_IDLE_MS
from ..db.store import Store
from ..exceptions import InvalidArgument
from ..groups import line
from ..lifecycle.exits import MAX_SUMMARY_LENGTH, class_in, storable
from . import actions, staging
from .actions import TryAgain
from .memory import Memory, Terms
from .staging import Rows, chunks_in, writes_in

if TYPE_CHECKING:
    from ..models.pipeline import BulkWrite, StagedChunk

MOST_PUBLISHERS = 4
# For so long a finished write is recognised if it comes again. A stream may rest for months.
KEEP_WRITE_MS, KEEP_BATCH_MS = 30 * DAY_MS, 366 * DAY_MS
# SQLite has no line of waiting writers, so one that never pauses would keep all others out.
SINGLE_WRITER_PAUSE = 0.05
# A write that cannot go on says so this often, in seconds.
WARN_EVERY = 30

logger = logging.getLogger("django_delayqueue")


class WriteCounts(NamedTuple):
    """What became of a write's rows."""

    new: int = 0
    replaced: int = 0
    unchanged: int = 0
    held: int = 0
    """Of those three, the ones that are held."""
    running: int = 0
    finished: int = 0
    left_out: int = 0
    superseded: int = 0
    refused: int = 0
    cancelled: int = 0
    rescheduled: int = 0


class _Refusal(NamedTuple):
    """A row that its table will not take, by its index in its chunk."""

    row: int | None
    error: Exception


def publish(store: Store, name: str) -> WriteCounts:
    """Publish what is left of a committed write, with a thread for each of several tasks."""

    def publish_task(task: str) -> None:
        try:
            sum(_publish_task(store, name, task))
        finally:
            store.connection.close()

    writes = writes_in(store.using).filter(pk=name)
    if write := store.run(writes.filter(isFinished=False).first):
        sum(_prepare(store, write))
        tasks = _tasks(store, name)
        if len(tasks) > 1 and not store.table.server.single_writer:
            with ThreadPoolExecutor(MOST_PUBLISHERS) as pool:
                list(pool.map(publish_task, tasks))
        sum(_finish(store, name))
    return WriteCounts(**store.run(writes.values_list("counts", flat=True).first) or {})


def finish_stalled(using: str) -> Iterator[int]:
    """Publish the rest of each write that has made no progress of late."""
    stalled = writes_in(using).filter(isFinished=False, lookAt__lte=clock.now_ms())
    for write in stalled.order_by("createdAt"):
        if stalled.filter(pk=write.pk).update(lookAt=clock.after(staging.TAKE_OVER_AFTER_MS)):
            try:
                store = Store.of_kind(write.pKind, apps.get_model(write.model), using)
                yield from _prepare(store, write)
                yield from _finish(store, write.pk)
            except Exception:  # the other writes must not wait for this one
                logger.exception("Could not finish publishing a write to %r.", write.pKind)


# These three yield after each transaction, so that a worker can do other things in between.


def _prepare(store: Store, write: "BulkWrite") -> Iterator[int]:
    """Do what has to come before the first of a write's rows."""
    terms = Terms(**write.terms)
    unfinished = writes_in(store.using).filter(pKind=store.kind, isFinished=False)
    if terms.action == "cancel" and terms.remember:
        # All keys are listed before any is cancelled, and earlier writes are not finished first,
        # since they may hold some of those keys.
        cancel_list = Memory.create(store, terms.campaign, is_cancel_list=True)
        committed = _committed(store, write.pk)
        for id in list(committed.values_list("pk", flat=True)):
            for keys in committed.filter(pk=id).values_list("keys", flat=True):
                cancel_list.add(json.loads(keys))
            yield 1
        store.run(partial(unfinished.update, revision=F("revision") + 1))
        return
    # Earlier writes go first, or a stale row could be sent after its correction.
    before = unfinished.filter(createdAt__lt=write.createdAt).order_by("createdAt")
    for earlier in store.run(lambda: list(before.all())):
        if terms.overlaps(Terms(**earlier.terms)):
            yield from _prepare(store, earlier)
            yield from _finish(store, earlier.pk)


def _finish(store: Store, name: str) -> Iterator[int]:
    """Publish the rows of all its tasks, and mark the write as finished."""
    for task in _tasks(store, name):
        yield from _publish_task(store, name, task)
    until = clock.after(KEEP_BATCH_MS if "/" in name else KEEP_WRITE_MS)
    store.run(partial(writes_in(store.using).filter(pk=name).update, isFinished=True, lookAt=until))


def _publish_task(store: Store, name: str, task: str) -> Iterator[int]:
    """Publish a task's rows in their order."""
    ids = _committed(store, name).filter(task=task).order_by("pk")
    for id in store.run(lambda: list(ids.values_list("pk", flat=True))):
        most, left, suspect, refusal = staging.CHUNK_ROWS, 1, None, None
        next_row = ids.filter(pk=id).values_list("done", flat=True).first
        quiet_until = time.monotonic() + WARN_EVERY
        while left:
            try:
                left = store.run(partial(_publish_part, store, id, most, refusal))
            except TryAgain:
                if time.monotonic() >= quiet_until:
                    text = "A write to %r is waiting for a key that another transaction has locked."
                    logger.warning(text, store.queue.name)
                    quiet_until = time.monotonic() + WARN_EVERY
                most = max(most // 2, 1)
                yield 0
                continue
            except (IntegrityError, DataError, InvalidArgument) as error:
                # Either another writer got to a key first, which the next try will see, or a
                # table of the project's own refuses a row. Halving finds that row, which is
                # known by its index, since another publisher may go past it meanwhile.
                row = store.run(next_row)
                if refusal and refusal.row == row:
                    raise
                store.run(partial(_search_from_now_on, store, name))
                refusal = _Refusal(row, error) if row == suspect else None
                most, suspect = max(most // 2, 1), row if most == 1 else None
                continue
            yield most
            quiet_until = time.monotonic() + WARN_EVERY
            most, suspect, refusal = min(2 * most, staging.CHUNK_ROWS), None, None
            if store.table.server.single_writer:
                time.sleep(SINGLE_WRITER_PAUSE)
        # A planner that takes the table for empty would read all of it for each key.
        store.run(store.table.analyse_if_underestimated)


def _search_from_now_on(store: Store, name: str) -> None:
    writes = writes_in(store.using).filter(pk=name)
    writes.update(terms=writes.get().terms | {"queue_was_empty": False, "memory_was_empty": False})


def _publish_part(store: Store, chunk_id: int, most: int, refusal: _Refusal | None) -> int:
    """Publish a chunk's next rows in one transaction, and return how many it has left."""
    stored = chunks_in(store.using).filter(pk=chunk_id)
    with store.table.transaction(idle_ms=LONGEST_IDLE_MS), _without_waiting(store):
        if (chunk := stored.select_for_update().first()) is None:
            return 0
        writes = writes_in(store.using).filter(pk=chunk.write)
        write, rows, done = writes.get(), Rows.of(chunk), chunk.done + most
        error = refusal.error if refusal and refusal.row == chunk.done else None
        counts = Counter(_apply(store, write, rows.between(chunk.done, done), error))
        if left := max(len(rows.keys) - done, 0):
            stored.update(done=done)
        else:
            stored.delete()
        latest = writes.select_for_update().get()  # last, since other publishers wait for it
        if latest.revision != write.revision:
            raise TryAgain
        counts.update(latest.counts)
        writes.update(counts=counts, lookAt=clock.after(staging.TAKE_OVER_AFTER_MS))
    return left


@contextmanager
def _without_waiting(store: Store) -> Iterator[None]:
    """Raise `TryAgain` rather than wait long for a lock, and hold up others meanwhile."""
    server = store.table.server
    try:
        with server.short_lock_wait(sql=""):
            yield
    except DatabaseError as error:
        if server.is_lock_timeout(error):
            raise TryAgain from error
        raise


def _apply(
    store: Store, write: "BulkWrite", rows: Rows, refusal: Exception | None
) -> Mapping[str, int]:
    """Do the write's action with some of its rows, and count what became of them."""
    action = write.terms["action"]
    if refusal is not None:
        if action == "offer":
            _keep_as_dead_letter(store, write, rows, refusal)
        return {"refused": 1}
    if action == "cancel":
        return {"cancelled": actions.cancel(store, write, rows.keys)}
    if action == "reschedule":
        due_times = {key: at or 0 for key, at in zip(rows.keys, rows.due_times, strict=True)}
        return {"rescheduled": actions.reschedule(store, write, due_times)}
    return actions.offer(store, write, _new_rows(store, write, rows))


def _new_rows(store: Store, write: "BulkWrite", rows: Rows) -> list[NewRow]:
    """Build messages that date from the commit, so that of two offers the newer can be told."""
    committed_at = clock.to_ms(write.createdAt)
    now = min(committed_at, clock.now_ms())  # another machine's clock must delay nothing
    due_times = [now if at is None else at for at in rows.due_times]
    columns: dict[str, Iterable[object]] = {
        "pKind": repeat(store.kind),
        "pKey": rows.keys,
        "payload": rows.payloads,
        "payloadIsJson": rows.are_json,
        "scheduledAt": due_times,
        "scheduledAtInitially": due_times,
        "createdAt": repeat(committed_at),
        "priority": rows.priorities,
        "headers": rows.headers,
        "group": rows.groups,
        "groupPosition": [
            line.BY_ID if group is None else line.position(at, now)
            for group, at in zip(rows.groups, due_times, strict=True)
        ],
        "campaign": repeat(write.campaign),
        "can_update": repeat(write.terms["can_update"]),
        "key_is_new": repeat(True),
    }
    values = zip(*[columns.get(name, repeat(None)) for name in NewRow._fields], strict=False)
    new = list(map(tuple.__new__, repeat(NewRow), values))  # `_make` takes three times as long
    if store.shape.own_fields:
        given = (own_columns.load(store.model, each) for each in rows.fields)
        new = list(map(partial(own_columns.add, store), new, given))
    return new


def _keep_as_dead_letter(store: Store, write: "BulkWrite", rows: Rows, error: Exception) -> None:
    """Archive one row as failed: its write is past undoing, and must not stop or lose the row."""
    now, text = clock.now_ms(), f"{type(error).__name__}: {error}"
    key, due_at, payload, is_json, priority, headers, group = next(zip(*rows[:-1], strict=True))
    model, summary = store.model._meta.label_lower, text.splitlines()[0]
    summary = class_in(summary) if encryption.is_encrypted(payload) else summary
    store.related_table(app_models.ArchivedMessage).create(
        pKind=store.kind,
        pKey=key,
        payload=payload,
        payloadIsJson=is_json,
        scheduledAtInitially=now if due_at is None else due_at,
        priority=priority,
        headers=headers and json.loads(headers),
        group=group,
        campaign=write.campaign,
        source={"model": model, "fields": rows.fields[0]} if rows.fields else None,
        outcome="failed",
        createdAt=now,
        finishedAt=now,
        lastError=storable(text, 2000),
        errorSummary=storable(summary, MAX_SUMMARY_LENGTH),
    )


def _committed(store: Store, name: str) -> "QuerySet[StagedChunk]":
    return chunks_in(store.using).filter(write=name, isCommitted=True)


def _tasks(store: Store, name: str) -> list[str]:
    """Return the tasks that still have chunks, in the order in which they began."""
    tasks = _committed(store, name).values("task").annotate(first=Min("pk")).order_by("first")
    return store.run(lambda: list(tasks.values_list("task", flat=True)))
