"""A bulk write in three steps, so that it happens whole and once, or not at all.

1. `stage`: each task stores its rows as chunks, where no consumer looks.
2. `commit`: one short transaction marks the chunks of the tasks that succeeded.
3. `publish`: the rows become messages, in many short transactions. Each also strikes its rows off
   their chunk, so any process can go on where another stopped. Workers do: `finish_stalled`.
"""

import json
import logging
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from django.apps import apps
from django.db import DatabaseError, DataError, IntegrityError, connections
from django.db.models import Min, QuerySet

from ..core import clock
from ..db import NewRow, app_models, own_columns, transactions
from ..db.base.sql import LONGEST_IDLE_MS
from ..db.columns import chunks
from ..db.store import Store
from ..exceptions import DelayQueueError, InvalidArgument
from ..groups import line
from ..lifecycle import bulk
from ..lifecycle.exits import MAX_SUMMARY_LENGTH, storable
from ..lifecycle.prune import DAY_MS, delete_in_chunks
from . import memory as keys
from .memory import Memory, Terms

CHUNK_ROWS = 2500
MOST_PUBLISHERS = 4
TAKE_OVER_AFTER_MS = 15_000
ABANDONED_AFTER_MS = DAY_MS
# For so long a finished write is recognised if it comes again. A stream may rest for months.
KEEP_WRITE_MS, KEEP_BATCH_MS = 30 * DAY_MS, 366 * DAY_MS
# SQLite has no line of waiting writers, so one that never pauses would keep all others out.
SINGLE_WRITER_PAUSE = 0.05

logger = logging.getLogger("django_delayqueue")


class Staged(NamedTuple):
    """A checked row, in values that JSON can hold."""

    key: str
    due_at: int | None = None
    """None if it is due as soon as it is published."""
    payload: str = ""
    """Its bytes, read as Latin-1."""
    is_json: bool = False
    priority: int = 0
    headers: str | None = None
    group: str | None = None
    fields: dict[str, Any] | None = None
    """For a table of the project's own, as `own_columns.load` takes them."""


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
    refused: int = 0
    cancelled: int = 0
    rescheduled: int = 0


def batch_name(stream: str, batch: int) -> str:
    """Name the write of a stream's micro-batch. The names of one stream sort in its order."""
    return f"{stream}/{batch:020d}"


def stage(store: Store, write: str, task: str, rows: Sequence[Staged]) -> int:
    """Store rows of a task, and return how many chunks they took."""
    parts = chunks(rows, CHUNK_ROWS, _weight)
    for part in parts:
        values = {"write": write, "task": task, "createdAt": clock.now_ms(), **_packed(part)}
        # If a lost answer makes this store it twice, the copy's rows are dropped as repeats.
        store.run(partial(store.related_table(app_models.StagedChunk).create, **values))
    return len(parts)


def staged_chunks(store: Store, write: str, tasks: Mapping[str, int]) -> list[int]:
    """Return the ids of the tasks' chunks. `tasks` says how many each has staged."""
    rows = _chunks(store, write).order_by("pk").values_list("pk", "task")
    ids = [id for id, task in store.run(lambda: list(rows.all())) if task in tasks]
    if len(ids) < sum(tasks.values()):
        raise _gone()
    return ids


def keys_as_json(store: Store, chunk: int) -> str:
    rows = store.related_table(app_models.StagedChunk).values_list("keys", flat=True)
    return str(store.run(partial(rows.get, pk=chunk)))


def read(store: Store, chunk: int) -> list[Staged]:
    return _unpacked(store.run(partial(store.related_table(app_models.StagedChunk).get, pk=chunk)))


def rewrite(store: Store, chunk: int, rows: Sequence[Staged]) -> None:
    stored = store.related_table(app_models.StagedChunk).filter(pk=chunk)
    store.run(partial(stored.update, **_packed(rows)) if rows else stored.delete)


