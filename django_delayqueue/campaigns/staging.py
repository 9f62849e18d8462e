"""The first two of the three steps that make a bulk write happen whole and once, or not at all.

1. `stage`: each task stores its rows as chunks, where no consumer looks.
2. `commit`: one short transaction marks the chunks of the tasks that succeeded.
3. `publishing.publish`: the rows become messages.
"""

import hashlib
import json
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, compress, pairwise, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from django.db import connections
from django.db.models import QuerySet

from ..core import clock, encryption
from ..core.clock import DAY_MS
from ..db import app_models, transactions
from ..db.base.sql import LONGEST_IDLE_MS
from ..db.columns import chunks
from ..db.store import Store
from ..exceptions import DelayQueueError, InvalidArgument
from ..lifecycle import bulk
from ..lifecycle.prune import delete_in_chunks
from .memory import Memory, Terms

if TYPE_CHECKING:
    from ..models.pipeline import BulkWrite, StagedChunk

CHUNK_ROWS = 5000
TAKE_OVER_AFTER_MS = 15_000
"""A worker goes on with a committed write that has made no progress for so long."""
ABANDONED_AFTER_MS = DAY_MS


class Rows(NamedTuple):
    """Checked rows, by column, since an object for each row would take longer than its insert.

    A column that the write's action has no use for is empty.
    """

    keys: Sequence[str]
    due_times: Sequence[int | None] = ()
    """None for one that is due at once."""
    payloads: Sequence[bytes] = ()
    are_json: Sequence[bool] = ()
    priorities: Sequence[int] = ()
    headers: Sequence[str | None] = ()
    groups: Sequence[str | None] = ()
    fields: Sequence[dict[str, Any]] = ()
    """For a table of the project's own, in values that JSON can hold."""

    def between(self, start: int, stop: int) -> "Rows":
        return Rows._make(column[start:stop] for column in self)

    def encrypted(self, payloads: Sequence[bytes]) -> "Rows":
        """The same rows, with these encrypted payloads in place of theirs."""
        return self._replace(payloads=payloads, are_json=[False] * len(payloads))

    def packed(self) -> dict[str, str | bytes]:
        """Return the `keys` and the `rest` of a `StagedChunk`."""
        _, *others = self._replace(payloads=list(map(len, self.payloads)))  # type: ignore[arg-type]
        rest = b"".join([json.dumps(others, separators=(",", ":")).encode(), b"\n", *self.payloads])
        return {"keys": json.dumps(self.keys), "rest": zlib.compress(rest, 1)}

    @classmethod
    def of(cls, chunk: "StagedChunk") -> Self:
        text, _, data = zlib.decompress(chunk.rest).partition(b"\n")
        due_times, sizes, *others = json.loads(text)
        payloads = [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
        return cls(json.loads(chunk.keys), due_times, payloads, *others)


def writes_in(using: str) -> "QuerySet[BulkWrite]":
    return app_models.BulkWrite.objects.using(using)


def chunks_in(using: str) -> "QuerySet[StagedChunk]":
    return app_models.StagedChunk.objects.using(using)


def batch_name(stream: str, batch: int) -> str:
    """Name the write of a stream's micro-batch. The names of one stream sort in its order."""
    return f"{stream}/{batch:020d}"


def stage(store: Store, write: str, task: str, rows: Rows) -> int:
    """Store rows of a task, and return how many chunks they took."""
    if store.spec.encrypted:
        rows = rows.encrypted(list(map(encryption.encrypt, rows.payloads)))
    sizes = [len(data) for data in rows.payloads] or [0] * len(rows.keys)
    for column in filter(any, (rows.headers, rows.fields)):
        sizes = [size + len(str(value)) for size, value in zip(sizes, column, strict=True)]
    parts = chunks(range(len(sizes)), CHUNK_ROWS, sizes.__getitem__)
    create = partial(chunks_in(store.using).create, write=write, task=task)
    for part in parts:
        packed = rows.between(part[0], part[-1] + 1).packed()
        # If a lost answer makes this store it twice, the copy's rows are dropped as repeats.
        store.run(partial(create, createdAt=clock.now_ms(), **packed))
    return len(parts)


def is_committed(store: Store, write: str) -> bool:
    """Whether this write has been committed, or for a micro-batch, a later one of its stream."""
    stream, is_batch, _ = write.partition("/")
    last = f"{stream}0" if is_batch else write  # "0" is the character after the slash
    return store.run(writes_in(store.using).filter(pk__range=(write, last)).exists)


def is_other_write(store: Store, write: str, terms: Terms) -> bool:
    """Whether a write with this name has had another action or campaign."""
    row = store.run(writes_in(store.using).filter(pk=write).first)
    return row is not None and (row.terms["action"], row.campaign) != (terms.action, terms.campaign)


def commit(store: Store, write: str, terms: Terms, tasks: Mapping[str, int]) -> None:
    """Decide that the chunks of these tasks will be published, unless the write is committed.

    `tasks` says how many chunks each has staged.
    """
    writes, staged = writes_in(store.using), chunks_in(store.using).filter(write=write)
    found = store.run(lambda: list(staged.order_by("pk").values_list("pk", "task")))
    ids = [id for id, task in found if task in tasks]
    if len(ids) < sum(tasks.values()):
        raise _gone()
    ids = _without_repeats(store, ids)
    stream, is_batch, _ = write.partition("/")
    unfinished = writes.filter(pKind=store.kind, isFinished=False).order_by("createdAt")
    if (previous := store.run(unfinished.last)) is None:
        memories = store.run(partial(Memory.of_offers, store, terms.campaign))
        terms = terms._replace(
            queue_was_empty=not store.run(store.rows.exists), memory_was_empty=not memories
        )

    # Whatever this machine's clock says, the write is newer than all that came before it.
    earliest = clock.to_ms(previous.createdAt) + 1 if previous else 0
    committed_at = max(earliest, store.run(store.table.server.now_ms), clock.now_ms())

    def decide() -> None:
        with store.table.transaction(idle_ms=LONGEST_IDLE_MS):
            _, is_first = writes.get_or_create(
                id=write,
                defaults={
                    "pKind": store.kind,
                    "model": store.model._meta.label,
                    "campaign": terms.campaign,
                    "terms": terms._asdict(),
                    "createdAt": committed_at,
                    "lookAt": clock.after(TAKE_OVER_AFTER_MS),
                },
            )
            for part in chunks(ids, bulk.CHUNK) if is_first else ():
                if staged.filter(pk__in=part).update(isCommitted=True) < len(part):
                    raise _gone()
            if terms.action == "offer" and terms.remember:
                Memory.create(store, terms.campaign, lock=True)  # waits for a hold that is open
            if is_batch:
                writes.filter(pk__gt=stream, pk__lt=write, isFinished=True).delete()

    store.run(decide)


def discard(store: Store, write: str, **of_task: str) -> None:
    """Delete those of a write's chunks, or of one `task`'s, that have not been committed."""
    sum(_delete_uncommitted(chunks_in(store.using).filter(write=write, **of_task)))


def prune(using: str) -> Iterator[int]:
    """Delete abandoned chunks, and the writes and remembered keys that are past their time."""
    now = clock.now_ms()
    yield from delete_in_chunks(writes_in(using).filter(isFinished=True, lookAt__lte=now))
    yield from _delete_uncommitted(chunks_in(using).filter(createdAt__lt=now - ABANDONED_AFTER_MS))
    expired = app_models.RememberedKey.objects.using(using).filter(expiresAt__lte=now)
    while ids := list(expired.values_list("pk", flat=True)[: bulk.CHUNK]):
        yield expired.filter(pk__in=ids).delete()[0]  # unless an import has just renewed it


def _without_repeats(store: Store, ids: Sequence[int]) -> list[int]:
    """Drop the rows that repeat another, and refuse those that only repeat its key.

    Returns the chunks that are left. The keys are sorted in a temporary file, as any number may be.
    """
    staged, left = chunks_in(store.using), dict.fromkeys(ids)
    with closing(sqlite3.connect("")) as scratch:
        run = scratch.execute
        run("CREATE TABLE staged (key TEXT, chunk INTEGER)")
        run("CREATE TABLE repeated (key TEXT PRIMARY KEY, digest BLOB)")
        for id in ids:
            keys = store.run(partial(staged.values_list("keys", flat=True).get, pk=id))
            run("INSERT INTO staged SELECT value, ? FROM json_each(?)", (id, keys))
        run("INSERT INTO repeated SELECT key, NULL FROM staged GROUP BY key HAVING count(*) > 1")
        if not run("SELECT 1 FROM repeated").fetchone():
            return list(ids)

        def is_first(row: tuple[object, ...]) -> bool:
            key = row[0]
            found = run("SELECT digest FROM repeated WHERE key = ?", (key,)).fetchone()
            if found is None:
                return True
            digest = hashlib.sha256(repr(row).encode()).digest()
            if found[0] not in (None, digest):
                raise InvalidArgument(
                    f"The key {key!r} is in several rows that differ, so nothing was written. "
                    "Keep one row for each key."
                )
            run("UPDATE repeated SET digest = ? WHERE key = ?", (digest, key))
            return found[0] is None

        affected = "SELECT DISTINCT chunk FROM staged WHERE key IN (SELECT key FROM repeated)"
        for (id,) in sorted(run(affected)):
            rows = Rows.of(store.run(partial(staged.get, pk=id)))
            plain = rows._replace(payloads=list(map(encryption.decrypt, rows.payloads)))
            firsts = list(map(is_first, zip_longest(*plain)))
            rows = Rows._make(list(compress(column, firsts)) for column in rows)
            if rows.keys:
                store.run(partial(staged.filter(pk=id).update, **rows.packed()))
            else:
                store.run(staged.filter(pk=id).delete)
                del left[id]
    return list(left)


def _delete_uncommitted(staged: "QuerySet[StagedChunk]") -> Iterator[int]:
    # A few at a time, since they are large. The filter is repeated: one may be committed meanwhile.
    staged = staged.filter(isCommitted=False)
    for ids in chunks(list(staged.values_list("pk", flat=True)), 20):
        yield transactions.run(connections[staged.db], staged.filter(pk__in=ids).delete)[0]


def _gone() -> DelayQueueError:
    return DelayQueueError(
        "Some of this write's staged rows are gone, so none was published. Rows are taken for "
        "abandoned a day after they were staged. Run the job again."
    )
