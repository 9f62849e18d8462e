"""Finding all that is stored in clear or under an old key, and putting it under the first."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from operator import add, attrgetter, or_
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import Q, QuerySet
from django.db.models.functions import Coalesce, Length

from .. import db
from ..campaigns import publishing, staging
from ..core import encryption, registry
from ..core.kinds import bounds_of
from ..core.utils import grouped
from ..db import RowRef, app_models, transactions
from ..db.columns import chunks
from ..db.store import Location
from ..exceptions import CannotDecrypt
from ..steps import gathers, records
from . import bulk, encrypting
from .encrypting import REWRITTEN, UNREADABLE, Counts, Renew, payload_starts

MOST_PASSES = 4


class _Found(NamedTuple):
    id: int | str
    size: int
    kind: str = ""
    key: str = ""


def encrypt_all(tables: Sequence[Location]) -> tuple[Counts, bool]:
    """Put all that is secret under the first key. Returns counts, and whether it got to the end.

    Messages move between tables meanwhile, so it goes on until a pass finds nothing to do.
    """
    rewritten = 0
    for _ in range(MOST_PASSES):
        counts = sum(_one_pass(tables), Counter[str]())
        rewritten += counts[REWRITTEN]
        if not counts[REWRITTEN]:
            break
    return Counter({**counts, REWRITTEN: rewritten}), not counts[REWRITTEN]


def encrypt_unexported(using: str) -> None:
    """Encrypt the history that dates from before its queue was encrypted, ahead of an export."""
    archive = app_models.ArchivedMessage._base_manager.using(using).filter(exportedAt=None)
    if registry.encrypted_names():
        in_clear = _of_encrypted_queues() & ~payload_starts(encryption.MARK_BYTES)
        sum(_messages(archive.filter(in_clear)), Counter())


def _one_pass(tables: Sequence[Location]) -> Iterator[Counts]:
    databases = sorted({using for _, using in tables})
    for using in databases:
        yield from _staged_chunks(using)
        yield from _schedules(using)
    for model, using in tables:
        yield from _messages(model._base_manager.using(using))
    for using in databases:
        yield from _messages(app_models.ArchivedMessage._base_manager.using(using))
        yield from _workflows(using)


def _messages(rows: QuerySet[Any]) -> Iterator[Counts]:
    columns = encrypting.columns_of(rows.model)
    texts = [name for name in ("lastError", "result") if name in columns]
    is_secret = _of_encrypted_queues() | payload_starts(encryption.MARK_BYTES)
    # SQL cannot see into a trail, so each is looked at.
    may_be_stale = ~payload_starts(encryption.keyring()[0].head) | Q(trail__isnull=False)
    rows = rows.filter(is_secret | _any_encrypted(texts), may_be_stale | _any_stale(texts))
    return _rewrite(rows, columns, encrypting.renewed_message)


def _workflows(using: str) -> Iterator[Counts]:
    steps = app_models.Step.objects.using(using).exclude(sort=records.RECEIVE)
    yield from _texts(steps.filter(_of_encrypted_queues() | _any_encrypted(["result"])), "result")
    results = app_models.ChildResult.objects.using(using)
    yield from _texts(results.filter(_any_encrypted(["result"])), "result")
    for chunk in bulk.walk(app_models.Gather.objects.using(using), "pKind", "queues"):
        for id, parent, children in chunk:
            if any(map(registry.is_encrypted, [parent, *[k for _, k in json.loads(children)]])):
                own = results.filter(gathers.keys_of(id, "key"))
                yield from _texts(own.exclude(_any_encrypted(["result"])), "result")


def _schedules(using: str) -> Iterator[Counts]:
    rows = app_models.StoredSchedule._base_manager.using(using)
    is_secret = Q(queue__in=registry.encrypted_names()) | _any_encrypted(["payload"])
    return _texts(rows.filter(is_secret), "payload")


def _staged_chunks(using: str) -> Iterator[Counts]:
    """The rows of bulk writes that have yet to be published."""
    staged = staging.chunks_in(using)

    def renew(id: int) -> Counts:
        with db.of(connections[using], staged.model).table.transaction():
            if (chunk := staged.select_for_update().filter(pk=id).first()) is None:
                return Counter()
            kinds = staging.writes_in(using).filter(pk=chunk.write).values_list("pKind", flat=True)
            rows, is_secret = staging.Rows.of(chunk), any(map(registry.is_encrypted, kinds))
            try:
                new = [encryption.renewed(data, is_secret=is_secret) for data in rows.payloads]
            except CannotDecrypt:
                return Counter({UNREADABLE: 1})
            if new == rows.payloads:
                return Counter()
            staged.filter(pk=id).update(**rows.encrypted(new).packed())
            return Counter({REWRITTEN: 1})

    for id in list(staged.values_list("pk", flat=True)):
        yield transactions.run(connections[using], partial(renew, id))


def _texts(secret: QuerySet[Any], column: str) -> Iterator[Counts]:
    stale = secret.filter(_any_stale([column]))
    return _rewrite(stale, [column], encrypting.renewed_texts)


def _rewrite(rows: QuerySet[Any], columns: Sequence[str], renew: Renew) -> Iterator[Counts]:
    """Renew rows, in transactions of a bounded size."""
    connection = connections[rows.db]
    table = db.of(connection, rows.model).table
    sizes = [Coalesce(Length(name), 0) for name in ("payload", "result") if name in columns]
    rows = rows.annotate(delayqueue_size=reduce(add, sizes))
    address = ("pKind", "pKey") if table.shape.has_keys else ()  # others are found by their ids
    for chunk in bulk.walk(rows, "delayqueue_size", *address):
        found = [_Found(*row) for row in chunk]
        for part in chunks(found, bulk.CHUNK, attrgetter("size")):
            for kind, same in grouped(part, attrgetter("kind")).items():
                write = partial(encrypting.rewrite, table, kind, columns, renew)
                refs = [RowRef(row.id, row.key or str(row.id), None) for row in same]
                counts, locked = transactions.run(connection, partial(write, refs, wait=False))
                for ref in locked:  # one at a time, so that the wait cannot deadlock
                    counts += transactions.run(connection, partial(write, [ref], wait=True))[0]
                yield counts
            if table.server.single_writer:
                time.sleep(publishing.SINGLE_WRITER_PAUSE)


def _of_encrypted_queues() -> Q:
    bounds = map(bounds_of, registry.encrypted_names())
    return _any(Q(pKind__gt=low, pKind__lt=high) for low, high in bounds)


def _any_encrypted(columns: Iterable[str]) -> Q:
    return _any(Q((f"{name}__startswith", encryption.MARK)) for name in columns)


def _any_stale(columns: Iterable[str]) -> Q:
    """Matches a row that has a text which is not under the first key."""
    head = encryption.keyring()[0].head.decode()
    return _any(Q((f"{n}__isnull", False)) & ~Q((f"{n}__startswith", head)) for n in columns)


def _any(filters: Iterable[Q]) -> Q:
    return reduce(or_, filters, Q(pk__in=[]))