def discard(store: Store, write: str, task: str | None = None) -> None:
    """Delete the chunks that have not been committed."""
    rows = _chunks(store, write).filter(isCommitted=False)
    sum(_delete_uncommitted(store.using, rows if task is None else rows.filter(task=task)))


def is_committed(store: Store, write: str) -> bool:
    """Whether this write has been committed, or for a micro-batch, a later one of its stream."""
    stream, is_batch, _ = write.partition("/")
    last = f"{stream}0" if is_batch else write
    return store.run(
        store.related_table(app_models.BulkWrite).filter(pk__range=(write, last)).exists
    )


def is_other_write(store: Store, write: str, terms: Terms) -> bool:
    """Whether a write with this name has had another action or campaign."""
    row = store.run(store.related_table(app_models.BulkWrite).filter(pk=write).first)
    return row is not None and (_terms(row).action, row.campaign) != (terms.action, terms.campaign)


def commit(store: Store, write: str, terms: Terms, chunk_ids: Sequence[int]) -> None:
    """Decide that these chunks will be published, unless the write has been committed before."""
    writes, (stream, is_batch, _) = store.related_table(app_models.BulkWrite), write.partition("/")
    options = {name: value for name, value in terms._asdict().items() if name != "campaign"}

    def decide() -> None:
        with store.table.transaction(idle_ms=LONGEST_IDLE_MS):
            _, is_first = writes.get_or_create(
                id=write,
                defaults={
                    "pKind": store.kind,
                    "model": store.model._meta.label,
                    "campaign": terms.campaign,
                    "terms": options,
                    "createdAt": clock.now_ms(),
                    "lookAt": clock.after(TAKE_OVER_AFTER_MS),
                },
            )
            for part in chunks(chunk_ids, bulk.CHUNK) if is_first else ():
                if _chunks(store, write).filter(pk__in=part).update(isCommitted=True) < len(part):
                    raise _gone()
            if terms.action == "offer" and terms.remember:
                Memory.create(store, terms.campaign, is_cancel_list=False)
            if is_batch:
                writes.filter(pk__gt=stream, pk__lt=write, isFinished=True).delete()

    store.run(decide)


def publish(store: Store, write: str) -> WriteCounts:
    """Publish what is left of a committed write, with a thread for each of several tasks."""
    writes = store.related_table(app_models.BulkWrite).filter(pk=write)
    if row := store.run(writes.filter(isFinished=False).first):
        sum(_preparing(store, row))
        tasks = _tasks(store, write)

        def publish_task(task: str) -> None:
            try:
                sum(_publishing(store, write, task))
            finally:
                store.connection.close()

        if len(tasks) > 1 and not store.table.server.single_writer:
            with ThreadPoolExecutor(MOST_PUBLISHERS) as pool:
                list(pool.map(publish_task, tasks))
        sum(_finishing(store, write))
    return WriteCounts(**store.run(writes.values_list("counts", flat=True).first) or {})


def finish_stalled(using: str) -> Iterator[int]:
    """Publish the rest of each write that has made no progress of late."""
    writes = app_models.BulkWrite.objects.using(using)
    stalled = writes.filter(isFinished=False, lookAt__lte=clock.now_ms())
    for write in stalled.order_by("createdAt"):
        if stalled.filter(pk=write.pk).update(lookAt=clock.after(TAKE_OVER_AFTER_MS)):
            try:
                store = _store_of(write, using)
                yield from _preparing(store, write)
                yield from _finishing(store, write.pk)
            except Exception:  # the other writes must not wait for this one
                logger.exception("Could not finish publishing a write to %r.", write.pKind)


def prune(using: str) -> Iterator[int]:
    """Delete abandoned chunks, and the writes and remembered keys that are past their time."""
    now, writes = clock.now_ms(), app_models.BulkWrite.objects.using(using)
    yield from delete_in_chunks(writes.filter(isFinished=True, lookAt__lte=now))
    staged = app_models.StagedChunk.objects.using(using)
    abandoned = staged.filter(isCommitted=False, createdAt__lt=now - ABANDONED_AFTER_MS)
    yield from _delete_uncommitted(using, abandoned)
    expired = app_models.RememberedKey.objects.using(using).filter(expiresAt__lte=now)
    while ids := list(expired.values_list("pk", flat=True)[: bulk.CHUNK]):
        yield expired.filter(pk__in=ids).delete()[0]  # unless an import has just renewed it


def hold_later_rows(using: str, campaign: str, *, is_held: bool) -> None:
    """Say whether the rows that a campaign publishes from now on are held."""
    memories = app_models.KeyMemory.objects.using(using)
    memories.filter(campaign=campaign, isCancelList=False).update(isHeld=is_held)
    _still_offering(using, campaign).update(isHeld=is_held)


def steer(using: str, campaign: str, action: str) -> None:
    """Apply "hold", "unhold" or "cancel" to those of a campaign's rows that are still staged."""
    if action != "cancel":
        hold_later_rows(using, campaign, is_held=action == "hold")
    writes = _still_offering(using, campaign)
    for write in writes:
        store = _store_of(write, using)
        if action == "cancel":  # published as held messages, for the caller to cancel
            writes.filter(pk=write.pk).update(isHeld=True)
            publish(store, write.pk)
        _wait_for_publishers(store, [write.pk])


def _still_offering(using: str, campaign: str) -> QuerySet[Any]:
    writes: QuerySet[Any] = app_models.BulkWrite.objects.using(using)
    return writes.filter(isFinished=False, campaign=campaign, terms__action="offer")


def _preparing(store: Store, write: Any) -> Iterator[int]:
    terms = _terms(write)
    yield from _catching_up(store, terms, write.createdAt)
    if terms.action == "offer" and terms.campaign and keys.is_on_hold(store, terms.campaign):
        store.related_table(app_models.BulkWrite).filter(pk=write.pk).update(isHeld=True)
    if terms.action == "cancel" and terms.remember:
        # Listed first, and cancelled only when every publisher has seen the list.
        memory = Memory.create(store, terms.campaign, is_cancel_list=True)
        committed = _chunks(store, write.pk).filter(isCommitted=True)
        for id in list(committed.values_list("pk", flat=True)):
            for text in committed.filter(pk=id).values_list("keys", flat=True):
                memory.add(json.loads(text))
            yield 1
        _wait_for_publishers(store, [each.pk for each in _unfinished(store, clock.LATEST)])


def _catching_up(store: Store, terms: Terms, before: int) -> Iterator[int]:
    """Finish earlier writes, whose stale rows would otherwise replace this one's."""
    if terms.action == "cancel" and terms.remember:
        return  # what it lists must not go out first
    for earlier in _unfinished(store, before):
        if earlier.campaign == terms.campaign or any(map(_spans, (terms, _terms(earlier)))):
            yield from _preparing(store, earlier)
            yield from _finishing(store, earlier.pk)


def _spans(terms: Terms) -> bool:
    """Whether a write changes the messages of every campaign."""
    return terms.action != "offer" and terms.campaign is None


def _finishing(store: Store, write: str) -> Iterator[int]:
    for task in _tasks(store, write):
        yield from _publishing(store, write, task)
    until = clock.after(KEEP_BATCH_MS if "/" in write else KEEP_WRITE_MS)
    writes = store.related_table(app_models.BulkWrite).filter(pk=write)
    store.run(partial(writes.update, isFinished=True, lookAt=until))


def _publishing(store: Store, write: str, task: str) -> Iterator[int]:
    """Publish a task's rows in their order, and yield the size of each transaction."""
    ids = _chunks(store, write).filter(task=task, isCommitted=True).order_by("pk")
    for id in store.run(lambda: list(ids.values_list("pk", flat=True))):
        most, failures, left = CHUNK_ROWS, 0, 1
        refusal: Exception | None = None
        while left:
            try:
                left = store.run(partial(_publish_part, store, id, most, refusal))
            except _Busy:
                most //= 2
                continue
            except (IntegrityError, DataError, InvalidArgument) as error:
                # Either another writer got to a key first, which the next try will see, or a
                # table of the project's own refuses a row. Halving finds that row.
                if refusal is not None:
                    raise
                failures, most = failures + (most == 1), max(most // 2, 1)
                refusal = error if failures > 1 else None
                continue
            yield most
            most, failures, refusal = min(2 * most, CHUNK_ROWS), 0, None
            if store.table.server.single_writer:
                time.sleep(SINGLE_WRITER_PAUSE)


def _publish_part(store: Store, chunk_id: int, most: int, refusal: Exception | None) -> int:
    """Publish a chunk's next rows in one transaction, and return how many it has left."""
    stored = store.related_table(app_models.StagedChunk).filter(pk=chunk_id)
    with store.table.transaction(idle_ms=LONGEST_IDLE_MS):
        if (chunk := stored.select_for_update().first()) is None:
            return 0
        writes = store.related_table(app_models.BulkWrite).filter(pk=chunk.write)
        write, rest = writes.get(), _unpacked(chunk)[chunk.done :]
        with _unless_busy(store) if most > 1 else nullcontext():
            counts = Counter(_apply(store, write, rest[:most], refusal))
        if left := len(rest[most:]):
            stored.update(done=chunk.done + most)
        else:
            stored.delete()
        # Last, since the write's other publishers wait for this lock.
        counts.update(writes.select_for_update().values_list("counts", flat=True).get())
        writes.update(counts=counts, lookAt=clock.after(TAKE_OVER_AFTER_MS))
    return left


class _Busy(Exception):
    """Somebody else's transaction has locked one of the keys."""


@contextmanager
def _unless_busy(store: Store) -> Iterator[None]:
    """Wait long only for a single row, or whoever needs one of the others would wait too."""
    server = store.table.server
    try:
        with server.short_lock_wait(sql=""):
            yield
    except DatabaseError as error:
        if server.is_lock_timeout(error):
            raise _Busy from error
        raise


def _apply(
    store: Store, write: Any, rows: Sequence[Staged], refusal: Exception | None
) -> Mapping[str, int]:
    terms = _terms(write)
    if refusal is not None:
        if terms.action == "offer":
            _keep_as_dead_letter(store, rows[0], terms, refusal)
        return {"refused": 1}
    if terms.action == "cancel":
        return {"cancelled": keys.cancel(store, [row.key for row in rows], terms)}
    if terms.action == "reschedule":
        due_times = {row.key: row.due_at or 0 for row in rows}
        return {"rescheduled": keys.reschedule(store, due_times, terms.campaign)}
    return keys.offer(store, _new_rows(store, rows, terms), terms, hold=write.isHeld)


def _new_rows(store: Store, rows: Sequence[Staged], terms: Terms) -> list[NewRow]:
    """Build them a column at a time, which takes a third as long."""
    now = clock.now_ms()
    names, times, payloads, are_json, priorities, headers, groups, fields = zip(*rows, strict=True)
    due_times = [now if at is None else at for at in times]
    columns: dict[str, Iterable[Any]] = {
        "pKind": repeat(store.kind),
        "pKey": names,
        "payload": [text.encode("latin-1") for text in payloads],
        "payloadIsJson": are_json,
        "scheduledAt": due_times,
        "scheduledAtInitially": due_times,
        "createdAt": repeat(now),
        "priority": priorities,
        "headers": headers,
        "group": groups,
        "groupPosition": [
            line.BY_ID if group is None else line.position(at, now)
            for group, at in zip(groups, due_times, strict=True)
        ],
        "campaign": repeat(terms.campaign),
        "can_update": repeat(terms.can_update),
        "key_is_new": repeat(True),
    }
    values = zip(*[columns.get(name, repeat(None)) for name in NewRow._fields], strict=False)
    new = list(map(NewRow._make, values))
    if store.shape.own_fields:
        given = (own_columns.load(store.model, each or {}) for each in fields)
        new = list(map(partial(own_columns.add, store), new, given))
    return new


def _keep_as_dead_letter(store: Store, row: Staged, terms: Terms, error: Exception) -> None:
    """The write is past undoing, and must neither stop half way nor lose the row."""
    now, text = clock.now_ms(), f"{type(error).__name__}: {error}"
    source = {"model": store.model._meta.label_lower, "fields": row.fields}
    store.related_table(app_models.ArchivedMessage).create(
        pKind=store.kind,
        pKey=row.key,
        payload=row.payload.encode("latin-1"),
        payloadIsJson=row.is_json,
        scheduledAtInitially=now if row.due_at is None else row.due_at,
        priority=row.priority,
        headers=row.headers and json.loads(row.headers),
        group=row.group,
        campaign=terms.campaign,
        source=None if row.fields is None else source,
        outcome="failed",
        createdAt=now,
        finishedAt=now,
        lastError=storable(text, 2000),
        errorSummary=storable(text.splitlines()[0], MAX_SUMMARY_LENGTH),
    )


def _wait_for_publishers(store: Store, writes: Sequence[str]) -> None:
    """Wait for the publishing transactions that are open. Each has locked a task's first chunk."""
    staged = store.related_table(app_models.StagedChunk)
    tasks = staged.filter(write__in=writes, isCommitted=True).values("task")

    def wait_for(id: int) -> None:
        with store.table.transaction():
            staged.filter(pk=id).select_for_update().values_list("pk").first()

    for id in list(tasks.annotate(first=Min("pk")).values_list("first", flat=True)):
        store.run(partial(wait_for, id))


def _unfinished(store: Store, before: int) -> list[Any]:
    writes = store.related_table(app_models.BulkWrite).filter(pKind=store.kind, isFinished=False)
    return store.run(lambda: list(writes.filter(createdAt__lt=before).order_by("createdAt")))


def _store_of(write: Any, using: str) -> Store:
    return Store.of_kind(write.pKind, apps.get_model(write.model), using)


def _terms(write: Any) -> Terms:
    return Terms(campaign=write.campaign, **write.terms)


def _chunks(store: Store, write: str) -> QuerySet[Any]:
    return store.related_table(app_models.StagedChunk).filter(write=write)


def _tasks(store: Store, write: str) -> list[str]:
    tasks = _chunks(store, write).filter(isCommitted=True).values("task").annotate(first=Min("pk"))
    return store.run(lambda: list(tasks.order_by("first").values_list("task", flat=True)))


def _delete_uncommitted(using: str, rows: QuerySet[Any]) -> Iterator[int]:
    # A few at a time, since they are large. The filter is repeated: one may be committed meanwhile.
    for ids in chunks(list(rows.values_list("pk", flat=True)), 20):
        yield transactions.run(connections[using], rows.filter(pk__in=ids).delete)[0]


def _gone() -> DelayQueueError:
    return DelayQueueError(
        "Some of this write's staged rows are gone, so none was published. Rows are taken for "
        "abandoned a day after they were staged. Run the job again."
    )


def _weight(row: Staged) -> int:
    return len(row.payload) + len(row.headers or "") + (len(str(row.fields)) if row.fields else 0)


def _packed(rows: Sequence[Staged]) -> dict[str, Any]:
    names, *rest = zip(*rows, strict=True)
    return {"keys": json.dumps(names), "rest": zlib.compress(json.dumps(rest).encode(), 1)}


def _unpacked(chunk: Any) -> list[Staged]:
    columns = json.loads(chunk.keys), *json.loads(zlib.decompress(chunk.rest))
    return list(map(Staged._make, zip(*columns, strict=True)))
